"""What the planner knows of a model, and of the request that it plans for."""

import json
import pickle
import subprocess
import sys
from dataclasses import dataclass, field
from typing import Any, Self

from impasto.catalog.model import Model
from impasto.catalog.settings import Extent, Phase
from impasto.config.engine import EngineConfig
from impasto.costs.census import Census
from impasto.costs.vae import VaeMemory
from impasto.engine.intake import Intake
from impasto.errors import CheckpointError
from impasto.samples import sample_job

_PROMPT = "a prompt " * 25  # of a typical length: about 64 tokens, in the families that do not pad it


def take_census(model: Model, dtype: str) -> Census:
    """The model's exact counts. Another process takes them, since this one must not import torch."""
    command = [sys.executable, "-P", "-m", "impasto.worker.census"]
    result = subprocess.run(command, input=pickle.dumps((model, dtype)), capture_output=True)
    if result.returncode:
        reason = result.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise CheckpointError(f"cannot build {model.family.name} from its configs: {reason}")
    return Census(**json.loads(result.stdout.splitlines()[-1]))


@dataclass(frozen=True)
class Workload:
    """The request that a plan is made for."""

    width: int
    height: int
    frames: int
    steps: int
    branches: int
    tokens: int  # of one branch, with any input picture
    text_tokens: int  # that join those in the blocks, which a cross-attention's do not
    vae: VaeMemory = field(default_factory=VaeMemory)
    phases: tuple[Phase, ...] = ()  # where its steps differ in size. `branches` and `tokens` are then the largest's

    @classmethod
    def of(cls, model: Model, config: EngineConfig, asked: dict[str, Any]) -> Self:
        """As the server would read this request, with the fewest inputs that the model takes."""
        defaults = Intake(model, config).defaults
        settings = sample_job("plan", model, defaults, _PROMPT, asked, config.max_generated_image_size).settings
        return cls(
            settings.width,
            settings.height,
            settings.num_frames,
            settings.expected_steps,
            settings.rows,
            tokens=settings.picture_tokens(model.token_side) // settings.rows,
            text_tokens=settings.text_tokens if settings.text_in_sequence else 0,
            vae=VaeMemory.of(model),
            phases=settings.phases(model.token_side),
        )

    @property
    def extent(self) -> Extent:
        return Extent(self.width * self.height, self.frames)

    def describe(self) -> str:
        frames = f", {self.frames} frames" if self.frames > 1 else ""
        branches = f"{self.branches} guidance branches" if self.branches > 1 else "no guidance branch"
        if self.phases:
            steps = " and then ".join(f"{phase.steps} steps of {phase.tokens:,} tokens" for phase in self.phases)
            return f"{self.width}x{self.height}{frames}, {steps}"
        return f"{self.width}x{self.height}{frames}, {self.steps} steps, {branches}"
