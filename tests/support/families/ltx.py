"""A tiny LTX-2.5 in its released layout, and the stock pipelines chained as diffusers' docs chain them."""

from pathlib import Path

import diffusers as df
import transformers as tf
from diffusers.pipelines.ltx2 import LTX2DurationHead, LTX2VocoderWithBWE
from diffusers.pipelines.ltx2.utils import STAGE_2_DISTILLED_SIGMA_VALUES

from tests.support.families import Family
from tests.support.published import made, published, restore_configs
from tests.support.text_encoders import WIDTH, Parts, decoder_sizes, gemma

_BESIDE_THE_INDEX = ("latent_upsampler", "diffusion_decoder")
NO_GUIDANCE = dict(guidance_scale=1.0, stg_scale=0.0, modality_scale=1.0, guidance_rescale=0.0)
NO_GUIDANCE |= {f"audio_{name}": value for name, value in NO_GUIDANCE.items()}


def _tiny(component, kind=None, **sizes):
    config = published(f"LTX-2.5/{component}", **sizes)
    return made(kind or getattr(df, config["_class_name"]), config)


def ltx25() -> Parts:
    """Distilled, like the released one."""
    text = dict(decoder_sizes(), global_head_dim=16)
    other_senses = dict(
        vision_config=dict(patch_size=2, mm_embed_dim=8, mm_posemb_size=4, output_proj_dims=8),
        audio_config=dict(audio_embed_dim=8),
    )
    connectors = dict(caption_channels=WIDTH, text_proj_in_factor=3, video_hidden_dim=64, audio_hidden_dim=32)
    for track, head_size in (("video", 16), ("audio", 8)):
        sizes = dict(num_attention_heads=4, attention_head_dim=head_size, num_layers=1)
        connectors |= {f"{track}_connector_{name}": size for name, size in sizes.items()}
    transformer = dict(num_attention_heads=4, attention_head_dim=16, num_layers=2, cross_attention_dim=64)
    transformer |= dict(audio_in_channels=8, audio_out_channels=8, audio_cross_attention_dim=32)
    transformer |= dict(audio_num_attention_heads=4, audio_attention_head_dim=8)
    vocoder = dict(in_channels=32, hidden_channels=64, resnet_kernel_sizes=[3], resnet_dilations=[[1]])
    vocoder |= {f"bwe_{name}": size for name, size in vocoder.items()} | dict(num_mel_channels=16)
    vae = dict(block_out_channels=(8, 16, 32, 32), decoder_block_out_channels=(8, 16, 16, 32))
    vae |= dict(layers_per_block=(1,) * 5, decoder_layers_per_block=(1,) * 5)
    decoder = dict(decoder_head_dim=8, decoder_stage_channels=(64, 32, 16, 16, 8), decoder_stage_depths=(1,) * 5)
    decoder |= dict(decoder_stage_kernels=((3, 2, 2), (3, 3, 3), (3, 3, 3), (3, 5, 5)), decoder_stage5_kernel=(5, 5, 5))
    sound_vae = published("LTX-2/audio_vae", base_channels=8, latent_channels=2, mel_bins=16, num_res_blocks=1)
    return dict(
        tokenizer=gemma()["tokenizer"],
        text_encoder=_tiny("text_encoder", tf.Gemma4UnifiedForConditionalGeneration, text_config=text, **other_senses),
        connectors=_tiny("connectors", **connectors),
        transformer=_tiny("transformer", **transformer),
        vae=_tiny("vae", **vae),
        audio_vae=made(df.AutoencoderKLLTX2Audio, sound_vae),
        vocoder=_tiny("vocoder", LTX2VocoderWithBWE, **vocoder),
        duration_head=LTX2DurationHead(64, 32, pooler_hidden_dim=16, mlp_hidden_dim=16),
        scheduler=df.FlowMatchEulerDiscreteScheduler(base_image_seq_len=1024, base_shift=0.95, max_shift=2.05),
        latent_upsampler=_tiny("latent_upsampler", mid_channels=32, num_blocks_per_stage=1),
        diffusion_decoder=_tiny("diffusion_decoder", decoder_t_emb_dim=16, **decoder),
    )


