"""What the front process knows of Qwen-Image's ControlNet, such as InstantX's Union."""

from collections.abc import Callable
from typing import Any

from impasto.catalog.checkpoint import CONTROLNET, Checkpoint
from impasto.catalog.control import Config, ControlNetSpec, ControlSettings, count_blocks, heads_of, shape_of
from impasto.catalog.original_names import Shapes
from impasto.families.qwen_image.settings import QwenSettings


def _blocks(config: Config) -> int:
    return config.get("num_layers", 60)


class QwenControlSettings(ControlSettings, QwenSettings):
    @classmethod
    def control_share(cls, checkpoint: Checkpoint) -> float:
        return _blocks(checkpoint.config(CONTROLNET)) / _blocks(checkpoint.config("transformer"))


class _Spec(ControlNetSpec):
    def config_of(self, shapes: Shapes, transformer: Config, is_zero: Callable[[str], bool]) -> dict[str, Any]:
        width, channels = shape_of(r"img_in\.weight", shapes)
        return dict(
            in_channels=channels,
            num_attention_heads=heads_of(width, transformer),
            num_layers=count_blocks("transformer_blocks", shapes),
            extra_condition_channels=shape_of(r"controlnet_x_embedder\.weight", shapes)[1] - channels,
        )

    def residuals(self, config: Config) -> int:
        return _blocks(config)


CONTROLNET_SPEC = _Spec(
    class_name="QwenImageControlNetModel",
    pipeline="QwenImageControlNetPipeline",
    implementation="impasto.families.qwen_image.control:QwenImageControl",
    settings=QwenControlSettings,
    signs=("controlnet_x_embedder", r"transformer_blocks\.0\.img_mod"),
    shared_keys=("num_attention_heads", "attention_head_dim", "joint_attention_dim", "axes_dims_rope", "in_channels"),
    depth_keys=("num_layers",),
    unsupported={"extra_condition_channels": "an inpainting ControlNet"},
)
