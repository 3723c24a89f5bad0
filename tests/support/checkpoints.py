"""Tiny random-weight checkpoints, each in its released layout. Nothing is downloaded."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import diffusers as df
import torch

from tests.support import native
from tests.support import tiny_pipelines as tiny
from tests.support.families import Family, collected
from tests.support.published import SD3, WAN_I2V, published_index, restore_configs
from tests.support.random_weights import randomise
from tests.support.text_encoders import WIDTH, Parts

_STEPS: Parts = dict(num_inference_steps=4)
_SIZE: Parts = dict(_STEPS, height=96, width=128)  # not square, so swapped axes show
_NEGATIVE: Parts = dict(negative_prompt="blurry, low quality")
_EMBEDDED: Parts = dict(_SIZE, guidance_scale=4.0, max_sequence_length=64)
_CFG: Parts = dict(_SIZE, **_NEGATIVE, guidance_scale=4.0)
_TRUE_CFG: Parts = dict(_SIZE, **_NEGATIVE, true_cfg_scale=4.0)
_EDIT: Parts = dict(_TRUE_CFG, input_resolution=64)
_WAN: Parts = dict(_CFG, height=64, width=96, num_frames=9)
_LTX: Parts = dict(_WAN, max_sequence_length=128)
_WAN_I2V = partial(tiny.wan, two_stage=False, in_channels=36, image_dim=WIDTH, added_kv_proj_dim=64)
_LAYERED = partial(tiny.qwen, sees=True, model="Qwen-Image-Layered")
_EDIT_2511 = partial(tiny.qwen, sees=True, model="Qwen-Image-Edit-2511")

# One for each family of the registry, and for each variant that has its own way through the parallel code.
MATRIX: dict[str, Family] = {
    "qwen-image": Family("QwenImagePipeline", tiny.qwen, _TRUE_CFG),
    "qwen-edit": Family("QwenImageEditPipeline", partial(tiny.qwen, sees=True), _EDIT, 1),
    "qwen-edit-2511": Family("QwenImageEditPlusPipeline", _EDIT_2511, _EDIT, 2),
    "qwen-layered": Family("QwenImageLayeredPipeline", _LAYERED, dict(_TRUE_CFG, layers=2), 1),
    "z-image": Family("ZImagePipeline", tiny.z_image, _CFG),
    "flux1": Family("FluxPipeline", tiny.flux1, _EMBEDDED),
    "flux2-dev": Family("Flux2Pipeline", partial(tiny.flux2, dev=True), _EMBEDDED | dict(max_sequence_length=96), 2),
    "flux2-klein": Family("Flux2KleinPipeline", partial(tiny.flux2, dev=False), _EMBEDDED, 2),
    "sd3-medium": Family("StableDiffusion3Pipeline", tiny.sd3, dict(_CFG, max_sequence_length=32)),
    "longcat": Family("LongCatImagePipeline", tiny.longcat, dict(_CFG, enable_prompt_rewrite=False)),
    "longcat-edit": Family("LongCatImageEditPipeline", partial(tiny.longcat, edit=True), _CFG, 1, 32),
    "ovis": Family("OvisImagePipeline", tiny.ovis, _CFG),
    "wan21": Family("WanPipeline", partial(tiny.wan, two_stage=False), _WAN),
    "wan22": Family("WanPipeline", partial(tiny.wan, two_stage=True), dict(_WAN, guidance_scale_2=3.0)),
    "wan21-i2v": Family("WanImageToVideoPipeline", _WAN_I2V, _WAN, 1),
    "ltx2": Family("LTX2Pipeline", tiny.ltx2, _LTX, token_side=32),
    **collected("MATRIX"),
}
VARIANTS: dict[str, Family] = {
    "qwen-edit-2509": Family("QwenImageEditPlusPipeline", partial(tiny.qwen, sees=True), _EDIT, 2),
    "flux1-schnell": Family("FluxPipeline", partial(tiny.flux1, guidance=False), _EMBEDDED),
    "flux2-distilled": Family("Flux2KleinPipeline", partial(tiny.flux2, dev=False, is_distilled=True), _EMBEDDED, 2),
    "sd3-large": Family("StableDiffusion3Pipeline", partial(tiny.sd3, ()), _CFG),
    "sd3-without-t5": Family(
        "StableDiffusion3Pipeline", lambda: tiny.sd3((), SD3) | dict(text_encoder_3=None, tokenizer_3=None), _CFG
    ),
    "wan21-flf2v": Family("WanImageToVideoPipeline", partial(_WAN_I2V, pos_embed_seq_len=10), _WAN, 2),
    "wan22-i2v": Family("WanImageToVideoPipeline", partial(tiny.wan, two_stage=True, in_channels=36), _WAN, 2),
    "wan22-5b": Family("WanPipeline", tiny.wan_5b, _WAN, 1, 32),
    "ltx23": Family(
        "LTX2Pipeline", partial(tiny.ltx2, later=True), dict(_LTX, spatio_temporal_guidance_blocks=[1]), 0, 32
    ),
    **collected("VARIANTS"),
}
# The families that diffusers lacks. They are in the layout matrix too.
_HUNYUAN = partial(Family, "HunyuanImage3ForCausalMM", token_side=4)
_SHAPED: Parts = dict(_STEPS, height=48, width=80)
NATIVE: dict[str, Family] = {
    "omnigen2": Family(
        "OmniGen2Pipeline", native.omnigen2, dict(_CFG, image_guidance_scale=2.0), 2, write=native.write_omnigen2
    ),
    "hunyuan-instruct": _HUNYUAN(
        native.hunyuan, dict(_SHAPED, max_new_tokens=6), 2, write=partial(native.write_hunyuan, instruct=True)
    ),
    "dreamid": Family("DreamIDOmni", native.dreamid, _WAN, 2, 32, voices=2, write=native.write_dreamid),
}
FAMILIES: dict[str, Family] = {
    **MATRIX,
    **NATIVE,
    "hunyuan": _HUNYUAN(native.hunyuan, _SHAPED, write=native.write_hunyuan),
    **VARIANTS,
    "sdxl": Family("StableDiffusionXLPipeline", tiny.sdxl, _CFG),
    "sdxl-inpaint": Family("StableDiffusionXLInpaintPipeline", tiny.sdxl, _CFG, 1),
    "cogvideo": Family("CogVideoXPipeline", tiny.cogvideo, dict(_CFG, height=32, width=32, num_frames=9)),
    # 200 MB, with an encoder that is larger than the transformer.
    "qwen-image-memory": Family(
        "QwenImagePipeline",
        partial(
            tiny.qwen,
            dict(hidden_size=256, intermediate_size=4096, num_hidden_layers=10, num_attention_heads=32),
            num_attention_heads=12,
            num_layers=12,
            joint_attention_dim=256,
        ),
        _TRUE_CFG,
    ),
    "qwen-image-bench": Family(
        "QwenImagePipeline",
        partial(tiny.qwen, num_attention_heads=8, attention_head_dim=64, num_layers=6, axes_dims_rope=(8, 28, 28)),
        dict(_TRUE_CFG, height=256, width=256),
    ),
}
# The models whose released model_index.json is at hand.
_INDEXES = {
    "z-image": "Z-Image-Turbo",
    "flux1": "FLUX.1-dev",
    "flux1-schnell": "FLUX.1-schnell",
    "sd3-large": SD3,
    "wan21-i2v": WAN_I2V,
}


# Under their own names these would get the released models' cards, and stock would not.
_FOLDERS = {"qwen-image": "tiny-qwen", "z-image": "tiny-z"}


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


def _save(kind: type, parts: Parts, folder: Path) -> None:
    if issubclass(kind, df.ModularPipeline):
        pipeline = kind()
        pipeline.update_components(**parts)
    else:
        pipeline = kind(**parts)
    pipeline.save_pretrained(str(folder))


def build(family: str, root: Path) -> Path:
    """Write the checkpoint under root unless it is there already. Delete it to force a rebuild."""
    spec, target = FAMILIES[family], root / _FOLDERS.get(family, family)
    if target.is_dir():
        return target
    root.mkdir(parents=True, exist_ok=True)
    with _isolated(), tempfile.TemporaryDirectory(dir=root, prefix=".building-") as scratch:
        parts = spec.parts()
        for name, part in parts.items():
            if isinstance(part, torch.nn.Module):
                randomise(part, f"{family}/{name}")
        staged = Path(scratch) / family
        if spec.write:
            spec.write(parts, staged)
        else:
            _save(getattr(df, spec.pipeline), parts, staged)
            restore_configs(parts, staged)
        if family in _INDEXES:
            (staged / "model_index.json").write_text(json.dumps(published_index(_INDEXES[family]), indent=2))
        try:
            staged.rename(target)
        except OSError:
            if not target.is_dir():  # otherwise a concurrent build won
                raise
    return target
