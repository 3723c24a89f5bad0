"""A stock pipeline with the weights that `--diffusion-load-format dummy` draws, so that pictures can be compared."""

import time
from collections.abc import Collection
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from accelerate import init_empty_weights

from benchmarks.gpu_report.timing import Answer
from impasto.catalog.checkpoint import INDEX, Checkpoint
from impasto.weights.reader import attach, fill
from impasto.worker.device import peak_memory_mb
from impasto.worker.stock_components import class_of
from impasto.worker.stock_pipelines import blocks_for, modular_pipeline
from tests.support.stock import STOCK_CALLS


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
    if isinstance(inner, transformers.Qwen3VLModel):
        read = inner
    for part in (model, read) if isinstance(model, transformers.PreTrainedModel) else (model,):
        attach(part, None, lambda name: torch.float32 if exact & set(name.split(".")) else dtype)
    if (head := getattr(model, "lm_head", None)) is not None:
        head.weight = torch.nn.Parameter(torch.empty(0))  # its result is never read, and drawing it takes gigabytes
    fill(model, device)
    if head is not None:
        head.weight = model.get_input_embeddings().weight
    return model.eval()


def random_pipeline(folder: Path, dtype: torch.dtype, device: torch.device, left_out: Collection[str] = ()) -> Any:
    checkpoint = Checkpoint(folder, None)
    index = checkpoint.read(INDEX)
    parts = {}
    for name, entry in index.items():
        if entry == [None, None] or name in left_out:
            parts[name] = None
        elif name == "text_encoder_select_layers":
            parts[name] = entry
        elif isinstance(entry, list):
            kind = class_of(checkpoint, name)
            if issubclass(kind, torch.nn.Module):
                own = torch.float32 if kind is diffusers.AutoencoderKLWan else dtype  # as Wan's model cards load it
                parts[name] = _model(kind, folder / name, own, device)
            else:
                parts[name] = kind.from_pretrained(folder / name)
    if checkpoint.is_modular:
        pipeline = modular_pipeline(checkpoint, blocks_for(checkpoint), parts, dtype)
    else:
        pipeline = getattr(diffusers, index["_class_name"])(**parts)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


class RandomStock:
    """That pipeline as a contender: in bfloat16 on the first GPU, or else in float32 on the CPU."""

    def __init__(self, folder: Path, left_out: Collection[str] = ()) -> None:
        self.device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
        dtype = torch.float32 if self.device.type == "cpu" else torch.bfloat16
        self._pipeline = random_pipeline(folder, dtype, self.device, left_out)

    def read_last_text_layer(self) -> None:
        """For a shallow MiniMax-H3, which lacks the layer 50 that stock reads. Impasto reads the last too."""
        encoder = self._pipeline.text_encoder
        type(self._pipeline).text_encoder_layer = encoder.config.text_config.num_hidden_layers
        encoder.config.text_config.num_hidden_layers += 1
        encoder.model.language_model.norm = torch.nn.Identity()

    def compile(self) -> None:
        """Compiles the blocks at their next call, with a graph for each size: their best case."""
        self._pipeline.transformer.compile_repeated_blocks(dynamic=False)

    def generate(self, prompt: str, seed: int, **body: Any) -> Answer:
        if self.device.type != "cpu":
            torch.accelerator.reset_peak_memory_stats()
        started = time.perf_counter()
        generator = torch.Generator().manual_seed(seed)
        arguments = dict(body, prompt=prompt, generator=generator, output_type="pt")
        if call := STOCK_CALLS.get(type(self._pipeline).__name__):
            picture = arguments.pop("image", None)
            made = call(self._pipeline, pictures=[picture] if picture else [], **arguments)[0][0]
        else:
            made = self._pipeline(**arguments)[0][0]
        pixels = (made.float() * 255).round().byte().movedim(-3, -1).cpu().numpy()  # which waits for the device
        return Answer(time.perf_counter() - started, pixels, peak_memory_mb(self.device) / 2**10)
