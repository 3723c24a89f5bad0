"""How the devices of one replica share its work and its weights."""

from copy import copy
from dataclasses import fields
from math import ceil, prod
from typing import Annotated, Any, Literal, cast

from pydantic import ConfigDict, Field, model_validator
from pydantic.dataclasses import dataclass

from impasto.errors import ConfigError

_BANDS = "spatial_shard_height"

Degree = Annotated[int, Field(ge=1)]
VaeMode = Literal["tile", "spatial_shard_height", "spatial_shard_width"]


class _Default:
    """Marks a value that the user did not give. It equals the plain value, so programs read it as that."""


class _DefaultSize(_Default, int):
    pass


class _DefaultMode(_Default, str):
    pass


@dataclass(frozen=True, kw_only=True, config=ConfigDict(extra="forbid"))
class DiffusionParallelConfig:
    """The layout of one replica: a degree for each method of parallelism."""

    tensor_parallel_size: Degree = Field(
        default=1, description="split each layer's weights across this many devices, which saves memory"
    )
    ulysses_degree: Degree = Field(
        default=1, description="split each picture across this many devices, for latency; they exchange attention heads"
    )
    ring_degree: Degree = Field(
        default=1, description="split each picture across this many devices, which pass keys and values round a ring"
    )
    cfg_parallel_size: Degree = Field(
        default=1, description="run the passes with the prompt and with the negative prompt on different devices"
    )
    data_parallel_size: Degree = Field(default=1, description="run the pictures of one step on different devices")
    enable_expert_parallel: bool = Field(
        default=False, description="share out the experts of a mixture-of-experts model among a replica's devices"
    )
    vae_patch_parallel_size: Degree = Field(
        default=_DefaultSize(1),
        description="a replica's devices that decode one picture together; by default all, if no VAE flag is given",
    )
    vae_parallel_mode: VaeMode = Field(
        default=cast(VaeMode, _DefaultMode("tile")),
        description="how they split it: tile blends tiles of a large picture; the others cut exact bands",
    )
    text_encoder_tp_size: Degree = Field(
        default=1, description="split the text encoder across this many devices; 1 follows -tp or HSDP"
    )
    use_hsdp: bool = Field(
        default=False,
        description="save memory: store a share of the weights on each device, and gather each block as it runs",
    )
    hsdp_shard_size: int = Field(
        default=-1, description="with --use-hsdp, the devices that share one copy of the weights; -1 is automatic"
    )
    hsdp_replicate_size: Degree = Field(default=1, description="with --use-hsdp, the copies of the weights")

    # vLLM-Omni's other fields. Any shape works here without padding, so the last three change nothing.
    sequence_parallel_size: Degree | None = Field(default=None, description="alone, the same as --ulysses-degree")
    allgather_degree: Degree = Field(default=1, description="the same as --ring-degree")
    pipeline_parallel_size: Degree = Field(default=1, description="can only be 1; use --tensor-parallel-size")
    ulysses_mode: Literal["strict", "advanced_uaa"] = "strict"
    ulysses_a2a_permute: bool = False
    mask_sp_padding: bool = False

    @model_validator(mode="before")
    @classmethod
    def _omit_nulls_and_defaults(cls, given: Any) -> Any:
        """A default that is copied from another layout still counts as not given."""
        if getattr(given, "kwargs", None):
            kept = {key: value for key, value in given.kwargs.items() if not isinstance(value, _Default | None)}
            return type(given)(given.args, kept)
        return given

    def __post_init__(self) -> None:
        # Gathering all keys divides the work as a ring does, so a ring runs it.
        if self.allgather_degree > 1:
            if self.ulysses_degree > 1 or self.ring_degree not in (1, self.allgather_degree):
                raise ConfigError("allgather_degree excludes ulysses_degree and ring_degree")
            object.__setattr__(self, "ring_degree", self.allgather_degree)
        sequence = self.ulysses_degree * self.ring_degree
        if self.sequence_parallel_size is None:
            object.__setattr__(self, "sequence_parallel_size", sequence)
        elif sequence == 1:
            object.__setattr__(self, "ulysses_degree", self.sequence_parallel_size)
        elif sequence != self.sequence_parallel_size:
            raise ConfigError(
                f"sequence_parallel_size is {self.sequence_parallel_size}, but ulysses_degree {self.ulysses_degree}"
                f" x ring_degree {self.ring_degree} is {sequence}"
            )
        self._refuse_unsupported()
        self._check_hsdp()
        self._check_subgroups()

    @property
    def _compute_size(self) -> int:
        return prod((self.tensor_parallel_size, self.ulysses_degree, self.ring_degree, self.row_parallel_size))

    @property
    def row_parallel_size(self) -> int:
        """Devices that share out a batch's rows. Branches and pictures are alike rows, so one axis places both."""
        return self.cfg_parallel_size * self.data_parallel_size

    @property
    def world_size(self) -> int:
        """Devices in one replica."""
        if self.use_hsdp and self._compute_size == 1:
            return self.hsdp_shard_size * self.hsdp_replicate_size
        return self._compute_size

    @property
    def vae_is_default(self) -> bool:
        """Whether neither the VAE's size nor its mode was given."""
        return isinstance(self.vae_patch_parallel_size, _Default) and isinstance(self.vae_parallel_mode, _Default)

    def in_bands_by_default(self) -> "DiffusionParallelConfig":
        """This layout with `vae_in_bands`, which still counts as not given."""
        layout = copy(self)
        object.__setattr__(layout, "vae_patch_parallel_size", _DefaultSize(self.world_size))
        object.__setattr__(layout, "vae_parallel_mode", _DefaultMode(_BANDS))
        return layout

    def describe(self) -> str:
        """The given settings that differ from one plain device, as `name=value`."""
        plain = DiffusionParallelConfig()
        names = [field.name for field in fields(self) if field.name != "sequence_parallel_size"]
        names = [name for name in names if not isinstance(getattr(self, name), _Default)]
        changed = [f"{name}={getattr(self, name)}" for name in names if getattr(self, name) != getattr(plain, name)]
        return ", ".join(changed) or "one device"

    def _refuse_unsupported(self) -> None:
        if self.pipeline_parallel_size > 1:
            size = self.pipeline_parallel_size
            raise ConfigError(
                f"pipeline_parallel_size is not supported; tensor_parallel_size={size} saves as much memory"
            )
        if self.enable_expert_parallel and self.use_hsdp:
            raise ConfigError("use_hsdp cannot be combined with enable_expert_parallel: both shard the experts")
        if self.enable_expert_parallel and self._compute_size == 1:
            raise ConfigError(
                "enable_expert_parallel shares the experts among the devices of the other degrees, and they use 1."
                " Raise tensor_parallel_size, ulysses_degree, ring_degree, cfg_parallel_size or data_parallel_size"
            )

    def _check_hsdp(self) -> None:
        shards = self.hsdp_shard_size
        copies = self.hsdp_replicate_size
        world = self._compute_size
        if not self.use_hsdp:
            if (shards, copies) not in ((-1, 1), (1, 1)):
                raise ConfigError("hsdp_shard_size and hsdp_replicate_size need use_hsdp")
            return
        if shards < 1 and shards != -1:
            raise ConfigError(f"hsdp_shard_size must be positive, or -1 for automatic (got {shards})")
        if (tensor := self.tensor_parallel_size) > 1:
            raise ConfigError(
                f"use_hsdp cannot be combined with tensor_parallel_size={tensor}: both shard the weights."
                f" Drop use_hsdp, or keep it with ulysses_degree={self.ulysses_degree * tensor} instead"
            )
        if self.data_parallel_size > 1:
            raise ConfigError(
                f"use_hsdp cannot be combined with data_parallel_size={self.data_parallel_size}. Drop that: the devices"
                f" of hsdp_shard_size={world} share out the pictures too"
            )
        if world == 1:
            if shards == -1:
                raise ConfigError(
                    "use_hsdp with no other parallelism needs hsdp_shard_size, such as hsdp_shard_size=2;"
                    " or add ulysses_degree, ring_degree or cfg_parallel_size"
                )
            return
        if shards == -1 and world % copies == 0:
            object.__setattr__(self, "hsdp_shard_size", world // copies)
        elif shards * copies != world:
            options = " or ".join(f"{size} x {world // size}" for size in reversed(_divisors(world)) if size > 1)
            raise ConfigError(
                f"hsdp_shard_size {shards} x hsdp_replicate_size {copies} must equal the {world} devices that the other"
                f" degrees use; {options} would"
            )

    def _check_subgroups(self) -> None:
        world = self.world_size
        if (vae := self.vae_patch_parallel_size) > world:
            wider = self.ulysses_degree * ceil(vae / world)
            raise ConfigError(
                f"vae_patch_parallel_size={vae} shares the devices of the other degrees, and they use {world}."
                f" Lower it to {world}, or raise another, such as ulysses_degree={wider}"
            )
        if world % self.text_encoder_tp_size:
            raise ConfigError(
                f"text_encoder_tp_size={self.text_encoder_tp_size} must divide the {world} devices of a replica;"
                f" {' or '.join(map(str, _divisors(world)))} would"
            )


def _divisors(number: int) -> list[int]:
    return [size for size in range(1, number + 1) if number % size == 0]


def choose_layout(world_size: int, decodes: bool = True) -> dict[str, Any]:
    """Settings for a replica of which only the device count is known. None of them changes the picture.

    `decodes` is false where a pool decodes for it.
    """
    branches = 2 if world_size % 2 == 0 else 1  # nearly free, and it turns into Ulysses when there is no guidance
    layout = dict(cfg_parallel_size=branches, ulysses_degree=world_size // branches)
    return layout | (vae_in_bands(world_size) if decodes else {})


def vae_in_bands(world_size: int) -> dict[str, Any]:
    """Settings with which all of a replica's devices share each VAE pass, exactly."""
    return dict(vae_patch_parallel_size=world_size, vae_parallel_mode=_BANDS)
