"""A stock pipeline with the weights that `--diffusion-load-format dummy` draws, so that pictures can be compared."""

import time
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from accelerate import init_empty_weights

from benchmarks.gpu_report.timing import Answer
from impasto.weights.reader import attach, fill
from impasto.worker.device import peak_memory_mb


def _model(kind: Any, folder: Path, dtype: torch.dtype, device: torch.device) -> torch.nn.Module:
    with init_empty_weights(include_buffers=False):
        if issubclass(kind, diffusers.ModelMixin):
            model = kind.from_config(kind.load_config(folder))
        else:
            model = kind(transformers.AutoConfig.from_pretrained(folder))
    exact = set(model._keep_in_fp32_modules or ()) if isinstance(model, diffusers.ModelMixin) else set()
    # The keys are relative to the part of a text encoder that Impasto loads.
    inner = getattr(model, "model", model)
    read = inner.encoder if hasattr(inner, "shared") else getattr(inner, "language_model", inner)
    if isinstance(model, transformers.Qwen2_5_VLForConditionalGeneration):
        read = model
    for part in (model, read) if isinstance(model, transformers.PreTrainedModel) else (model,):
        attach(part, None, lambda name: torch.float32 if exact & set(name.split(".")) else dtype)
    fill(model, device)
    return model.eval()


def random_pipeline(folder: Path, dtype: torch.dtype, device: torch.device) -> Any:
    index, parts = diffusers.DiffusionPipeline.load_config(folder), {}
    for name, entry in index.items():
        if entry == [None, None]:
            parts[name] = None
        elif isinstance(entry, list):
            kind = getattr(transformers if entry[0] == "transformers" else diffusers, entry[1])
            if issubclass(kind, torch.nn.Module):
                own = torch.float32 if kind is diffusers.AutoencoderKLWan else dtype  # as Wan's model cards load it
                parts[name] = _model(kind, folder / name, own, device)
            else:
                parts[name] = kind.from_pretrained(folder / name)
    pipeline = getattr(diffusers, index["_class_name"])(**parts)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


class RandomStock:
    """That pipeline as a contender: in bfloat16 on the first GPU, or else in float32 on the CPU."""

    def __init__(self, folder: Path) -> None:
        self.device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
        dtype = torch.float32 if self.device.type == "cpu" else torch.bfloat16
        self._pipeline = random_pipeline(folder, dtype, self.device)

    def compile(self) -> None:
        """Compiles the blocks at their next call, with a graph for each size: their best case."""
        self._pipeline.transformer.compile_repeated_blocks(dynamic=False)

    def generate(self, prompt: str, seed: int, **body: Any) -> Answer:
        if self.device.type != "cpu":
            torch.accelerator.reset_peak_memory_stats()
        started = time.perf_counter()
        generator = torch.Generator().manual_seed(seed)
        made = self._pipeline(prompt=prompt, generator=generator, output_type="pt", **body)[0][0]
        pixels = (made.float() * 255).round().byte().movedim(-3, -1).cpu().numpy()  # which waits for the device
        return Answer(time.perf_counter() - started, pixels, peak_memory_mb(self.device) / 2**10)
