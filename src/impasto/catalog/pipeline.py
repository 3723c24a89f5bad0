"""A diffusers pipeline that has no family here. Its settings are the arguments of its call."""

from collections.abc import Iterator
from math import ceil
from typing import Annotated, Any, ClassVar, Self

from PIL import Image
from pydantic import BeforeValidator, ConfigDict, PrivateAttr, TypeAdapter, ValidationError

from impasto.catalog.checkpoint import Checkpoint
from impasto.catalog.inputs import Given, Inputs, Picture, Size, opaque, sides_for
from impasto.catalog.pipeline_arguments import (
    CLIP_ALIASES,
    DURATIONS,
    UPSCALERS,
    Call,
    areas_of,
    check_ceilings,
    check_schedule,
    name_in,
    steps_of,
)
from impasto.catalog.pipeline_calls import call_for, pipeline_for
from impasto.catalog.samplers import as_list
from impasto.catalog.settings import SIDES, Extent, Prompt, Settings, is_neutral, too_many_pixels
from impasto.catalog.settings_kinds import ClipSettings
from impasto.config.ceilings import MAX_FRAMES, MAX_PICTURES
from impasto.errors import RequestError, describe_invalid, nearest, supported

LACKS = "batching and parallelism within a replica"
_SCALARS: dict[str, Any] = {"bool": bool, "int": int, "float": float, "str": Prompt}
_TYPES = _SCALARS | {"numbers": list[int | float], "pair": tuple[int, int]}
_FINITE = ConfigDict(allow_inf_nan=False)
# What a pipeline chooses for itself is priced low, so that its own defaults are not refused on a guess.
_LEAST_USUAL_SIDE = 512
_LEAST_USUAL_FRAMES = 16
_USUAL_INPUT_PIXELS = 1024 * 1024  # to which a pipeline scales a reference, unless its output is larger

AnyLevels = Annotated[Any, BeforeValidator(as_list)]


def _typed(name: str, value: Any, kind: str) -> Any:
    """An argument's value, as the type that the call declares."""
    try:
        return TypeAdapter(_TYPES[kind], config=_FINITE).validate_python(value)
    except ValidationError as error:
        problem: dict[str, Any] = {**error.errors()[0], "loc": (name,)}
        if problem["type"] == "missing":  # the second of a pair
            problem |= {"type": "short", "msg": "must be two whole numbers"}
        raise RequestError(describe_invalid([problem]), param=name) from None


def _grid_of(checkpoint: Checkpoint) -> int:
    """What the sides are multiples of: a UNet takes any latents, and most transformers take them in pairs."""
    return 8 if {"unet", "vae"} <= set(checkpoint.components()) else 16


