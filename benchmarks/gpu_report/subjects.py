"""Writes the checkpoints that are timed, which hold configs and no weights, and counts their work."""

from pathlib import Path
from types import SimpleNamespace

import diffusers
from accelerate import init_empty_weights

from benchmarks.gpu_report.results import Subject
from benchmarks.gpu_report.roofline import StepWork
from benchmarks.gpu_report.workloads import USUAL_LENGTH, workload_of
from impasto.catalog.model import open_model
from impasto.config.build import build_config
from impasto.costs.census import Census
from impasto.engine.intake import Intake
from impasto.samples import sample_job
from impasto.worker.census import count
from tests.support.checkpoints import build
from tests.support.loras import random_lora, save_lora
from tests.support.released import write_released

_LORA_RANK = 16


def write_subject(family: str, scratch: Path, is_rehearsal: bool, dtype: str) -> Subject:
    folder = build(family, scratch)
    if not is_rehearsal:
        folder = write_released(family, folder, scratch / f"full-{family}", shallow=False)
    config = build_config(model=folder, diffusion_load_format="dummy", model_card="none")
    model = open_model(config)
    census = Census(**count(model, dtype))
    body = workload_of(family, is_rehearsal).body
    prompt = "the " * USUAL_LENGTH  # the settings guess its tokens from its bytes, and the timed words are long
    settings = sample_job("count", model, Intake(model, config).defaults, prompt, body).settings
    tokens = settings.tokens(model.token_side) // settings.rows
    weight_bytes = census.denoiser_bytes + census.text_bytes + census.vae_bytes
    return Subject(folder=folder, work=StepWork.of(census, settings.rows, tokens), weight_bytes=weight_bytes)


def write_lora(folder: Path, path: Path) -> None:
    """A random adapter for the attention and the feed-forward of Z-Image's main blocks, as trainers make them."""
    kind = diffusers.ZImageTransformer2DModel
    with init_empty_weights():
        transformer = kind.from_config(kind.load_config(folder / "transformer"))

    def is_trained(name: str) -> bool:
        return name.startswith("transformer.layers.") and "modulation" not in name

    save_lora(random_lora(SimpleNamespace(transformer=transformer), ranks=(_LORA_RANK,), wanted=is_trained), path)
