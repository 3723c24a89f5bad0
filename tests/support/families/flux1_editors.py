"""The tiny checkpoints of FLUX.1 Kontext and Fill, which have FLUX.1-dev's configs but for Fill's channels."""

from contextlib import contextmanager, nullcontext

import diffusers as df
from PIL import Image, ImageDraw

from tests.support.families import Family
from tests.support.published import SD3, changed, made, published
from tests.support.text_encoders import Parts
from tests.support.tiny_pipelines import flux1

_FILL_CHANNELS = dict(in_channels=384, out_channels=64)


def fill() -> Parts:
    parts = flux1()
    config = changed(parts["transformer"].published_config, _FILL_CHANNELS)
    return parts | dict(transformer=made(df.FluxTransformer2DModel, config))


def _mask():
    """An ellipse, for the tests' first picture."""
    mask = Image.new("L", (100, 70))
    ImageDraw.Draw(mask).ellipse((11, 10, 66, 58), fill=255)
    return mask


def _call_kontext(pipe, pictures, **settings):
    """Stock keeps only the shape of a size, unless it is told the area too."""
    if settings.get("width") and settings.get("height"):
        settings.setdefault("max_area", settings["width"] * settings["height"])
    return pipe(image=pictures[0] if pictures else None, **settings)


@contextmanager
def _guided(pipe, negative_prompt, scale, length):
    """True CFG around the transformer of a pipeline that has none."""
    text, pooled, _ = pipe.encode_prompt(negative_prompt, None, max_sequence_length=length)

    def guide(transformer, _, arguments, output):
        (negative,) = transformer.forward(**arguments | dict(encoder_hidden_states=text, pooled_projections=pooled))
        return (negative + scale * (output[0] - negative),)

    with pipe.transformer.register_forward_hook(guide, with_kwargs=True):
        yield


def _call_fill(pipe, pictures, mask, negative_prompt="", true_cfg_scale=1.0, **settings):
    scheduler = pipe.scheduler
    if not hasattr(scheduler, "scale_noise"):  # which the pipeline calls, and only the flow-matching schedulers have
        scheduler.scale_noise = lambda latents, _, noise: latents.lerp(
            noise, scheduler.sigmas[scheduler.begin_index or 0]
        )
    length = settings.get("max_sequence_length", 512)
    with _guided(pipe, negative_prompt, true_cfg_scale, length) if true_cfg_scale > 1 else nullcontext():
        return pipe(image=pictures[0], mask_image=mask, **settings)


_SMALL = dict(num_inference_steps=4, height=96, width=128, guidance_scale=4.0, max_sequence_length=64)
_DEV = {component: published(f"FLUX.1-dev/{component}") for component in ("transformer", "text_encoder", "vae")}
_DEV["transformer"]["axes_dims_rope"] = [16, 56, 56]  # its class's default, which the tiny config overrides
_DEV["text_encoder_2"] = published(f"{SD3}/text_encoder_3")
_SQUARE = dict(height=1024, width=1024)

MATRIX = {
    "flux1-kontext": Family("FluxKontextPipeline", flux1, dict(_SMALL, _auto_resize=False), 1),
    "flux1-fill": Family("FluxFillPipeline", fill, dict(_SMALL, mask=_mask()), 1),
}
RELEASED = {
    "flux1-kontext": (_DEV, _SQUARE),
    "flux1-fill": (_DEV | dict(transformer=_DEV["transformer"] | _FILL_CHANNELS), dict(_SQUARE, mask=_mask())),
}
STOCK_CALLS = {"FluxKontextPipeline": _call_kontext, "FluxFillPipeline": _call_fill}
