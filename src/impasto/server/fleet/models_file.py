"""`--models-file`: the name of each model, and its settings. The admin route takes an entry in the same form."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from impasto.config.build import gather_settings
from impasto.config.engine import EngineConfig
from impasto.config.yaml_file import fault, read_yaml
from impasto.errors import ConfigError

Configure = Callable[[dict[str, Any]], EngineConfig]  # from a model's own settings, over the command line's

_NAME = re.compile(r"[^\s\x00-\x1f\x7f-\x9f\ud800-\udfff]{1,200}")
_TRANSFORMER = ("transformer_weights_path", "component_weights_paths", "component_paths")
_WEIGHTS = ("model", "revision", *_TRANSFORMER, "controlnet", "lora_path", "lora_scale", "model_card", "hf_token")


@dataclass(frozen=True)
class ModelEntry:
    name: str
    aliases: tuple[str, ...]
    settings: Mapping[str, Any] = field(repr=False)  # the engine's, by its names for them

    @property
    def names(self) -> list[str]:
        return [self.name, *self.aliases]

    @classmethod
    def read(cls, name: Any, given: Any) -> "ModelEntry":
        """From a name and its settings, or its checkpoint alone. With no `model`, the name is the checkpoint."""
        if not isinstance(given, dict | str | None):
            raise fault(name, f"{name!r:.80} needs a checkpoint, or settings such as `model: ...` under it")
        settings = {"model": given} if isinstance(given, str) else dict(given or {})
        aliases = settings.pop("aliases", None) or []
        names = [name, *(aliases if isinstance(aliases, list) else [aliases])]
        for each in names:
            if not isinstance(each, str) or not _NAME.fullmatch(each):
                raise fault(each, f"a model's name has 1 to 200 characters, and no space (got {each!r:.80})")
        for key, value in settings.items():
            if value is None:
                raise fault(key, f"{key!s:.80} has no value; give one, or leave it out")
        return cls(str(name), tuple(map(str, names[1:])), {"model": name, **gather_settings(settings)})

    def with_weights(self, given: Mapping[str, Any], current: EngineConfig) -> "ModelEntry":
        """The same with other weights. What is not named stays, but for an old model's revision; None removes."""
        named = {key.replace("-", "_"): value for key, value in given.items()}
        if others := [key for key in named if key not in _WEIGHTS]:
            raise ConfigError(f"a swap cannot change {others[0]!r:.80}; it takes {', '.join(_WEIGHTS)}")
        if not named or named.get("model", "") is None:
            raise ConfigError('a swap needs the new weights, as in {"model": "PATH"}')
        if "model" in named:
            named.setdefault("revision", None)
            if "transformer" in current.replaced_components and not named.keys() & _TRANSFORMER:
                raise ConfigError(
                    "the transformer's weights come from a path of their own, and would hide the new model's;"
                    " give that setting too, or null for it"
                )
        # None stays in the settings, where it hides the command line's value too.
        return replace(self, settings={**self.settings, **dict.fromkeys(named), **gather_settings(named)})

    def config(self, configure: Configure) -> EngineConfig:
        try:
            config = configure({"enable_sleep_mode": True, **self.settings})
        except ConfigError as error:
            raise ConfigError(f"the model {self.name!r}: {error}") from None
        if not config.enable_sleep_mode:
            raise ConfigError(f"the model {self.name!r} needs enable_sleep_mode, to share devices and to swap weights")
        if config.distributed_executor_backend == "ray":
            raise ConfigError(f"the model {self.name!r} cannot run on Ray beside others; give it a server of its own")
        return config.model_copy(update={"served_as": self.name})


def read_models(path: Path) -> list[ModelEntry]:
    entries: list[ModelEntry] = []
    for name, given in read_yaml(path).items():
        entry = ModelEntry.read(name, given)
        if taken := first_taken(entry, entries):
            raise fault(name, f"the name {taken!r} is given twice")
        entries.append(entry)
    if not entries:
        raise ConfigError(f"the --models-file {str(path)!r} names no model")
    return entries


def first_taken(entry: ModelEntry, others: Iterable[ModelEntry]) -> str | None:
    """A name of the entry that it has twice, or that another has."""
    taken = [name for other in others for name in other.names]
    return next((name for index, name in enumerate(entry.names) if name in taken + entry.names[:index]), None)
