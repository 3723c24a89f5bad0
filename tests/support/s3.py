"""A real S3 server, SeaweedFS, on loopback; and the settings that keep a client from reaching anything else."""

import json
import os
import shutil
import signal
import socket
import subprocess
import time
import uuid
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import boto3
import psutil
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from tests.support.server import wait_until

KEY, SECRET = "my-key", "my-secret"
INSTALLED = Path(__file__).parents[2] / "build/seaweedfs/bin"  # by .ci/run


def aws_environment(endpoint):
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ENDPOINT_URL_S3": endpoint,
        "AWS_IGNORE_CONFIGURED_ENDPOINT_URLS": "false",
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_SESSION_TOKEN": "",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "no_proxy": "127.0.0.1",
    }


def free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@contextmanager
def refusing_endpoint():
    """The URL of a port that is ours, and on which nothing listens."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"


class S3Server:
    def __init__(self, folder):
        weed = shutil.which("weed") or shutil.which("weed", path=INSTALLED)
        assert weed, f"no S3 server; run: micromamba create -y -p {INSTALLED.parent} -c conda-forge seaweedfs"
        identity = dict(name="tests", credentials=[dict(accessKey=KEY, secretKey=SECRET)], actions=["Admin"])
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        names = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
        ports = dict(zip(names, free_ports(len(names)), strict=True))
        flags = ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-s3.port.iceberg=0"]
        flags += ["-dir=.", "-s3", "-s3.config=s3.json", "-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"]
        flags += ["-master.volumeSizeLimitMB=16", "-volume.max=100", "-volume.minFreeSpace=0"]
        flags += [f"-{name}={port}" for name, port in ports.items()]
        self.url = f"http://127.0.0.1:{ports['s3.port']}"
        self.env = aws_environment(self.url)
        self.bucket = "my-bucket"
        self._ports = ports.values()
        self._log = folder / "log"
        with self._log.open("w") as log:
            self._process = subprocess.Popen([weed, "server", *flags], cwd=folder, stdout=log, stderr=log, env={})
        config = Config(retries={"total_max_attempts": 1}, proxies={})
        self._client = boto3.Session(KEY, SECRET, region_name="us-east-1").client(
            "s3", endpoint_url=self.url, config=config
        )

    def __enter__(self):
        try:
            wait_until(lambda: self._takes_writes() or time.sleep(0.2))
            assert {each.laddr.ip for each in psutil.Process(self._process.pid).net_connections()} == {"127.0.0.1"}
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception):
        self._process.send_signal(signal.SIGKILL)
        self._process.wait()
        for port in self._ports:  # no flag moves these sockets
            for path in Path("/tmp").glob(f"seaweedfs-*-grpc-{port}.sock"):
                path.unlink()

    def _takes_writes(self):
        assert self._process.poll() is None, self._log.read_text()
        with suppress(BotoCoreError, ClientError):
            with suppress(self._client.exceptions.BucketAlreadyOwnedByYou, self._client.exceptions.BucketAlreadyExists):
                self._client.create_bucket(Bucket=self.bucket)
            return self._client.put_object(Bucket=self.bucket, Key="ready", Body=b"ready")

    def new_store(self):
        return f"s3://{self.bucket}/{uuid.uuid4().hex}/results"

    def keys(self, store):
        prefix = store.removeprefix(f"s3://{self.bucket}/") + "/"
        listing = self._client.list_objects_v2(Bucket=self.bucket, Prefix=prefix)
        return [each["Key"].removeprefix(prefix) for each in listing.get("Contents", ())]
