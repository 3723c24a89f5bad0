"""What the front process knows of Z-Image's ControlNet: alibaba-pai's Fun ControlNet, in its three designs."""

from collections.abc import Callable
from typing import Any

from impasto.catalog.architectures import keys_like
from impasto.catalog.checkpoint import CONTROLNET, Checkpoint
from impasto.catalog.control import Config, ControlNetSpec, ControlScale, ControlSettings, count_blocks, shape_of
from impasto.catalog.original_names import Shapes
from impasto.families.z_image.settings import ZImageSettings

# The values of `add_control_noise_refiner`: the blocks that refine the control picture, and the noisy one with it.
# Version 1.0 has None, and refines the control picture alone.
BY_MAIN_BLOCKS = "control_layers"  # 2.0
BY_REFINER = "control_noise_refiner"  # 2.1

_PATCH_LATENTS = 4
_DEFAULTS: dict[str, Any] = dict(n_layers=30, n_refiner_layers=2, in_channels=16)  # of diffusers' classes


class ZImageControlSettings(ControlSettings, ZImageSettings):
    controlnet_conditioning_scale: ControlScale = 0.75

    @classmethod
    def control_share(cls, checkpoint: Checkpoint) -> float:
        own = _DEFAULTS | checkpoint.config(CONTROLNET)
        transformer = _DEFAULTS | checkpoint.config("transformer")
        design = own.get("add_control_noise_refiner")
        blocks = len(own["control_layers_places"])
        blocks += blocks if design == BY_MAIN_BLOCKS else own["n_refiner_layers"]
        if design is not None:
            blocks += transformer["n_refiner_layers"]
        return blocks / (transformer["n_layers"] + transformer["n_refiner_layers"])


class _Spec(ControlNetSpec):
    def config_of(self, shapes: Shapes, transformer: Config, is_zero: Callable[[str], bool]) -> dict[str, Any]:
        sizes = _DEFAULTS | dict(transformer)
        width, features = shape_of(r"control_all_x_embedder\.2-1\.weight", shapes)
        blocks = count_blocks("control_layers", shapes)
        if sizes["n_layers"] % blocks:  # every release spreads them evenly
            raise ValueError(
                f"its {blocks} blocks do not spread evenly over the transformer's {sizes['n_layers']};"
                " give a folder whose config.json has control_layers_places"
            )
        channels = features // _PATCH_LATENTS
        entries = keys_like(r"control_noise_refiner\.0\.before_proj\.weight", shapes)
        design = None
        if entries and not is_zero(entries[0]):
            design = BY_REFINER
        elif entries or channels > sizes["in_channels"]:  # 2.0 stores a refiner that was never trained
            design = BY_MAIN_BLOCKS
        return dict(
            dim=width,
            control_in_dim=channels,
            control_layers_places=list(range(0, sizes["n_layers"], sizes["n_layers"] // blocks)),
            n_refiner_layers=count_blocks("control_noise_refiner", shapes),
            control_refiner_layers_places=list(range(sizes["n_refiner_layers"])) if design else None,
            add_control_noise_refiner=design,
        )

    def fault(self, config: Config, checkpoint: Checkpoint) -> str | None:
        if fault := super().fault(config, checkpoint):
            return fault
        own = _DEFAULTS | dict(config)
        transformer = _DEFAULTS | checkpoint.config("transformer")
        places: Any = own.get("control_layers_places")
        if not _are_places(places, transformer["n_layers"]) or places[:1] != [0]:
            return (
                f"its control_layers_places are {places!r:.120}, and must rise from 0 through the transformer's"
                f" {transformer['n_layers']} blocks"
            )
        channels = own.get("control_in_dim")
        if not isinstance(channels, int) or channels < transformer["in_channels"]:
            return f"its control_in_dim is {channels!r:.40}, and the latents have {transformer['in_channels']} channels"
        design = own.get("add_control_noise_refiner")
        if design not in (None, BY_MAIN_BLOCKS, BY_REFINER):
            return f"its add_control_noise_refiner is {design!r:.40}, and must be {BY_MAIN_BLOCKS} or {BY_REFINER}"
        early: Any = own.get("control_refiner_layers_places")
        sources = len(places) if design == BY_MAIN_BLOCKS else own["n_refiner_layers"]
        if design and not (_are_places(early, transformer["n_refiner_layers"]) and len(early) <= sources):
            return f"its control_refiner_layers_places are {early!r:.120}, which do not fit the transformer's refiner"
        return None

    def residuals(self, config: Config) -> int:
        return len(config["control_layers_places"])


def _are_places(places: Any, blocks: int) -> bool:
    """Whether this is a rising list of indices into so many blocks."""
    return isinstance(places, list) and places == [index for index in range(blocks) if index in places]


CONTROLNET_SPEC = _Spec(
    class_name="ZImageControlNetModel",
    pipeline="ZImageControlNetPipeline",
    implementation="impasto.families.z_image.control:ZImageControl",
    settings=ZImageControlSettings,
    signs=("control_all_x_embedder", r"control_layers\.0\.after_proj"),
    shared_keys=("dim", "n_heads", "n_kv_heads", "all_patch_size", "all_f_patch_size"),
    depth_keys=("n_refiner_layers",),
)
