"""The body of a generation or an edit, and the files that it asks for."""

from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field, field_validator

from impasto.errors import RequestError
from impasto.media.images import ImageFormat
from impasto.server.sampling import Sampling
from impasto.server.service import Encoding


class ImageFields(Sampling):
    prompt: str
    model: str | None = None
    response_format: Literal["b64_json", "url", "file"] | None = Field(
        default=None, description="b64_json by default; file gives the bytes, or a zip of several"
    )
    output_format: Literal["png", "jpeg", "jpg", "webp"] | None = Field(default=None, description="png by default")
    output_compression: Annotated[int, Field(ge=0, le=100)] | None = None
    background: Literal["auto", "opaque", "transparent"] | None = None
    stream: bool | None = Field(default=None, description="Answer in server-sent events")
    partial_images: Annotated[int, Field(ge=0, le=3)] | None = Field(
        default=None, description="Previews of each picture, in a stream"
    )
    progress: bool | None = Field(default=None, description="An event for each step, in a stream")

    @field_validator("response_format", "output_format", "background", mode="before")
    @classmethod
    def _any_case(cls, word: Any) -> Any:
        if not isinstance(word, str):
            return word
        return word.strip().lower() or None

    def check_stream(self) -> None:
        """Refuses fields that do not go with `stream`, or with its absence."""
        if not self.stream and (self.partial_images or self.progress):
            name = "partial_images" if self.partial_images else "progress"
            raise RequestError(f"{name} needs stream=true", param=name)
        if self.stream and self.response_format == "file":
            raise RequestError("stream does not work with response_format=file", param="response_format")

    @property
    def kind(self) -> ImageFormat:
        if self.output_format == "jpg":
            return "jpeg"
        return self.output_format or "png"

    @property
    def settings(self) -> dict[str, Any]:
        """The fields that are for the engine, and not about the answer's form."""
        return self.model_dump(exclude=ImageFields.model_fields.keys() - Sampling.model_fields.keys())

    @property
    def flattens(self) -> bool:
        return self.background == "opaque" or self.kind == "jpeg"

    @property
    def encoding(self) -> Encoding:
        quality = 100 if self.output_compression is None else self.output_compression
        return Encoding(self.kind, quality, self.flattens)


def size_of(pixels: np.ndarray) -> str:
    return f"{pixels.shape[1]}x{pixels.shape[0]}"
