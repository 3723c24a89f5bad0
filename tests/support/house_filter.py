"""A filter for a server, which does what the prompt's words and the customer's name tell it."""

from dataclasses import replace

import numpy as np

from impasto.filters import Clip, Picture, Prompt, RefusedError

GREY = 77


def check(item):
    match item:
        case Prompt(texts=texts):
            if "forbidden" in texts["prompt"] or any(picture.getextrema()[0] == (0, 0) for picture in item.pictures):
                raise RefusedError("not here", param="prompt")
            return replace(item, texts={**texts, "prompt": f"{texts['prompt']}, for {item.context.customer}"})
        case Picture() | Clip() if item.context.customer == "unlucky":
            raise ZeroDivisionError("an inner secret")
        case Picture(pixels=pixels):
            return replace(item, pixels=np.full_like(pixels, GREY))
        case Clip(frames=frames):
            return replace(item, frames=np.full_like(frames, GREY))
    return None
