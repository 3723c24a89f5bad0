"""Tiny tokenizers, processors and text encoders, of the released classes and configs."""

import json
import string
from functools import cache
from typing import Any

import transformers as tf
from tokenizers import pre_tokenizers, trainers

from tests.support.published import SD3, WAN_I2V, made, published

Parts = dict[str, Any]

WIDTH = 32  # hidden size of every text encoder
VOCAB = 768  # embedding rows; every tokenizer below is smaller
QWEN_VISION: Parts = dict(
    depth=2, hidden_size=WIDTH, intermediate_size=WIDTH, num_heads=4, out_hidden_size=WIDTH, fullatt_block_indexes=[1]
)

# Pipelines drop a hard-coded number of template tokens (Qwen 34, Qwen edit 64, Ovis 28). Making
# each template word one token makes those cuts land where the template ends.
TEMPLATE_WORDS = (
    "system\nuser\nassistant\nDescribe the image by detailing color, shape size texture quantity"
    " text spatial relationships of objects and background: key features input (color), then"
    " explain how user's instruction should alter or modify. Generate a new that meets"
    " requirements while maintaining consistency with original where appropriate."
    " You are an AI reasons about descriptions give structured responses focusing on object"
    "\nattribution actions without speculation"
)
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{{ m.content if m.content is string else m.content | map(attribute='text') | join }}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}{% endif %}"
)
MISTRAL_CHAT = (
    "<s>{% for m in messages %}{% set tag = 'SYSTEM_PROMPT' if m.role == 'system' else 'INST' %}"
    "[{{ tag }}]{{ m.content if m.content is string else m.content | map(attribute='text') | join }}"
    "[/{{ tag }}]{% endfor %}"
)


@cache
def _byte_bpe() -> Parts:
    backend = tf.Qwen2Tokenizer().backend_tokenizer
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=VOCAB, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator([TEMPLATE_WORDS], trainer)
    model = json.loads(backend.to_str())["model"]
    return dict(vocab=model["vocab"], merges=[tuple(pair) for pair in model["merges"]])


def qwen_tokenizer() -> Any:
    names = ["im_start", "im_end", "vision_start", "vision_end", "video_pad"]
    tokenizer = tf.Qwen2Tokenizer(**_byte_bpe(), chat_template=CHATML, image_token="<|image_pad|>")
    tokenizer.add_tokens([f"<|{n}|>" for n in names] + ["<think>", "</think>"], special_tokens=True)
    return tokenizer


def _numbered(tokens: list[str]) -> dict[str, int]:
    return {token: index for index, token in enumerate(tokens)}


def _clip_tokenizer() -> Any:
    chars = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokens = [*chars, *(c + "</w>" for c in chars), "<|startoftext|>", "<|endoftext|>"]
    return tf.CLIPTokenizer(vocab=_numbered(tokens), merges=[], model_max_length=77)


def _t5_tokenizer() -> Any:
    pieces = ["<pad>", "</s>", "<unk>", "▁", *string.printable.strip()]
    return tf.T5Tokenizer(vocab=[(p, -1.0) for p in pieces], extra_ids=0, model_max_length=512)


def _gemma_tokenizer() -> Any:
    tokens = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "▁", *(f"<0x{b:02X}>" for b in range(256))]
    return tf.GemmaTokenizer(vocab=_numbered(tokens), merges=[], add_bos_token=True, model_max_length=1024)


def qwen_processor() -> Any:
    images = tf.Qwen2VLImageProcessor(size={"shortest_edge": 56 * 56, "longest_edge": 112 * 112})
    return tf.Qwen2VLProcessor(images, qwen_tokenizer(), tf.Qwen2VLVideoProcessor(), chat_template=CHATML)


def _stack(layers: int = 2) -> Parts:
    return dict(hidden_size=WIDTH, intermediate_size=2 * WIDTH, num_hidden_layers=layers, num_attention_heads=4)


def decoder_sizes(layers: int = 2) -> Parts:
    return dict(_stack(layers), vocab_size=VOCAB, num_key_value_heads=2, head_dim=8)


def _qwen_ends(tokenizer: Any) -> Parts:
    return dict(bos_token_id=tokenizer.eos_token_id, eos_token_id=tokenizer.convert_tokens_to_ids("<|im_end|>"))


def qwen_vl(**text_size: Any) -> Parts:
    tokenizer = qwen_tokenizer()
    token_id = tokenizer.convert_tokens_to_ids
    text = decoder_sizes() | text_size | _qwen_ends(tokenizer) | dict(rope_scaling=dict(mrope_section=[2, 1, 1]))
    config = published(
        "Qwen-Image/text_encoder",
        **text,  # the released file has these both here and in text_config
        text_config=text,
        vision_config=QWEN_VISION,
        image_token_id=token_id("<|image_pad|>"),
        video_token_id=token_id("<|video_pad|>"),
        vision_start_token_id=token_id("<|vision_start|>"),
        vision_end_token_id=token_id("<|vision_end|>"),
    )
    return dict(tokenizer=tokenizer, text_encoder=made(tf.Qwen2_5_VLForConditionalGeneration, config))


