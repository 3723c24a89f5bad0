"""What the planner knows of a model, and of the request that it plans for."""

import json
import pickle
import subprocess
import sys
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from PIL import Image

from impasto.catalog.model import Model
from impasto.config.engine import EngineConfig
from impasto.engine.intake import Intake
from impasto.errors import CheckpointError
from impasto.request import VOICE_RATE, Request, Sound

_PROMPT_TOKENS = 64  # a typical prompt, in the families that do not pad it
_UNPADDED = ("qwen", "z_image", "omnigen2", "hunyuan")


@dataclass(frozen=True)
class Census:
    item_bytes: int
    heads: int
    width: int
    blocks: int
    attentions: int  # self-attentions in one forward
    sums: int  # all-reduces of the picture's tokens in one forward, under tensor parallelism
    tensor_collectives: int  # those, and the small ones
    active_weights: int  # that one token is multiplied by
    context_weights: int  # that make the keys of a cross-attention; zero where the text joins the picture's tokens
    expert_choices: int
    denoisers: int  # of which a step runs one
    denoiser_bytes: int
    denoiser_unsplit_bytes: int  # the part that every tensor rank holds whole
    expert_bytes: int  # also a part of the denoiser
    block_bytes: int  # of the largest
    text_bytes: int  # all that is neither denoiser nor VAE
    text_unsplit_bytes: int
    vae_bytes: int
    vae_weights: int

    @classmethod
    def of(cls, model: Model, dtype: str) -> Self:
        """Counted in another process, since this one must not import torch."""
        command = [sys.executable, "-P", "-m", "impasto.worker.census"]
        result = subprocess.run(command, input=pickle.dumps((model, dtype)), capture_output=True)
        if result.returncode:
            reason = result.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise CheckpointError(f"cannot build {model.family.name} from its configs: {reason}")
        return cls(**json.loads(result.stdout.splitlines()[-1]))


@dataclass(frozen=True)
class Workload:
    width: int
    height: int
    frames: int
    steps: int
    branches: int
    tokens: int  # of one branch, with any input picture
    text_tokens: int

    @classmethod
    def of(cls, model: Model, config: EngineConfig, asked: dict[str, Any]) -> Self:
        """As the server would read this request, with the fewest inputs that the model takes."""
        kind, intake = model.family.settings, Intake(model, config)
        size = intake.defaults.width, intake.defaults.height
        pictures = [Image.new("RGB", size)] * kind.picture_counts(model.checkpoint)[0]
        voices = [Sound(np.zeros((1, 2 * VOICE_RATE), np.float32), VOICE_RATE)] * kind.voice_counts[0]
        job = intake.jobs("plan", Request("a prompt", asked, pictures=pictures, voices=voices))[0]
        settings = job.settings
        padded = not model.family.implementation.startswith(_UNPADDED)
        return cls(
            settings.width,
            settings.height,
            settings.num_frames,
            settings.num_inference_steps,
            settings.rows,
            tokens=job.tokens // settings.rows,
            text_tokens=getattr(settings, "max_sequence_length", 512) if padded else _PROMPT_TOKENS,
        )

    def describe(self) -> str:
        frames = f", {self.frames} frames" * (self.frames > 1)
        branches = f"{self.branches} guidance branches" if self.branches > 1 else "no guidance branch"
        return f"{self.width}x{self.height}{frames}, {self.steps} steps, {branches}"
