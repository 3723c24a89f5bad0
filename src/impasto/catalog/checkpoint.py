"""A checkpoint on disk, in the diffusers folder layout."""

import json
from dataclasses import dataclass, field
from math import prod
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from impasto.errors import CheckpointError

INDEX = "model_index.json"
_WEIGHT_STEMS = ("diffusion_pytorch_model", "model")
_WITHOUT_WEIGHTS = ("tokenizer", "scheduler", "processor", "feature_extractor", "guider")


def _names_a_class(entry: Any) -> bool:
    return isinstance(entry, list) and len(entry) == 2 and all(isinstance(word, str) for word in entry)


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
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
            if (self.folder / (index := f"{component}/{stem}.safetensors.index.json")).is_file():
                return sorted({f"{component}/{shard}" for shard in self.read(index).get("weight_map", {}).values()})
        return [f"{component}/{stem}.safetensors" for stem in stems]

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
                with safe_open(path, "numpy") as file:
                    total += sum(prod(file.get_slice(key).get_shape()) for key in file.offset_keys())
            except (SafetensorError, OSError) as error:
                raise CheckpointError(
                    f"{path} is truncated or damaged ({error}); delete it and download it again"
                ) from None
        return total
