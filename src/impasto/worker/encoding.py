"""The first stage on one rank: from a job's prompts and pictures to what the denoiser starts from."""

from typing import Any

import torch

from impasto.messages import Done, Job
from impasto.models.family import Encoded, Encoder
from impasto.parallel.mesh import Mesh
from impasto.worker.failures import failing_alone
from impasto.worker.mailbox import Mailbox


class EncoderRunner:
    def __init__(self, encoder: Encoder[Any], mesh: Mesh, outbox: Mailbox[Encoded]) -> None:
        self._encoder = encoder
        self._has_peers = mesh.world.size > 1
        self._outbox = outbox

    def encode(self, jobs: list[Job], done: Done) -> None:
        for job in jobs:
            with failing_alone(job.id, done, self._has_peers):
                self._encode(job, done)
        if self._encoder.device.type != "cpu":  # the answer frees the denoiser to take these, and it must not wait
            torch.accelerator.current_stream().synchronize()

    def _encode(self, job: Job, done: Done) -> None:
        self._outbox.put(job.id, job, self._encoder.run(job.settings), done)
