"""The demo model's untrained parts, in the Qwen-Image architecture."""

import json
from typing import Any

import diffusers
import transformers
from tokenizers import pre_tokenizers, trainers

from training.shapes import COLOURS, PHRASINGS, SHAPES, Scene

LATENT_CHANNELS = 8
TEXT_WIDTH = 64

# The pipeline drops the first 34 tokens, so each word of its template must be one token.
TEMPLATE_WORDS = (
    "system\nuser\nassistant\nDescribe the image by detailing the color, shape, size, texture, quantity, text,"
    " spatial relationships of the objects and background:"
)


def new_tokenizer() -> Any:
    scenes = [Scene(shape, colour, colour) for shape in SHAPES for colour in COLOURS]
    texts = [TEMPLATE_WORDS, *(scene.prompt(phrasing) for scene in scenes for phrasing in PHRASINGS)]
    backend = transformers.Qwen2Tokenizer().backend_tokenizer
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    backend.train_from_iterator(texts, trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False))
    model = json.loads(backend.to_str())["model"]
    tokenizer = transformers.Qwen2Tokenizer(vocab=model["vocab"], merges=[tuple(pair) for pair in model["merges"]])
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    return tokenizer


def new_text_encoder(tokenizer: Any) -> Any:
    text = dict(
        vocab_size=len(tokenizer),
        hidden_size=TEXT_WIDTH,
        intermediate_size=2 * TEXT_WIDTH,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=4,
        initializer_range=0.1,
        rope_parameters=dict(rope_type="default", rope_theta=100.0, mrope_section=[4, 2, 2]),
        bos_token_id=tokenizer.eos_token_id,
        eos_token_id=tokenizer.eos_token_id,
    )
    unused_vision = dict(depth=1, hidden_size=8, intermediate_size=8, num_heads=1, out_hidden_size=TEXT_WIDTH)
    config = transformers.Qwen2_5_VLConfig(text_config=text, vision_config=unused_vision)
    return transformers.Qwen2_5_VLForConditionalGeneration(config)


def new_vae() -> Any:
    return diffusers.AutoencoderKLQwenImage(
        base_dim=12,
        z_dim=LATENT_CHANNELS,
        dim_mult=[1, 2, 4, 4],
        num_res_blocks=1,
        latents_mean=[0.0] * LATENT_CHANNELS,
        latents_std=[1.0] * LATENT_CHANNELS,
    )


def new_transformer() -> Any:
    transformer = diffusers.QwenImageTransformer2DModel(
        in_channels=4 * LATENT_CHANNELS,
        out_channels=LATENT_CHANNELS,
        num_layers=5,
        num_attention_heads=4,
        attention_head_dim=32,
        axes_dims_rope=(4, 14, 14),
        joint_attention_dim=TEXT_WIDTH,
    )
    for block in transformer.transformer_blocks:
        for modulation in (block.img_mod[1], block.txt_mod[1]):
            modulation.weight.data.zero_()
            modulation.bias.data.view(2, 3, -1).zero_()[:, 2] = 0.5  # (sublayer, shift/scale/gate): gates half open
    transformer.proj_out.weight.data.zero_()
    return transformer
