"""The last stage on one rank: from a job's latents to its output, or to a preview."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from impasto.catalog.settings import Settings
from impasto.errors import NotFiniteError
from impasto.messages import Done, Job
from impasto.models.family import Decoder, Denoised
from impasto.parallel.group import Group
from impasto.parallel.mesh import Mesh
from impasto.request import Output
from impasto.worker.failures import failing_alone
from impasto.worker.mailbox import Mailbox
from impasto.worker.team import Membership


class DecoderRunner:
    """Carries out Decode and Preview.

    The VAE's ranks decode each job together. Where there is no such group, the replica's ranks take a job each.
    """

    def __init__(self, decoder: Decoder[Any], mesh: Mesh, ranks: Group, inbox: Mailbox[Denoised]) -> None:
        self._decoder = decoder
        self._vae = mesh.vae
        self._has_peers = mesh.world.size > 1
        self._ranks = ranks
        self._inbox = inbox

    def decode(self, ids: list[str], handoffs: Mapping[str, bytes], team: Membership | None, done: Done) -> None:
        for position, job_id in enumerate(ids):
            with failing_alone(job_id, done, self._has_peers or team is not None):
                job, denoised = self._inbox.take(job_id, handoffs)
                if self._takes_part(position):
                    self._finish(job_id, job, denoised, team, done)

    def preview(self, ids: list[str], handoffs: Mapping[str, bytes], done: Done) -> None:
        for position, job_id in enumerate(ids):
            with failing_alone(job_id, done, self._has_peers):
                job, denoised = self._inbox.take(job_id, handoffs)
                if not self._takes_part(position):
                    continue
                pixels = self._decoder.decode(job.settings, denoised).nan_to_num()
                if self._answers:
                    done.previews[job_id] = Output(_to_levels(pixels), job.noise.seed, job.settings.frame_rate)

    def decode_with(self, team: Membership, settings: Settings, denoised: Denoised) -> Tensor:
        """The pixels, made by a whole team. Each member calls this."""
        with self._decoder.vae.shared_by(team.mesh.world):
            return self._decoder.decode(settings, denoised)

    @property
    def _answers(self) -> bool:
        """Whether this rank sends the engine what it has decoded."""
        return self._vae is not None and self._vae.index == 0

    def _takes_part(self, position: int) -> bool:
        if self._vae is None:
            return False
        return self._vae.size > 1 or position % self._ranks.size == self._ranks.index

    def _finish(self, job_id: str, job: Job, denoised: Denoised, team: Membership | None, done: Done) -> None:
        result = self._result(job, denoised, team)
        if not self._answers:
            return
        checked = (denoised.latents, denoised.sound_latents, result)  # a VAE may clamp the damage away
        if not all(tensor.isfinite().all() for tensor in checked if tensor is not None):
            hint = (
                "; float16 often overflows, so try bfloat16 or float32" if self._decoder.dtype == torch.float16 else ""
            )
            done.failures[job_id] = NotFiniteError(f"the model's output is not finite{hint}")
            return
        data = _to_levels(result) if job.decode else result.float().cpu().numpy()
        sound = self._decoder.decode_sound(job.settings, denoised) if job.decode else None
        done.outputs[job_id] = Output(data, job.noise.seed, job.settings.frame_rate, sound, denoised.revised_prompt)

    def _result(self, job: Job, denoised: Denoised, team: Membership | None) -> Tensor:
        if not job.decode:
            return self._decoder.final_latents(job.settings, denoised)
        if team is None:
            return self._decoder.decode(job.settings, denoised)
        team.send((job.settings, denoised))
        return self.decode_with(team, job.settings, denoised)


def _to_levels(pixels: Tensor) -> np.ndarray:
    """The pixels with their channels last, from 0 to 255."""
    levels = ((pixels * 0.5 + 0.5).clamp(0, 1).float() * 255).round().byte()
    return levels.movedim(0, -1).contiguous().cpu().numpy()
