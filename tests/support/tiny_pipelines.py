"""The parts of each family's tiny pipeline: its released configs, with fewer and narrower layers."""

from typing import Any

import diffusers as df
import transformers as tf
from diffusers.pipelines.ltx2 import LTX2Vocoder
from diffusers.pipelines.stable_diffusion import StableDiffusionSafetyChecker

from tests.support.published import SD3, WAN_I2V, made, published
from tests.support.text_encoders import (
    WIDTH,
    Parts,
    clip,
    clip_vision,
    gemma,
    mistral,
    qwen3,
    qwen_processor,
    qwen_vl,
    t5,
)

HEADS: Parts = dict(num_attention_heads=4, attention_head_dim=16)
STREAMS: Parts = dict(HEADS, num_layers=2, num_single_layers=2)
ROPE = (4, 6, 6)  # sums to the head size
CAUSAL_BLOCKS: Parts = dict(base_dim=8, dim_mult=[1, 1, 2, 2], num_res_blocks=1)


def _kl_blocks(levels: int = 4) -> Parts:
    return dict(
        down_block_types=("DownEncoderBlock2D",) * levels,
        up_block_types=("UpDecoderBlock2D",) * levels,
        block_out_channels=(8, 8) + (16,) * (levels - 2),
        layers_per_block=1,
        norm_num_groups=4,
    )


def _tiny(part: str, **sizes: Any) -> Any:
    """The released "MODEL/COMPONENT", of the class that its config names."""
    config = published(part, **sizes)
    return made(getattr(df, config["_class_name"]), config)


def kl_vae(model: str = "FLUX.1-dev", levels: int = 4) -> Any:
    return _tiny(f"{model}/vae", **_kl_blocks(levels))


def _euler(**config: Any) -> Any:
    """For a model whose released scheduler config is not at hand."""
    return df.FlowMatchEulerDiscreteScheduler(**config)


def qwen(text_size: Parts | None = None, *, sees: bool = False, model: str = "Qwen-Image", **size: Any) -> Parts:
    sizes = dict(HEADS, num_layers=2, axes_dims_rope=ROPE, joint_attention_dim=WIDTH) | size
    return dict(
        **qwen_vl(**text_size or {}),
        **({"processor": qwen_processor()} if sees else {}),
        transformer=_tiny(f"{model}/transformer", **sizes),
        vae=_tiny(f"{model if model == 'Qwen-Image-Layered' else 'Qwen-Image'}/vae", **CAUSAL_BLOCKS),
        scheduler=_tiny("Qwen-Image/scheduler"),
    )


def z_image() -> Parts:
    sizes = dict(dim=96, n_heads=6, n_kv_heads=6, n_layers=2, cap_feat_dim=WIDTH, axes_dims=list(ROPE))
    return dict(
        **qwen3(tf.Qwen3Model, 3),
        transformer=_tiny("Z-Image-Turbo/transformer", **sizes),
        vae=kl_vae("Z-Image-Turbo"),
        scheduler=_tiny("Z-Image-Turbo/scheduler"),
    )


def wan(*, two_stage: bool, **config: Any) -> Parts:
    sees = "image_dim" in config
    part = f"{WAN_I2V if sees else 'Wan2.1-T2V-14B-Diffusers'}/transformer"
    if two_stage:
        part = "Wan2.2-I2V-A14B-Diffusers/transformer_2"
    sizes = dict(HEADS, num_layers=2, text_dim=WIDTH, ffn_dim=128, in_channels=16) | config
    return dict(
        **(clip_vision() if sees else {}),
        **t5(tf.UMT5EncoderModel),
        **(dict(transformer_2=_tiny(part, **sizes), boundary_ratio=0.875) if two_stage else {}),
        transformer=_tiny(part, **sizes),
        vae=_tiny("Wan2.2-I2V-A14B-Diffusers/vae", **CAUSAL_BLOCKS),
        # Only the 720P model's is at hand, and the shift differs between releases.
        scheduler=_tiny(f"{WAN_I2V}/scheduler", **({} if sees else dict(flow_shift=3.0))),
    )


