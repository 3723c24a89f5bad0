"""Requests that each upstream repository has answered, in float32, on the checkpoints of `native`."""

from contextlib import nullcontext
from functools import cache
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch

from impasto.families.hunyuan import conversation
from tests.support.requests import LONG_PROMPT, sample_picture, sample_voice

FOLDER = Path(__file__).parents[1] / "upstream"
_PICTURES = [
    sample_picture(seed, size) for seed, size in enumerate([(100, 70), (64, 90), (32, 32), (48, 16), (20, 50)])
]
_VOICES = [sample_voice(0, 2.5), sample_voice(1, 1.5)]
_BASE = dict(prompt=LONG_PROMPT, seed=3, num_inference_steps=4)
_OMNIGEN2 = dict(_BASE, negative_prompt="blurry", height=48, width=64)
_HUNYUAN = dict(_BASE, height=48, width=80)
_WRITING = dict(_HUNYUAN, temperature=0, max_new_tokens=12)
_DREAMID = dict(_BASE, height=32, width=64)

# By family and name. Some have their own seed, since with the usual one two experts nearly tie.
CASES = {
    ("omnigen2", "text"): _OMNIGEN2,
    ("omnigen2", "edit"): dict(
        _OMNIGEN2, pictures=_PICTURES[:1], height=None, width=None, max_input_image_side_length=80
    ),
    ("omnigen2", "five"): dict(_OMNIGEN2, pictures=_PICTURES, image_guidance_scale=2.0, cfg_range=(0.2, 0.6)),
    ("omnigen2", "enlarged"): dict(_OMNIGEN2, height=50, width=70, max_pixels=2000, guidance_scale=1.0),
    ("hunyuan", "text"): _HUNYUAN,
    ("hunyuan", "auto"): dict(_BASE, flow_shift=2.0, system_prompt="Be brief."),
    ("hunyuan-instruct", "text"): dict(_HUNYUAN, bot_task="image"),
    ("hunyuan-instruct", "pictures"): dict(
        _HUNYUAN, bot_task="image", pictures=[_PICTURES[2], sample_picture(5, (20, 50))]
    ),
    ("hunyuan-instruct", "think"): dict(_WRITING, bot_task="think", pictures=[sample_picture(6, (60, 20))]),
    ("hunyuan-instruct", "recaption"): dict(_WRITING, bot_task="recaption", seed=5),
    ("hunyuan-instruct", "edit"): dict(_BASE, bot_task="image", pictures=_PICTURES[:1]),
    ("hunyuan-instruct", "three"): dict(_BASE, bot_task="image", height=80, width=44, pictures=_PICTURES[:3]),
    ("hunyuan-instruct", "both"): dict(_BASE, max_new_tokens=40, pictures=_PICTURES[1:2]),
    ("hunyuan-instruct", "dropped"): dict(_HUNYUAN, max_new_tokens=40, drop_think=True, seed=4),
    ("hunyuan-instruct", "cut-off"): dict(_WRITING, use_system_prompt="dynamic", seed=4),
    ("hunyuan-instruct", "dropped-cut-off"): dict(_WRITING, drop_think=True),
    ("hunyuan-instruct", "only-thoughts"): dict(_WRITING, drop_think=True),
    ("dreamid", "one"): dict(_DREAMID, pictures=_PICTURES[:1], voices=_VOICES[:1]),
    ("dreamid", "two"): dict(_DREAMID, pictures=_PICTURES[:2], voices=_VOICES, audio_cfg_scale=2.0, flow_shift=3.0),
}
# A model of random weights never ends a part of its text, so in these cases both sides were made to write this.
_SCRIPT = "why</think>a red cat on a mat, in the sun, by a wall</recaption>"
SCRIPTS = {("hunyuan-instruct", name): _SCRIPT for name in ("both", "dropped", "cut-off", "dropped-cut-off")}


def as_scripted(rank, family, name):
    """Makes the model write the case's script, if it has one."""
    if (family, name) not in SCRIPTS:
        return nullcontext()
    ids = iter(rank.family.denoiser.conversation.tokenizer.encode(SCRIPTS[family, name], add_special_tokens=False))
    return patch.object(conversation, "_sample", lambda *_: torch.tensor(next(ids)))


@cache
def results(family, name):
    with np.load(FOLDER / f"{family}-{name}.npz") as file:
        return dict(file)
