"""Stable Diffusion's own names for the layers of a diffusers UNet, which its checkpoints and kohya's adapters keep."""

import re

from impasto.catalog.original_names import Names, OriginalLayout, Shapes, two_layers, within

UNET_CLASS = "UNet2DConditionModel"

_RESNET = {
    "norm1": "in_layers.0",
    "conv1": "in_layers.2",
    "time_emb_proj": "emb_layers.1",
    "norm2": "out_layers.0",
    "conv2": "out_layers.3",
    "conv_shortcut": "skip_connection",
}
_FIXED = {
    "conv_in": "input_blocks.0.0",
    "conv_norm_out": "out.0",
    "conv_out": "out.2",
    **two_layers("time_embedding", "time_embed", "0", "2"),
    **two_layers("add_embedding", "label_emb.0", "0", "2"),
    **within("mid_block.resnets.0", "middle_block.0", _RESNET),
    "mid_block.attentions.0": "middle_block.1",
    **within("mid_block.resnets.1", "middle_block.2", _RESNET),
}


def unet_layout(shapes: Shapes) -> OriginalLayout:
    """The names for a UNet with these tensors. The original numbers its layers straight through all levels."""
    found = (re.match(r"((?:down|up)_blocks\.\d+)\.(resnets|attentions)\.(\d+)", key) for key in shapes)
    parts = {(match[1], match[2], int(match[3])) for match in found if match}
    names: Names = dict(_FIXED)
    for side, original, number in (("down", "input_blocks", 1), ("up", "output_blocks", 0)):
        for level in range(len({block for block, _, _ in parts if block.startswith(side)})):
            block = f"{side}_blocks.{level}"
            for index in sorted(index for each, kind, index in parts if (each, kind) == (block, "resnets")):
                names |= within(f"{block}.resnets.{index}", f"{original}.{number}.0", _RESNET)
                names[f"{block}.attentions.{index}"] = f"{original}.{number}.1"
                number += 1
            if side == "down":
                names[f"{block}.downsamplers.0.conv"] = f"{original}.{number}.0.op"
                number += 1
            else:  # it follows the level's last attention, or takes its place
                place = 2 if (block, "attentions", 0) in parts else 1
                names[f"{block}.upsamplers.0.conv"] = f"{original}.{number - 1}.{place}.conv"
    return OriginalLayout(names)