class PipelineSettings(Settings):
    """The settings of a stock pipeline: any argument of its call that has a plain type."""

    model_config = ConfigDict(extra="allow")

    takes_mask = True
    text_in_sequence = False

    # The call gives these their meaning, if it takes them at all: its sigmas need not be a flow's.
    sample_solver: Any = None
    sigmas: AnyLevels = None
    timesteps: AnyLevels = None
    flow_shift: Any = None

    _arguments: dict[str, Any] = PrivateAttr(default_factory=dict)
    _pipeline: str = PrivateAttr("")
    _sides: dict[str, int] = PrivateAttr(default_factory=dict)  # of the output, as far as they are known beforehand

    @property
    def guided(self) -> bool:
        return False

    @property
    def asked_sigmas(self) -> None:
        return None

    def find_warnings(self, given: Given) -> Iterator[str]:
        call = call_for(given)
        name = "true_cfg_scale" if "true_cfg_scale" in call else "guidance_scale"
        scale = self._arguments.get(name, call.get(name, {}).get("default"))
        is_asked = "negative_prompt" in given.names and (self.negative_prompt or "").strip()
        if is_asked and isinstance(scale, int | float) and scale <= 1:
            yield f"negative_prompt has no effect in most pipelines at {name}={scale:g}"

    @property
    def size(self) -> str:
        return super().size if {"width", "height"} <= self._arguments.keys() else "auto"

    @property
    def arguments(self) -> dict[str, Any]:
        """The arguments of the call. What is not here takes the pipeline's default."""
        return dict(self._arguments)

    @property
    def pipeline(self) -> str:
        """The class that runs the request: the checkpoint's own, or the sibling that takes its picture or mask."""
        return self._pipeline

    @property
    def asked_sides(self) -> dict[str, int]:
        """The width and the height, where the request or the operator gives them."""
        return {name: getattr(self, name) for name in SIDES if name in self.model_fields_set}

    @property
    def crops_to_mask(self) -> bool:
        """Whether the pipeline redraws only the part around the mask, and pastes that into the picture."""
        return "padding_mask_crop" in self._arguments

    @property
    def extent(self) -> Extent:
        width, height = (self._sides.get(name, _LEAST_USUAL_SIDE) for name in SIDES)
        pixels = max([width * height, *areas_of(self._arguments).values()])
        input_pixels = super().extent.input_pixels
        if self._arguments.get("_auto_resize", True):
            input_pixels = min(input_pixels, max(pixels, _USUAL_INPUT_PIXELS))
        return Extent(pixels, self.frames_made, input_pixels)

    @classmethod
    def picture_counts(cls, checkpoint: Checkpoint) -> range:
        if "image" not in checkpoint.call:
            return range(1)
        image = checkpoint.call["image"]
        return range(int(image["required"]), 2 if image.get("redrawn") else MAX_PICTURES + 1)

    def size_from_pictures(self, given: Given) -> Size:
        """The first picture's shape: at the one side that is asked for, or else at its own size, within the limit."""
        picture = given.pictures[0]
        if size := size_at_one_side(self, given):
            return size
        if zoom := UPSCALERS.get(given.checkpoint.pipeline):
            return picture.width * zoom, picture.height * zoom
        return size_within(picture, given.max_pixels)

    def check(self, given: Given) -> None:
        call = call_for(given)
        if given.mask is not None and "mask_image" not in call:
            raise RequestError("this model cannot use a mask", param="mask")
        if given.mask is None and given.pictures and call.get("mask_image", {}).get("required"):
            raise RequestError("this model needs a mask", param="mask")
        if len(given.pictures) > 1 and call["image"].get("redrawn"):
            raise RequestError(f"a mask goes with 1 input image (got {len(given.pictures)})", param="image")

    def adapt(self, given: Given) -> Self:
        call = call_for(given)
        usable = [name for name, argument in call.items() if argument["type"]]
        arguments = {}
        for name, value in self._for_the_call(given).items():
            if name not in call and name in given.checkpoint.call:  # a default for a sibling's requests
                continue
            if name not in usable:
                hint = nearest(name, usable) + supported(usable)
                raise RequestError(f"{name!r:.80} is not a setting of this pipeline{hint}", param=name)
            arguments[name] = _typed(name, value, call[name]["type"])
        if arguments.get("true_cfg_scale", 1) > 1 and "negative_prompt" in usable:
            arguments.setdefault("negative_prompt", " ")  # or these pipelines do not guide
        if "max_area" in usable and arguments.keys() & SIDES:  # or it keeps only the shape of the size
            arguments = dict(width=self.width, height=self.height, max_area=self.width * self.height) | arguments
        if call.get("image", {}).get("redrawn") and not 0 < arguments.get("strength", 1) <= 1:
            raise RequestError("strength must be above 0, and at most 1", param="strength")
        check_ceilings(arguments, call)
        check_schedule(arguments, given.names)
        return self.derive(
            _arguments=arguments,
            _pipeline=pipeline_for(given),
            _sides=self._known_sides(arguments, given),
            num_inference_steps=steps_of(arguments) or self.num_inference_steps,
        )

    def _known_sides(self, arguments: dict[str, Any], given: Given) -> dict[str, int]:
        """From the request, the call's defaults or the first picture. The pipeline chooses any other."""
        call = call_for(given)
        chooses_its_area = self.frame_rate is not None or call.keys() & {"max_area", "output_resolution"}
        follows_picture = given.pictures and ("width" not in call or not chooses_its_area)
        sides = {}
        for name in SIDES:
            from_picture = getattr(self, name) if follows_picture else None
            if length := arguments.get(name) or call.get(name, {}).get("default") or from_picture:
                sides[name] = length
        return sides

    def check_pixels(self, most: int) -> None:
        """A size that the pipeline chooses is checked by the worker, before the first step."""
        if len(self._sides) == len(SIDES) and self._sides["width"] * self._sides["height"] > most:
            raise too_many_pixels("size {width}x{height}".format_map(self._sides), most, "size")
        for name, pixels in areas_of(self._arguments).items():
            if pixels > most:
                raise too_many_pixels(f"{name} {self._arguments[name]!s:.30}", most, name)

    def _for_the_call(self, given: Given) -> dict[str, Any]:
        """The settings that the pipeline must take."""
        call = call_for(given)
        chosen = self.model_dump(exclude_unset=True, exclude_none=True)
        if given.pictures and call["image"].get("redrawn"):  # or some would make a square of it
            grid = _grid_of(given.checkpoint)
            chosen = {name: max(16, getattr(self, name) // grid * grid) for name in SIDES} | chosen
        if chosen.pop("seconds", None):
            chosen["num_frames"] = self.num_frames
        # Where the call lacks these, they are applied here, or say nothing.
        dispensable = {name for name, value in chosen.items() if is_neutral(name, value)}
        if self.frame_rate:
            dispensable.add("fps")
        if given.pictures:
            dispensable |= {"width", "height"}
        if not self.prompt:
            dispensable.add("prompt")
        if self.num_frames == 1:
            dispensable.add("num_frames")
        names = {name: name_in(call, name) for name in chosen}
        taken = {name for name, argument in call.items() if argument["type"]}
        return {own: chosen[name] for name, own in names.items() if own in taken or name not in dispensable}

    def scale_inputs(self, given: Given) -> Inputs:
        """The pictures within the operator's limit; or, where the output's size follows theirs, at the size for it."""
        if "width" in call_for(given) and not self.crops_to_mask:  # for a crop, the picture has the mask's size
            sizes = [size_within(picture, given.max_pixels) for picture in given.pictures]
        else:
            zoom = UPSCALERS.get(given.checkpoint.pipeline, 1)
            sizes = [(max(1, self.width // zoom), max(1, self.height // zoom))] * len(given.pictures)
        return Inputs(tuple(map(Picture.of, map(opaque, given.pictures), sizes)))


class ClipPipelineSettings(ClipSettings, PipelineSettings):
    """For a pipeline whose call takes a number of frames."""

    aliases: ClassVar = CLIP_ALIASES

    # As in `PipelineSettings`. Pydantic takes a field from the first base that has it, even an inherited one.
    sample_solver: Any = None
    sigmas: AnyLevels = None
    timesteps: AnyLevels = None
    flow_shift: Any = None

    _knows_length: bool = PrivateAttr(False)

    @property
    def extent(self) -> Extent:
        return super().extent._replace(frames=self.num_frames if self._knows_length else _LEAST_USUAL_FRAMES)

    def adapt(self, given: Given) -> Self:
        """A copy whose `num_frames` is the most that the call may make."""
        adapted = super().adapt(given)
        arguments = adapted.arguments
        if name_in(call_for(given), "num_frames") in arguments:
            return adapted.derive(_knows_length=True)
        if not (durations := arguments.keys() & DURATIONS):
            return adapted
        longest = max(durations, key=arguments.__getitem__)
        if arguments[longest] * self.fps > MAX_FRAMES:
            raise RequestError(f"{longest} x fps must be at most {MAX_FRAMES} frames", param=longest)
        return adapted.derive(num_frames=ceil(max(1, arguments[longest] * self.fps)), _knows_length=True)


def settings_of(call: Call) -> type[PipelineSettings]:
    return ClipPipelineSettings if name_in(call, "num_frames") in call else PipelineSettings


def card_of(call: Call) -> dict[str, Any]:
    """The call's defaults that the engine must know: it counts steps, and names a clip's length before it is made."""
    settings = {"num_inference_steps", "num_frames", "fps"} & settings_of(call).model_fields.keys()
    defaults = {name: call.get(name_in(call, name), {}).get("default") for name in settings}
    return {name: default for name, default in defaults.items() if default}


def size_at_one_side(settings: Settings, given: Given) -> Size | None:
    """The first picture's shape at the side that the request gives, or None if it gives neither."""
    picture = given.pictures[0]
    if "width" in given.names:
        return settings.width, max(1, round(picture.height * settings.width / picture.width))
    if "height" in given.names:
        return max(1, round(picture.width * settings.height / picture.height)), settings.height
    return None


def size_within(picture: Image.Image, max_pixels: int | None) -> Size:
    if max_pixels is None or picture.width * picture.height <= max_pixels:
        return picture.size
    width, height = sides_for(picture, max_pixels)
    return max(1, int(width)), max(1, int(height))
