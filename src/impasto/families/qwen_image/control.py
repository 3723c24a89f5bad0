"""Qwen-Image with a ControlNet."""

from typing import Any

import diffusers
from torch import Tensor, nn

from impasto.families.qwen_image.stages import QwenDecoder, QwenDenoiser, QwenEncoder, blocks_of
from impasto.models.control import ControlDenoiser, ControlEncoder, ControlInputs, stock_controlnet
from impasto.models.family import Encoded, Stages, State
from impasto.models.joint import pack
from impasto.models.joint_control import JointControlNet
from impasto.models.loader import Loader


class QwenControlEncoder(ControlEncoder, QwenEncoder[Any]):
    """The encoder, with the control picture."""


class QwenControlDenoiser(ControlDenoiser, QwenDenoiser[Any]):
    def __init__(self, loader: Loader) -> None:
        stock = stock_controlnet(loader, diffusers.QwenImageControlNetModel, diffusers.QwenImageTransformer2DModel)
        super().__init__(loader)
        self.control_text = loader.load_text_side(nn.Sequential(stock.txt_norm, stock.txt_in))
        blocks = blocks_of(loader, stock)
        self.attach(loader, JointControlNet(loader, stock, stock.img_in, blocks, [], self.networks[0]))

    def control_inputs(self, state: State[Any], encoded: Encoded, latents: Tensor) -> ControlInputs:
        return ControlInputs(pack(latents)[0], self.control_text(encoded.texts[0]), state.conditions[0].text_rope)


QwenImageControl = Stages(QwenControlEncoder, QwenControlDenoiser, QwenDecoder)
