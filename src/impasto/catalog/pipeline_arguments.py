"""The arguments by which stock pipelines set how much work they do, each in its own words.

A test holds these tables against the installed diffusers.
"""

from collections.abc import Collection, Mapping
from math import inf
from typing import Any

from impasto.config.ceilings import MAX_FRAMES, MAX_OUTPUTS, MAX_STEPS
from impasto.errors import RequestError

Call = Mapping[str, Mapping[str, Any]]  # by argument, its type and its default

# Other names of a clip's settings.
CLIP_ALIASES = {"video_length": "num_frames", "frames": "num_frames", "frame_rate": "fps", "target_fps": "fps"}

# Arguments that set the size of a picture that is made or read, with the power that turns each into pixels.
AREAS = {
    **dict.fromkeys(("max_area", "min_generation_area"), 1),
    **dict.fromkeys(("output_resolution", "processing_resolution", "max_input_image_size", "frame_size"), 2),
    **dict.fromkeys(("resolution", "upsampling_height", "upsampling_width"), 2),
}
DURATIONS = ("min_seconds", "max_seconds")  # of a clip whose length the model chooses

_MAX_TEXT_TOKENS = 2048  # a prompt is padded to its length, and attention grows with the square of that
_MAX_WRITTEN_TOKENS = 8192  # of a prompt upsampler's caption
_TEXT_LENGTHS = ("max_sequence_length", "tokenizer_max_length", "prompt_max_new_tokens")
_CHUNK_LENGTHS = (
    "base_num_frames", "num_frames_per_chunk", "num_latent_frames_per_chunk", "segment_frame_length",
    "latent_window_size", "num_video_frames_per_chunk",
)  # fmt: skip
_REPEATS = (
    "ensemble_size", "num_prompts_per_image", "prompt_reps", "jump_n_sample", "max_iter_to_alter", "parallel",
    "view_batch_size",
)  # fmt: skip
CEILINGS = {
    **dict.fromkeys(_TEXT_LENGTHS, _MAX_TEXT_TOKENS),
    "max_new_tokens": _MAX_WRITTEN_TOKENS,
    **dict.fromkeys(_CHUNK_LENGTHS, MAX_FRAMES),
    **dict.fromkeys(_REPEATS, MAX_OUTPUTS),
}

# The pipelines that enlarge their input, and have no argument for a size.
UPSCALERS = {
    "StableDiffusionUpscalePipeline": 4,
    "StableDiffusionLatentUpscalePipeline": 2,
    "LDMSuperResolutionPipeline": 4,
}


def name_in(call: Call, setting: str) -> str:
    """What the call names a clip's setting. Where it has no such argument, that is the setting's own name."""
    others = [other for other, own in CLIP_ALIASES.items() if own == setting]
    return next((name for name in (setting, *others) if call.get(name, {}).get("type")), setting)


def counts_steps(name: str) -> bool:
    """Whether an argument is a number of steps, a list of such numbers, or a schedule."""
    return "inference_steps" in name or name.endswith(("timesteps", "sigmas"))


def steps_of(arguments: Mapping[str, Any]) -> int | None:
    """The steps of the longest loop that the arguments ask for, or None if they leave that open."""
    counts = {}
    for name, value in arguments.items():
        if counts_steps(name) and isinstance(value, list):
            counts[name] = int(sum(map(abs, value))) if "inference_steps" in name else len(value)
        elif counts_steps(name) and type(value) is int:
            counts[name] = value
    if counts.get("timesteps") or counts.get("sigmas"):  # a schedule sets the number aside
        counts.pop("num_inference_steps", None)
    for name, count in counts.items():
        if count > MAX_STEPS:
            raise RequestError(f"{name} must come to at most {MAX_STEPS} steps (got {count})", param=name)
    return max([1, *counts.values()]) if counts else None


def areas_of(arguments: Mapping[str, Any]) -> dict[str, int]:
    """By argument, the pixels that it asks for."""
    return {name: arguments[name] ** power for name, power in AREAS.items() if name in arguments}


def check_ceilings(arguments: Mapping[str, Any], call: Call) -> None:
    """Refuses an argument that is above both its ceiling and the pipeline's own default."""
    for name in sorted(arguments.keys() & CEILINGS):
        most = max(CEILINGS[name], call[name]["default"] or 0)
        if arguments[name] > most:
            raise RequestError(f"{name} must be at most {most} (got {arguments[name]!s:.30})", param=name)


def check_schedule(arguments: Mapping[str, Any], asked: Collection[str]) -> None:
    """Refuses noise levels that no scheduler could follow, or that contradict the steps that the request asks for."""
    for name in ("sigmas", "timesteps"):
        levels = arguments.get(name)
        if not isinstance(levels, list):
            continue
        if any(isinstance(level, int | float) and not 0 <= level < inf for level in levels):
            raise RequestError(f"{name} must be finite, and not below 0", param=name)
        steps = arguments.get("num_inference_steps")
        is_contradicted = steps not in (len(levels), len(levels) - 1)  # some schedulers take the end as a level too
        if {name, "num_inference_steps"} <= set(asked) and isinstance(steps, int) and is_contradicted:
            raise RequestError(
                f"num_inference_steps is {steps}, but there are {len(levels)} {name}; leave one of them out", param=name
            )
