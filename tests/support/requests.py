"""Requests that stretch a batch: sizes, prompt lengths, step counts and guidance all differ."""

LONG_PROMPT = "a lighthouse on a cliff at dawn, gulls overhead, thick oil paint"


def mixed_requests(family):
    """Token counts are 9, 24, 24 (transposed) and 1, times the frames of a clip; the last request is unguided."""
    scale, off = ("true_cfg_scale", 1.0) if family == "qwen-image" else ("guidance_scale", 0.0)
    requests = [
        dict(prompt="a cat", negative_prompt="blurry", height=48, width=48, num_inference_steps=3, **{scale: 4.0}),
        dict(prompt=LONG_PROMPT, negative_prompt="", height=64, width=96, num_inference_steps=4, **{scale: 2.5}),
        dict(prompt="\u732b", negative_prompt=LONG_PROMPT, height=96, width=64, num_inference_steps=2, **{scale: 3.0}),
        dict(prompt="x", height=16, width=16, num_inference_steps=5, **{scale: off}),
    ]
    for seed, (request, frames) in enumerate(zip(requests, (9, 5, 1, 1), strict=True), start=7):
        request["seed"] = seed
        if family.startswith("wan"):
            request["num_frames"] = frames
        if family == "wan22-5b":  # whose tokens are twice as large
            request |= dict(height=2 * request["height"], width=2 * request["width"])
    return requests
