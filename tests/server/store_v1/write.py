"""Has a server write a store, and kills it. README.md says how to run it against the release."""

import json
import sys
import tempfile
import time
from pathlib import Path

from tests.support import checkpoints
from tests.support.cached_model import cached_as
from tests.support.faults import Faults
from tests.support.requests import as_file, sample_picture
from tests.support.server import Server, wait_until

MODEL = "impasto-tests/wan22-5b"
CLIP = dict(height=64, width=96, num_frames=5, num_inference_steps=3)
A_CENTURY = 100 * 365 * 86400


def write(target, scratch):
    faults = Faults(scratch / "faults")
    environment = faults.env | cached_as(MODEL, checkpoints.build("wan22-5b", scratch), scratch / "hub")
    flags = ["--dtype=float32", "--enforce-eager", "--max-num-seqs=1", "--scheduling-policy=fifo"]
    flags += ["--video-store", target / "store", f"--video-ttl={A_CENTURY}"]
    faults.arm("nan", "failed")
    faults.arm("hang", "in progress", at=3)
    with Server(MODEL, *flags, env=environment) as server:

        def create(prompt, status, picture=None):
            files = {} if picture is None else {"input_reference": as_file(sample_picture(picture, (48, 32)))}
            job = server.http.post("/v1/videos", data=dict(CLIP, prompt=prompt), files=files).raise_for_status().json()
            wait_until(lambda: server.http.get(f"/v1/videos/{job['id']}").json()["status"] == status)

        create("completed", "completed")
        create("completed, from a picture", "completed", picture=1)
        create("failed", "failed", picture=2)
        create("in progress, from a picture", "in_progress", picture=3)
        create("queued", "queued")
        create("queued, from a picture", "queued", picture=4)
        time.sleep(3)  # progress is saved once a second
        answers = server.http.get("/v1/videos", params={"order": "asc"}).json()["data"]
        server.process.kill()
    (target / "answers.json").write_text(json.dumps(answers, indent=1) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        write(Path(sys.argv[1]).resolve(), Path(folder))
