"""The requests that are timed. Each round has new prompts and seeds, so that no cache answers for the model."""

from typing import Any

Body = dict[str, Any]

_MIXED = [(96, 96), (128, 128), (160, 128), (256, 256), (96, 192), (224, 160)] * 2


def _request(round_number: int, index: int, width: int, height: int, steps: int = 4, scale: float = 4.0) -> Body:
    seed = 100 * round_number + index
    return dict(
        prompt=f"a red fox in deep snow, {seed}",
        negative_prompt="blurry, low quality",
        width=width,
        height=height,
        num_inference_steps=steps,
        true_cfg_scale=scale,
        seed=seed,
    )


def requests(workload: str, round_number: int) -> list[Body]:
    """All of them are sent at once."""
    if workload == "mixed":
        return [_request(round_number, i, *size, steps=3 + i % 4, scale=2.0 + i % 3) for i, size in enumerate(_MIXED)]
    if workload == "overtaking":  # two short ones, and one with sixteen times their work
        return [*(_request(round_number, index, 256, 256) for index in (0, 1)), _request(round_number, 2, 512, 512, 16)]
    count, side = {"single": (1, 512), "burst": (8, 128), "replicas": (8, 256)}[workload]
    return [_request(round_number, index, side, side) for index in range(count)]
