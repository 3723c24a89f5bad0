"""`usage` in OpenAI's answers with pictures. The tokenizer is in the workers, so words stand for text tokens."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from impasto.catalog.settings import Settings


@dataclass(frozen=True)
class Usage:
    """The tokens that a request brings."""

    text_tokens: int
    image_tokens: int
    token_area: int  # in pixels

    @classmethod
    def of(cls, settings: Settings, token_side: int) -> Self:
        inputs = settings.inputs
        read = [*(inputs.references or [inputs.canvas]), inputs.control]  # beside references, the canvas is the first
        pixels = sum(picture.image.width * picture.image.height for picture in read if picture)
        return cls(len(settings.prompt.split()), pixels // token_side**2, token_side**2)

    def with_outputs(self, stills: Iterable[np.ndarray]) -> dict[str, Any]:
        """The object for an answer or an event that holds these pictures."""
        read = self.text_tokens + self.image_tokens
        made = sum(pixels.shape[0] * pixels.shape[1] // self.token_area for pixels in stills)
        return {
            "input_tokens": read,
            "input_tokens_details": {"text_tokens": self.text_tokens, "image_tokens": self.image_tokens},
            "output_tokens": made,
            "total_tokens": read + made,
        }