def _write(parts: Parts, folder: Path) -> None:
    spectra = parts["vocoder"].mel_stft  # whose tables are stored, and zero in a new one
    for table in spectra.buffers():
        table.view(-1)[::7] = 0.05
    for half in (parts["vocoder"].vocoder, parts["vocoder"].bwe_generator):
        half.conv_out.weight.data *= 0.02  # or the sound is clipped
    df.LTX2Pipeline(**{name: parts[name] for name in parts.keys() - _BESIDE_THE_INDEX}).save_pretrained(folder)
    for name in _BESIDE_THE_INDEX:
        parts[name].save_pretrained(folder / name)
    restore_configs(parts, folder)


def _call(pipe, pictures, two_stage=False, upsampler=None, distilled_lora=None, **settings):
    """One run, or two with the upsampler between them. `upsampler` is its folder, if that is not the checkpoint's."""
    folder = pipe.name_or_path
    pipe = (df.LTX2ImageToVideoPipeline if pictures else df.LTX2Pipeline)(**pipe.components)
    pipe.set_progress_bar_config(disable=True)
    if pictures:
        (settings["image"],) = pictures
    if not two_stage:
        return pipe(**settings)
    sigmas = settings.pop("stage_2_sigmas", STAGE_2_DISTILLED_SIGMA_VALUES)
    half = dict(height=settings["height"] // 2, width=settings["width"] // 2)
    video, sound = pipe(**settings | half | dict(output_type="latent", return_dict=False))
    upsampler = upsampler or Path(folder, "latent_upsampler")
    network = df.LTX2LatentUpsamplerModel.from_pretrained(upsampler, dtype=pipe.dtype)
    (video,) = df.LTX2LatentUpsamplePipeline(pipe.vae, network)(latents=video, output_type="latent", return_dict=False)
    if distilled_lora:
        pipe.load_lora_weights(distilled_lora.parent, weight_name=distilled_lora.name)
    pipe.scheduler = type(pipe.scheduler).from_config(
        pipe.scheduler.config, use_dynamic_shifting=False, shift_terminal=None
    )
    second = dict(latents=video, audio_latents=sound, num_frames=8 * (video.shape[2] - 1) + 1)
    try:
        return pipe(**settings | NO_GUIDANCE | second | dict(sigmas=sigmas, noise_scale=sigmas[0]))
    finally:
        pipe.unload_lora_weights()


_REQUEST = dict(num_inference_steps=4, height=64, width=96, num_frames=9, max_sequence_length=128)
_REQUEST |= dict(negative_prompt="blurry, low quality", guidance_scale=4.0, spatio_temporal_guidance_blocks=[1])
# Stock's defaults, which are not ours for a distilled checkpoint.
_REQUEST |= dict(stg_scale=1.0, modality_scale=3.0, guidance_rescale=0.7)
_REQUEST |= dict(audio_guidance_scale=7.0, audio_stg_scale=1.0, audio_modality_scale=3.0, audio_guidance_rescale=0.7)
VARIANTS = {"ltx25": Family("LTX2Pipeline", ltx25, _REQUEST, pictures=1, token_side=32, write=_write)}
STOCK_CALLS = {"LTX2Pipeline": _call}

_PARTS = ("transformer", "text_encoder", "connectors", "vae", "vocoder", *_BESIDE_THE_INDEX)
_CONFIGS = {component: published(f"LTX-2.5/{component}") for component in _PARTS}
_CONFIGS["audio_vae"] = published("LTX-2/audio_vae")
_CONFIGS["duration_head"] = dict(video_cross_attention_dim=4096, audio_cross_attention_dim=2048)  # its defaults
# The check takes three steps, which lead to the second stage.
_TWO_STAGES = dict(height=1024, width=1536, num_frames=121, two_stage=True, stage_1_sigmas=[1.0, 0.9, 0.5])
RELEASED = {"ltx25": (_CONFIGS, _TWO_STAGES)}
