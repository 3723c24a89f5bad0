"""The adapters that one engine's requests may name: those with a name of their own, and those in its folder."""

import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from impasto.catalog.lora import Lora, Loras, highest_rank, lora_at, lora_in, names_in
from impasto.catalog.lora_choices import LoraChoice, is_flattened, lora_choices
from impasto.catalog.model import Model
from impasto.config.engine import EngineConfig
from impasto.errors import ConfigError, RequestError


@dataclass(frozen=True)
class NamedLora:
    """An adapter that has an id and a name."""

    name: str
    path: str  # as it was given
    lora: Lora
    origin: Literal["module", "added", "used"]  # --lora-modules, `add_lora`, or a request that gave it an id
    is_pinned: bool = False

    @property
    def keeps_its_version(self) -> bool:
        """Whether requests get the weights that were read for it, whatever has become of its file."""
        return self.origin == "added" or self.is_pinned


class LoraLibrary:
    """Finds a request's adapters. Any thread may ask, since `named` is replaced and never changed."""

    def __init__(self, model: Model, config: EngineConfig) -> None:
        self._model = model
        self._config = config
        self.any_path = False  # for a caller who owns the process. Others stay within the folder and the names
        self.named: dict[int, NamedLora] = {}  # by id
        try:
            for number, module in enumerate(config.lora_modules, 1):
                lora = self._within_rank(lora_at(Path(module.path), module.name, model.checkpoint))
                self.named[number] = NamedLora(module.name, module.path, lora, "module", module.pinned)
        except RequestError as error:
            raise ConfigError(f"lora_modules: {error}") from None

    def requested(self, given: Any) -> Loras:
        """The adapters that a request's `lora` field names."""
        choices = lora_choices(given)
        if is_flattened(given):
            for choice in choices:
                self._refuse_two_in_one(choice)
        loras = tuple(map(self.find, choices))
        if self.any_path and self._config.lora_backend == "peft":
            loras = self._less_what_is_merged(loras)
        count = len({lora.files for lora in loras})
        if (most := self._config.max_loras) and count > most:
            raise RequestError(f"lora lists {count} adapters, over the limit of {most} (max_loras)", param="lora")
        return loras

    def find(self, choice: LoraChoice) -> Lora:
        self._require_a_source()
        named = self._named(choice)
        if named is None:
            lora = self._within_rank(self._on_disk(choice.asked))
        elif named.keeps_its_version:
            lora = named.lora
        else:
            lora = self._within_rank(lora_at(Path(named.path), named.name, self._model.checkpoint))
        caller_id = choice.int_id if self.any_path else None  # a client's is only a label
        return replace(lora, scale=choice.strength, name=choice.asked, caller_id=caller_id)

    def latest(self, named: NamedLora) -> Lora:
        """The version that a request would get; or the last that was seen, if it would be refused."""
        try:
            return self.find(LoraChoice.model_construct(name=named.name))
        except RequestError:
            return named.lora

    def put(self, number: int, named: NamedLora) -> None:
        self.named = self.named | {number: named}

    def remove(self, number: int) -> None:
        self.named = {other: named for other, named in self.named.items() if other != number}

    def in_folder(self) -> Iterator[tuple[str, Lora]]:
        """The adapters in `lora_dir` that a request could name. It reads the headers of files that are new."""
        if self._config.lora_dir is None:
            return
        root = Path(self._config.lora_dir)
        for name in names_in(root, self._model.checkpoint):
            with suppress(RequestError):
                if lora := lora_in(root, name, self._model.checkpoint):
                    yield name, self._within_rank(lora)

    def _less_what_is_merged(self, loras: Loras) -> Loras:
        """vLLM-Omni's scripts give one adapter both as `lora_path` and in the request, and mean the request's scale.

        One that is named within `lora_dir` comes on top of the merged ones, as it does over HTTP.
        """
        merged: dict[tuple[Path, ...], float] = defaultdict(float)
        for lora in self._model.loras:
            merged[_real_paths(lora)] += lora.scale
        folder = self._config.lora_dir
        remaining = []
        for lora in loras:
            is_in_folder = folder is not None and lora.files[0].path.is_relative_to(folder)
            already = 0.0 if is_in_folder else merged.pop(_real_paths(lora), 0.0)
            if not already or already != lora.scale:
                remaining.append(replace(lora, scale=lora.scale - already))
        return tuple(remaining)

    def _require_a_source(self) -> None:
        if self.any_path and (reason := self._model.why_no_loras):
            raise RequestError(f"{reason}, so lora cannot apply", param="lora")
        if not (self.any_path or self._config.lora_dir or self.named):
            raise RequestError(
                "lora needs an engine that was started with --lora-dir, the folder of its adapters", param="lora"
            )

    def _named(self, choice: LoraChoice) -> NamedLora | None:
        """The latest of this name, unless the request gives it a path that is not its own."""
        for named in reversed(self.named.values()):
            if named.origin == "used" and not named.is_pinned:
                continue
            if named.name == choice.asked or (named.name, named.path) == (choice.name, choice.path):
                return named
        return None

    def _on_disk(self, name: str) -> Lora:
        folder = self._config.lora_dir
        if folder and (lora := lora_in(Path(folder), name, self._model.checkpoint)):
            return lora
        if self.any_path:
            return self._anywhere(name)
        flag = "--lora-dir" if folder else "--lora-modules"
        raise RequestError(f"there is no LoRA {name!r:.200} in {flag}", param="lora")

    def _anywhere(self, name: str) -> Lora:
        try:
            path = Path(os.path.normpath(Path(name).expanduser().absolute()))
            path.stat()
        except (OSError, ValueError, RuntimeError):  # missing, not a name that a file can have, or an unknown ~user
            message = f"there is no LoRA {name!r:.200}; it must be a local file or folder"
            raise RequestError(message, param="lora") from None
        return lora_at(path, name, self._model.checkpoint)

    def _within_rank(self, lora: Lora) -> Lora:
        if (most := self._config.max_lora_rank) and (rank := highest_rank(lora)) > most:
            raise RequestError(
                f"the LoRA {lora.name!r:.200} has rank {rank}, over the limit of {most} (max_lora_rank)", param="lora"
            )
        return lora

    def _refuse_two_in_one(self, choice: LoraChoice) -> None:
        """Flattened, [{name: a}, {path: b}] looks like one adapter that is called a and lies at b."""
        try:
            by_name = self.find(LoraChoice(name=choice.name)) if choice.name and choice.path else None
        except RequestError:  # so the name is only a label
            return
        if by_name and by_name.files != self.find(choice).files:
            raise RequestError(
                f"lora: the form does not say whether {choice.name!r:.200} and {choice.path!r:.200} are one adapter"
                " or two; send the list as JSON text",
                param="lora",
            )


def _real_paths(lora: Lora) -> tuple[Path, ...]:
    return tuple(file.path.resolve() for file in lora.files)
