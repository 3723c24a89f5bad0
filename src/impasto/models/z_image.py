"""Z-Image: image and text are each refined alone, and then run as one stream."""

from typing import Any

import diffusers
import torch
from torch import Tensor, nn

from impasto.accel.compiler import Compiler
from impasto.catalog.image_settings import ZImageSettings
from impasto.models.encoders import language_model
from impasto.models.family import Branch, Condition, Family, State, times_of
from impasto.models.loader import Loader
from impasto.models.lumina_blocks import Block, Layers, from_patches, to_patches
from impasto.models.rope import grid, rope_table
from impasto.models.sampling import flow_scheduler, initial_latents
from impasto.models.tokens import Tokens
from impasto.models.vae import ImageVae, latent_channels
from impasto.parallel.group import Group, SequenceGroup
from impasto.parallel.tensor import TensorSplit
from impasto.request import Noise

FILL_TO = 32  # the model fills image and text to a multiple of this with learned tokens, and attends to them
PATCH = "2-1"  # the stock model's name for patches of 2 x 2 latents in one frame


def _block(stock: Any, split: TensorSplit, compiler: Compiler) -> Block:
    mlp, norms = stock.feed_forward, [stock.attention_norm1, stock.attention_norm2, stock.ffn_norm1, stock.ffn_norm2]
    layers = Layers(split, stock.attention, [mlp.w1, mlp.w3, mlp.w2], norms)
    return Block(layers, split.gathered(stock.adaLN_modulation) if stock.modulation else None, compiler)


def _filled(tokens: Tensor, filler: Tensor) -> Tensor:
    return torch.cat([tokens, filler.expand(-len(tokens) % FILL_TO, -1)])


class CaptionRefiner(nn.Module):
    """It sees neither the picture nor the time, so it runs once per prompt and not in every step."""

    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.embed, self.filler = stock.cap_embedder, stock.cap_pad_token
        whole, eager = TensorSplit(Group()), Compiler(enabled=False)
        self.blocks = nn.ModuleList(_block(block, whole, eager) for block in stock.context_refiner)

    def forward(self, features: Tensor, rope: Tensor) -> Tensor:
        tokens = Tokens.of([_filled(self.embed(features), self.filler)], [rope], SequenceGroup())
        for block in self.blocks:
            tokens = block(tokens)
        return tokens.values


class Denoiser(nn.Module):
    def __init__(self, stock: Any, loader: Loader) -> None:
        super().__init__()
        self.embed_time = loader.split.gathered(stock.t_embedder)
        self.embed_image, self.filler = stock.all_x_embedder[PATCH], stock.x_pad_token
        self.refiner = nn.ModuleList(_block(block, loader.split, loader.compiler) for block in stock.noise_refiner)
        self.blocks = nn.ModuleList(_block(block, loader.split, loader.compiler) for block in stock.layers)
        self.final = stock.all_final_layer[PATCH]

    def forward(self, branches: list[Branch], group: SequenceGroup) -> list[Tensor]:
        time = self.embed_time(times_of(branches))
        embedded = [_filled(self.embed_image(branch.tokens), self.filler) for branch in branches]
        image = Tokens.of(embedded, [branch.condition.image_rope for branch in branches], group)
        for block in self.refiner:
            image = block(image, time)
        both = image + Tokens.of_texts(branches, group)
        for block in self.blocks:
            both = block(both, time)
        scale = 1 + self.final.adaLN_modulation(time)[image.rows]
        outputs = image.layout.gather(self.final.linear(self.final.norm_final(both.values[: len(scale)]) * scale))
        return [output[: len(branch.tokens)] for output, branch in zip(outputs, branches, strict=True)]


class ZImage(Family[ZImageSettings]):
    def __init__(self, loader: Loader) -> None:
        super().__init__(loader)
        kind, channels = diffusers.ZImageTransformer2DModel, latent_channels(loader)
        loader.require("transformer", kind, in_channels=channels, all_patch_size=[2], all_f_patch_size=[1])
        stock = loader.diffusers_model("transformer", kind)
        self.config = stock.config
        self.text_encoder = language_model(loader, depth=-1)  # the model reads what goes into its last layer
        self.refine_caption = loader.load_text_side(CaptionRefiner(stock))
        self.denoisers = nn.ModuleList([loader.load_denoiser(Denoiser(stock, loader))])
        self.vae = ImageVae(loader)

    def encode_prompt(self, prompt: str, max_tokens: int) -> Tensor:
        ids = self.tokenize(self.user_turn(prompt, thinking=True), max_tokens)["input_ids"]
        features = self.text_encoder(ids, use_cache=False).last_hidden_state[0]
        return self.refine_caption(features, self._caption_rope(len(features) + -len(features) % FILL_TO))

    def prepare(self, settings: ZImageSettings, noise: Noise) -> State[ZImageSettings]:
        height, width = settings.height // self.token_side, settings.width // self.token_side
        latents = initial_latents(noise, (1, self.vae.channels, 2 * height, 2 * width), torch.float32, self.device)
        conditions = []
        for prompt in settings.prompts:
            text = self.cached(self.encode_prompt, prompt, settings.max_sequence_length)
            # On the first axis the picture follows its caption. Its filling sits at the origin.
            positions = grid(range(len(text) + 1, len(text) + 2), range(height), range(width), device=self.device)
            image_rope = self._rope(_filled(positions, positions.new_zeros(1, 3)))
            conditions.append(Condition(text, image_rope, self._caption_rope(len(text))))
        steps = settings.num_inference_steps
        sigmas = settings.sigmas or torch.linspace(1.0, 1 / steps, steps).tolist()
        scheduler = flow_scheduler(self.scheduler, sigmas, height * width, settings.flow_shift)
        return self.new_state(settings, latents, conditions, scheduler)

    def branches(self, state: State[ZImageSettings]) -> list[Branch]:
        tokens = to_patches(state.latents).to(self.dtype)
        time = (1000 - state.timestep) / 1000 * self.config.t_scale  # runs from 0 upwards
        truncated = (1000 - state.timesteps[state.step]) / 1000 > state.settings.cfg_truncation
        return [Branch(tokens, time, condition) for condition in state.conditions[: 1 if truncated else 2]]

    def advance(self, state: State[ZImageSettings], predictions: list[Tensor]) -> None:
        prediction = positive = predictions[0].float()
        if len(predictions) == 2:
            prediction = positive + state.settings.guidance_scale * (positive - predictions[1].float())
            if cap := state.settings.cfg_normalization:
                prediction = prediction * (cap * positive.norm() / prediction.norm()).clamp(max=1)
        state.take_step(-from_patches(prediction, state.latents.shape))

    def decode(self, state: State[ZImageSettings]) -> Tensor:
        return self.vae.decode(state.latents)[0]

    def _caption_rope(self, length: int) -> Tensor:
        return self._rope(grid(range(1, length + 1), range(1), range(1), device=self.device))

    def _rope(self, positions: Tensor) -> Tensor:
        return rope_table(positions, self.config.axes_dims, self.config.rope_theta)
