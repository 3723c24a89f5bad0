"""Krea 2's tiny checkpoints: the base model and Turbo, each under the plain index and under a modular one."""

from functools import partial

import diffusers as df
import transformers as tf

from tests.support.families import Family
from tests.support.published import made, published
from tests.support.text_encoders import WIDTH, Parts, qwen3_vl, qwen_tokenizer
from tests.support.tiny_pipelines import CAUSAL_BLOCKS, HEADS, ROPE

_SIZES = dict(HEADS, num_key_value_heads=2, num_layers=2, intermediate_size=128, axes_dims_rope=ROPE)
_TEXT_SIZES = dict(
    text_hidden_dim=WIDTH, text_num_attention_heads=4, text_num_key_value_heads=4, text_intermediate_size=2 * WIDTH
)


def krea2(**index) -> Parts:
    """Its text encoder has the released depth, since the modular pipelines read fixed layers."""
    return dict(
        tokenizer=qwen_tokenizer(),
        text_encoder=qwen3_vl(tf.Qwen3VLModel, layers=36),
        transformer=made(df.Krea2Transformer2DModel, published("Krea-2-Raw/transformer", **_SIZES, **_TEXT_SIZES)),
        vae=made(df.AutoencoderKLQwenImage, published("Qwen-Image/vae", **CAUSAL_BLOCKS)),
        scheduler=made(df.FlowMatchEulerDiscreteScheduler, published("Krea-2-Raw/scheduler")),
        **index,
    )


def _call_modular(pipe, pictures, guidance_scale=4.5, **settings):
    pipe.update_components(guider=df.ClassifierFreeGuidance(guidance_scale, use_original_formulation=True))
    return [pipe(**settings, output="images")]


def _call_modular_turbo(pipe, pictures, **settings):
    return [pipe(**settings, output="images")]


_SMALL = dict(num_inference_steps=4, height=96, width=128, max_sequence_length=96)
_GUIDED = dict(_SMALL, negative_prompt="blurry, low quality", guidance_scale=3.0)

MATRIX = {"krea2": Family("Krea2Pipeline", krea2, _GUIDED)}
VARIANTS = {
    "krea2-turbo": Family("Krea2Pipeline", partial(krea2, is_distilled=True), dict(_SMALL, guidance_scale=0.0)),
    "krea2-modular": Family("Krea2ModularPipeline", krea2, _GUIDED),
}
RELEASED = {
    "krea2": (
        dict(
            transformer=published("Krea-2-Raw/transformer"),
            text_encoder=published("Qwen3-VL-4B/text_encoder"),
            vae=published("Qwen-Image/vae"),
        ),
        dict(height=1024, width=1024),
    )
}
STOCK_CALLS = {"Krea2ModularPipeline": _call_modular, "Krea2TurboModularPipeline": _call_modular_turbo}
