"""A checkpoint on disk, in the diffusers folder layout. Subclasses present other layouts as the same components."""

import logging
import zipfile
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass, field, replace
from math import prod
from pathlib import Path
from typing import Any, ClassVar, Self

from impasto.catalog import hub
from impasto.catalog.headers import Entry, read_header
from impasto.catalog.modular_index import BLOCKS, INDEXES, Address, addresses, in_plain_form, index_name
from impasto.catalog.modular_index import INDEX as INDEX
from impasto.catalog.sources import PICKLE_SUFFIXES, SMALL_SUFFIXES, Source, find_source, read_json
from impasto.catalog.weight_names import variant_of
from impasto.errors import CheckpointError

logger = logging.getLogger(__name__)

CONTROLNET = "controlnet"
BY_NOISE = ("transformer", "transformer_2")  # for the steps with high noise, and for those with low
FOR_REFERENCES = "transformer_ref"  # which runs in place of the transformer, for requests with references
DENOISERS = (*BY_NOISE, FOR_REFERENCES)
_WITHOUT_WEIGHTS = ("tokenizer", "scheduler", "processor", "feature_extractor", "guider")

Facts = dict[str, Any]  # what tells the models of one architecture apart, under the names of a transformer's config


def has_weights(component: str) -> bool:
    return not any(word in component for word in _WITHOUT_WEIGHTS)


def config_name(component: str) -> str:
    if component == "guider":
        return "guider_config.json"
    return "scheduler_config.json" if component.endswith("scheduler") else "config.json"


def _names_a_class(entry: Any) -> bool:
    return isinstance(entry, list) and len(entry) == 2 and all(isinstance(word, str) for word in entry)


def _pickle_size(path: Path) -> int:
    """A pickle's size in bytes, which is all that can be known of it without torch."""
    try:
        with path.open("rb") as pickled:
            if pickled.read(2) == b"PK":
                zipfile.ZipFile(pickled)
        return path.stat().st_size
    except (OSError, zipfile.BadZipFile) as error:
        raise CheckpointError(f"{path} is truncated or damaged ({error}); delete it and download it again") from None


@dataclass(frozen=True)
class Replacement:
    """What stands in for one component of a checkpoint."""

    folder: Source | None = None  # with its config; None keeps the base model's
    weights: Source | None = None  # a file or a folder
    keys: frozenset[str] | None = field(default=None, repr=False)  # its share of an all-in-one file
    borrowed: tuple[Path, ...] = ()  # the base model's files that hold the rest of `keys`
    config: Mapping[str, Any] | None = field(default=None, repr=False)  # as read from its weights, where it has no file

    def __str__(self) -> str:
        return str(self.weights or self.folder)


