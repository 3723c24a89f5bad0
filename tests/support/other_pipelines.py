"""Tiny checkpoints of many makers' pipelines that have no family, and a worker for them in the tests' own process."""

import tempfile
from functools import partial
from pathlib import Path

import diffusers as df
import numpy as np
import torch
import transformers as tf
from PIL import Image

from impasto.catalog.lora_library import LoraLibrary
from impasto.catalog.model import open_model
from impasto.catalog.resolve import resolve_defaults, resolve_settings
from impasto.config.build import build_config
from impasto.config.stages import Stage
from impasto.messages import Decode, Encode, Job, Step
from impasto.request import Noise, Request
from impasto.worker.pipeline_runner import PipelineRunner
from tests.support import tiny_pipelines as tiny
from tests.support.families import Family
from tests.support.random_weights import randomise
from tests.support.stock_variants import describing_here
from tests.support.text_encoders import VOCAB, WIDTH, decoder_sizes, gemma, t5
from tests.support.tiny_pipelines import HEADS, ROPE, STREAMS


def _vae(channels):
    return df.AutoencoderKL(**tiny._kl_blocks(), latent_channels=channels, shift_factor=0.1)


def _gemma2():
    config = tf.Gemma2Config(**decoder_sizes(), pad_token_id=0)
    return dict(tokenizer=gemma()["tokenizer"], text_encoder=tf.Gemma2Model(config))


def _flow():
    return df.FlowMatchEulerDiscreteScheduler(shift=3.0)


def _pixart():
    sizes = dict(HEADS, num_layers=2, cross_attention_dim=64, caption_channels=WIDTH, sample_size=32)
    transformer = df.PixArtTransformer2DModel(**sizes, interpolation_scale=1)
    return dict(
        **t5(tf.T5EncoderModel), transformer=transformer, vae=_vae(4), scheduler=df.DPMSolverMultistepScheduler()
    )


def _sana():
    transformer = df.SanaTransformer2DModel(
        **HEADS, in_channels=4, out_channels=4, num_layers=2, num_cross_attention_heads=4,
        cross_attention_head_dim=16, cross_attention_dim=64, caption_channels=WIDTH,
    )  # fmt: skip
    levels = dict(block_out_channels=(8,) * 4, layers_per_block=(1,) * 4, qkv_multiscales=((),) * 4)
    sides = {f"{side}_{name}": value for side in ("encoder", "decoder") for name, value in levels.items()}
    vae = df.AutoencoderDC(latent_channels=4, **sides, upsample_block_type="interpolate", downsample_block_type="conv")
    return dict(**_gemma2(), transformer=transformer, vae=vae, scheduler=_flow())


def _aura_flow():
    transformer = df.AuraFlowTransformer2DModel(
        **HEADS, num_mmdit_layers=1, num_single_dit_layers=2, joint_attention_dim=WIDTH, caption_projection_dim=64
    )
    return dict(**t5(tf.UMT5EncoderModel), transformer=transformer, vae=_vae(4), scheduler=_flow())


def _lumina2():
    transformer = df.Lumina2Transformer2DModel(
        in_channels=4, hidden_size=64, num_layers=2, num_refiner_layers=1, num_attention_heads=4, num_kv_heads=2,
        multiple_of=16, axes_dim_rope=ROPE, cap_feat_dim=WIDTH,
    )  # fmt: skip
    return dict(**_gemma2(), transformer=transformer, vae=_vae(4), scheduler=_flow())


def _chroma():
    transformer = df.ChromaTransformer2DModel(
        **STREAMS, joint_attention_dim=WIDTH, axes_dims_rope=ROPE, approximator_hidden_dim=32, approximator_layers=1
    )
    transformer.register_to_config(guidance_embeds=False)  # which its inpainting pipeline reads
    return dict(**t5(tf.T5EncoderModel), transformer=transformer, vae=tiny.kl_vae(), scheduler=_flow())


def _ltx():
    sizes = dict(HEADS, in_channels=8, out_channels=8, num_layers=2, cross_attention_dim=64, caption_channels=WIDTH)
    vae = df.AutoencoderKLLTXVideo(
        latent_channels=8, block_out_channels=(8,) * 4, decoder_block_out_channels=(8,) * 4,
        layers_per_block=(1,) * 5, decoder_layers_per_block=(1,) * 5,
    )  # fmt: skip
    return dict(**t5(tf.T5EncoderModel), transformer=df.LTXVideoTransformer3DModel(**sizes), vae=vae, scheduler=_flow())


def _helios():
    transformer = df.HeliosTransformer3DModel(**HEADS, text_dim=WIDTH, ffn_dim=64, num_layers=2, rope_dim=ROPE)
    scheduler = df.HeliosScheduler(stages=1, stage_range=[0, 1], use_dynamic_shifting=True)
    return tiny.wan(two_stage=False) | dict(transformer=transformer, scheduler=scheduler)


def _ernie():
    transformer = df.ErnieImageTransformer2DModel(
        hidden_size=64, num_attention_heads=4, num_layers=2, ffn_hidden_size=64, text_in_dim=WIDTH, rope_axes_dim=ROPE
    )
    encoder = tf.MistralModel(tf.MistralConfig(**decoder_sizes(3) | dict(vocab_size=VOCAB)))
    parts = dict(tokenizer=gemma()["tokenizer"], text_encoder=encoder, vae=tiny.kl_vae("FLUX.2-klein-4B"))
    return dict(**parts, transformer=transformer, scheduler=_flow())


