"""Finds the settings of a request that cannot apply here, and that vLLM-Omni would drop for this model.

The tables follow the source of vLLM-Omni 0.32. What only one family reads there stands in that family's settings.
"""

from collections.abc import Collection, Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, PositiveFloat, PositiveInt

from impasto.catalog.inputs import Given
from impasto.catalog.model import Model
from impasto.catalog.pipeline_arguments import name_in
from impasto.catalog.resolve import validated
from impasto.catalog.settings import SIDES, Prompt, Scale, Settings, Share, Shift, Side, is_neutral

# Whatever the model, these choose the weights, or stand for an input or go with one.
_ALWAYS_READ = {
    *("lora", "prompt_embeds", "negative_prompt_embeds", "latents"),
    *("prompt_attention_mask", "negative_prompt_attention_mask"),
    *("controlnet_conditioning_scale", "control_guidance_start", "control_guidance_end"),
}
_READ_FOR_VIDEO = {"enable_frame_interpolation", "video_codec_options"}
# Keys of models that have a pipeline of their own there, and run as their stock pipeline here.
_READ_FOR_STOCK_PIPELINES = {
    *("apply_pe", "motion_score", "sample_audio", "frame_num", "is_enable_stage2", "use_cfg_zero_star"),
    *("use_zero_init", "zero_steps"),
}
_READ_FOR_STOCK_VIDEO = {"flow_shift", "sample_solver", "sigmas"}


class KnownSettings(BaseModel):
    """The settings that vLLM-Omni knows by name, with the values that they may have even where they are not read."""

    model_config = ConfigDict(allow_inf_nan=False)

    negative_prompt: Prompt | None = None
    width: Side | None = None
    height: Side | None = None
    num_inference_steps: PositiveInt | None = None
    num_outputs_per_prompt: Annotated[int, Field(ge=1, le=10)] | None = None
    guidance_scale: Scale | None = None
    guidance_scale_2: Scale | None = None
    true_cfg_scale: Scale | None = None
    guidance_rescale: Share | None = None
    cfg_normalize: bool | None = None
    boundary_ratio: Share | None = None
    strength: Share | None = None
    flow_shift: Shift | None = None
    sample_solver: str | None = None
    sigmas: list[Share] | None = None
    timesteps: list[NonNegativeFloat] | None = None
    eta: NonNegativeFloat | None = None
    max_sequence_length: PositiveInt | None = None
    layers: Annotated[int, Field(ge=2, le=10)] | None = None
    resolution: PositiveInt | None = None
    use_en_prompt: bool | None = None
    bot_task: str | None = None
    system_prompt: Prompt | None = None
    use_system_prompt: str | None = None
    sys_type: str | None = None
    quality: Literal["lossless", "high"] | None = None
    background: Literal["auto", "opaque", "transparent"] | None = None
    priority: int | None = None
    slo_ms: PositiveFloat | None = None

    num_frames: PositiveInt | None = None
    fps: Annotated[float, Field(ge=1)] | None = None
    frame_rate: PositiveFloat | None = None
    seconds: PositiveFloat | None = None
    aspect_ratio: str | None = None
    short_edge: PositiveInt | None = None
    start_time_seconds: NonNegativeFloat | None = None
    generate_sound: bool | None = None
    sound_duration: PositiveFloat | None = None
    decode_timestep: float | list[float] | None = None
    decode_noise_scale: float | list[float] | None = None
    enable_frame_interpolation: bool | None = None
    frame_interpolation_exp: PositiveInt | None = None
    frame_interpolation_scale: PositiveFloat | None = None
    frame_interpolation_model_path: str | None = None
    return_trajectory_latents: bool | None = None
    return_trajectory_decoded: bool | None = None


def dropped_settings(model: Model, defaults: Settings, asked: Mapping[str, Any], given: Given) -> set[str]:
    """The names in `asked` that may be set aside. It raises `RequestError` if any of them has a bad value."""
    kind = model.family.settings
    lacking = {name for name in asked if not _takes(model, kind.aliases.get(name, name), given)}
    dropped = {name for name in lacking if not _is_read_there(model, name) and _asks_for_something(name, asked[name])}
    if model.has_family:
        idle = _over(defaults, model, {name: asked[name] for name in asked.keys() - lacking}).idle_settings(given)
        dropped |= {name for name in asked.keys() - lacking if kind.aliases.get(name, name) in idle}
    check_values(model, asked, dropped)
    return dropped


def vllm_omni_values(model: Model, defaults: Settings, asked: Mapping[str, Any], given: Given) -> dict[str, Any]:
    """Other values for the settings that vLLM-Omni reads in another way than stock does."""
    if not model.has_family:
        return {}
    kind = model.family.settings
    own = {name: value for name, value in asked.items() if kind.aliases.get(name, name) in kind.model_fields}
    return _over(defaults, model, own).vllm_omni_values(given)


def _over(defaults: Settings, model: Model, asked: Mapping[str, Any]) -> Settings:
    own = validated(model, model.family.settings, {**asked, "prompt": ""})
    return defaults.derive(**{name: getattr(own, name) for name in own.model_fields_set})


def lacks_its_input(model: Model, asked: Mapping[str, Any], given: Given) -> set[str]:
    """`strength`, if the request brings nothing to start from. A default is for the requests that do."""
    starts_from_pictures = not (model.has_family and model.makes_video)
    has_start = given.video is not None or (bool(given.pictures) and starts_from_pictures)
    return set() if has_start else asked.keys() & {"strength"}


def check_values(model: Model, asked: Mapping[str, Any], names: Collection[str]) -> None:
    validated(model, KnownSettings, {name: asked[name] for name in names})


def _takes(model: Model, name: str, given: Given) -> bool:
    if name in ("num_frames", "fps", "seconds"):
        return model.makes_video
    if model.has_family:
        return name in model.family.settings.model_fields
    call = model.checkpoint.call
    if name == "output_type":  # every call has it, but the route decides
        return False
    return name_in(call, name) in call or (name in SIDES and bool(given.pictures))


def _is_read_there(model: Model, name: str) -> bool:
    read = _ALWAYS_READ | model.family.settings.read_by_vllm_omni
    if not model.has_family:
        read |= _READ_FOR_STOCK_PIPELINES
    if model.makes_video:
        read |= _READ_FOR_VIDEO if model.has_family else _READ_FOR_VIDEO | _READ_FOR_STOCK_VIDEO
    return name in read


def _asks_for_something(name: str, value: Any) -> bool:
    """False for the defaults that clients send to every model, which pass in either mode and are not worth naming."""
    if name == "num_frames":
        return str(value) != "1"
    return name == "bot_task" or not is_neutral(name, value)
