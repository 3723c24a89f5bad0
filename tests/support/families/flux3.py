"""FLUX 3's tiny checkpoints, and how its modular pipelines are called."""

from functools import partial
from unittest.mock import patch

import diffusers as df
import transformers as tf

from tests.support.families import Family
from tests.support.published import made, published
from tests.support.text_encoders import WIDTH, Parts, decoder_sizes, qwen3_vl, qwen3_vl_processor
from tests.support.tiny_pipelines import STREAMS, kl_vae

# As `CHATML`, with a place for each picture.
_SEEING_CHAT = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% for part in m.content %}"
    "{{ '<|vision_start|><|image_pad|><|vision_end|>' if part.type == 'image' else part.text }}"
    "{% endfor %}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
)


def _transformer_config(distilled: bool, **sizes) -> Parts:
    config = published("flux-3-image-klein/transformer", **sizes)
    return config if distilled else {key: value for key, value in config.items() if key != "flow_map"}


def _upsampler() -> Parts:
    """With one layer of each kind. Its released config is not at hand."""
    processor = qwen3_vl_processor()
    processor.chat_template = _SEEING_CHAT
    token_id = processor.tokenizer.convert_tokens_to_ids
    rope = dict(rope_type="default", rope_theta=1e7, partial_rotary_factor=1.0, mrope_section=[2, 1, 1])
    text = dict(decoder_sizes(), layer_types=["linear_attention", "full_attention"], rope_parameters=rope)
    text |= dict(linear_key_head_dim=8, linear_value_head_dim=8, linear_num_key_heads=2, linear_num_value_heads=4)
    text |= dict(vocab_size=len(processor.tokenizer), eos_token_id=token_id("<|im_end|>"))
    vision = dict(depth=1, hidden_size=WIDTH, intermediate_size=WIDTH, num_heads=4, out_hidden_size=WIDTH)
    config = tf.Qwen3_5Config(
        text_config=text,
        vision_config=dict(vision, num_position_embeddings=324),
        image_token_id=token_id("<|image_pad|>"),
        video_token_id=token_id("<|video_pad|>"),
        vision_start_token_id=token_id("<|vision_start|>"),
        vision_end_token_id=token_id("<|vision_end|>"),
    )
    return dict(prompt_upsampler=tf.Qwen3_5ForConditionalGeneration(config), prompt_upsampler_processor=processor)


def flux3(*, distilled: bool, upsamples: bool = False) -> Parts:
    """The text encoder is deep, because the pipeline reads its 32nd layer."""
    sizes = dict(STREAMS, axes_dims_rope=[4, 4, 4, 4], joint_attention_dim=8 * WIDTH)
    return dict(
        **(_upsampler() if upsamples else {}),
        text_encoder=qwen3_vl(tf.Qwen3VLForConditionalGeneration, 33),
        tokenizer=qwen3_vl_processor(),
        transformer=made(df.Flux3Transformer2DModel, _transformer_config(distilled, **sizes)),
        vae=kl_vae("FLUX.2-klein-4B"),
    )


def _call(pipe, pictures, output_type, guidance_scale=None, enable_prompt_rewrite=True, **arguments):
    """The scale is the guider's, and the upsampler is left out as its own documentation says."""
    arguments = {name: value for name, value in arguments.items() if value is not None}
    if pictures:
        arguments["image"] = list(pictures)
    parts = {}
    if guidance_scale is not None and hasattr(pipe, "guider"):
        parts["guider"] = pipe.guider.new(guidance_scale=guidance_scale or 1.0)  # for us, 0 means off
    steps = pipe._blocks.sub_blocks
    with patch.dict(vars(pipe), parts), patch.dict(steps):
        if pipe.prompt_upsampler is None or not enable_prompt_rewrite:
            steps.pop("prompt_upsampler")
        state = pipe(**arguments, output_type="np" if output_type == "latent" else output_type)
    return state.get("latents" if output_type == "latent" else "images"), state.get("prompt")


_REQUEST: Parts = dict(num_inference_steps=4, height=96, width=128)
_GUIDED: Parts = dict(_REQUEST, negative_prompt="blurry, low quality", guidance_scale=4.0)
MATRIX = {
    "flux3": Family("Flux3ModularPipeline", partial(flux3, distilled=False), _GUIDED, 2),
    "flux3-distilled": Family("Flux3DistilledModularPipeline", partial(flux3, distilled=True), _REQUEST, 2),
}
VARIANTS = {
    "flux3-upsampling": Family(
        "Flux3ModularPipeline", partial(flux3, distilled=False, upsamples=True), dict(_GUIDED, max_new_tokens=8), 2
    ),
}
STOCK_CALLS = dict.fromkeys(("Flux3ModularPipeline", "Flux3DistilledModularPipeline"), _call)

_OTHER_PARTS = dict(text_encoder=published("Qwen3-VL-4B/text_encoder"), vae=published("FLUX.2-klein-4B/vae"))
_SQUARE: Parts = dict(height=1024, width=1024, text_encoder_out_layers=(0, 1, 2, 0, 1, 2, 0, 1))
RELEASED = {
    "flux3": (dict(_OTHER_PARTS, transformer=_transformer_config(distilled=False)), _SQUARE),
    "flux3-distilled": (dict(_OTHER_PARTS, transformer=_transformer_config(distilled=True)), _SQUARE),
}
