"""A request's canvas: the picture or the video that its sample starts from, in place of pure noise."""

from dataclasses import replace
from math import sqrt

from PIL import Image

from impasto.catalog.checkpoint import Checkpoint
from impasto.catalog.inputs import Footage, Given, Inputs, Picture, Size, opaque
from impasto.catalog.settings import LEAST_FPS, LONGEST_SIDE, MOST_FPS, SIDES, Settings
from impasto.catalog.settings_kinds import CanvasSettings, ClipSettings
from impasto.config.ceilings import MAX_FRAMES
from impasto.errors import RequestError
from impasto.request import InputVideo


def accepted_pictures(kind: type[Settings], checkpoint: Checkpoint) -> range:
    """How many pictures a request may have: an editor's references, or else one to start from."""
    counts = kind.picture_counts(checkpoint)
    starts_from_one = issubclass(kind, CanvasSettings) and kind.starts_from_pictures
    return range(2) if starts_from_one and max(counts) == 0 else counts


def check_video(kind: type[Settings], given: Given) -> None:
    """Refuses a video that the model cannot start from."""
    if given.video is None:
        return
    if not kind.takes_video(given.checkpoint):
        raise RequestError("this model cannot start from a video", param="video_reference")
    if given.pictures and not kind.video_is_control:
        raise RequestError("give an input image or an input video, not both", param="video_reference")
    if given.video.frame_count < 1:
        raise RequestError("the input video has no frames", param="video_reference")


def check_video_mask(kind: type[Settings], given: Given) -> None:
    """Refuses a video's mask that has no video, or that the model cannot use."""
    if given.mask_video is not None and not kind.video_is_control:
        raise RequestError("this model cannot use a mask for each frame", param="mask_video")
    if given.mask_video is not None and given.mask is not None:
        raise RequestError("give a mask or a mask_video, not both", param="mask_video")
    if kind.video_is_control and given.video is None and (given.mask or given.mask_video):
        raise RequestError("a mask needs an input video", param="mask" if given.mask else "mask_video")


def with_canvas(settings: Settings, given: Given) -> tuple[Settings, Given]:
    """The settings with the strength and the size that a canvas implies, and the request as the family's hooks see it.

    A picture that is only started from is no reference, so it leaves `Given.pictures`.
    """
    if given.video is not None and settings.video_is_control:
        return _from_video(settings, given, given.video), given
    if not isinstance(settings, CanvasSettings):
        return settings, given
    if given.video is not None:
        settings = settings.derive(strength=settings.strength or settings.default_strength)
        return _from_video(settings, given, given.video), given
    if not (given.pictures and settings.starts_from_pictures):
        if "strength" in given.names:
            source = "an input image" if settings.starts_from_pictures else "an input video"
            raise RequestError(f"strength needs {source} to start from", param="strength")
        return settings.derive(strength=None), given  # the operator's default is for requests that have a canvas

    is_editor = max(settings.picture_counts(given.checkpoint)) > 0
    if is_editor and settings.strength is None and given.mask is None:
        return settings, given
    canvas = given.pictures[0]
    given = replace(given, canvas=canvas, pictures=given.pictures if is_editor else ())
    if settings.strength is None:
        default = settings.default_strength if given.mask is None else settings.masked_strength
        settings = settings.derive(strength=default)
    if is_editor and (settings.size_from_pictures(given) or settings.chosen_sides(given)):
        return settings, given
    return settings.model_copy(update=_sides_like(canvas.size, settings, given)), given


def check_steps(settings: Settings) -> None:
    """Refuses a strength that leaves no step."""
    if isinstance(settings, CanvasSettings) and settings.steps_run < 1:
        raise RequestError(
            f"strength={settings.strength:g} leaves none of the {settings.num_inference_steps} steps to run;"
            " raise it, or num_inference_steps",
            param="strength",
        )


