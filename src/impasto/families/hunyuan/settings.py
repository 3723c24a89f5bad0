"""The settings and rules of HunyuanImage-3.0, which draws in a fixed set of shapes and may write before it draws."""

from dataclasses import dataclass
from typing import ClassVar, Literal, Self

from PIL import Image
from pydantic import Field

from impasto.catalog.checkpoint import Checkpoint
from impasto.catalog.inputs import Given, Inputs, Picture, Size, opaque
from impasto.catalog.settings import Prompt, Scale
from impasto.catalog.settings_kinds import CanvasSettings
from impasto.errors import RequestError
from impasto.families.hunyuan.checkpoint import HunyuanCheckpoint

_BY_TASK = dict(image="en_vanilla", recaption="en_recaption", think="en_think_recaption")
_INSTRUCT_SIZES = ((768, 1024), (720, 1280), (1024, 768), (1280, 720))  # at a base of 1024


@dataclass(frozen=True)
class Buckets:
    """The sizes that the model knows. Each has a token, named by its index."""

    base: int
    sizes: tuple[Size, ...]

    @classmethod
    def of(cls, checkpoint: Checkpoint, token_side: int) -> Self:
        assert isinstance(checkpoint, HunyuanCheckpoint)
        base = checkpoint.config("transformer")["image_base_size"]
        step = base // 16
        sizes = [(max(base - at * step, base // 2), max(base + at * step, base // 2)) for at in range(-16, 17)]
        for size in _INSTRUCT_SIZES if checkpoint.is_instruct else ():
            width, height = (side * base // 1024 // token_side * token_side for side in size)
            sizes.append((width, height))
        return cls(base, tuple(sizes))

    def nearest(self, size: Size) -> int:
        """The index of the bucket whose shape is nearest to that of the size."""
        distances = [abs(height / width - size[1] / size[0]) for width, height in self.sizes]
        return distances.index(min(distances))


class HunyuanSettings(CanvasSettings):
    aliases: ClassVar = dict(
        sys_type="use_system_prompt",
        diff_infer_steps="num_inference_steps",
        diff_guidance_scale="guidance_scale",
        max_tokens="max_new_tokens",
        max_completion_tokens="max_new_tokens",
    )
    text_in_sequence = False  # it is a prefix, whose keys and values are cached
    read_by_vllm_omni = frozenset({"guidance_rescale"})

    guidance_scale: Scale = 5.0
    bot_task: Literal["image", "recaption", "think", "think_recaption"] = "image"
    use_system_prompt: Literal[
        "None", "custom", "dynamic", "en_vanilla", "en_recaption", "en_think_recaption", "en_unified"
    ] = "None"
    system_prompt: Prompt | None = None
    drop_think: bool = False
    max_new_tokens: int = Field(default=2048, ge=1, le=8192)
    temperature: Scale = 0.6
    top_k: int = Field(default=1024, ge=-1)  # 0 and -1 are off
    top_p: float = Field(default=0.95, gt=0, le=1)

    _bucket: int | None = None
    _system_texts: tuple[str, str] = ("", "")

    @property
    def guided(self) -> bool:
        return self.guidance_scale > 1

    @property
    def bucket(self) -> int | None:
        """The index of the size in `Buckets`. None leaves the shape to the model."""
        return self._bucket

    @property
    def size(self) -> str:
        return "auto" if self._bucket is None else super().size

    @property
    def system_texts(self) -> tuple[str, str]:
        """The system prompt while it writes, and while it draws from a rewritten prompt."""
        return self._system_texts

    @classmethod
    def picture_counts(cls, checkpoint: Checkpoint) -> range:
        is_instruct = isinstance(checkpoint, HunyuanCheckpoint) and checkpoint.is_instruct
        return range(4) if is_instruct else range(1)

    def fit_size(self, given: Given) -> Self:
        """A copy with the bucket of the nearest shape. A size gives only the shape, as upstream."""
        buckets = Buckets.of(given.checkpoint, given.token_side)
        chosen = self.chosen_sides(given)
        width = self.width if "width" in chosen else buckets.base
        height = self.height if "height" in chosen else buckets.base
        index = buckets.nearest((width, height))
        width, height = buckets.sizes[index]
        return self.derive(width=width, height=height, _bucket=index if chosen else None)

    def check(self, given: Given) -> None:
        if (self.negative_prompt or "").strip():
            raise RequestError(
                "this model takes no negative_prompt: its guidance blanks the prompt instead", param="negative_prompt"
            )
        if "drop_think" in given.names and self.drop_think and self.bot_task != "think_recaption":
            raise RequestError("drop_think needs bot_task to be 'think_recaption'", param="drop_think")
        if self.use_system_prompt == "custom" and self.system_prompt is None:
            raise RequestError("use_system_prompt is 'custom', so it needs a system_prompt", param="system_prompt")
        if "system_prompt" in given.names and self._preset(given) != "custom":
            raise RequestError(
                "system_prompt needs use_system_prompt to be 'custom', or omitted", param="system_prompt"
            )

    def adapt(self, given: Given) -> Self:
        checkpoint = given.checkpoint
        assert isinstance(checkpoint, HunyuanCheckpoint)
        match preset := self._preset(given):
            case "None":
                writing = ""
            case "custom":
                writing = (self.system_prompt or "").strip()
            case _:
                writing = checkpoint.system_prompt(preset).strip()
        drops_thoughts = self.drop_think and self.bot_task == "think_recaption"
        drawing = checkpoint.system_prompt("en_recaption") if drops_thoughts and writing else writing
        return self.derive(_system_texts=(writing, drawing))

    def idle_settings(self, given: Given) -> set[str]:
        return {"negative_prompt"} if self._preset(given) == "custom" else {"negative_prompt", "system_prompt"}

    def _preset(self, given: Given) -> str:
        """The name of the system prompt that applies."""
        if self.system_prompt is not None and "use_system_prompt" not in given.names:
            return "custom"
        if self.use_system_prompt == "dynamic":
            return _BY_TASK.get(self.bot_task, "custom")  # upstream has none for think_recaption
        return self.use_system_prompt

    def scale_inputs(self, given: Given) -> Inputs:
        buckets = Buckets.of(given.checkpoint, given.token_side)
        pictures = [opaque(picture) for picture in given.pictures]
        filled = (_fill(picture, buckets.sizes[buckets.nearest(picture.size)]) for picture in pictures)
        return Inputs(tuple(map(Picture.of, filled)), tuple(map(Picture.of, pictures)))


def _fill(picture: Image.Image, size: Size) -> Image.Image:
    """The picture scaled to cover the size, and then cut to its middle."""
    scale = max(size[0] / picture.width, size[1] / picture.height)
    scaled = picture.resize((round(scale * picture.width), round(scale * picture.height)), Image.Resampling.LANCZOS)
    left = round((scaled.width - size[0]) / 2)
    top = round((scaled.height - size[1]) / 2)
    return scaled.crop((left, top, left + size[0], top + size[1]))
