"""The parts of each family's tiny pipeline."""

from functools import partial
from typing import Any

import diffusers as df
import transformers as tf
from diffusers.pipelines.ltx2 import LTX2Vocoder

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
        sample_size=1024,
    )


def kl_vae(scale: float = 0.3611, shift: float = 0.1159, levels: int = 4) -> Any:
    return df.AutoencoderKL(
        **_kl_blocks(levels), latent_channels=16, scaling_factor=scale, shift_factor=shift,
        use_quant_conv=False, use_post_quant_conv=False,
    )  # fmt: skip


def _euler(**config: Any) -> Any:
    return df.FlowMatchEulerDiscreteScheduler(**config)


def qwen(text_size: Parts | None = None, *, sees: bool = False, channels: int = 3, **size: Any) -> Parts:
    config = dict(HEADS, num_layers=2, axes_dims_rope=ROPE, joint_attention_dim=WIDTH) | size
    return dict(
        **qwen_vl(**text_size or {}),
        **({"processor": qwen_processor()} if sees else {}),
        transformer=df.QwenImageTransformer2DModel(**config),
        vae=df.AutoencoderKLQwenImage(**CAUSAL_BLOCKS, input_channels=channels),
        scheduler=_euler(use_dynamic_shifting=True, max_shift=0.9, max_image_seq_len=8192, shift_terminal=0.02),
    )


def z_image() -> Parts:
    transformer = df.ZImageTransformer2DModel(
        dim=96, n_heads=6, n_kv_heads=6, n_layers=2, n_refiner_layers=2, cap_feat_dim=WIDTH, axes_dims=list(ROPE)
    )
    return dict(**qwen3(tf.Qwen3Model, 3), transformer=transformer, vae=kl_vae(), scheduler=_euler(shift=3.0))


def wan(*, two_stage: bool, **config: Any) -> Parts:
    transformer = partial(df.WanTransformer3DModel, **HEADS, num_layers=2, text_dim=WIDTH, ffn_dim=128, **config)
    return dict(
        **(clip_vision() if "image_dim" in config else {}),
        **t5(tf.UMT5EncoderModel),
        **(dict(transformer_2=transformer(), boundary_ratio=0.875) if two_stage else {}),
        transformer=transformer(),
        vae=df.AutoencoderKLWan(**CAUSAL_BLOCKS),
        scheduler=df.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0),
    )


def wan_5b() -> Parts:
    """Its VAE has shortcuts around each level, and folds 2 x 2 pixels into channels."""
    vae = df.AutoencoderKLWan(
        **CAUSAL_BLOCKS, is_residual=True, patch_size=2, in_channels=12, out_channels=12, scale_factor_spatial=16
    )
    return wan(two_stage=False) | dict(vae=vae, expand_timesteps=True)


def flux1(*, guidance: bool = True) -> Parts:
    return dict(
        **clip(tf.CLIPTextModel),
        **t5(tf.T5EncoderModel, "_2"),
        transformer=df.FluxTransformer2DModel(
            **STREAMS,
            axes_dims_rope=ROPE,
            joint_attention_dim=WIDTH,
            pooled_projection_dim=WIDTH,
            guidance_embeds=guidance,
        ),
        vae=kl_vae(),
        scheduler=_euler(use_dynamic_shifting=guidance, shift=3.0),
    )


def sd3(dual_attention_layers: tuple[int, ...] = (0, 1), qk_norm: str | None = "rms_norm") -> Parts:
    return dict(
        **clip(tf.CLIPTextModelWithProjection),
        **clip(tf.CLIPTextModelWithProjection, "_2"),
        **t5(tf.T5EncoderModel, "_3", 3 * WIDTH),  # wider than both CLIPs, which get zero-padded to it
        transformer=df.SD3Transformer2DModel(
            **HEADS, num_layers=4, dual_attention_layers=dual_attention_layers, qk_norm=qk_norm,
            joint_attention_dim=3 * WIDTH,
            caption_projection_dim=64, pooled_projection_dim=2 * WIDTH,
        ),
        vae=kl_vae(1.5305, 0.0609),
        scheduler=_euler(shift=3.0),
    )  # fmt: skip


def flux2(*, dev: bool, **index: Any) -> Parts:
    return dict(
        **(mistral() if dev else qwen3(tf.Qwen3ForCausalLM, 28)),
        **index,
        transformer=df.Flux2Transformer2DModel(
            **STREAMS, axes_dims_rope=(4, 4, 4, 4), joint_attention_dim=3 * WIDTH, guidance_embeds=dev
        ),
        vae=df.AutoencoderKLFlux2(**_kl_blocks()),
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
    connectors = dict(per_modality_projections=later, video_hidden_dim=64, audio_hidden_dim=32)
    for kind, width in widths.items():
        connectors |= {f"{kind}_connector_num_attention_heads": 4, f"{kind}_connector_attention_head_dim": width // 4}
    added = dict.fromkeys(["gated_attn", "audio_gated_attn", "cross_attn_mod", "audio_cross_attn_mod"], later)
    rope_type = "interleaved" if later else "split"
    return dict(
        **gemma(),
        # The projection reads each of the encoder's 2 layers, and its input.
        connectors=df.LTX2TextConnectors(WIDTH, text_proj_in_factor=3, rope_type=rope_type, **connectors),
        transformer=df.LTX2VideoTransformer3DModel(
            **HEADS, num_layers=2, cross_attention_dim=64, caption_channels=WIDTH, rope_type=rope_type,
            audio_in_channels=8, audio_out_channels=8, audio_num_attention_heads=4, audio_attention_head_dim=8,
            audio_cross_attention_dim=32, perturbed_attn=later, use_prompt_embeddings=not later, **added,
        ),
        vae=df.AutoencoderKLLTX2Video(
            block_out_channels=(8, 16, 32, 64), layers_per_block=(1,) * 5,
            decoder_block_out_channels=(16, 32, 64), decoder_layers_per_block=(1,) * 4, decoder_causal=False,
            spatial_compression_ratio=32, temporal_compression_ratio=8,  # inferred wrongly if left out
        ),
        # base_channels sizes the latent statistics, so it must equal latent_channels * mel_bins / 4.
        audio_vae=df.AutoencoderKLLTX2Audio(base_channels=8, latent_channels=2, mel_bins=16, num_res_blocks=1),
        vocoder=LTX2Vocoder(in_channels=32, hidden_channels=64, resnet_kernel_sizes=[3], resnet_dilations=[[1, 3, 5]]),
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
        vae=df.AutoencoderKL(**_kl_blocks(), latent_channels=4),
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
