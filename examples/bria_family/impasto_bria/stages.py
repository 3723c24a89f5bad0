"""Bria's stages: T5, a transformer in FLUX.1's layout, and the KL autoencoder. Only workers import this."""

import diffusers
import torch
import torch.nn.functional as F
from diffusers.pipelines.bria.pipeline_bria import get_original_sigmas
from torch import Tensor, nn

from impasto.extend import CheckpointError
from impasto.extend.stages import (
    Condition,
    Encoded,
    Encoder,
    JointDenoiser,
    JointTransformer,
    Loader,
    PackedImageDecoder,
    Schedule,
    Stages,
    grid,
    rope_table,
    stock_transformer,
    t5,
)
from impasto_bria import BriaSettings


class BriaEncoder(Encoder[BriaSettings]):
    """T5, which reads each prompt without padding."""

    def __init__(self, loader: Loader) -> None:
        super().__init__(loader)
        self.tokenizer = loader.tokenizer("tokenizer")
        self.text_encoder = t5(loader, "text_encoder")

    def encode(self, settings: BriaSettings) -> Encoded:
        length = settings.max_sequence_length
        positive = self.cached(self.encode_prompt, settings.prompt, length)
        if not settings.guided:
            return Encoded((positive,))
        if not settings.negative_prompt:  # stock then guides against zeros, and not against an empty text
            return Encoded((positive, torch.zeros_like(positive)))
        return Encoded((positive, self.cached(self.encode_prompt, settings.negative_prompt, length)))

    def encode_prompt(self, prompt: str, length: int) -> Tensor:
        """The prompt's features, then zeros up to `length`, which the transformer still attends to."""
        ids = self.tokenize(prompt, length)["input_ids"]
        features = self.text_encoder(ids).last_hidden_state[0].to(self.dtype)  # (tokens, width)
        return F.pad(features, (0, 0, 0, length - len(features)))


class BriaDenoiser(JointDenoiser[BriaSettings]):
    """Bria's transformer, built from the shared blocks."""

    def __init__(self, loader: Loader) -> None:
        super().__init__(loader)
        # With any other scheduler, stock also scales the transformer's input.
        if type(self.scheduler) is not diffusers.FlowMatchEulerDiscreteScheduler:
            name = type(self.scheduler).__name__
            raise CheckpointError(f"Bria cannot run with the {name}; use a FlowMatchEulerDiscreteScheduler")
        stock = stock_transformer(loader, diffusers.BriaTransformer2DModel)
        self.rope_widths = stock.config.axes_dims_rope
        self.rope_theta = stock.config.rope_theta
        self.embed_text = loader.load_text_side(stock.context_embedder)
        transformer = JointTransformer.like_flux(loader, stock, stock.time_embed)
        self.networks = nn.ModuleList([loader.load_transformer(transformer)])

    def conditions(self, settings: BriaSettings, encoded: Encoded, grids: list[tuple[int, int]]) -> list[Condition]:
        rows, columns = grids[0]
        image_positions = grid(range(1), range(rows), range(columns), device=self.device)
        text_positions = torch.zeros(settings.max_sequence_length, 3, device=self.device)
        image_rope = rope_table(image_positions, self.rope_widths, self.rope_theta)
        text_rope = rope_table(text_positions, self.rope_widths, self.rope_theta)
        return [Condition(self.embed_text(text), image_rope, text_rope) for text in encoded.texts]

    def schedule(self, settings: BriaSettings, image_tokens: int) -> Schedule:
        """The shared schedule where the shift depends on the size, and otherwise some of the training's sigmas."""
        config = self.scheduler.config
        if settings.sigmas or config.use_dynamic_shifting:
            return super().schedule(settings, image_tokens)
        steps = settings.num_inference_steps
        return Schedule(steps, get_original_sigmas(config.num_train_timesteps, steps))

    def network_time(self, timestep: Tensor) -> Tensor:
        """The timestep in the model's dtype. FLUX.1 also scales it down and up, which rounds it otherwise."""
        return timestep.to(self.dtype)


Bria = Stages(BriaEncoder, BriaDenoiser, PackedImageDecoder)
