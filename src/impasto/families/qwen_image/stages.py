"""Qwen-Image: two streams, image and text, with their own weights and one joint attention."""

from typing import Any, TypeVar

import diffusers
import torch
from torch import Tensor, nn

from impasto.families.qwen_image.settings import QwenSettings
from impasto.models.family import Condition, Decoder, Denoised, Encoded, Stages, guide
from impasto.models.joint import Grid, JointDenoiser, JointEncoder, pack
from impasto.models.joint_blocks import DoubleBlock, JointTransformer, Stream
from impasto.models.layers import gelu_mlp
from impasto.models.loader import Loader
from impasto.models.qwen_vl import QwenVl
from impasto.models.rope import grid, rope_table
from impasto.models.vae import FrameVae

S = TypeVar("S", bound=QwenSettings)

TEMPLATE = (
    "<|im_start|>system\nDescribe the image by detailing the color, shape, size, texture, quantity, text, spatial"
    " relationships of the objects and background:<|im_end|>\n<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
)
TEMPLATE_TOKENS = 34  # before the prompt; encoded with it, then dropped


def _block(loader: Loader, stock: Any, last: bool) -> DoubleBlock:
    split = loader.split
    image = Stream.of_image(split, stock.attn, gelu_mlp(split, stock.img_mlp))
    text = Stream.of_text(split, stock.attn, None if last else gelu_mlp(split, stock.txt_mlp))  # nothing reads the last
    return DoubleBlock(loader, image, text, (stock.img_mod[1], stock.txt_mod[1]))


def blocks_of(loader: Loader, stock: Any) -> list[DoubleBlock]:
    """The blocks of a stock transformer or ControlNet."""
    return [_block(loader, each, last=each is stock.transformer_blocks[-1]) for each in stock.transformer_blocks]


class QwenEncoder(JointEncoder[S]):
    """Qwen2.5-VL, and the VAE's encoder."""

    def __init__(self, loader: Loader, sees: bool = False, writes: bool = False) -> None:
        super().__init__(loader)
        self.tokenizer = loader.tokenizer("tokenizer")
        self.text_encoder = QwenVl(loader, "processor", sees, writes)
        self.vae = FrameVae(loader)

    def encode_prompts(self, settings: S) -> Encoded:
        limit = settings.max_sequence_length
        return Encoded(tuple(self.cached(self.encode_prompt, prompt, limit) for prompt in settings.prompts))

    def encode_prompt(self, prompt: str, max_tokens: int) -> Tensor:
        options = dict(max_length=TEMPLATE_TOKENS + max_tokens, truncation=True, return_tensors="pt")
        return self.text_encoder(self.tokenizer(TEMPLATE.format(prompt), **options))[TEMPLATE_TOKENS:]


class QwenDenoiser(JointDenoiser[S]):
    """Qwen-Image's transformer. Its guidance keeps each token's norm."""

    has_layers = False
    samples_canvas = True

    def __init__(self, loader: Loader) -> None:
        super().__init__(loader, diffusers.AutoencoderKLQwenImage)
        kind = diffusers.QwenImageTransformer2DModel
        loader.require("transformer", kind, patch_size=2, in_channels=4 * self.channels, out_channels=self.channels)
        loader.require("transformer", kind, guidance_embeds=False, use_layer3d_rope=self.has_layers)
        loader.require("vae", diffusers.AutoencoderKLQwenImage, input_channels=4 if self.has_layers else 3)
        stock = loader.diffusers_model("transformer", kind)
        self.config = stock.config
        timing = stock.time_text_embed
        self.embed_text = loader.load_text_side(nn.Sequential(stock.txt_norm, stock.txt_in))
        self.time_biases = loader.load_whole(timing.addition_t_embedding) if timing.use_additional_t_cond else None
        blocks = blocks_of(loader, stock)
        transformer = JointTransformer(loader, stock, timing, stock.img_in, blocks, [], by_time_alone=True)
        self.networks = nn.ModuleList([loader.load_transformer(transformer)])

    def frames(self, settings: S, grids: list[Grid]) -> list[range]:
        """Each grid's positions on the first axis."""
        return [range(index, index + 1) for index in range(len(grids))]

    def conditions(self, settings: S, encoded: Encoded, grids: list[Grid]) -> list[Condition]:
        # Each picture is centred on position 0, and the text runs diagonally outwards from the furthest edge.
        frames = self.frames(settings, grids)
        positions = [
            grid(own, *(range(length // 2 - length, length // 2) for length in sides), device=self.device)
            for own, sides in zip(frames, grids, strict=True)
        ]
        image_rope = rope_table(torch.cat(positions), self.config.axes_dims_rope)
        edge = max(max(map(max, grids)) // 2, len(frames[0]) if self.has_layers else 0)
        clean = range(len(positions[0]), len(image_rope)) if self.config.zero_cond_t else range(0)
        bias = None if self.time_biases is None else self.time_biases.weight[0]
        conditions = []
        for text in encoded.texts:
            diagonal = torch.arange(edge, edge + len(text), device=self.device)[:, None].expand(-1, 3)
            text_rope = rope_table(diagonal, self.config.axes_dims_rope)
            conditions.append(Condition(self.embed_text(text), image_rope, text_rope, bias, clean))
        return conditions

    def network_time(self, timestep: Tensor) -> Tensor:
        return timestep.to(self.dtype) / 1000

    def combine(self, settings: S, *predictions: Tensor) -> Tensor:
        positive, negative = predictions
        guided = guide(positive, negative, settings.true_cfg_scale)
        return guided * (positive.norm(dim=-1, keepdim=True) / guided.norm(dim=-1, keepdim=True))


class QwenDecoder(Decoder[QwenSettings]):
    """The video VAE's decoder, run on one frame."""

    def __init__(self, loader: Loader) -> None:
        super().__init__(loader, FrameVae(loader))

    def decode(self, settings: QwenSettings, denoised: Denoised) -> Tensor:
        return self.vae.decode(denoised.latents.unsqueeze(2))[0, :, 0]

    def final_latents(self, settings: QwenSettings, denoised: Denoised) -> Tensor:
        return pack(denoised.latents)


QwenImage = Stages(QwenEncoder, QwenDenoiser, QwenDecoder)
