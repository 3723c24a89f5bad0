"""The requests that are timed, and their prompts."""

from dataclasses import dataclass, replace
from typing import Any

Body = dict[str, Any]

# In tokens, before a family's template. They fall on both sides of the multiples of 32 that Z-Image fills up to.
LENGTHS = (16, 45, 9, 77, 30, 110, 61)
USUAL_LENGTH = LENGTHS[0]
# One for each digit. Each is one token to the checkpoints' small Qwen tokenizer, wherever it stands but first.
_WORDS = ("color", "shape", "size", "texture", "quantity", "text", "spatial", "objects", "background", "features")


def prompt_of(length: int, variant: int) -> str:
    """A prompt of so many tokens. Variants have the same length and other words, so that no cache knows them."""
    digits = str(variant).zfill(length - 1)
    return " ".join(["Describe", *(_WORDS[int(digit)] for digit in digits)])


@dataclass(frozen=True)
class Workload:
    """One model's request, and how often it is sent."""

    title: str
    body: Body
    new_lengths: int  # requests that each have a prompt length which the server has not seen
    repeats: int  # requests at the usual length

    @property
    def steps(self) -> int:
        return self.body["num_inference_steps"]

    def describe(self) -> str:
        return f"{self.title}, {self.body['width']}x{self.body['height']}, {self.steps} steps"


_SIZE = dict(height=1024, width=1024)
_TRUE_CFG = dict(negative_prompt=" ", true_cfg_scale=4.0)
# By the name of the tests' checkpoint.
WORKLOADS = {
    "z-image": Workload("Z-Image-Turbo", dict(_SIZE, guidance_scale=0.0, num_inference_steps=9), 7, 3),
    "flux1": Workload("FLUX.1-dev", dict(_SIZE, guidance_scale=3.5, num_inference_steps=28), 5, 2),
    "qwen-image": Workload("Qwen-Image", dict(_SIZE, **_TRUE_CFG, num_inference_steps=50), 3, 1),
}


def workload_of(family: str, is_rehearsal: bool) -> Workload:
    full = WORKLOADS[family]
    if not is_rehearsal:
        return full
    small = full.body | dict(height=128, width=128, num_inference_steps=8)
    return replace(full, title=f"A tiny {full.title}", body=small)
