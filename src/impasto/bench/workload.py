"""The requests that a benchmark sends."""

import json
import random
import re
from argparse import Namespace
from contextlib import suppress
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt, TypeAdapter, ValidationError

from impasto.errors import ConfigError, describe_invalid

_SUBJECTS = ("a lighthouse", "a red fox", "an old tram", "a glass teapot", "a market street", "a paper boat")
_SETTINGS = ("at dawn", "in the rain", "in deep snow", "under neon light", "in a wheat field")


class Shape(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    width: PositiveInt | None = None
    height: PositiveInt | None = None
    num_frames: PositiveInt | None = None
    fps: PositiveInt | None = None
    num_inference_steps: PositiveInt | None = None


class _Choice(Shape):
    weight: PositiveFloat = Field(default=1.0, exclude=True)


class Sample(Shape):
    prompt: str
    negative_prompt: str | None = None
    seed: int | None = None
    timestamp: float | None = Field(default=None, exclude=True)  # in a trace: when to send it, in seconds
    slo_ms: PositiveFloat | None = None
    priority: int | None = None

    @property
    def work(self) -> int:
        return (self.width or 1024) * (self.height or 1024) * (self.num_frames or 1) * (self.num_inference_steps or 1)


def build_samples(args: Namespace) -> list[Sample]:
    """The same list for the same flags. Random prompts all differ, so that no cache flatters the server."""
    rng = random.Random(args.seed or 0)
    shared: dict[str, Any] = {name: getattr(args, name) for name in (*Shape.model_fields, "seed")}
    if args.deadline is not None:
        shared["slo_ms"] = 1000 * args.deadline
    if args.enable_negative_prompt:
        shared["negative_prompt"] = "blurry, low quality"
    if args.dataset == "random":
        if args.dataset_path is not None:
            raise ConfigError("--dataset-path needs --dataset custom, trace or vbench")
        choices = _choices(args.random_request_config or "[{}]")
        drawn = rng.choices(choices, [choice.weight for choice in choices], k=args.num_prompts)
        prompts = [f"{rng.choice(_SUBJECTS)} {rng.choice(_SETTINGS)}, number {index}" for index in range(len(drawn))]
        own = [Sample(prompt=prompt, **shape.model_dump()) for prompt, shape in zip(prompts, drawn, strict=True)]
    elif args.dataset_path is None:
        raise ConfigError(f"--dataset {args.dataset} needs --dataset-path; nothing is downloaded")
    else:
        own = _read(args.dataset_path)
        own = own[: args.num_prompts] if args.dataset == "trace" else list(islice(cycle(own), args.num_prompts))
    return [sample.model_copy(update=shared | sample.model_dump(exclude_none=True)) for sample in own]


def _choices(text: str) -> list[_Choice]:
    try:
        return TypeAdapter(list[_Choice]).validate_json(text) or [_Choice()]
    except ValidationError as error:
        raise ConfigError(
            f"--random-request-config: {describe_invalid(error.errors(), _Choice.model_fields)}"
        ) from None


def _refuse_broken_array(path: Path, text: str, is_json: bool) -> None:
    """Blames the line of the fault. In a text file, only a lone bracket opens an array, since a prompt may have one."""
    if not re.match(r"\s*\[" if is_json else r"\s*\[\s*[\r\n]", text):
        return
    try:
        json.loads(text)
    except json.JSONDecodeError as error:
        before = text[: error.pos].rstrip()
        if before.endswith(",") and text[error.pos :].startswith(("]", "}")):
            raise ConfigError(f"{path}, line {len(before.splitlines())}: JSON allows no trailing comma") from None
        raise ConfigError(f"{path}, line {error.lineno}: not valid JSON: {error.msg}") from None


def _read(path: Path) -> list[Sample]:
    try:
        content = path.read_bytes()
        text = content.decode(json.detect_encoding(content))
    except (OSError, UnicodeDecodeError) as error:
        raise ConfigError(f"cannot read {str(path)!r}: {error}") from None
    if path.suffix.lower() in (".csv", ".tsv"):
        raise ConfigError(f"{str(path)!r} is a table; give one prompt a line, one JSON object a line, or a JSON array")
    lines = {
        f"line {number}": line
        for number, raw in enumerate(re.split(r"\r\n?|\n", text), start=1)
        if (line := raw.strip())
    }
    is_json = path.suffix.lower() in (".json", ".jsonl")
    _refuse_broken_array(path, text, is_json)
    with suppress(ValueError):
        if isinstance(items := json.loads(text), list):
            objects = [item if isinstance(item, dict) else {"prompt": item} for item in items]
            lines = {f"item {number}": json.dumps(item) for number, item in enumerate(objects, start=1)}
            is_json = True
    samples = []
    for place, line in lines.items():
        try:
            samples.append(Sample.model_validate_json(line) if is_json or line[0] == "{" else Sample(prompt=line))
        except ValidationError as error:
            raise ConfigError(f"{path}, {place}: {describe_invalid(error.errors(), Sample.model_fields)}") from None
    if not samples:
        raise ConfigError(f"{str(path)!r} holds no prompts")
    return samples
