"""Qwen-Image 2.1: the base model and Turbo, each under the plain pipeline's index and under its modular one's."""

from functools import partial

import diffusers as df
import transformers as tf

from tests.support.families import Family
from tests.support.published import made, published
from tests.support.text_encoders import WIDTH, Parts, qwen3_vl, qwen3_vl_processor
from tests.support.tiny_pipelines import HEADS, ROPE

MODEL = "Qwen-Image-2.1"
TURBO_SIGMAS = [1.0, 0.978453, 0.95418, 0.926626, 0.89508, 0.845148, 0.704534, 0.414568]


def parts(turbo: bool = False) -> Parts:
    sizes = dict(HEADS, num_layers=2, axes_dims_rope=ROPE, context_in_dim=WIDTH)
    levels = dict(base_dim=4, decoder_base_dim=8, dim_mult=[1, 1, 2, 4, 4])
    unshifted = dict(use_dynamic_shifting=False, shift_terminal=None) if turbo else {}
    return dict(
        text_encoder=qwen3_vl(tf.Qwen3VLForConditionalGeneration, model=MODEL),
        processor=qwen3_vl_processor(),
        transformer=made(df.QwenImage21Transformer2DModel, published(f"{MODEL}/transformer", **sizes)),
        vae=made(df.AutoencoderKLQwenImage21, published(f"{MODEL}/vae", **levels)),
        scheduler=made(df.FlowMatchEulerDiscreteScheduler, published(f"{MODEL}/scheduler", **unshifted)),
        **(dict(sample_sigmas=TURBO_SIGMAS) if turbo else {}),
    )


def _call_modular(pipe, pictures, output_type, true_cfg_scale=1.0, **arguments):
    arguments |= dict(image=list(pictures)) if pictures else {}
    if "guider" in pipe.components:
        pipe.update_components(guider=df.ClassifierFreeGuidance(guidance_scale=true_cfg_scale))
    elif true_cfg_scale > 1:  # Turbo's blocks cannot guide, and the plain pipeline can with the same weights
        networks = {name: part for name, part in pipe.components.items() if name != "image_processor"}
        plain = df.QwenImage21Pipeline(**networks, sample_sigmas=pipe.config.sample_sigmas)
        return plain(**arguments, true_cfg_scale=true_cfg_scale, output_type=output_type)
    state = pipe(**arguments, output_type="np")
    return (state.get("latents").flatten(2).transpose(1, 2) if output_type == "latent" else state.get("images"),)


_SIZE: Parts = dict(height=96, width=128, output_resolution=64)
_GUIDED: Parts = dict(_SIZE, num_inference_steps=4, negative_prompt="blurry, low quality", true_cfg_scale=4.0)
_family = partial(Family, pictures=2, token_side=32)

MATRIX = {"qwen21": _family("QwenImage21Pipeline", parts, _GUIDED)}
VARIANTS = {
    "qwen21-turbo": _family("QwenImage21Pipeline", partial(parts, turbo=True), _SIZE),
    "qwen21-modular": _family("QwenImage21ModularPipeline", parts, _GUIDED),
    "qwen21-turbo-modular": _family("QwenImage21TurboModularPipeline", partial(parts, turbo=True), _SIZE),
}
RELEASED = {
    "qwen21": (
        {component: published(f"{MODEL}/{component}") for component in ("transformer", "text_encoder", "vae")},
        dict(height=2048, width=2048),
    )
}
STOCK_CALLS = dict.fromkeys(["QwenImage21ModularPipeline", "QwenImage21TurboModularPipeline"], _call_modular)