def wan_5b() -> Parts:
    """Its VAE has shortcuts around each level, and folds 2 x 2 pixels into channels."""
    vae = df.AutoencoderKLWan(
        **CAUSAL_BLOCKS, is_residual=True, patch_size=2, in_channels=12, out_channels=12, scale_factor_spatial=16
    )
    return wan(two_stage=False) | dict(vae=vae, expand_timesteps=True)


def flux1(*, guidance: bool = True) -> Parts:
    model = "FLUX.1-dev" if guidance else "FLUX.1-schnell"
    sizes = dict(STREAMS, axes_dims_rope=ROPE, joint_attention_dim=WIDTH, pooled_projection_dim=WIDTH)
    return dict(
        **clip(tf.CLIPTextModel),
        **t5(tf.T5EncoderModel, "_2"),
        transformer=_tiny(f"{model}/transformer", **sizes),
        vae=kl_vae(),
        scheduler=_tiny(f"{model}/scheduler"),
    )


def sd3(dual_attention_layers: tuple[int, ...] = (0, 1), model: str = "stable-diffusion-3.5-large") -> Parts:
    """3.5 Medium is 3.5 Large with a second attention in its first layers."""
    sizes = dict(HEADS, num_layers=4, joint_attention_dim=3 * WIDTH, pos_embed_max_size=96)
    sizes |= dict(caption_projection_dim=64, pooled_projection_dim=2 * WIDTH)
    if dual_attention_layers:
        sizes["dual_attention_layers"] = dual_attention_layers
    return dict(
        **clip(tf.CLIPTextModelWithProjection),
        **clip(tf.CLIPTextModelWithProjection, "_2"),
        **t5(tf.T5EncoderModel, "_3", 3 * WIDTH),  # wider than both CLIPs, which get zero-padded to it
        transformer=_tiny(f"{model}/transformer", **sizes),
        vae=kl_vae(SD3),
        scheduler=_tiny(f"{SD3}/scheduler"),
    )


def flux2(*, dev: bool, **index: Any) -> Parts:
    model = "FLUX.2-dev" if dev else "FLUX.2-klein-4B"
    sizes = dict(STREAMS, axes_dims_rope=(4, 4, 4, 4), joint_attention_dim=3 * WIDTH)
    if not dev and not index.get("is_distilled"):
        sizes["_name_or_path"] = ""  # the published one names the distilled model
    return dict(
        **(mistral() if dev else qwen3(tf.Qwen3ForCausalLM, 28, model)),
        **index,
        transformer=_tiny(f"{model}/transformer", **sizes),
        vae=kl_vae(model),
        scheduler=_euler(use_dynamic_shifting=True, shift=3.0),
    )


def longcat(*, edit: bool = False) -> Parts:
    # Editing always runs at about 1024x1024; a 16x VAE (released: 8x) keeps that to seconds.
    return dict(
        **qwen_vl(),
        text_processor=qwen_processor(),
        transformer=df.LongCatImageTransformer2DModel(
            **STREAMS, axes_dims_rope=list(ROPE), joint_attention_dim=WIDTH, pooled_projection_dim=WIDTH
        ),
        vae=kl_vae(levels=5 if edit else 4),
        scheduler=_euler(use_dynamic_shifting=True, shift=3.0),
    )


def ovis() -> Parts:
    return dict(
        **qwen3(tf.Qwen3Model, 2),
        transformer=df.OvisImageTransformer2DModel(**STREAMS, axes_dims_rope=ROPE, joint_attention_dim=WIDTH),
        vae=kl_vae(),
        scheduler=_euler(use_dynamic_shifting=True, shift=3.0),
    )


