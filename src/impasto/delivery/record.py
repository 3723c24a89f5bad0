"""The record of how a file was made, as it is embedded: versioned JSON."""

import json
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

VERSION = 1  # raised when an earlier reader would make another picture of a record

# The engine's settings that change the picture. No other is written, and no other is taken from a file.
PLAIN_SETTINGS = (
    *("revision", "model_card", "model_class_name", "dtype", "diffusion_load_format", "diffusion_attention_backend"),
    *("quantization", "cache_backend", "cache_config", "lora_backend", "vae_use_tiling"),
)
WEIGHT_SETTINGS = ("transformer_weights_path", "controlnet", "component_paths", "component_weights_paths")
InputFlag = Literal["image", "mask", "control-image", "audio", "video", "mask-video"]
NOT_AMONG_SETTINGS = ("priority", "slo_ms", "lora", "prompt")  # the last two have places of their own


class _Part(BaseModel):
    model_config = ConfigDict(frozen=True, strict=True, allow_inf_nan=False)


class Adapter(_Part):
    """A LoRA."""

    name: str
    scale: float
    path: str | None = None
    fingerprint: str | None = None  # of its files' sizes and last weights


class Record(_Part):
    """All that it takes to make one output again, but for the weights and the inputs themselves."""

    impasto: int  # the format's version
    release: str  # of Impasto
    model: str
    has_paths: bool  # if not, the model, the weights and the adapters are only named
    prompt: str
    seed: int | None
    generator_device: str
    settings: Annotated[dict[str, Any], Field(max_length=256)]  # as they were resolved
    asked: dict[str, Any]  # as the request gave them; some mean another thing when they are spelled out
    engine: dict[str, Any]  # of PLAIN_SETTINGS
    weights: dict[str, str | dict[str, str]]  # of WEIGHT_SETTINGS
    merged_adapters: list[Adapter]
    adapters: list[Adapter]
    inputs: dict[InputFlag, list[str]]  # checksums, by the flag that gives them

    def as_note(self) -> str:
        """JSON in printable ASCII, which every format holds as it is."""
        return json.dumps(self.model_dump(), default=str)
