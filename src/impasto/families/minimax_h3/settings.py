"""The settings and rules of MiniMax-H3."""

import re
from collections.abc import Iterator, Mapping
from math import ceil
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from impasto.catalog.checkpoint import FOR_REFERENCES, Checkpoint
from impasto.catalog.inputs import Given, Inputs
from impasto.catalog.samplers import one_or_more
from impasto.catalog.settings import Shift, Side
from impasto.catalog.settings_kinds import ClipSettings
from impasto.errors import ConfigError, RequestError
from impasto.families.minimax_h3 import references
from impasto.families.minimax_h3.references import FPS, FRAMES_PER_GLIMPSE, MAX_ASPECT_RATIO, Sizes
from impasto.request import merge_settings

Task = Literal["t2va", "fl2va", "ref2va"]
Kind = Literal["image", "video", "audio"]

# The VAE turns each chunk of 17 frames into 5 latents. A clip is whole chunks, and 5 frames that take 2 latents.
CHUNK_FRAMES = 17
CHUNK_LATENTS = 5
TAIL_FRAMES = 5
TAIL_LATENTS = 2
FEWEST_FRAMES = CHUNK_FRAMES + TAIL_FRAMES
SOUND_LATENTS_PER_SECOND = 40
_TRAINED_FRAMES = range(107, 363)  # 4 to 15 seconds, each rounded up to whole chunks
_MOST_REFERENCES = 12
_VISION_TOKEN_SIDE = 32
_IN_TARGET = {"duration_seconds", "aspect_ratio", "short_edge", "frame_indices", "frame_index"}
_READ_BY_VLLM_OMNI = frozenset(
    {"target", "start_time_seconds", "long_video", "long_video_mode", "continuation_prompts"}
    | {"source_video", "source_audio", "video_noise_mask", "audio_noise_mask"}
)


def _ratio(value: Any) -> Any:
    """A ratio such as "16:9" as a number. "auto" leaves it to the model."""
    if not isinstance(value, str):
        return value
    if value.strip().lower() in ("auto", "adaptive"):
        return None
    width, _, height = value.partition(":")
    try:
        return float(width) / float(height or 1)
    except (ValueError, ZeroDivisionError):
        raise ValueError("must be a ratio, such as 16:9") from None


def _words(value: Any) -> Any:
    return re.findall(r"\w+", value) if isinstance(value, str) else value


