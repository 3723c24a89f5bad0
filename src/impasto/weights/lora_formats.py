"""Reads an adapter's file as differences to named layers: LoRA, DoRA, LoKr, LoHa, or the difference in full."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from math import isfinite, sqrt
from pathlib import Path
from typing import Any, Literal

from safetensors import safe_open
from torch import Tensor

from impasto.catalog.checkpoint import FOR_REFERENCES
from impasto.catalog.lora import LoraFile, fingerprint_of
from impasto.catalog.lora_keys import LAST_TEXT_ENCODER, parse_key
from impasto.weights.differences import Difference, Full, Hadamard, Kronecker, LowRank

Leaf = Literal["weight", "bias", "modulation"]

_FULL_DIFFERENCES: dict[str, Leaf] = {"diff": "weight", "diff_b": "bias", "diff_m": "modulation"}
_PEFT_TYPES = ("LORA", "LOKR", "LOHA")
_STARTS_THAT_CHANGE_THE_MODEL = ("pissa", "olora", "corda", "loftq", "lora_ga")


# DiffSynth-Studio trains on fused projections that are ordered by head. Only peft's name for the adapter shows it.
_INTERLEAVED = re.compile(r"(diffusion_model\.)?(token_refiner\.)?blocks\.\d+\.attn\.qkv_proj\.lora_B\.default\.weight")
_INTERLEAVED_HEAD_SIZE = 128


class AdapterError(Exception):
    """An adapter that cannot be applied. The message continues a sentence that begins with its name."""


@dataclass(frozen=True, eq=False)
class Entry:
    """What an adapter adds to one tensor of a layer that it names. Alpha is already applied."""

    component: str
    layer: str
    leaf: Leaf
    difference: Difference  # with all dimensions but the first joined
    magnitude: Tensor | None = None  # DoRA's norms of the sum: one for each row, or for each column

    @property
    def name(self) -> str:
        return f"{self.component}.{self.layer}"


def read_adapter(file: LoraFile, components: Sequence[str]) -> tuple[list[Entry], list[str]]:
    """The entries for a model with these components, and warnings that continue a sentence, as an error's does."""
    with safe_open(file.path, "pt") as opened:
        weights = {key: opened.get_tensor(key) for key in opened.offset_keys()}
        metadata = opened.metadata() or {}
    if fingerprint_of(file.path) != file.fingerprint:
        raise AdapterError("has been replaced since it was asked for")
    config = _peft_config(file.path, metadata)
    text_encoders = [name for name in components if name.startswith("text_encoder")]
    moved = {LAST_TEXT_ENCODER: max(text_encoders, default="text_encoder")}
    if file.for_second:
        moved["transformer"] = "transformer_2"
    elif "unet" in components:
        moved["transformer"] = "unet"
    entries: list[Entry] = []
    unused = _unused_configs(file.path, metadata)
    warnings: set[str] = set()
    for (component, name), tensors in _by_layer(_with_stacked_heads(weights)).items():
        layer = _Layer(name, tensors, _options(config, component))
        entries += layer.entries(moved.get(component, component))
        warnings |= {warning for warning, other in unused.items() if layer.would_differ_with(other, component)}
    return _for_each_transformer(entries, components), sorted(warnings)


def _for_each_transformer(entries: list[Entry], components: Sequence[str]) -> list[Entry]:
    """An adapter seldom says that it is for references, so it changes whichever transformer a request runs."""
    if FOR_REFERENCES not in components or any(entry.component == FOR_REFERENCES for entry in entries):
        return entries
    copies = [replace(entry, component=FOR_REFERENCES) for entry in entries if entry.component == "transformer"]
    return [entry for entry in entries if entry.component != "transformer" or "transformer" in components] + copies


