"""Wan VACE. No copy of its transformer's config is at hand, so it is Wan's with the keys of diffusers' converter."""

from functools import partial

import diffusers as df
import numpy as np
from PIL import Image

from tests.support import tiny_pipelines as tiny
from tests.support.families import Family
from tests.support.published import WAN_I2V, made, published
from tests.support.text_encoders import WIDTH


def _config(**sizes):
    own = dict(_class_name="WanVACETransformer3DModel", vace_in_channels=96)
    return published("Wan2.1-T2V-14B-Diffusers/transformer", **own, **sizes)


def vace(two_stage=False):
    """The block in the middle gets no hint."""
    config = _config(**tiny.HEADS, num_layers=3, vace_layers=[0, 2], text_dim=WIDTH, ffn_dim=128)
    names = ["transformer", "transformer_2"] if two_stage else ["transformer"]
    scheduler = made(df.UniPCMultistepScheduler, published("Wan2.1-VACE-14B-diffusers/scheduler"))
    transformers = {name: made(df.WanVACETransformer3DModel, config) for name in names}
    return tiny.wan(two_stage=two_stage) | transformers | dict(scheduler=scheduler)


def _as_pictures(clip):
    return [Image.fromarray(frame) if isinstance(frame, np.ndarray) else frame for frame in clip]


def _call(pipe, pictures, video=None, mask=None, **settings):
    clips = {name: _as_pictures(clip) for name, clip in dict(video=video, mask=mask).items() if clip is not None}
    return pipe(reference_images=list(pictures) or None, **clips, **settings)


_REQUEST = dict(
    num_inference_steps=4, height=64, width=96, num_frames=9, negative_prompt="blurry, low quality", guidance_scale=4.0
)
MATRIX = {"wan-vace": Family("WanVACEPipeline", vace, _REQUEST | dict(conditioning_scale=[0.8, 1.3]), 2)}
VARIANTS = {
    "wan22-vace": Family("WanVACEPipeline", partial(vace, two_stage=True), _REQUEST | dict(guidance_scale_2=3.0), 2)
}
RELEASED = {
    "wan-vace": (
        dict(
            transformer=_config(vace_layers=list(range(0, 40, 5))),
            text_encoder=published(f"{WAN_I2V}/text_encoder"),
            vae=published("Wan2.2-I2V-A14B-Diffusers/vae"),
        ),
        dict(height=480, width=832, num_frames=5),
    )
}
STOCK_CALLS = {"WanVACEPipeline": _call}
