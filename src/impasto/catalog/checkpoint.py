"""A checkpoint on disk, in the diffusers folder layout. Subclasses present other layouts as the same components."""

import json
import zipfile
from dataclasses import dataclass, field
from math import prod
from pathlib import Path
from typing import Any, ClassVar, Self

from safetensors import SafetensorError, safe_open

from impasto.catalog import hub
from impasto.errors import CheckpointError

INDEX = "model_index.json"
_WEIGHT_STEMS = ("diffusion_pytorch_model", "model")
_SMALL_FILES = ("json", "txt", "model", "jinja")
_WITHOUT_WEIGHTS = ("tokenizer", "scheduler", "processor", "feature_extractor", "guider")


def _names_a_class(entry: Any) -> bool:
    return isinstance(entry, list) and len(entry) == 2 and all(isinstance(word, str) for word in entry)


def _count_in(path: Path) -> int:
    if path.suffix == ".safetensors":
        with safe_open(path, "numpy") as file:
            return sum(prod(file.get_slice(key).get_shape()) for key in file.offset_keys())
    with path.open("rb") as pickled:
        if pickled.read(2) == b"PK":
            zipfile.ZipFile(pickled)
    return path.stat().st_size // 2  # at most; only torch can read a pickle


@dataclass(frozen=True)
class Checkpoint:
    has_index: ClassVar[bool] = True

    folder: Path
    repo: str | None = None  # on the hub; then the folder is its snapshot
    call: dict[str, Any] = field(default_factory=dict)  # the arguments of a pipeline that has no family here
    _texts: dict[str, bytes] = field(default_factory=dict, repr=False)  # requests consult the configs

    def read(self, name: str) -> dict[str, Any]:
        path = self.folder / name
        try:
            if name not in self._texts:
                self._texts[name] = path.read_bytes()
            content = json.loads(self._texts[name])
        except OSError as error:
            raise CheckpointError(f"cannot read {path}: {error.strerror}") from None
        except ValueError as error:
            raise CheckpointError(f"{path} is damaged: {error}") from None
        if not isinstance(content, dict):
            raise CheckpointError(f"{path} is damaged: it holds no JSON object")
        return content

    @property
    def pipeline(self) -> str:
        """The family's key in the registry."""
        return str(self.read(INDEX).get("_class_name"))

    def fetch(self, patterns: list[str]) -> None:
        if self.repo is not None:
            hub.download(self.repo, self.folder.name, patterns)

    def with_configs(self) -> Self:
        """Fetches all but the weights."""
        self.fetch([f"{part}/*.{kind}" for part in self.components() for kind in _SMALL_FILES])
        return self

    def fetch_weights(self, components: list[str]) -> None:
        self.fetch([file for part in components for file in self.weight_names(part)])

    def defaults(self) -> dict[str, Any]:
        """The settings that the checkpoint's own files give."""
        return {}

    def path(self, component: str) -> Path:
        return self.folder / component

    def class_name(self, component: str) -> str:
        return self.read(INDEX)[component][1]

    def stored_names(self, component: str, name: str) -> list[str]:
        """What the files may call a weight, where that is not its name in the model that we build."""
        return []

    def config(self, component: str) -> dict[str, Any]:
        return self.read(f"{component}/{'scheduler_' if component == 'scheduler' else ''}config.json")

    def components(self) -> list[str]:
        """The parts that the index names, less those that it marks as absent."""
        return [name for name, entry in self.read(INDEX).items() if _names_a_class(entry)]

    def weighted_components(self) -> list[str]:
        return [name for name in self.components() if not any(word in name for word in _WITHOUT_WEIGHTS)]

    def weight_names(self, component: str) -> list[str]:
        """Paths inside the folder: the shards that an index lists, or else the names that a single file may have."""
        # A folder may hold both kinds, and each library reads its own.
        stems = _WEIGHT_STEMS[:: -1 if self.read(INDEX)[component][0] == "transformers" else 1]
        for stem in stems:
            if shards := self._shards(f"{component}/{stem}.safetensors.index.json"):
                return [f"{component}/{shard}" for shard in shards]
        return [f"{component}/{stem}.safetensors" for stem in stems]

    def _shards(self, index: str) -> list[str]:
        return sorted(set(self.read(index).get("weight_map", {}).values())) if (self.folder / index).is_file() else []

    def weight_files(self, component: str) -> list[Path]:
        paths = [self.folder / name for name in self.weight_names(component)]
        if {path.stem for path in paths} == set(_WEIGHT_STEMS):
            paths = [path for path in paths if path.is_file()][:1]
        if not paths:
            raise CheckpointError(f"{self.folder / component} holds no safetensors weights")
        return paths

    def count_parameters(self, component: str) -> int:
        """Reads every file's header, which also shows a missing or truncated one."""
        total = 0
        for path in self.weight_files(component):
            if not path.is_file():
                raise CheckpointError(f"{path} is missing; download the checkpoint again")
            try:
                total += _count_in(path)
            except (SafetensorError, OSError, zipfile.BadZipFile) as error:
                raise CheckpointError(
                    f"{path} is truncated or damaged ({error}); delete it and download it again"
                ) from None
        return total