def qwen3_vl(cls: Any, layers: int = 2, model: str = "Qwen3-VL-4B") -> Any:
    """The text encoder alone. It goes with `qwen_tokenizer` or `qwen3_vl_processor`."""
    tokenizer = qwen_tokenizer()
    token_id = tokenizer.convert_tokens_to_ids
    rope = "rope_scaling" if "rope_scaling" in published(f"{model}/text_encoder")["text_config"] else "rope_parameters"
    text = decoder_sizes(layers) | _qwen_ends(tokenizer) | {rope: dict(mrope_section=[2, 1, 1])}
    vision = dict(depth=2, hidden_size=WIDTH, intermediate_size=WIDTH, num_heads=4, out_hidden_size=WIDTH)
    config = published(
        f"{model}/text_encoder",
        architectures=[cls.__name__],
        text_config=text,
        vision_config=dict(vision, num_position_embeddings=64, deepstack_visual_indexes=[0]),
        image_token_id=token_id("<|image_pad|>"),
        video_token_id=token_id("<|video_pad|>"),
        vision_start_token_id=token_id("<|vision_start|>"),
        vision_end_token_id=token_id("<|vision_end|>"),
    )
    return made(cls, config)


def qwen3_vl_processor(most_pixels: int = 128 * 128) -> Any:
    options = dict(patch_size=16, size={"shortest_edge": 32 * 32, "longest_edge": most_pixels})
    images, videos = tf.Qwen2VLImageProcessor(**options), tf.Qwen3VLVideoProcessor(**options)
    return tf.Qwen3VLProcessor(images, qwen_tokenizer(), videos, chat_template=CHATML)


def qwen3(cls: Any, layers: int, model: str = "Z-Image-Turbo") -> Parts:
    tokenizer = qwen_tokenizer()
    config = published(f"{model}/text_encoder", **decoder_sizes(layers), **_qwen_ends(tokenizer))
    return dict(tokenizer=tokenizer, text_encoder=made(cls, config))


def t5(cls: Any, suffix: str = "", width: int = WIDTH) -> Parts:
    part = f"{WAN_I2V}/text_encoder" if cls is tf.UMT5EncoderModel else f"{SD3}/text_encoder_3"
    config = published(part, vocab_size=VOCAB, d_model=width, d_kv=8, d_ff=64, num_layers=2, num_heads=4)
    return {f"tokenizer{suffix}": _t5_tokenizer(), f"text_encoder{suffix}": made(cls, config)}


def clip(cls: Any, suffix: str = "") -> Parts:
    """With the released `eos_token_id` of 2, CLIP takes the highest id for the text's end, as it is here too."""
    model = "FLUX.1-dev" if cls is tf.CLIPTextModel else SD3
    config = published(f"{model}/text_encoder{suffix}", **_stack(), vocab_size=VOCAB, projection_dim=WIDTH)
    return {f"tokenizer{suffix}": _clip_tokenizer(), f"text_encoder{suffix}": made(cls, config)}


def byte_tokenizer(tags: list[str]) -> Any:
    backend = tf.Qwen2Tokenizer(**_byte_bpe()).backend_tokenizer
    tokenizer = tf.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", pad_token="<pad>", padding_side="left"
    )
    tokenizer.add_tokens(tags, special_tokens=True)
    return tokenizer


def mistral() -> Parts:
    """Deep, because the pipeline reads its 30th layer."""
    tags = ["[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[INST]", "[/INST]", "[IMG]", "[IMG_BREAK]", "[IMG_END]"]
    tokenizer = byte_tokenizer(tags)
    processor = tf.PixtralProcessor(tf.PixtralImageProcessor(), tokenizer, chat_template=MISTRAL_CHAT)
    config = published(
        "FLUX.2-dev/text_encoder",
        text_config=decoder_sizes(31),
        vision_config=dict(_stack(), head_dim=8),
        image_token_index=processor.image_token_id,
    )
    return dict(tokenizer=processor, text_encoder=made(tf.Mistral3ForConditionalGeneration, config))


def gemma() -> Parts:
    vision = dict(_stack(), image_size=28)
    config = published("LTX-2/text_encoder", text_config=decoder_sizes(), vision_config=vision, mm_tokens_per_image=4)
    return dict(tokenizer=_gemma_tokenizer(), text_encoder=made(tf.Gemma3ForConditionalGeneration, config))


def clip_vision() -> Parts:
    config = published(f"{WAN_I2V}/image_encoder", **_stack(3), image_size=28, projection_dim=WIDTH)
    size = dict(height=28, width=28)
    processor = tf.CLIPImageProcessor.from_dict(published(f"{WAN_I2V}/image_processor", size=size, crop_size=size))
    return dict(image_encoder=made(tf.CLIPVisionModelWithProjection, config), image_processor=processor)
