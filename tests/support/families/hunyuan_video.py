"""HunyuanVideo 1.5's tiny checkpoints, and how its stock pipelines are told our settings."""

import inspect
from contextlib import ExitStack
from functools import partial
from unittest.mock import patch

import diffusers as df
import transformers as tf

from tests.support.families import Family
from tests.support.published import made, published
from tests.support.text_encoders import VOCAB, WIDTH, Parts, decoder_sizes, qwen_tokenizer
from tests.support.tiny_pipelines import HEADS, ROPE

T2V = "HunyuanVideo-1.5-Diffusers-720p_t2v"
I2V = "HunyuanVideo-1.5-Diffusers-720p_i2v"
TEXT_PIPELINE = "HunyuanVideo15Pipeline"
PICTURE_PIPELINE = "HunyuanVideo15ImageToVideoPipeline"
MODULAR_PIPELINE = "HunyuanVideo15ModularPipeline"

# The checkpoint keeps the language model of Qwen2.5-VL-7B, which Qwen-Image has too.
_LANGUAGE_MODEL = published("Qwen-Image/text_encoder")["text_config"] | dict(
    architectures=["Qwen2_5_VLTextModel"], transformers_version="4.57.1"
)
# The pipelines drop 108 tokens. With these as one each, that cut lands near the template's end.
_TEMPLATE_WORDS = (
    "helpful assistant video following aspects main content theme Actions events behaviors temporal physical movement"
    " changes environment light style atmosphere camera angles transitions used The"
)


def _text_encoders() -> Parts:
    tokenizer = qwen_tokenizer()
    tokenizer.add_tokens([" " * 9, *(f" {word}" for word in _TEMPLATE_WORDS.split())])
    sizes = decoder_sizes(4) | dict(layer_types=["full_attention"] * 4, bos_token_id=None, eos_token_id=None)
    rope = dict(rope_scaling=_LANGUAGE_MODEL["rope_scaling"] | dict(mrope_section=[2, 1, 1]))
    byt5 = published(f"{T2V}/text_encoder_2", vocab_size=VOCAB, d_model=24, d_kv=8, d_ff=64, num_layers=2, num_heads=4)
    return dict(
        tokenizer=tokenizer,
        text_encoder=made(tf.Qwen2_5_VLTextModel, _LANGUAGE_MODEL | sizes | rope),
        tokenizer_2=tf.ByT5Tokenizer(),
        text_encoder_2=made(tf.T5EncoderModel, byt5),
    )


def _siglip() -> Parts:
    sizes = dict(hidden_size=40, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4, image_size=56)
    processor = published(f"{I2V}/feature_extractor", size=dict(height=56, width=56))
    return dict(
        image_encoder=made(tf.SiglipVisionModel, published(f"{I2V}/image_encoder", **sizes)),
        feature_extractor=tf.SiglipImageProcessor.from_dict(processor),
    )


def parts(*, sees: bool = False, scale: float | None = 6.0, **config) -> Parts:
    """The scheduler's shift and the guider's scale are those of diffusers' script that converts the released models."""
    sizes = dict(HEADS, num_layers=2, rope_axes_dim=list(ROPE), target_size=80)
    sizes |= dict(text_embed_dim=WIDTH, text_embed_2_dim=24, image_embed_dim=40) | config
    transformer = published(f"{I2V if sees else T2V}/transformer", **sizes)
    vae = published(f"{T2V}/vae", block_out_channels=[8, 8, 16, 32, 64], layers_per_block=1)
    return dict(
        **_text_encoders(),
        **(_siglip() if sees else {}),
        **({} if scale is None else dict(guider=df.ClassifierFreeGuidance(guidance_scale=scale))),
        transformer=made(df.HunyuanVideo15Transformer3DModel, transformer),
        vae=made(df.AutoencoderKLHunyuanVideo15, vae),
        scheduler=df.FlowMatchEulerDiscreteScheduler(shift=7.0 if sees else 9.0),
    )


_UNGUIDED: Parts = dict(num_inference_steps=4, height=48, width=80, num_frames=9)
_GUIDED: Parts = dict(_UNGUIDED, negative_prompt='blurry, "low quality"', guidance_scale=2.5)

MATRIX = {
    "hvideo": Family(TEXT_PIPELINE, parts, _GUIDED),
    "hvideo-i2v": Family(PICTURE_PIPELINE, partial(parts, sees=True), _GUIDED, 1),
}
VARIANTS = {
    "hvideo-meanflow": Family(PICTURE_PIPELINE, partial(parts, sees=True, scale=1.0, use_meanflow=True), _UNGUIDED, 1),
    "hvideo-modular": Family(MODULAR_PIPELINE, partial(parts, sees=True, scale=None), _GUIDED, 1),
}

_SHARED = {name: published(f"{T2V}/{name}") for name in ("vae", "text_encoder_2")} | dict(text_encoder=_LANGUAGE_MODEL)
_CLIP = dict(height=720, width=1280, num_frames=121)
RELEASED = {
    "hvideo": (_SHARED | dict(transformer=published(f"{T2V}/transformer")), _CLIP),
    "hvideo-i2v": (
        _SHARED | {name: published(f"{I2V}/{name}") for name in ("transformer", "image_encoder", "feature_extractor")},
        _CLIP,
    ),
}


def _call(pipe, pictures, guidance_scale=None, guidance_rescale=None, is_padded=False, **arguments):
    """The guider takes the scales. Unless `is_padded`, less of the masked padding is made, which saves most time."""
    if pictures and type(pipe).__name__ == MODULAR_PIPELINE:  # which overwrites SigLIP's features with zeros
        kind = getattr(df, PICTURE_PIPELINE)
        pipe = kind(**{name: getattr(pipe, name) for name in inspect.signature(kind).parameters})
        pipe.set_progress_bar_config(disable=True)
    scales = dict(guidance_rescale=guidance_rescale)
    if guidance_scale is not None:
        scales["guidance_scale"] = max(guidance_scale, 1.0)
    changes = dict(guider=pipe.guider.new(**{name: value for name, value in scales.items() if value is not None}))
    if pictures:
        (arguments["image"],) = pictures
    if not is_padded:
        changes |= dict(tokenizer_max_length=160, tokenizer_2_max_length=64, vision_num_semantic_tokens=4)
    with ExitStack() as stack:
        stack.enter_context(patch.dict(vars(pipe), changes))  # a modular pipeline's lengths are properties, and stay
        if type(pipe).__name__ == MODULAR_PIPELINE:
            return (pipe(**arguments, output="videos"),)
        if pictures and "height" in arguments:  # which it takes only as the picture's bucket
            size = arguments.pop("height"), arguments.pop("width")
            stack.enter_context(patch.object(pipe.video_processor, "calculate_default_height_width", lambda **_: size))
        return pipe(**arguments)


STOCK_CALLS = dict.fromkeys((TEXT_PIPELINE, PICTURE_PIPELINE, MODULAR_PIPELINE), _call)
