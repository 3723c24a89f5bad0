"""Requests for any family. A request is its settings, with `prompt`, `seed` and any `pictures`."""

import io

import av
import numpy as np
from PIL import Image

from impasto.request import VOICE_RATE, Sound
from tests.support.checkpoints import FAMILIES

LONG_PROMPT = "a lighthouse on a cliff at dawn, gulls overhead, thick oil paint"
_OPTIONAL_PICTURES = ("flux2", "flux3", "omnigen2", "hunyuan", "qwen21", "minimax")


def sample_picture(seed=0, size=(128, 96), mode="RGB"):
    """Smooth, and different in every part."""
    pixels = np.random.default_rng(seed).integers(0, 256, (6, 8, len(mode)), dtype=np.uint8)
    return Image.fromarray(pixels).resize(size, Image.Resampling.BILINEAR)


def sample_voice(seed=0, seconds=2.5, rate=VOICE_RATE):
    """A few tones that swell and fade, over a hiss."""
    times, random = np.arange(round(seconds * rate)) / rate, np.random.default_rng(seed)
    tones = [np.sin(2 * np.pi * pitch * times) * np.sin(pitch * times / 100) for pitch in random.uniform(100, 3000, 6)]
    return Sound((np.mean(tones, 0) + random.normal(0, 0.01, len(times)))[None].astype(np.float32), rate)


def as_file(picture, kind="PNG", **options):
    picture.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def as_recording(sound, kind="wav", codec="pcm_f32le"):
    layout = "mono" if len(sound.samples) == 1 else "stereo"
    with av.open(buffer := io.BytesIO(), "w", format=kind) as container:
        stream = container.add_stream(codec, rate=sound.rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(sound.samples, format="fltp", layout=layout)
        frame.sample_rate, frame.pts = sound.rate, 0
        container.mux([*stream.encode(frame), *stream.encode()])
    return buffer.getvalue()


def _pictures(family, count):
    mode = "RGBA" if family == "qwen-layered" else "RGB"
    pictures = [sample_picture(seed, size, mode) for seed, size in enumerate([(100, 70), (64, 90)][:count])]
    voices = [
        sample_voice(seed, seconds) for seed, seconds in enumerate([2.5, 1.5][: min(count, FAMILIES[family].voices)])
    ]
    return {name: inputs for name, inputs in (("pictures", pictures), ("voices", voices)) if inputs}


def plain_request(family, **changes):
    spec = FAMILIES[family]
    return dict(spec.request, prompt="a cat", seed=0, **_pictures(family, spec.pictures)) | changes


def mixed_requests(family):
    """Sizes, prompt lengths, step counts, guidance and the number of pictures all differ.

    Token counts are 9, 24, 24 (transposed) and 1, times the frames of a clip; the last request is unguided.
    """
    spec = FAMILIES[family]
    scale, off = ("true_cfg_scale", 1.0) if family.startswith(("qwen", "flux1")) else ("guidance_scale", 0.0)
    requests = [
        dict(prompt="a cat", negative_prompt="blurry", height=3, width=3, num_inference_steps=3, **{scale: 4.0}),
        dict(prompt=LONG_PROMPT, negative_prompt="", height=4, width=6, num_inference_steps=4, **{scale: 2.5}),
        dict(prompt="\u732b", negative_prompt=LONG_PROMPT, height=6, width=4, num_inference_steps=2, **{scale: 3.0}),
        dict(prompt="x", height=1, width=1, num_inference_steps=5, **{scale: off}),
    ]
    fewest = {"wan21-flf2v": 2, "wan22-5b": 0}.get(
        family, 0 if family.startswith(_OPTIONAL_PICTURES) else min(spec.pictures, 1)
    )
    shared = {
        name: value for name, value in spec.request.items() if name not in ("negative_prompt", "guidance_scale_2")
    }
    for index, request in enumerate(requests):
        request |= dict(shared | request, seed=7 + index, **_pictures(family, spec.pictures if index == 1 else fewest))
        for side in ("height", "width"):
            request[side] = spec.token_side * max(request[side], 2 if family.startswith("ltx") else 1)
        if "num_frames" in request:
            request["num_frames"] = max((9, 5, 1, 1)[index], 5 if fewest == 2 else 1)
        if family.startswith(("flux2", "flux3-distilled", "hunyuan")):
            request.pop("negative_prompt", None)
        if family == "wan22":  # as in stock, and not as on its card
            request["guidance_scale_2"] = request[scale]
    if family.startswith("sd3"):
        requests[1] |= dict(skip_guidance_layers=[1, 2], skip_layer_guidance_stop=0.6)
    if family == "hunyuan-instruct":  # the first writes as it does by default, and the third chooses its shape
        requests[1]["bot_task"], requests[3]["bot_task"] = "image", "image"
        requests[2] |= dict(bot_task="recaption", height=None, width=None, max_new_tokens=20)
    if family == "minimax-h3":  # which has no guidance, and whose clips are whole chunks of frames
        for request, frames in zip(requests, (22, 30, 22, 22), strict=True):
            del request[scale]
            request |= dict(num_frames=frames, negative_prompt=None)
    if family == "dreamid":
        requests = [request | dict(audio_cfg_scale=2.0, audio_ref_cfg_scale=1.0) for request in requests]
        requests[3] |= dict(guidance_scale=1.0, audio_cfg_scale=1.0, video_ref_cfg_scale=0.0, audio_ref_cfg_scale=0.0)
    if family.startswith("ltx"):
        requests[3] |= dict(guidance_scale=1.0, audio_guidance_scale=1.0, modality_scale=1.0, audio_modality_scale=1.0)
    return requests
