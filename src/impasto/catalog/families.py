"""What the front process knows of a model family. Each family's folder declares it, and `registry` finds them all."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from impasto.catalog.architectures import Architecture
from impasto.catalog.checkpoint import Checkpoint
from impasto.catalog.control import ControlNetSpec
from impasto.catalog.releases import Releases
from impasto.catalog.settings import Settings
from impasto.config.engine import EngineConfig

DEMO = "demo"


def image_vae_token_side(checkpoint: Checkpoint) -> int:
    """The pixels along one side of a token that holds 2x2 latents of an `AutoencoderKL`."""
    return 2 * 2 ** (len(checkpoint.config("vae")["block_out_channels"]) - 1)


@dataclass(frozen=True, kw_only=True)
class FamilySpec:
    """A family of models that one pipeline class loads. It is pickled for the workers, so it holds no lambda."""

    name: str
    pipeline: str  # the class that a checkpoint's index names; or, where it has none, `Checkpoint.pipeline`
    other_pipelines: tuple[str, ...] = ()  # further classes whose checkpoints it runs, such as a modular twin
    implementation: str  # package.module:Name, imported by workers only
    settings: type[Settings]
    token_side: Callable[[Checkpoint], int] = image_vae_token_side  # pixels along one side of a token
    heads_key: str = "num_attention_heads"  # in the transformer's config
    has_experts: bool = False
    has_stock_pipeline: bool = True  # in diffusers, for `impasto check` to compare with
    inputs: str = "none"  # the pictures that it takes, in words. Beginning with "1" makes `needs_pictures` true
    checkpoint_defaults: Callable[[Checkpoint], dict[str, Any]] | None = None  # the settings that its configs give
    text_encoder_sees: bool = False  # it is shown any input pictures, in a family that may go without them
    warm_up: dict[str, Any] = field(default_factory=dict)  # settings that keep the warm-up short
    controlnet: ControlNetSpec | None = None  # the kind that it takes

    # Its components.
    text: tuple[str, ...] = ("text_encoder", "tokenizer")  # those that read a prompt
    parts: tuple[str, ...] = ()  # that the index must name, besides those and a transformer, a VAE and a scheduler
    optional: tuple[str, ...] = ()  # that are read if the index names them
    implied: Mapping[str, dict[str, Any]] = field(default_factory=dict)  # configs of those that the pipeline can make
    extras: tuple[str, ...] = ()  # that `with_extras` finds, by the settings too, whether or not the index names them
    with_extras: Callable[[Checkpoint, EngineConfig], Checkpoint] | None = None

    # How its checkpoints and files are known.
    releases: Releases = field(default_factory=dict)
    other_cards: Mapping[str, dict[str, Any]] = field(default_factory=dict)  # defaults that only their name selects
    recipes: Mapping[str, dict[str, Any]] = field(default_factory=dict)  # defaults that a model_class_name selects
    architecture: Architecture | None = None  # without one, a lone file of its transformer is not recognised
    checkpoint: type[Checkpoint] | None = None  # for a layout that has no index

    # What may replace a component.
    chat_tokenizer: str | None = None  # the component whose chat template a prompt is set in
    comfy_encoders: Mapping[str, str] = field(default_factory=dict)  # its CLIP and T5 encoders, by ComfyUI's names
    encoder_types: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # where the index's class does not tell
    takes_any_flow_scheduler: bool = False  # or else it sets the sigmas and the shift of an Euler one

    @property
    def cards(self) -> dict[str, dict[str, Any]]:
        """By hub id, what each model card sets differently from the pipeline."""
        return {**self.other_cards, **{hub_id: release.card for hub_id, release in self.releases.items()}}

    @property
    def components(self) -> list[str]:
        """All that the family can read. Whatever else an index names is neither fetched nor required."""
        return list(dict.fromkeys(("transformer", "vae", "scheduler", *self.text, *self.parts, *self.optional)))

    @property
    def needs_pictures(self) -> bool:
        return self.inputs.startswith("1")