@dataclass(frozen=True)
class Checkpoint:
    """A model's folder: its configs and weight files, by component, with any replacements applied."""

    has_index: ClassVar[bool] = True

    folder: Path
    repo: str | None = None  # on the hub; then the folder is its snapshot
    call: dict[str, Any] = field(default_factory=dict)  # the arguments of a pipeline that has no family here
    _json_cache: dict[str, dict[str, Any]] = field(default_factory=dict, repr=False)  # requests consult the configs
    replaced: Mapping[str, Replacement] = field(default_factory=dict, kw_only=True)
    left_out: frozenset[str] = field(default=frozenset(), kw_only=True)  # named by the index, and never read
    listing: frozenset[str] = field(default=frozenset(), kw_only=True, repr=False)  # the repository's files
    homes: Mapping[str, Source] = field(default_factory=dict, kw_only=True)  # of those not in a folder of their name
    implied: Mapping[str, dict[str, Any]] = field(default_factory=dict, kw_only=True)  # configs, of unnamed components
    adapters: Mapping[str, Source] = field(default_factory=dict, kw_only=True)  # LoRAs that its family applies itself
    calls: Mapping[str, dict[str, Any]] = field(default_factory=dict, kw_only=True)  # `call`, by sibling pipeline
    distilled: bool | None = field(default=None, kw_only=True)  # where that is known better than the index knows it

    def read(self, name: str) -> dict[str, Any]:
        """A JSON file, by its path inside the folder or by an absolute one. `INDEX` stands for either kind of index."""
        if name not in self._json_cache:
            content = in_plain_form(read_json(self.index_file)) if name == INDEX else read_json(self.folder / name)
            self._json_cache[name] = content
        return deepcopy(self._json_cache[name])

    @property
    def index_file(self) -> Path:
        return self.folder / index_name(self.folder, read_json)

    @property
    def is_modular(self) -> bool:
        """Whether its index names a modular pipeline."""
        return self.pipeline.endswith("ModularPipeline")

    @property
    def pipeline(self) -> str:
        """The family's key in the registry."""
        return str(self.read(INDEX).get("_class_name"))

    def is_there(self) -> bool:
        """Whether the folder or the repository holds a checkpoint in this class's layout."""
        return any((self.folder / name).is_file() for name in INDEXES)

    def fetch(self, patterns: list[str]) -> None:
        """Downloads the files that match, if the checkpoint is on the hub."""
        if self.repo is not None:
            hub.download(self.repo, self.folder.name, patterns)

    def with_configs(self) -> Self:
        """Fetches all but the weights."""
        self.fetch([f"{part}/*{suffix}" for part in self.components() for suffix in SMALL_SUFFIXES])
        listed = replace(self, listing=hub.list_files(self.repo, self.folder.name)) if self.repo else self
        if not self.has_index:
            return listed
        found = {part: listed._find(part, address) for part, address in addresses(read_json(self.index_file)).items()}
        return replace(listed, homes={part: home for part, home in found.items() if home != listed.home(part)})

    def _find(self, component: str, address: Address) -> Source:
        """Where a component of a modular index is, with its small files fetched.

        A copy of a repository keeps the addresses of the original, so as in stock its own files come first.
        """
        own = Source(self.folder, address.subfolder or component, self.repo, self.listing)
        try:
            if not own.file_names() and address.model not in ("", self.repo):
                own = find_source(address.model, address.revision)
                own = own.child(address.subfolder) if address.subfolder else own
        except CheckpointError as error:  # no fault yet: the component may be replaced, or never read
            logger.warning("%s keeps its %r elsewhere, but %s", self.index_file, component, error)
        if own != self.home(component):
            own.fetch_small_files()
        return own

    def home(self, component: str) -> Source:
        """The folder of the checkpoint's own component, whatever replaces it."""
        return self.homes.get(component) or Source(self.folder, component, self.repo, self.listing)

    def fetch_weights(self, components: list[str]) -> None:
        inside = [part for part in components if part not in self.replaced and part not in self.homes]
        self.fetch([file for part in inside for file in self.weight_names(part)])
        for part in components:
            if source := self._own_weights(part) or self.homes.get(part):
                source.fetch(source.weights(self._library(part)))

    def defaults(self) -> dict[str, Any]:
        """The settings that the checkpoint's own files give."""
        return {}

    def facts(self) -> Facts:
        """What tells which released model this is, in a family that has no `Architecture` to read it."""
        return {}

    def path(self, component: str) -> Path:
        """The folder that holds the component's config. A transformer that the base model lacks takes the other's."""
        fallbacks = DENOISERS if component in DENOISERS and component in self.replaced else ()
        for name in (component, *fallbacks):
            if own := self._own_folder(name):
                return own.path
            if (self.home(name).path / config_name(name)).is_file():
                return self.home(name).path
        return self.home(component).path

    def _own_folder(self, component: str) -> Source | None:
        return self.replaced[component].folder if component in self.replaced else None

    @property
    def has_turbo_blocks(self) -> bool:
        """Whether a modular index names a Turbo's blocks, by themselves or as its pipeline's own."""
        return "Turbo" in str(self.read(INDEX).get(BLOCKS) or self.pipeline)

    def _own_config(self, component: str) -> Mapping[str, Any] | None:
        return self.replaced[component].config if component in self.replaced else self.implied.get(component)

    def _own_weights(self, component: str) -> Source | None:
        return self.replaced[component].weights if component in self.replaced else None

    def class_name(self, component: str) -> str:
        """The class that loads the component, by its replacement's config or else by the index."""
        if config := self._own_config(component):
            return str(config["_class_name"])
        if own := self._own_folder(component):
            is_tokenizer = component.startswith("tokenizer")
            name = "tokenizer_config.json" if is_tokenizer else "config.json"
            key = "tokenizer_class" if is_tokenizer else "_class_name"
            if (own.path / name).is_file() and (found := self.read(str(own.path / name)).get(key)):
                return str(found)
        entry = self.read(INDEX)[component]
        return entry[1] if _names_a_class(entry) else ""

    def stored_names(self, component: str, name: str) -> list[str]:
        """What the files may call a weight, where that is not its name in the model that we build."""
        return []

    def config(self, component: str) -> dict[str, Any]:
        """The component's config, as a copy that the caller may change."""
        if component == "transformer":
            component = self.denoiser
        if own := self._own_config(component):
            return deepcopy(dict(own))
        config = self.read(str(self.path(component) / config_name(component)))
        if weights := self._own_weights(component):  # only a config beside the weights says how they are stored
            beside = weights.path / "config.json"
            config.pop("quantization_config", None)
            if beside.is_file() and (scheme := self.read(str(beside)).get("quantization_config")):
                config["quantization_config"] = scheme
        return config

    def components(self) -> list[str]:
        """The parts that the index names, less those that are absent, and with those that are given in their place."""
        named = (name for name, entry in self.read(INDEX).items() if _names_a_class(entry) or name in self.replaced)
        return [name for name in dict.fromkeys([*named, *self.replaced]) if name not in self.left_out]

    @property
    def denoiser(self) -> str:
        """The component whose config gives the model's sizes. Wan 2.2 may have only its second transformer."""
        return next((name for name in DENOISERS if name in self.components()), "transformer")

    @property
    def has_two_stages(self) -> bool:
        """Whether the steps have a high-noise and a low-noise part, even if one transformer runs both."""
        if not self.has_index:
            return False
        return "transformer_2" in self.components() or self.read(INDEX).get("boundary_ratio") is not None

    @property
    def is_distilled(self) -> bool:
        return bool(self.read(INDEX).get("is_distilled")) if self.distilled is None else self.distilled

    def weighted_components(self) -> list[str]:
        return list(filter(has_weights, self.components()))

    def _library(self, component: str) -> str:
        entry = self.read(INDEX).get(component)
        return entry[0] if entry and _names_a_class(entry) else "diffusers"

    def weight_names(self, component: str) -> list[str]:
        """The paths, inside the root of its home, of the component's own weights."""
        if files := self.home(component).weights(self._library(component)):
            return [file.name for file in files]
        is_unlisted = self.repo is not None and not self.listing  # then the usual names are worth a try
        return [f"{component}/{stem}.safetensors" for stem in ("diffusion_pytorch_model", "model") if is_unlisted]

    def weight_files(self, component: str) -> list[Path]:
        if source := self._own_weights(component):
            where = source.path
            paths = [file.path for file in source.weights(self._library(component))]
            paths += self.replaced[component].borrowed
        else:
            home = self.home(component)
            where = home.path
            paths = [home.root / name for name in self.weight_names(component)]
        if not paths:
            raise CheckpointError(f"{where} holds no safetensors weights, and no GGUF or .bin ones")
        return paths

    @property
    def variant(self) -> str | None:
        """What diffusers must be told to find the weights, such as fp16. None if they are all plain."""
        files = (file for component in self.weighted_components() for file in self.weight_files(component))
        return next(filter(None, (variant_of(file.name) for file in files)), None)

    def owns(self, component: str, key: str) -> bool:
        """Whether a stored tensor is the component's. In an all-in-one file, it may be another's."""
        keys = self.replaced[component].keys if component in self.replaced else None
        return keys is None or key in keys

    def tensors(self, component: str) -> dict[str, Entry]:
        """The component's stored tensors, from every file's header. A pickle shows none."""
        tensors: dict[str, Entry] = {}
        for path in self.weight_files(component):
            if not path.is_file():
                raise CheckpointError(f"{path} is missing; download the checkpoint again")
            if path.suffix not in PICKLE_SUFFIXES:
                tensors |= read_header(path).tensors
        return {key: entry for key, entry in tensors.items() if self.owns(component, key)}

    def shapes(self, component: str) -> dict[str, tuple[int, ...]]:
        return {key: tuple(entry.shape) for key, entry in self.tensors(component).items()}

    def count_parameters(self, component: str) -> int:
        """How many weights the component stores. A pickle counts as two bytes for each."""
        return sum(map(prod, self.shapes(component).values())) + self._pickled_bytes(component) // 2

    def count_bytes(self, component: str) -> int:
        return sum(entry.nbytes for entry in self.tensors(component).values()) + self._pickled_bytes(component)

    def _pickled_bytes(self, component: str) -> int:
        return sum(_pickle_size(path) for path in self.weight_files(component) if path.suffix in PICKLE_SUFFIXES)
