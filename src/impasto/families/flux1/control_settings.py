"""What the front process knows of FLUX.1's ControlNets: InstantX's, Shakker Labs' and those like them."""

from collections.abc import Callable
from typing import Any, Self

from pydantic import Field

from impasto.catalog.architectures import keys_like
from impasto.catalog.checkpoint import CONTROLNET, Checkpoint
from impasto.catalog.control import Config, ControlNetSpec, ControlSettings, count_blocks, heads_of, shape_of
from impasto.catalog.inputs import Given
from impasto.catalog.original_names import Shapes
from impasto.catalog.settings import Steps
from impasto.errors import RequestError
from impasto.families.flux1.settings import Flux1Settings

_CONTROLLED_GUIDANCE = 7.0  # the default of FluxControlNetPipeline, where FluxPipeline has 3.5


def _blocks(config: Config) -> int:
    return config.get("num_layers", 19) + config.get("num_single_layers", 38)


class Flux1ControlSettings(ControlSettings, Flux1Settings):
    num_inference_steps: Steps = 28  # again, since pydantic takes the one that the first base inherits
    control_mode: int | None = Field(default=None, ge=0)  # tells a Union ControlNet what kind of picture it gets

    @classmethod
    def control_share(cls, checkpoint: Checkpoint) -> float:
        return _blocks(checkpoint.config(CONTROLNET)) / _blocks(checkpoint.config("transformer"))

    def check(self, given: Given) -> None:
        super().check(given)
        modes = given.checkpoint.config(CONTROLNET).get("num_mode")
        if self.control_mode is None:
            if modes and given.control is not None:
                raise RequestError(f"this ControlNet needs a control_mode, from 0 to {modes - 1}", param="control_mode")
        elif not modes:
            raise RequestError("this ControlNet has no modes, so control_mode cannot apply", param="control_mode")
        elif self.control_mode >= modes:
            raise RequestError(
                f"control_mode must be from 0 to {modes - 1} (got {self.control_mode!s:.30})", param="control_mode"
            )

    def adapt(self, given: Given) -> Self:
        adapted = super().adapt(given)
        if given.control is None or "guidance_scale" in self.model_fields_set:
            return adapted
        return adapted.derive(guidance_scale=_CONTROLLED_GUIDANCE)

    def reads_guidance_scale(self, given: Given) -> bool:
        in_controlnet = given.control is not None and given.checkpoint.config(CONTROLNET).get("guidance_embeds")
        return bool(in_controlnet) or super().reads_guidance_scale(given)


class _Spec(ControlNetSpec):
    def config_of(self, shapes: Shapes, transformer: Config, is_zero: Callable[[str], bool]) -> dict[str, Any]:
        if keys_like("input_hint_block", shapes):
            raise ValueError(f"it is {self.unsupported['conditioning_embedding_channels']}, which is not supported")
        width, channels = shape_of(r"x_embedder\.weight", shapes)
        if shape_of(r"controlnet_x_embedder\.weight", shapes)[1] != channels:
            raise ValueError("it is an inpainting ControlNet, which is not supported")
        modes = keys_like(r"controlnet_mode_embedder\.weight", shapes)
        return dict(
            in_channels=channels,
            num_attention_heads=heads_of(width, transformer),
            num_layers=count_blocks("transformer_blocks", shapes),
            num_single_layers=count_blocks("single_transformer_blocks", shapes),
            guidance_embeds=bool(keys_like("guidance_embedder", shapes)),
            num_mode=shapes[modes[0]][0] if modes else None,
        )

    def residuals(self, config: Config) -> int:
        return _blocks(config)

    def sample_settings(self, config: Config) -> dict[str, Any]:
        return dict(control_mode=0) if config.get("num_mode") else {}


CONTROLNET_SPEC = _Spec(
    class_name="FluxControlNetModel",
    pipeline="FluxControlNetPipeline",
    implementation="impasto.families.flux1.control:Flux1Control",
    settings=Flux1ControlSettings,
    signs=("controlnet_x_embedder|input_hint_block", r"vector_in|time_text_embed\.text_embedder"),
    shared_keys=(
        *("num_attention_heads", "attention_head_dim", "joint_attention_dim", "pooled_projection_dim"),
        *("axes_dims_rope", "in_channels"),
    ),
    depth_keys=("num_layers", "num_single_layers"),
    unsupported={
        "conditioning_embedding_channels": "one of XLabs' kind, with a picture encoder of its own",
        "extra_condition_channels": "an inpainting ControlNet",
    },
)
