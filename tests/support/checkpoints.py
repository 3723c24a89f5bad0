"""Tiny random-weight checkpoints in the diffusers folder layout. Nothing is downloaded."""

import json
import re
import string
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import diffusers as df
import torch
import transformers as tf
from tokenizers import pre_tokenizers, trainers

Parts = dict[str, Any]

WIDTH = 32  # hidden size of every text encoder
VOCAB = 768  # embedding rows; every tokenizer below is smaller
HEADS: Parts = dict(num_attention_heads=4, attention_head_dim=16)
ROPE = (4, 6, 6)  # sums to the head size

# Pipelines drop a hard-coded number of template tokens (34 for Qwen-Image). Making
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


def _t5_tokenizer() -> Any:
    pieces = ["<pad>", "</s>", "<unk>", "▁", *string.printable.strip()]
    return tf.T5Tokenizer(vocab=[(p, -1.0) for p in pieces], extra_ids=0, model_max_length=512)


def _stack(layers: int = 2) -> Parts:
    return dict(hidden_size=WIDTH, intermediate_size=2 * WIDTH, num_hidden_layers=layers, num_attention_heads=4)


def _decoder(layers: int = 2) -> Parts:
    return dict(_stack(layers), vocab_size=VOCAB, num_key_value_heads=2, head_dim=8)


def _qwen_vl(**text_size: Any) -> Parts:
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


def _qwen3(cls: Any, layers: int) -> Parts:
    return dict(tokenizer=_qwen_tokenizer(), text_encoder=cls(tf.Qwen3Config(**_decoder(layers))))


def _t5(cls: Any, suffix: str = "", width: int = WIDTH) -> Parts:
    config = cls.config_class(
        vocab_size=VOCAB, d_model=width, d_kv=8, d_ff=64, num_layers=2, num_heads=4, feed_forward_proj="gated-gelu"
    )
    return {f"tokenizer{suffix}": _t5_tokenizer(), f"text_encoder{suffix}": cls(config)}


CAUSAL_BLOCKS: Parts = dict(base_dim=8, dim_mult=[1, 1, 2, 2], num_res_blocks=1)


def _kl_blocks(levels: int = 4) -> Parts:
    return dict(
        down_block_types=("DownEncoderBlock2D",) * levels,
        up_block_types=("UpDecoderBlock2D",) * levels,
        block_out_channels=(8, 8) + (16,) * (levels - 2),
        layers_per_block=1,
        norm_num_groups=4,
        sample_size=1024,
    )


def _kl_vae(scale: float = 0.3611, shift: float = 0.1159, levels: int = 4) -> Any:
    return df.AutoencoderKL(
        **_kl_blocks(levels), latent_channels=16, scaling_factor=scale, shift_factor=shift,
        use_quant_conv=False, use_post_quant_conv=False,
    )  # fmt: skip


def _euler(**config: Any) -> Any:
    return df.FlowMatchEulerDiscreteScheduler(**config)


def _qwen(text_size: Parts | None = None, **size: Any) -> Parts:
    config = dict(HEADS, num_layers=2, axes_dims_rope=ROPE, joint_attention_dim=WIDTH) | size
    return dict(
        **_qwen_vl(**text_size or {}),
        transformer=df.QwenImageTransformer2DModel(**config),
        vae=df.AutoencoderKLQwenImage(**CAUSAL_BLOCKS),
        scheduler=_euler(use_dynamic_shifting=True, max_shift=0.9, max_image_seq_len=8192, shift_terminal=0.02),
    )


def _z_image() -> Parts:
    transformer = df.ZImageTransformer2DModel(
        dim=96, n_heads=6, n_kv_heads=6, n_layers=2, n_refiner_layers=2, cap_feat_dim=WIDTH, axes_dims=list(ROPE)
    )
    return dict(**_qwen3(tf.Qwen3Model, 3), transformer=transformer, vae=_kl_vae(), scheduler=_euler(shift=3.0))


def _wan(*, two_stage: bool) -> Parts:
    transformer = partial(df.WanTransformer3DModel, **HEADS, num_layers=2, text_dim=WIDTH, ffn_dim=128)
    return dict(
        **_t5(tf.UMT5EncoderModel),
        **(dict(transformer_2=transformer(), boundary_ratio=0.875) if two_stage else {}),
        transformer=transformer(),
        vae=df.AutoencoderKLWan(**CAUSAL_BLOCKS),
        scheduler=df.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0),
    )


def _wan_5b() -> Parts:
    """Its VAE has shortcuts around each level, and folds 2 x 2 pixels into channels."""
    vae = df.AutoencoderKLWan(
        **CAUSAL_BLOCKS, is_residual=True, patch_size=2, in_channels=12, out_channels=12, scale_factor_spatial=16
    )
    return _wan(two_stage=False) | dict(vae=vae, expand_timesteps=True)


