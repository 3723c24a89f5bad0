"""What `generate` returns."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from PIL import Image

from impasto.request import Result


@dataclass
class OmniRequestOutput:
    request_id: str
    prompt: Any
    images: list[Any]
    seeds: list[int | None]  # one for each output; None where the caller gave a generator or latents
    replica_id: int
    stage_durations: dict[str, float]  # seconds
    peak_memory_mb: float
    latents: Any = None
    final_output_type: str = "image"

    # Constant here, and kept for scripts that read them.
    finished: bool = True
    stage_id: int = 0
    error: None = None
    is_diffusion_output: bool = True
    is_pipeline_output: bool = False
    metrics: dict[str, Any] = field(default_factory=dict)
    multimodal_output: dict[str, Any] = field(default_factory=dict)
    custom_output: dict[str, Any] = field(default_factory=dict)

    set_aside: tuple[str, ...] = ()  # the names of settings that were not applied

    @property
    def num_images(self) -> int:
        return len(self.images)

    # Scripts from before vLLM-Omni 0.30 reach the same fields through `request_output` or `request_output[0]`.
    @property
    def request_output(self) -> Self:
        return self

    def __iter__(self) -> Iterator[Self]:
        yield self

    def __len__(self) -> int:
        return 1

    def __getitem__(self, key: int | str) -> Any:
        return self.to_dict()[key] if isinstance(key, str) else [_OutputAndDict(self)][key]

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {"num_images": self.num_images}


class _OutputAndDict(dict[str, Any], OmniRequestOutput):  # type: ignore[misc]
    """An output as `request_output[0]` gives it. The oldest scripts check that it is a dict, and later ones that it is
    an output."""

    def __init__(self, output: OmniRequestOutput) -> None:
        super().__init__(output.to_dict())
        self.__dict__ = vars(output)


def extract_images_from_outputs(outputs: Iterable[OmniRequestOutput]) -> list[Any]:
    """Every picture of every output in one list, with a layered picture's layers in turn."""
    entries = (entry for output in outputs for entry in output.images)
    return [picture for entry in entries for picture in (entry if isinstance(entry, list) else [entry])]


def build_output(request_id: str, prompt: Any, result: Result, output_type: str | None) -> OmniRequestOutput:
    arrays = [each.data for each in result.outputs]
    seeds = [each.seed for each in result.outputs]
    output = OmniRequestOutput(
        request_id, prompt, [], seeds, result.replica, result.stage_durations, result.peak_memory_mb
    )
    output.set_aside = result.set_aside
    if output_type == "latent":
        output.latents = _tensor(np.concatenate(arrays))
        output.final_output_type = "latents"
    elif fps := result.outputs[0].fps:
        # As in diffusers: all clips in one array, or for "pil" a list of frames for each.
        as_frames = [[Image.fromarray(frame) for frame in clip] for clip in arrays] if output_type == "pil" else None
        output.images = as_frames or [_convert(np.stack(arrays), output_type or "np")]
        output.final_output_type = "video"
        output.multimodal_output = {"fps": fps}
        if sounds := [each.sound for each in result.outputs if each.sound]:
            audio = np.stack([sound.samples for sound in sounds])
            output.multimodal_output |= {"audio": audio, "audio_sample_rate": sounds[0].rate}
    else:
        layers = [[_convert(pixels, output_type or "pil") for pixels in each.stills] for each in result.outputs]
        output.images = layers if arrays[0].ndim == 4 else [picture for (picture,) in layers]
    if revised := result.outputs[0].revised_prompt:
        output.custom_output = {"revised_prompt": revised}
    for each in result.outputs:
        for name, value in each.extras.items():
            output.custom_output.setdefault(name, []).append(value)
    return output


def _convert(pixels: np.ndarray, output_type: str) -> Any:
    if output_type == "pil":
        return Image.fromarray(pixels)
    scaled = pixels.astype(np.float32) / 255
    return scaled if output_type == "np" else _tensor(np.moveaxis(scaled, -1, -3))


def _tensor(array: np.ndarray) -> Any:
    import torch  # only a caller who asks for tensors pays for this

    return torch.from_numpy(array)
