"""FLUX.1 with a ControlNet. A Union one is told the kind of its picture by one more token before the prompt."""

from typing import Any

import diffusers
import torch
from torch import Tensor

from impasto.families.flux1.stages import Flux1Denoiser, Flux1Encoder
from impasto.models.control import ControlDenoiser, ControlEncoder, ControlInputs, stock_controlnet
from impasto.models.family import Encoded, Stages, State
from impasto.models.joint import PackedImageDecoder, pack
from impasto.models.joint_blocks import DoubleBlock, SingleBlock
from impasto.models.joint_control import JointControlNet
from impasto.models.loader import Loader
from impasto.models.rope import rope_table


class Flux1ControlEncoder(ControlEncoder, Flux1Encoder):
    """The encoder, with the control picture."""


class Flux1ControlDenoiser(ControlDenoiser, Flux1Denoiser):
    def __init__(self, loader: Loader) -> None:
        stock = stock_controlnet(loader, diffusers.FluxControlNetModel, diffusers.FluxTransformer2DModel)
        super().__init__(loader)
        timing = stock.time_text_embed
        self.control_text = loader.load_text_side(stock.context_embedder)
        self.control_pooled = loader.load_text_side(timing.text_embedder)
        self.control_guidance = (
            loader.load_text_side(timing.guidance_embedder) if stock.config.guidance_embeds else None
        )
        self.control_modes = loader.load_whole(stock.controlnet_mode_embedder) if stock.union else None
        blocks = [DoubleBlock.like_flux(loader, block) for block in stock.transformer_blocks]
        single_blocks = [SingleBlock.like_flux(loader, block) for block in stock.single_transformer_blocks]
        self.attach(loader, JointControlNet(loader, stock, stock.x_embedder, blocks, single_blocks, self.networks[0]))

    def control_inputs(self, state: State[Any], encoded: Encoded, latents: Tensor) -> ControlInputs:
        settings = state.settings
        text = self.control_text(encoded.texts[0])
        if self.control_modes is not None:
            text = torch.cat([self.control_modes.weight[settings.control_mode, None], text])
        bias = self.control_pooled(encoded.pooled[0])[0]
        if self.control_guidance is not None:
            bias = bias + self.guidance_embedding(self.control_guidance, settings.guidance_scale)
        text_rope = rope_table(torch.zeros(len(text), 3, device=self.device), self.rope_widths)
        return ControlInputs(pack(latents)[0], text, text_rope, bias)


Flux1Control = Stages(Flux1ControlEncoder, Flux1ControlDenoiser, PackedImageDecoder)