def with_scaled_canvas(inputs: Inputs, settings: Settings, given: Given) -> Inputs:
    """The inputs with any canvas and mask, at the size that is drawn."""
    if given.video is not None:
        inputs = _with_video_mask(inputs, settings, given)
        frames = given.video.frames(settings.frames_made, (settings.width, settings.height))
        return replace(inputs, footage=Footage.of(frames))
    if given.canvas is not None:
        assert isinstance(settings, CanvasSettings)
        canvas = settings.scale_canvas(given.canvas)
        mask = given.mask and given.mask.resize(canvas.image.size, Image.Resampling.LANCZOS)
        return replace(inputs, canvas=canvas, mask=mask)
    if given.mask is not None:  # for a stock pipeline, which applies it
        canvas = Picture.of(opaque(given.pictures[0]), (settings.width, settings.height))
        return replace(inputs, canvas=canvas, mask=given.mask.resize(canvas.image.size))
    return inputs


def _with_video_mask(inputs: Inputs, settings: Settings, given: Given) -> Inputs:
    size = settings.width, settings.height
    if given.mask_video is None:
        return replace(inputs, mask=given.mask and given.mask.resize(size, Image.Resampling.LANCZOS))
    if (count := given.mask_video.frame_count) < settings.frames_made:
        raise RequestError(f"the clip has {settings.frames_made} frames, and its mask only {count}", param="mask_video")
    return replace(inputs, mask_footage=Footage.of(given.mask_video.frames(settings.frames_made, size)))


def _sides_like(size: Size, settings: Settings, given: Given) -> dict[str, int]:
    """The sides that the request leaves open, on the grid, for an output of the canvas's shape.

    With neither side given, the canvas keeps its own size unless that is more than the default area.
    """
    own = dict(zip(SIDES, size, strict=True))
    longest = settings.longest_side(given) if isinstance(settings, CanvasSettings) else LONGEST_SIDE
    if asked := [name for name in SIDES if name in given.names]:
        scale = getattr(settings, asked[0]) / own[asked[0]]
    else:
        area = settings.width * settings.height
        area = min(area, given.max_pixels or area)
        scale = min(1.0, sqrt(area / (size[0] * size[1])), longest / max(size))
    side = given.token_side
    nudge = 1e-6  # so that 1023.99.. is 1024
    lengths = {name: min(own[name] * scale + nudge, longest) for name in SIDES if name not in asked}
    return {name: max(settings.min_tokens_across, int(length // side)) * side for name, length in lengths.items()}


def _from_video(settings: Settings, given: Given, video: InputVideo) -> Settings:
    """The settings with the video's size, rate and length, where the request gives none."""
    sides = _sides_like(video.size, settings, given)
    assert isinstance(settings, ClipSettings)
    if video.fps and "fps" not in given.names:
        settings = settings.derive(fps=float(min(max(video.fps, LEAST_FPS), MOST_FPS)))
    frames = _frames_used(settings, given, video)
    is_cut = video.frame_count - frames >= settings.frames_per_latent
    if is_cut and given.names.isdisjoint({"num_frames", "seconds"}):
        warning = f"only the first {frames} of the video's {video.frame_count} frames are used; num_frames sets that"
        settings = settings.derive(_warnings=(warning,))
    return settings.model_copy(update={**sides, "num_frames": frames})


def _frames_used(settings: ClipSettings, given: Given, video: InputVideo) -> int:
    """As many of the video's frames as are asked for, or as the default length has, in whole latents."""
    name = "num_frames"
    asked = settings.num_frames
    if settings.seconds is not None and name not in settings.model_fields_set:
        name = "seconds"
        asked = max(1, round(settings.seconds * settings.fps))
    if name in given.names and asked > video.frame_count:
        raise RequestError(f"{name} asks for {asked} frames, and the input video has {video.frame_count}", param=name)
    frames = min(settings.implied_values().get("num_frames", asked), video.frame_count)
    if frames > MAX_FRAMES:
        raise RequestError(f"seconds x fps must be at most {MAX_FRAMES} frames", param="seconds")
    return frames - (frames - 1) % settings.frames_per_latent
