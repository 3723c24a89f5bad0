"""Screens requests, and turns their outputs into files."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import Self

import numpy as np

from impasto.delivery.hooks import PROMPT_NAME, Hook, load_hooks, read_only, through
from impasto.delivery.origin import Origin, origin_of
from impasto.engine.engine import Engine, Prepared
from impasto.filters import Clip, Context, File, Picture, Prompt
from impasto.media.images import ImageFormat, encode_image
from impasto.media.videos import encode_video
from impasto.request import Output, Request


@dataclass(frozen=True)
class Delivery:
    """The operator's filters, and whether files hold their settings. Its methods block, and any thread may call them.

    Those that run filters raise `RefusedError` for a refusal, and `FilterError` for a filter that fails.
    """

    hooks: tuple[Hook, ...] = ()
    embeds_settings: bool = False
    records_paths: bool = False  # for a caller who owns the machine; a server's files name none of its folders

    @classmethod
    def load(cls, filters: Sequence[str] = (), embeds_settings: bool = False, records_paths: bool = False) -> Self:
        """Imports each `package.module:name`, and raises `ConfigError` for one that cannot serve."""
        return cls(load_hooks(filters), embeds_settings, records_paths)

    @property
    def has_filters(self) -> bool:
        """If not, `screen` and `revised_prompt` return at once."""
        return bool(self.hooks)

    def screen(self, request: Request, context: Context) -> Request:
        """The request with its prompts as the filters leave them. Its pictures must be the real ones, not outlines."""
        if not self.hooks:
            return request
        others = {name: value for name, value in request.settings.items() if _is_prompt(name, value)}
        pictures = tuple(each for each in (*request.pictures, request.control) if each is not None)
        videos = tuple(each for each in (request.video, *request.later_videos) if each is not None)
        asked = MappingProxyType(others | {"prompt": request.prompt})
        texts = dict(through(self.hooks, Prompt(context, asked, pictures, videos, tuple(request.voices))).texts)
        prompt = texts.pop("prompt")
        rest = {name: value for name, value in request.settings.items() if name not in others}
        return replace(request, prompt=prompt, settings=rest | texts)

    def origin(self, engine: Engine, request: Request, prepared: Prepared, context: Context) -> Origin:
        """How the outputs of a screened request are made. It holds no inputs.

        Where settings are embedded it takes their checksums, which is slow for large ones.
        """
        if not self.embeds_settings:
            return Origin(context)
        return origin_of(engine, request, prepared, context, self.records_paths)

    def revised_prompt(self, output: Output, origin: Origin) -> str | None:
        """The prompt that the model wrote, if any, as the filters leave it."""
        if not self.hooks or not output.revised_prompt:
            return output.revised_prompt
        written = Prompt(origin.context, MappingProxyType({"revised_prompt": output.revised_prompt}))
        return through(self.hooks, written).texts["revised_prompt"]

    def still(
        self,
        pixels: np.ndarray,
        origin: Origin,
        seed: int | None = None,
        kind: ImageFormat = "png",
        quality: int = 100,
        flatten: bool = False,
        is_preview: bool = False,
    ) -> bytes:
        """The file of a picture or a layer, whose output has this `seed`. A preview holds no settings."""
        pixels = through(self.hooks, Picture(origin.context, read_only(pixels), is_preview)).pixels
        data = encode_image(pixels, kind, quality, flatten, None if is_preview else origin.note(seed))
        return through(self.hooks, File(origin.context, data, f"image/{kind}", is_preview)).data

    def clip(self, output: Output, origin: Origin) -> bytes:
        """The MP4 of a video model's output."""
        assert output.fps is not None
        clip = through(self.hooks, Clip(origin.context, read_only(output.data), output.fps, output.sound))
        data = encode_video(clip.frames, clip.fps, clip.sound, origin.note(output.seed))
        return through(self.hooks, File(origin.context, data, "video/mp4")).data


def _is_prompt(name: str, value: object) -> bool:
    return isinstance(value, str) and bool(PROMPT_NAME.fullmatch(name))