def ltx2(*, later: bool = False) -> Parts:
    """`later` has what LTX-2.3 adds: gates, modulated text, perturbed attention, and text projected for each track."""
    widths = dict(video=64, audio=32) if later else dict(video=WIDTH, audio=WIDTH)
    connectors: Parts = dict(caption_channels=WIDTH, text_proj_in_factor=3)  # the encoder's 2 layers, and its input
    for kind, width in widths.items():
        connectors |= {f"{kind}_connector_num_attention_heads": 4, f"{kind}_connector_attention_head_dim": width // 4}
    transformer = dict(HEADS, num_layers=2, cross_attention_dim=64, caption_channels=WIDTH)
    transformer |= dict(audio_in_channels=8, audio_out_channels=8, audio_cross_attention_dim=32)
    transformer |= dict(audio_num_attention_heads=4, audio_attention_head_dim=8)
    if later:
        added = ["gated_attn", "audio_gated_attn", "cross_attn_mod", "audio_cross_attn_mod", "perturbed_attn"]
        transformer |= dict.fromkeys(added, True) | dict(use_prompt_embeddings=False, rope_type="interleaved")
        connectors |= dict(per_modality_projections=True, video_hidden_dim=64, audio_hidden_dim=32)
        connectors |= dict(rope_type="interleaved")
    vocoder = dict(in_channels=32, hidden_channels=64, resnet_kernel_sizes=[3], resnet_dilations=[[1, 3, 5]])
    return dict(
        **gemma(),
        connectors=_tiny("LTX-2/connectors", **connectors),
        transformer=_tiny("LTX-2/transformer", **transformer),
        vae=_tiny(
            "LTX-2/vae", block_out_channels=(8, 16, 32, 64), layers_per_block=(1,) * 5,
            decoder_block_out_channels=(16, 32, 64), decoder_layers_per_block=(1,) * 4,
        ),
        # base_channels sizes the latent statistics, so it must equal latent_channels * mel_bins / 4.
        audio_vae=_tiny("LTX-2/audio_vae", base_channels=8, latent_channels=2, mel_bins=16, num_res_blocks=1),
        vocoder=made(LTX2Vocoder, published("LTX-2/vocoder", **vocoder)),
        scheduler=_euler(
            use_dynamic_shifting=True, base_image_seq_len=1024, base_shift=0.95, max_shift=2.05, shift_terminal=0.1
        ),
    )  # fmt: skip


def sdxl() -> Parts:
    """For the pipelines that have no family."""
    unet = df.UNet2DConditionModel(
        sample_size=8, block_out_channels=(16, 32), layers_per_block=1, norm_num_groups=4,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"), up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        attention_head_dim=4, cross_attention_dim=2 * WIDTH, addition_embed_type="text_time",
        addition_time_embed_dim=8, projection_class_embeddings_input_dim=6 * 8 + WIDTH,
    )  # fmt: skip
    return dict(
        **clip(tf.CLIPTextModel),
        **clip(tf.CLIPTextModelWithProjection, "_2"),
        unet=unet,
        vae=df.AutoencoderKL(**_kl_blocks(), latent_channels=4, sample_size=1024),
        scheduler=df.EulerAncestralDiscreteScheduler(beta_schedule="scaled_linear", beta_start=0.00085, beta_end=0.012),
    )


def cogvideo() -> Parts:
    """Likewise, for video."""
    transformer = df.CogVideoXTransformer3DModel(
        **HEADS, num_layers=1, in_channels=4, out_channels=4, time_embed_dim=8, text_embed_dim=WIDTH,
        sample_width=4, sample_height=4, sample_frames=9,
    )  # fmt: skip
    vae = df.AutoencoderKLCogVideoX(
        block_out_channels=(8,) * 4, latent_channels=4, layers_per_block=1, norm_num_groups=2
    )
    return dict(**t5(tf.T5EncoderModel), transformer=transformer, vae=vae, scheduler=df.CogVideoXDDIMScheduler())


def stable_diffusion(*, threshold: float) -> Parts:
    """Likewise, with a safety checker. It blanks a picture whose cosine to a concept is above the threshold."""
    unet = df.UNet2DConditionModel(
        sample_size=8, block_out_channels=(16, 32), layers_per_block=1, norm_num_groups=4,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"), up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        attention_head_dim=4, cross_attention_dim=WIDTH,
    )  # fmt: skip
    vision = clip_vision()
    sizes = vision["image_encoder"].config.to_dict()
    checker = StableDiffusionSafetyChecker(tf.CLIPConfig(vision_config=sizes, projection_dim=WIDTH))
    checker.concept_embeds_weights.fill_(threshold)
    return dict(
        **clip(tf.CLIPTextModel),
        unet=unet,
        vae=df.AutoencoderKL(**_kl_blocks(), latent_channels=4),
        scheduler=df.DDIMScheduler(steps_offset=1, clip_sample=False),
        safety_checker=checker,
        feature_extractor=vision["image_processor"],
    )