@dataclass(frozen=True)
class Family:
    pipeline: str  # diffusers class name
    parts: Callable[[], Parts]  # its constructor arguments
    request: Parts  # call arguments of a small valid request, less prompt and generator


_STEPS: Parts = dict(num_inference_steps=4)
_SIZE: Parts = dict(_STEPS, height=96, width=128)  # not square, so swapped axes show
_NEGATIVE: Parts = dict(negative_prompt="blurry, low quality")
_CFG: Parts = dict(_SIZE, **_NEGATIVE, guidance_scale=4.0)
_TRUE_CFG: Parts = dict(_SIZE, **_NEGATIVE, true_cfg_scale=4.0)
_WAN: Parts = dict(_CFG, height=64, width=96, num_frames=9)

FAMILIES: dict[str, Family] = {
    "qwen-image": Family("QwenImagePipeline", _qwen, _TRUE_CFG),
    "z-image": Family("ZImagePipeline", _z_image, _CFG),
    "wan21": Family("WanPipeline", partial(_wan, two_stage=False), _WAN),
    "wan22": Family("WanPipeline", partial(_wan, two_stage=True), dict(_WAN, guidance_scale_2=3.0)),
    "wan22-5b": Family("WanPipeline", _wan_5b, _WAN),
    # 200 MB, with an encoder that is larger than the transformer.
    "qwen-image-memory": Family(
        "QwenImagePipeline",
        partial(
            _qwen,
            dict(hidden_size=256, intermediate_size=4096, num_hidden_layers=10, num_attention_heads=32),
            num_attention_heads=12,
            num_layers=12,
            joint_attention_dim=256,
        ),
        _TRUE_CFG,
    ),
    "qwen-image-bench": Family(
        "QwenImagePipeline",
        partial(_qwen, num_attention_heads=8, attention_head_dim=64, num_layers=6, axes_dims_rope=(8, 28, 28)),
        dict(_TRUE_CFG, height=256, width=256),
    ),
}


# Gains on "family/component.parameter" names; the first match wins and the rest get 1. Text paths
# are boosted so that a short prompt is heard over hundreds of unmasked padding tokens.
GAINS = {
    r"\.norm_added_k\.": 3.0,
    r"\.attn2\.norm_k\.": 2.5,
    r"\.norm_(added_)?[qk]\.": 1.5,
    r"\.add_v_proj\.|\.attn2\.to_v\.": 4.0,
    r"\.language_model\..*\.(o|down)_proj\.": 0.3,  # or a deep encoder blurs all tokens into one
    r"^qwen.*/vae\.encoder\.conv_out\.": 8.0,  # the input image must outweigh latents_mean
    r"^qwen.*/vae\.decoder\.conv_out\.": 1.1,  # one frame meets only a third of a causal kernel
    r"/vae\.decoder\.conv_out\.": 0.6,  # good contrast, little clipping
}


def _randomise(model: torch.nn.Module, prefix: str) -> None:
    """Redraw all weights: default inits leave gates shut and scalings inert."""
    embeddings = {id(m.weight) for m in model.modules() if isinstance(m, torch.nn.Embedding)}
    for name, tensor in model.named_parameters(prefix):
        leaf = name.rpartition(".")[2]
        gain = next((value for pattern, value in GAINS.items() if re.search(pattern, name)), 1.0)
        if id(tensor) in embeddings or leaf.endswith("pad_token"):
            mean, std = 0.0, gain
        elif leaf == "bias":
            mean, std = 0.0, 0.05
        elif leaf == "gamma" or tensor.ndim == 1:  # norm scales
            mean, std = gain, 0.1
        else:
            mean, std = 0.0, gain * tensor[0].numel() ** -0.5
        tensor.data.normal_(mean, std, generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))


@contextmanager
def _isolated() -> Iterator[None]:
    """Run on one thread, leaving the caller's thread count and global RNG as they were."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        torch.set_num_threads(threads)


def build(family: str, root: Path) -> Path:
    """Write the checkpoint to root/family unless it is there already. Delete it to force a rebuild."""
    spec, target = FAMILIES[family], root / family
    if (target / "model_index.json").is_file():
        return target
    root.mkdir(parents=True, exist_ok=True)
    with _isolated(), tempfile.TemporaryDirectory(dir=root, prefix=".building-") as scratch:
        parts = spec.parts()
        for name, part in parts.items():
            if isinstance(part, torch.nn.Module):
                _randomise(part, f"{family}/{name}")
        staged = Path(scratch) / family
        getattr(df, spec.pipeline)(**parts).save_pretrained(staged)
        try:
            staged.rename(target)
        except OSError:
            if not (target / "model_index.json").is_file():  # otherwise a concurrent build won
                raise
    return target
