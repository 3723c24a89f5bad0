"""Tiny tokenizers, processors and text encoders, of the released classes."""

import json
import string
from functools import cache
from typing import Any

import transformers as tf
from tokenizers import pre_tokenizers, trainers

Parts = dict[str, Any]

WIDTH = 32  # hidden size of every text encoder
VOCAB = 768  # embedding rows; every tokenizer below is smaller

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


def _qwen_tokenizer() -> Any:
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
    return tf.Qwen2VLProcessor(images, _qwen_tokenizer(), tf.Qwen2VLVideoProcessor(), chat_template=CHATML)


def _stack(layers: int = 2) -> Parts:
    return dict(hidden_size=WIDTH, intermediate_size=2 * WIDTH, num_hidden_layers=layers, num_attention_heads=4)


def _decoder(layers: int = 2) -> Parts:
    return dict(_stack(layers), vocab_size=VOCAB, num_key_value_heads=2, head_dim=8)


def qwen_vl(**text_size: Any) -> Parts:
    tokenizer = _qwen_tokenizer()
    token_id = tokenizer.convert_tokens_to_ids
    rope = dict(rope_type="default", rope_theta=1e6, mrope_section=[2, 1, 1])
    config = tf.Qwen2_5_VLConfig(
        text_config=dict(
            _decoder() | text_size, rope_parameters=rope,
            bos_token_id=tokenizer.eos_token_id, eos_token_id=token_id("<|im_end|>"),
        ),
        vision_config=dict(
            depth=2, hidden_size=WIDTH, intermediate_size=WIDTH, num_heads=4, out_hidden_size=WIDTH,
            fullatt_block_indexes=[1],
        ),
        image_token_id=token_id("<|image_pad|>"),
        video_token_id=token_id("<|video_pad|>"),
        vision_start_token_id=token_id("<|vision_start|>"),
        vision_end_token_id=token_id("<|vision_end|>"),
    )  # fmt: skip
    return dict(tokenizer=tokenizer, text_encoder=tf.Qwen2_5_VLForConditionalGeneration(config))


def qwen3(cls: Any, layers: int) -> Parts:
    return dict(tokenizer=_qwen_tokenizer(), text_encoder=cls(tf.Qwen3Config(**_decoder(layers))))


def t5(cls: Any, suffix: str = "", width: int = WIDTH) -> Parts:
    config = cls.config_class(
        vocab_size=VOCAB, d_model=width, d_kv=8, d_ff=64, num_layers=2, num_heads=4, feed_forward_proj="gated-gelu"
    )
    return {f"tokenizer{suffix}": _t5_tokenizer(), f"text_encoder{suffix}": cls(config)}


def clip(cls: Any, suffix: str = "") -> Parts:
    tokenizer = _clip_tokenizer()
    ids = {key: getattr(tokenizer, key) for key in ("bos_token_id", "eos_token_id", "pad_token_id")}
    config = tf.CLIPTextConfig(**_stack(), **ids, vocab_size=VOCAB, projection_dim=WIDTH)
    return {f"tokenizer{suffix}": tokenizer, f"text_encoder{suffix}": cls(config)}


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
    config = tf.Mistral3Config(
        text_config=dict(_decoder(31), model_type="mistral"),
        vision_config=dict(_stack(), model_type="pixtral"),
        image_token_index=processor.image_token_id,
    )
    return dict(tokenizer=processor, text_encoder=tf.Mistral3ForConditionalGeneration(config))


def gemma() -> Parts:
    vision = dict(_stack(), image_size=28, patch_size=14)
    config = tf.Gemma3Config(text_config=_decoder(), vision_config=vision, mm_tokens_per_image=4)
    return dict(tokenizer=_gemma_tokenizer(), text_encoder=tf.Gemma3ForConditionalGeneration(config))


def clip_vision() -> Parts:
    model = tf.CLIPVisionModelWithProjection(tf.CLIPVisionConfig(**_stack(3), image_size=28, patch_size=14))
    processor = tf.CLIPImageProcessor(size=dict(height=28, width=28), do_center_crop=False)
    return dict(image_encoder=model, image_processor=processor)
