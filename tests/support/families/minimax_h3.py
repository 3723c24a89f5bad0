"""MiniMax-H3's tiny checkpoint, and how its stock pipeline is called."""

from typing import Any, NamedTuple
from unittest.mock import patch

import diffusers as df
import transformers as tf

from tests.support.families import Family
from tests.support.published import made, published
from tests.support.text_encoders import WIDTH, Parts, qwen3_vl, qwen3_vl_processor, qwen_tokenizer

MODEL = "MiniMax-H3"
_TRANSFORMER: Parts = dict(
    num_attention_heads=4, attention_head_dim=16, hidden_size=128, num_layers=2, num_refiner_layers=1, ffn_dim=160
) | dict(text_dim=WIDTH, freq_dim=32, time_embed_hidden_dim=40, time_embed_dim=32, rope_freq_dim=2)
_VAE: Parts = dict(block_out_channels=[4, 4, 4, 4, 8, 8], layers_per_block=1, norm_num_groups=2) | dict(
    decoder_num_layers=1, decoder_num_attention_heads=2, decoder_attention_head_dim=16
)
_SOUND_VAE: Parts = dict(encoder_dim=2, latent_dim=64, num_attention_heads=2, decoder_dim=128) | dict(
    resblock_kernel_sizes=[3], resblock_dilation_sizes=[[1]]
)


def _tiny(component: str, **sizes: Any) -> Any:
    config = published(f"{MODEL}/{component}", **sizes)
    return made(getattr(df, config["_class_name"]), config)


def _parts() -> Parts:
    return dict(
        text_encoder=qwen3_vl(tf.Qwen3VLForConditionalGeneration, layers=51, model=MODEL),
        tokenizer=qwen_tokenizer(),
        processor=qwen3_vl_processor(),
        transformer=_tiny("transformer", **_TRANSFORMER),
        transformer_ref=_tiny("transformer_ref", **_TRANSFORMER),
        vae=_tiny("vae", **_VAE),
        audio_vae=_tiny("audio_vae", **_SOUND_VAE),
        scheduler=_tiny("scheduler"),
        audio_scheduler=_tiny("audio_scheduler"),
        canvas_short_edge=64,
        canvas_max_pixels=64 * 96,
        reference_image_short_edge=96,
    )


class Made(NamedTuple):
    videos: Any
    audio: Any


def _call(pipe, pictures=(), count_final_level=True, negative_prompt=None, **settings):
    """Stock refuses clips under 5 s, and the tests' are shorter. Its steps always count the final noise level."""
    settings |= dict(zip(("image", "last_image"), pictures, strict=False))
    settings["num_frames"] = max(22, settings.get("num_frames", 124))
    settings["num_inference_steps"] += 0 if count_final_level else 1
    with patch.object(type(pipe), "min_duration", 0.0):
        if settings.get("output_type") == "latent":  # which stock's decoder refuses
            return Made(pipe(**settings | dict(output_type="np"), output="latents"), None)
        return Made(**pipe(**settings, output=["videos", "audio"]))


_REQUEST: Parts = dict(height=64, width=96, num_frames=22, num_inference_steps=4, count_final_level=False)
MATRIX = {"minimax-h3": Family("MiniMaxH3ModularPipeline", _parts, _REQUEST, pictures=2, token_side=32)}
STOCK_CALLS = {"MiniMaxH3ModularPipeline": _call}
_COMPONENTS = ("transformer", "transformer_ref", "text_encoder", "vae", "audio_vae")
RELEASED = {
    "minimax-h3": (
        {component: published(f"{MODEL}/{component}") for component in _COMPONENTS},
        dict(height=768, width=1344, num_frames=22),
    )
}