def _stable_diffusion():
    return tiny.stable_diffusion(threshold=2) | dict(safety_checker=None, feature_extractor=None)


_PICTURE = dict(height=96, width=128, num_inference_steps=3, guidance_scale=3.0, negative_prompt="blurry")
_SHORT = dict(_PICTURE, max_sequence_length=16)
_UNBINNED = dict(_SHORT, use_resolution_binning=False, clean_caption=False)
_CLIP = dict(_SHORT, height=64, width=96, num_frames=9)
_CHUNKS = dict(_CLIP, height=64, width=64, history_sizes=[4, 2, 1], num_latent_frames_per_chunk=3, num_frames=17)

OTHERS = {
    "sd15": Family("StableDiffusionPipeline", _stable_diffusion, _PICTURE),
    "sdxl": Family("StableDiffusionXLPipeline", tiny.sdxl, _PICTURE),
    "cogvideo": Family("CogVideoXPipeline", tiny.cogvideo, dict(_PICTURE, height=32, width=32, num_frames=9)),
    "pixart": Family("PixArtSigmaPipeline", _pixart, _UNBINNED),
    "sana": Family("SanaPipeline", _sana, dict(_UNBINNED, max_sequence_length=300)),
    "aura-flow": Family("AuraFlowPipeline", _aura_flow, _SHORT),
    "lumina2": Family("Lumina2Pipeline", _lumina2, dict(_PICTURE, system_prompt="Draw.")),
    "chroma": Family("ChromaPipeline", _chroma, _SHORT),
    "sdxl-modular": Family("StableDiffusionXLModularPipeline", tiny.sdxl, _PICTURE),
    "ltx-modular": Family("LTXModularPipeline", _ltx, _CLIP),
    "helios-modular": Family("HeliosModularPipeline", _helios, _CHUNKS),
    "ernie-modular": Family("ErnieImageModularPipeline", _ernie, _PICTURE),
    "wan22-modular": Family(
        "Wan22ModularPipeline", partial(tiny.wan, two_stage=True), dict(_CLIP, guidance_scale_2=2.0)
    ),
    "ltx2-modular": Family("LTX2ModularPipeline", tiny.ltx2, dict(_CLIP, max_sequence_length=128)),
}
_GUIDERS = {"guidance_scale": "guider", "guidance_scale_2": "guider_2"}


def build(name, root):
    """Writes the checkpoint under `root`, unless it is there already."""
    spec, target = OTHERS[name], root / name
    if target.is_dir():
        return target
    root.mkdir(parents=True, exist_ok=True)
    with torch.random.fork_rng(devices=[]), tempfile.TemporaryDirectory(dir=root) as scratch:
        torch.manual_seed(0)
        parts = spec.parts()
        for component, part in parts.items():
            if isinstance(part, torch.nn.Module):
                randomise(part, f"{name}/{component}")
        kind = getattr(df, spec.pipeline)
        if issubclass(kind, df.ModularPipeline):
            pipeline = kind()
            pipeline.update_components(**parts)
        else:
            pipeline = kind(**parts)
        pipeline.save_pretrained(f"{scratch}/model")
        if not target.is_dir():  # or another process was quicker
            Path(scratch, "model").rename(target)
    return target


def stock_pixels(pipe, prompt="a cat", seed=0, **arguments):
    """From any untouched pipeline. A modular one gets its scales through its guiders."""
    arguments |= dict(prompt=prompt, generator=torch.Generator().manual_seed(seed), output_type="np")
    if isinstance(pipe, df.ModularPipeline):
        for scale, guider in _GUIDERS.items():
            if scale in arguments:
                pipe.update_components(**{guider: getattr(pipe, guider).new(guidance_scale=arguments.pop(scale))})
        state = pipe(**arguments)
        made = state.get("videos" if "num_frames" in arguments else "images")
    else:
        made = pipe(**arguments)[0]
    return (np.asarray(made[0]) * 255).round().astype(np.uint8)


class StockRank:
    """One worker of a pipeline that has no family, with no engine and no compiler."""

    def __init__(self, folder, **settings):
        settings = dict(enforce_eager=True, diffusion_load_format="diffusers") | settings
        self.config = build_config(model=folder, **settings)
        with describing_here():
            self.model = open_model(self.config)
        self.runner = PipelineRunner(self.model, self.config, torch.device("cpu"), torch.float32)
        self.courses = []  # of the last request

    def job(self, prompt="a cat", seed=0, image=None, mask_image=None, **settings):
        request = Request(prompt, settings, pictures=[image] if image else [], mask=mask_image)
        defaults = resolve_defaults(self.model, self.config.default_sampling_params)
        library = LoraLibrary(self.model, self.config)
        resolved = resolve_settings(self.model, defaults, request, library, self.config.max_generated_image_size)
        return Job("job", resolved, Noise(seed), 0)

    def output(self, **request):
        job = self.job(**request)
        self.courses = []
        done = self.runner.execute(Encode([job]))
        while not done.failures and not (self.courses and self.courses[-1].stage is Stage.DECODE):
            done = self.runner.execute(Step([job.id]))
            self.courses += done.courses.values()
        if not done.failures:
            done = self.runner.execute(Decode([job.id]))
        if done.failures:
            raise done.failures[job.id]
        return done.outputs[job.id]

    def pixels(self, **request):
        return self.output(**request).data


def sibling(pipe, kind):
    return kind(**pipe.components)


def sample_mask(size=(128, 96)):
    """White, and so redrawn, on the right."""
    mask = Image.new("L", size)
    mask.paste(255, (size[0] // 2, 0, *size))
    return mask