def _lower(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


Ratio = Annotated[float, Field(ge=1 / MAX_ASPECT_RATIO, le=MAX_ASPECT_RATIO)]


def latent_frames_of(frames: int) -> int:
    """The latents that the VAE makes of so many frames. It fills the last chunk, and drops that chunk's end."""
    return 1 if frames == 1 else (ceil(frames / CHUNK_FRAMES) - 1) * CHUNK_LATENTS + TAIL_LATENTS


def encoded_frames(frames: int) -> int:
    """How many of a reference video's frames the VAE reads: the most that make a whole clip, if there are enough."""
    return min(frames, max(1, (frames - TAIL_FRAMES) // CHUNK_FRAMES) * CHUNK_FRAMES + TAIL_FRAMES)


class H3Settings(ClipSettings):
    """The inputs of `MiniMaxH3ModularPipeline`, with its defaults, and the names that vLLM-Omni gives its tasks."""

    aliases: ClassVar = ClipSettings.aliases | dict(
        duration="seconds", duration_seconds="seconds", frame_index="frame_indices"
    )
    max_aspect_ratio = MAX_ASPECT_RATIO
    read_by_vllm_omni = _READ_BY_VLLM_OMNI
    voice_counts = range(4)
    video_counts = range(4)
    task_of_references = "ref2va"

    height: Side = 768
    width: Side = 1344
    num_frames: int = Field(default=124, ge=1, le=_TRAINED_FRAMES[-1])
    fps: float = 24.0
    seconds: float | None = Field(default=None, gt=0, le=_TRAINED_FRAMES[-1] / FPS)
    aspect_ratio: Annotated[Ratio | None, BeforeValidator(_ratio)] = None
    short_edge: Side | None = None
    task: Annotated[Task, BeforeValidator(_lower)] | None = None  # None follows from the inputs
    frame_indices: Annotated[list[int], BeforeValidator(one_or_more)] | None = None  # of keyframes: 0, -1, or both
    reference_order: Annotated[list[Kind], BeforeValidator(_words)] | None = None  # None is in the order of Kind
    count_final_level: bool = True  # as stock does, whose 50 steps are 50 noise levels and 49 predictions
    audio_flow_shift: Shift | None = None
    audio_mode: Literal["native"] = "native"
    generate_sound: bool = True

    @model_validator(mode="before")
    @classmethod
    def _without_target(cls, given: dict[str, Any]) -> dict[str, Any]:
        """vLLM-Omni's `target` holds some of the settings."""
        if (target := given.get("target")) is None:
            return given
        if not isinstance(target, Mapping) or target.keys() - _IN_TARGET:
            raise RequestError(f"target must be an object with any of {', '.join(sorted(_IN_TARGET))}", param="target")
        return merge_settings({name: value for name, value in given.items() if name != "target"}, target)

    @property
    def guided(self) -> bool:
        return False

    @property
    def steps_run(self) -> int:
        has_final_level = self.count_final_level and self.levels_name is None
        return self.num_inference_steps - 1 if has_final_level else self.num_inference_steps

    @property
    def frames_made(self) -> int:
        return max(FEWEST_FRAMES, self.num_frames + (TAIL_FRAMES - self.num_frames) % CHUNK_FRAMES)

    @property
    def latent_frames(self) -> int:
        return latent_frames_of(self.frames_made)

    @property
    def sound_latents(self) -> int:
        """Of each of the two channels."""
        return round(self.frames_made / FPS * SOUND_LATENTS_PER_SECOND)

    @property
    def kinds(self) -> list[Kind]:
        """The kind of each keyframe or reference, in the order in which the model reads them."""
        return self.reference_order or _kinds(self.inputs.references, self.inputs.clips, self.inputs.voices)

    @property
    def text_tokens(self) -> int:
        """The prompt's, and the text encoder's view of each picture and of a pair of frames for each second."""
        pixels = sum(each.image.width * each.image.height for each in self.inputs.references)
        for frames, height, width, _ in (clip.frames.shape for clip in self.inputs.clips):
            pixels += ceil(frames / (2 * FRAMES_PER_GLIMPSE)) * height * width
        return super().text_tokens + pixels // _VISION_TOKEN_SIDE**2

    def picture_tokens(self, side: int) -> int:
        """With the tokens of reference videos, and of all sounds."""
        tokens = super().picture_tokens(side) + 2 * self.sound_latents
        for frames, height, width, _ in (clip.frames.shape for clip in self.inputs.clips):
            tokens += latent_frames_of(encoded_frames(frames)) * height * width // side**2
        for sound in self.inputs.sounds:
            tokens += 2 * ceil(sound.samples.shape[1] / sound.rate * SOUND_LATENTS_PER_SECOND)
        return tokens

    def vllm_omni_values(self, given: Given) -> dict[str, Any]:
        """There, each of `num_inference_steps` is a prediction."""
        is_settled = self.levels_name or "count_final_level" in given.names or not self.count_final_level
        return {} if is_settled else {"count_final_level": False}

    def stock_values(self) -> dict[str, Any]:
        if self.task == "ref2va":
            raise ConfigError("check cannot give the stock pipeline references; use a prompt or keyframes")
        return dict(num_inference_steps=self.steps_run + 1, count_final_level=None, task=None)

    @classmethod
    def picture_counts(cls, checkpoint: Checkpoint) -> range:
        return range(10)

    @classmethod
    def sample_picture_count(cls, checkpoint: Checkpoint) -> int:
        return 0 if "transformer" in checkpoint.components() else 1

    def implied_values(self) -> dict[str, Any]:
        frames = self._frames_by_seconds()
        return super().implied_values() | ({} if frames is None else {"num_frames": max(1, round(frames))})

    def fit_size(self, given: Given) -> Self:
        """With whole chunks of frames, and with the sides that are left open taken from a shape."""
        ratio = self.aspect_ratio or 16 / 9
        if given.pictures and self._task(given) == "fl2va":
            ratio = given.pictures[0].width / given.pictures[0].height
        sides = zip(("width", "height"), Sizes.of(given).canvas(ratio, self.short_edge), strict=True)
        chosen = self.chosen_sides(given)
        sized = self.derive(num_frames=self.frames_made, **{name: side for name, side in sides if name not in chosen})
        return super(H3Settings, sized).fit_size(given)

    def chosen_sides(self, given: Given) -> frozenset[str]:
        """A request's own shape beats the operator's default size."""
        sides = super().chosen_sides(given)
        return sides & given.names if given.names & {"aspect_ratio", "short_edge", "target"} else sides

    def check(self, given: Given) -> None:
        if self.fps != FPS:
            raise RequestError(f"fps must be {FPS}, or the sound would drift (got {self.fps:g})", param="fps")
        if self.steps_run < 1:
            raise RequestError(
                "num_inference_steps must be at least 2, since it counts the final noise level;"
                " with count_final_level=false it counts predictions",
                param="num_inference_steps",
            )
        task = self._task(given)
        component = FOR_REFERENCES if task == "ref2va" else "transformer"
        if component not in given.checkpoint.components():
            raise RequestError(f"the task {task} needs the {component}, which is not loaded", param="task")
        if self.prompt or given.pictures or given.videos or given.voices:  # the defaults have none of these
            self._check_inputs(task, given)

    def adapt(self, given: Given) -> Self:
        task = self._task(given)
        indices = self.frame_indices or [0, -1][: len(given.pictures)]
        return self.derive(task=task, frame_indices=indices if task == "fl2va" else None)

    def scale_inputs(self, given: Given) -> Inputs:
        if self.task == "ref2va":
            return references.references(given, self.frames_made)
        return references.keyframes(list(given.pictures), (self.width, self.height))

    def find_warnings(self, given: Given) -> Iterator[str]:
        if "negative_prompt" in given.names and (self.negative_prompt or "").strip():
            yield "negative_prompt has no effect, since this model has no guidance"
        if self.network_fps != self.fps:
            yield "frame_rate has no effect beside fps, since this model is not told its rate"
        if self.num_frames not in _TRAINED_FRAMES:
            yield f"this model is made for clips of 4 to 15 s, and {self.num_frames} frames are fewer"
        has_both_sides = len(self.chosen_sides(given)) == 2
        if self.aspect_ratio and (has_both_sides or self.task == "fl2va"):
            yield "aspect_ratio has no effect, since the size or the first image gives the shape"
        if self.short_edge and has_both_sides:
            yield "short_edge has no effect beside width and height"
        elif self.short_edge and min(self.width, self.height) < self.short_edge - given.token_side:
            yield f"short_edge is cut to fit the model's largest area: {self.size}; width and height may go beyond it"

    def _task(self, given: Given) -> Task:
        """The task that is named, or else the one that the inputs and the loaded transformers suggest."""
        if self.task is not None:
            return self.task
        if self.frame_indices is not None:
            return "fl2va"
        has_references = given.videos or given.voices or self.reference_order
        if has_references or "transformer" not in given.checkpoint.components():
            return "ref2va"
        return "fl2va" if given.pictures else "t2va"

    def _check_inputs(self, task: Task, given: Given) -> None:
        kinds = _kinds(given.pictures, given.videos, given.voices)
        for name, own_task in (("frame_indices", "fl2va"), ("reference_order", "ref2va")):
            if getattr(self, name) is not None and task != own_task:
                what = f"{name}, which a last_image implies," if name == "frame_indices" else name
                raise RequestError(f"{what} belongs to the task {own_task}, and the task is {task}", param=name)
        if task == "t2va" and kinds:
            raise RequestError("the task t2va takes no image, video or audio", param="task")
        if task == "fl2va":
            self._check_keyframes(kinds)
        if task == "ref2va":
            self._check_references(kinds)

    def _check_keyframes(self, kinds: list[Kind]) -> None:
        if kinds not in (["image"], ["image", "image"]):
            raise RequestError(
                "the task fl2va takes a first frame, a last frame or both, and nothing else; references need ref2va",
                param="task",
            )
        if self.frame_indices not in ((None, [0], [-1]) if len(kinds) == 1 else (None, [0, -1])):
            raise RequestError(
                "frame_indices must be [0] or [-1] for one image, and [0, -1] for two", param="frame_indices"
            )

    def _check_references(self, kinds: list[Kind]) -> None:
        if set(kinds) <= {"audio"}:
            raise RequestError("the task ref2va needs a reference image or video", param="image")
        if len(kinds) > _MOST_REFERENCES:
            raise RequestError(
                f"this model takes at most {_MOST_REFERENCES} references in all (got {len(kinds)})", param="image"
            )
        if self.reference_order is not None and sorted(self.reference_order) != sorted(kinds):
            raise RequestError(
                f"reference_order must name the kind of each reference, as in {kinds}", param="reference_order"
            )


def _kinds(pictures: Any, videos: Any, recordings: Any) -> list[Kind]:
    counts: dict[Kind, int] = {"image": len(pictures), "video": len(videos), "audio": len(recordings)}
    return [kind for kind, count in counts.items() for _ in range(count)]
