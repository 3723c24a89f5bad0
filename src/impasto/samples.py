"""Makes up a job, for the warm-up and for the planner."""

from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image

from impasto.catalog.checkpoint import CONTROLNET
from impasto.catalog.model import Model
from impasto.catalog.resolve import resolve_settings
from impasto.catalog.settings import Settings
from impasto.messages import Job
from impasto.request import VOICE_RATE, Noise, Request, Sound


def sample_job(
    job_id: str, model: Model, defaults: Settings, prompt: str, asked: dict[str, Any], max_pixels: int | None = None
) -> Job:
    """The job of a request that has these settings, and the fewest pictures and voices that the model takes.

    Where the model has a ControlNet, the job uses it.
    """
    picture = Image.new("RGB", (defaults.width, defaults.height), "grey")
    silence = Sound(np.zeros((1, 2 * VOICE_RATE), np.float32), VOICE_RATE)
    pictures = [picture] * defaults.sample_picture_count(model.checkpoint)
    voices = [silence] * defaults.voice_counts[0]
    request = Request(prompt, asked, pictures=pictures, voices=voices)
    if model.has_controlnet and (spec := model.family.controlnet):
        needed = spec.sample_settings(model.checkpoint.config(CONTROLNET))
        request = replace(request, settings=needed | asked, control=picture)
    settings = resolve_settings(model, defaults, request, max_pixels=max_pixels)
    return Job(job_id, settings, Noise(seed=0), settings.tokens(model.token_side), rows=settings.rows)
