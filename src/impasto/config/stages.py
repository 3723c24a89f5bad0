"""The three stages of a model, and the workers that serve them.

In a stage file, vLLM-Omni's "stage" is a whole pipeline. Here it is one of a diffusion model's three parts.
"""

from dataclasses import dataclass
from enum import StrEnum


class Stage(StrEnum):
    ENCODE = "encode"  # text encoders, the VAE's encoder and prompt rewriting
    DENOISE = "denoise"  # the transformer, guidance and the sampler
    DECODE = "decode"  # the VAE's decoder and a vocoder


@dataclass(frozen=True)
class GroupSpec:
    """A group of workers that starts and stops as one: a denoising replica, or one worker of a pool."""

    name: str  # for messages, such as "replica 0" or "the encoder of device 7"
    stages: frozenset[Stage]
    devices: tuple[int, ...]  # one for each rank

    @property
    def is_replica(self) -> bool:
        return Stage.DENOISE in self.stages

    @property
    def title(self) -> str:
        """Its name at the start of a sentence."""
        return self.name[0].upper() + self.name[1:]

    def worker_name(self, rank: int) -> str:
        """One of its workers, for messages."""
        return f"the worker for rank {rank} of {self.name}" if self.is_replica else self.name
