"""Tiny ControlNets with the released ones' configs and every parameter random, and the stock pipelines with them."""

import json
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import diffusers as df
import torch
from safetensors.torch import save_file

from impasto.engine.intake import Intake
from impasto.request import Request
from tests.support import checkpoints
from tests.support import tiny_pipelines as tiny
from tests.support.random_weights import randomise
from tests.support.rank import Rank
from tests.support.requests import mixed_requests, plain_request, sample_picture
from tests.support.stock import Stock
from tests.support.text_encoders import WIDTH

# As the released ones, less their sizes. Z-Image's are from VideoX-Fun's config/z_image.
_Z = dict(dim=96, n_heads=6, n_kv_heads=6, control_layers_places=[0, 2], control_in_dim=16)
_Z2 = dict(_Z, control_in_dim=33, control_refiner_layers_places=[0, 1])
_JOINT = dict(tiny.HEADS, axes_dims_rope=list(tiny.ROPE), joint_attention_dim=WIDTH, num_layers=2)
_FLUX = dict(_JOINT, pooled_projection_dim=WIDTH, guidance_embeds=True)


@dataclass(frozen=True)
class Case:
    family: str
    prefix: str  # of its classes in diffusers
    config: dict[str, Any]
    settings: dict[str, Any]  # that a request needs


CASES = {
    "z-1.0": Case("z-image", "ZImage", _Z, {}),
    "z-2.0": Case("z-image", "ZImage", dict(_Z2, add_control_noise_refiner="control_layers"), {}),
    "z-2.1": Case("z-image", "ZImage", dict(_Z2, add_control_noise_refiner="control_noise_refiner"), {}),
    "qwen": Case("qwen-image", "QwenImage", _JOINT, {}),
    "flux-union": Case("flux1", "Flux", dict(_FLUX, num_single_layers=2, num_mode=10), dict(control_mode=4)),
    "flux-double": Case("flux1", "Flux", dict(_FLUX, num_single_layers=0), {}),
}
ONE_OF_EACH = ["z-2.1", "qwen", "flux-union"]


def _deeper_parts(family):
    """More blocks than the ControlNet has, or a residual could follow the wrong one unseen."""
    parts = checkpoints.FAMILIES[family].parts()
    depths = {"z-image": dict(n_layers=4), "qwen-image": dict(num_layers=3)}
    depth = depths.get(family, dict(num_layers=3, num_single_layers=3))
    transformer = parts["transformer"]
    return parts | dict(transformer=type(transformer).from_config(transformer.config, **depth))


def _built_once(target, write):
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        with torch.random.fork_rng(devices=[]), tempfile.TemporaryDirectory(dir=target.parent) as scratch:
            write(staged := Path(scratch) / "staged")
            try:
                staged.rename(target)
            except OSError:
                assert target.exists()  # a concurrent build won
    return target


def base_folder(name, root):
    family = CASES[name].family

    def write(folder):
        parts = _deeper_parts(family)
        for component, part in parts.items():
            if isinstance(part, torch.nn.Module):
                randomise(part, f"{family}/{component}")
        getattr(df, checkpoints.FAMILIES[family].pipeline)(**parts).save_pretrained(folder)

    return _built_once(root / "controlnets" / f"base-{CASES[name].prefix[0]}", write)


def new_controlnet(name, **changes):
    case = CASES[name]
    model = getattr(df, f"{case.prefix}ControlNetModel")(**case.config | changes)
    randomise(model, f"{name}/controlnet")
    return model.eval()


def controlnet_folder(name, root):
    return _built_once(root / "controlnets" / name, new_controlnet(name).save_pretrained)


def lone_file(name, path, **changes):
    """The weights with no config. Z-Image's 2.0 comes with a refiner whose first layer is still zero."""
    weights = new_controlnet(name, **changes).state_dict()
    if name == "z-2.0":
        weights = new_controlnet("z-2.1").state_dict() | weights
        weights["control_noise_refiner.0.before_proj.weight"].zero_()
    save_file(weights, path)
    return path


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def controlled_stock(name, root, variant=""):
    """`variant` is as in FluxControlNetImg2ImgPipeline."""
    stock = Stock(base_folder(name, root))
    kind = getattr(df, f"{CASES[name].prefix}ControlNet{variant}Pipeline")
    parts = {component: part for component, part in stock.pipe.components.items() if part is not None}
    stock.pipe = kind(**parts, controlnet=new_controlnet(name))
    stock.pipe.set_progress_bar_config(disable=True)
    return stock


class ControlRank(Rank):
    """A rank whose requests may have a `control_image`."""

    @classmethod
    def of(cls, name, root, **settings):
        return cls(base_folder(name, root), **dict(controlnet=controlnet_folder(name, root)) | settings)

    def job(self, name, prompt, seed, decode=True, pictures=(), mask=None, control_image=None, **settings):
        request = Request(prompt, settings, seed=seed, decode=decode, pictures=pictures, mask=mask)
        (job,) = Intake(self.model, self.config).jobs(name, replace(request, control=control_image))
        return job


def controlled_request(name, **changes):
    """Of 5 x 7 tokens, with guidance, and with a control picture of another size."""
    case = CASES[name]
    request = plain_request(case.family, height=80, width=112, control_image=sample_picture(3, (100, 70)))
    if case.family == "flux1":
        request |= dict(true_cfg_scale=2.0, negative_prompt="blurry")
    return request | case.settings | changes


def mixed_batch(name):
    """A plain request among three with other control pictures, scales and ranges."""
    case = CASES[name]
    first, plain, third, last = mixed_requests(case.family)
    return [
        first | case.settings | dict(control_image=sample_picture(1), controlnet_conditioning_scale=0.6),
        plain,
        third | case.settings | dict(control_image=sample_picture(2), controlnet_conditioning_scale=1.2),
        last | case.settings | dict(control_image=sample_picture(3), control_guidance_start=0.2),
    ]