def _with_stacked_heads(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """The weights with all queries before all keys and values, where a trainer has each head's three in turn."""
    stacked = {
        key: up.unflatten(0, (-1, 3, _INTERLEAVED_HEAD_SIZE)).transpose(0, 1).flatten(0, 2)
        for key, up in weights.items()
        if _INTERLEAVED.fullmatch(key)
    }
    return weights | stacked


def _unused_configs(path: Path, metadata: dict[str, str]) -> dict[str, dict[str, Any]]:
    """Alphas that diffusers and ComfyUI do not read either, as peft's fields, each under the warning that it earns."""
    unused = {}
    if path.stem != "adapter_model":
        with suppress(OSError, ValueError, RecursionError):
            if isinstance(config := json.loads(path.with_name("adapter_config.json").read_bytes()), dict):
                warning = (
                    "has an adapter_config.json beside it that would change its strength, and is not read;"
                    " if that is its config, rename the weights to adapter_model.safetensors"
                )
                unused[warning] = config
    if (alpha := metadata.get("ss_network_alpha")) is not None:
        warning = (
            f"has ss_network_alpha={alpha!r:.40} in its metadata, which would change its strength, and is not read;"
            " to follow it, multiply the scale by alpha / rank, or save the file with .alpha tensors"
        )
        unused[warning] = {"lora_alpha": alpha, "alpha": alpha}
    return unused


def _peft_config(path: Path, metadata: dict[str, str]) -> dict[str, Any]:
    """The fields of peft's config: from the folder that peft saved, or from where diffusers puts them."""
    beside = path.with_name("adapter_config.json")
    if path.stem == "adapter_model" and beside.is_file():
        source = beside.name
        text = beside.read_bytes()
    else:
        source = "lora_adapter_metadata"
        text = (metadata.get("lora_adapter_metadata") or "{}").encode()
    try:
        config = json.loads(text)
    except ValueError as error:
        raise AdapterError(f"has a damaged {source}: {error}") from None
    if not isinstance(config, dict):
        raise AdapterError(f"has a damaged {source}: it is not a JSON object")
    return config


def _options(config: dict[str, Any], component: str) -> dict[str, Any]:
    """The config's fields for one component. A pipeline saves each component's under its name."""
    prefix = r"^(transformer|unet)\." if component == "transformer" else rf"^{component}\."
    options = config | {re.sub(prefix, "", key): value for key, value in config.items()}
    if (method := str(options.get("peft_type") or "LORA")).strip().upper() not in _PEFT_TYPES:
        raise AdapterError(f"is of peft's type {method!r:.60}; only LoRA, DoRA, LoKr and LoHa are supported")
    if str(start := options.get("init_lora_weights")).startswith(_STARTS_THAT_CHANGE_THE_MODEL):
        raise AdapterError(
            f"was trained on weights that init_lora_weights={start!r:.60} had changed;"
            " save it as a plain LoRA, with peft's path_initial_model_for_weight_conversion"
        )
    return options


def _by_layer(weights: dict[str, Tensor]) -> dict[tuple[str, str], dict[str, Tensor]]:
    """Each layer's tensors by their roles. Extraction tools write zeros for what did not change; those are left out."""
    layers: dict[tuple[str, str], dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in weights.items():
        parsed = parse_key(key)
        if (parsed is None or parsed.role in _FULL_DIFFERENCES) and not tensor.float().any():
            continue
        if parsed is None:
            raise AdapterError(f"has weights that would not be applied, such as {key!r:.200}")
        if parsed.role != "alpha" and not tensor.float().isfinite().all():  # an alpha is checked if it is used
            raise AdapterError(f"has weights for {parsed.layer!r:.200} that are not finite")
        if "lora_magnitude_vector" in key:  # peft's are always the outputs', though a convolution's look like a row
            tensor = tensor.flatten()
        if layers[parsed.component, parsed.layer].setdefault(parsed.role, tensor) is not tensor:
            raise AdapterError(f"has {key!r:.200} twice, under two names")
    return layers


def _as_matrix(tensor: Tensor) -> Tensor:
    return tensor.reshape(len(tensor) if tensor.ndim else 1, -1)


class _Layer:
    """The tensors that a file holds for one layer. Each is taken as it is used, so that none is left over unseen."""

    def __init__(self, name: str, tensors: dict[str, Tensor], options: dict[str, Any]) -> None:
        self._name = name
        self._tensors = tensors
        self._options = options
        self._stored_alpha = tensors.pop("alpha", None)
        self._scaled_by: tuple[str, int] | None = None  # the option that gives its alpha, and its rank

    def entries(self, component: str) -> Iterator[Entry]:
        if (weight := self._weight()) is not None:
            yield Entry(component, self._name, "weight", weight, self._tensors.pop("magnitude", None))
        for role in ("diff_b", "diff_m"):
            if role in self._tensors:
                yield Entry(component, self._name, _FULL_DIFFERENCES[role], Full(_as_matrix(self._tensors.pop(role))))
        if self._tensors:
            key = f"{self._name}.{min(self._tensors)}"
            raise AdapterError(f"has weights that would not be applied, such as {key!r:.200}")

    def would_differ_with(self, config: dict[str, Any], component: str) -> bool:
        """Whether this config would scale the layer otherwise. Call `entries` first. A stored alpha overrules any."""
        if self._scaled_by is None or self._stored_alpha is not None:
            return False
        option, rank = self._scaled_by
        own = self._factor(option, rank)
        with suppress(AdapterError, AttributeError, re.error):  # a config that makes no sense is no way out
            return _Layer(self._name, {}, _options(config, component))._factor(option, rank) != own
        return False

    def _factor(self, option: str, rank: int) -> float:
        self._scaled_by = option, rank
        is_stabilized = option == "lora_alpha" and self._options.get("use_rslora")
        return self._alpha(option, rank) / (sqrt(rank) if is_stabilized else rank)

    def _weight(self) -> Difference | None:
        if self._has("up", "down"):
            return self._lora()
        if self._has("hada_"):
            return self._loha()
        if self._has("lokr_"):
            return self._lokr()
        return Full(_as_matrix(self._tensors.pop("diff"))) if "diff" in self._tensors else None

    def _lora(self) -> Difference:
        up, down = self._pair("up", "down")
        factor = self._factor("lora_alpha", len(down))
        if (bias := self._tensors.pop("up_bias", None)) is not None:
            if bias.shape != up.shape[:1]:
                raise self._mismatch_error()
            self._tensors["diff_b"] = bias.float() * factor + self._tensors.get("diff_b", 0)
        return LowRank(up * factor, down)

    def _loha(self) -> Difference:
        up, down = self._pair("hada_w1_a", "hada_w1_b")
        first = LowRank(up * self._factor("alpha", len(down)), down)
        second = LowRank(*self._pair("hada_w2_a", "hada_w2_b"))
        if (first.outputs, first.inputs) != (second.outputs, second.inputs):
            raise self._mismatch_error()
        return Hadamard(first, second)

    def _lokr(self) -> Difference:
        grid = self._whole_or_pair("lokr_w1")
        block = self._whole_or_pair("lokr_w2")
        ranks = [len(each.down) for each in (block, grid) if isinstance(each, LowRank)]
        if ranks:
            factor = self._factor("alpha", ranks[0])
        elif "alpha" in self._options:  # peft scales two whole factors too, by the rank that it was asked for
            rank = self._option("r", "rank_pattern", 8)
            factor = self._alpha("alpha", rank) / rank
        else:  # LyCORIS does not, whatever alpha it stores
            factor = 1.0
        return Kronecker(grid.matrix() * factor, block)

    def _has(self, *beginnings: str) -> bool:
        return any(role.startswith(beginnings) for role in self._tensors)

    def _whole_or_pair(self, role: str) -> Difference:
        if role in self._tensors:
            return Full(_as_matrix(self._tensors.pop(role).float()))
        return LowRank(*self._pair(f"{role}_a", f"{role}_b"))

    def _pair(self, up_role: str, down_role: str) -> tuple[Tensor, Tensor]:
        """Two matrices that can be multiplied. A convolution's have its kernel among the columns."""
        if up_role not in self._tensors or down_role not in self._tensors:
            raise AdapterError(f"lacks one of the two matrices of {self._name!r:.200}")
        up = self._tensors.pop(up_role)
        down = self._tensors.pop(down_role)
        if up.ndim < 2 or down.ndim < 2 or not down.numel() or up.shape[1:].numel() != len(down):
            raise self._mismatch_error()
        return up.flatten(1).float(), down.flatten(1).float()

    def _alpha(self, option: str, rank: float) -> float:
        if self._stored_alpha is None:
            return self._option(option, "alpha_pattern", rank)
        if self._stored_alpha.numel() != 1:
            raise AdapterError(f"has an alpha for {self._name!r:.200} that is not one number")
        if not isfinite(alpha := float(self._stored_alpha)):
            raise AdapterError(f"has an alpha for {self._name!r:.200} that is not finite")
        return alpha

    def _option(self, option: str, exceptions: str, default: float) -> float:
        """A number in peft's config, where patterns may give some layers their own."""
        patterns = (self._options.get(exceptions) or {}).items()
        own = (value for pattern, value in patterns if re.fullmatch(rf"(.*\.)?({pattern})", self._name))
        value = next(own, self._options.get(option, default))
        with suppress(TypeError, ValueError):
            if isfinite(number := float(value)):
                return number
        raise AdapterError(f"has a config whose {option} for {self._name!r:.200} is {value!r:.60}, and not a number")

    def _mismatch_error(self) -> AdapterError:
        return AdapterError(f"has matrices for {self._name!r:.200} that do not fit each other")
