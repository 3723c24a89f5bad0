"""A request's course in the families whose tokens are 2 x 2 patches of a picture's latents."""

from abc import abstractmethod
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from impasto.catalog.inputs import Picture
from impasto.catalog.settings import FlowSettings
from impasto.models.config_keys import OneOf
from impasto.models.family import Branch, Condition, Family, State, guide
from impasto.models.loader import Loader
from impasto.models.sampling import even_sigmas, flow_scheduler, initial_latents, pixels_of
from impasto.models.vae import Autoencoder, latent_channels
from impasto.request import Noise

S = TypeVar("S", bound=FlowSettings)
Grid = tuple[int, int]  # rows and columns of tokens


def pack(latents: Tensor) -> Tensor:
    """(frames, channels, height, width) to (1, tokens, channels * 2 * 2)"""
    return F.pixel_unshuffle(latents, 2).movedim(1, -1).flatten(0, 2)[None]


def unpack(tokens: Tensor, grid: Grid) -> Tensor:
    return F.pixel_shuffle(tokens[0].unflatten(0, (-1, *grid)).movedim(-1, 1), 2)


def stock_transformer(loader: Loader, kind: Any, vae_kind: Any = None) -> Any:
    """For the families in FLUX.1's layout, whose transformer takes the VAE's patches and gives as many channels."""
    channels = 4 * latent_channels(loader, vae_kind)
    loader.require("transformer", kind, in_channels=channels, out_channels=OneOf(channels, None), patch_size=1)
    return loader.diffusers_model("transformer", kind)


def refuse_own_spacing(loader: Loader) -> None:
    """Some stock pipelines leave the sigmas to a scheduler whose config has this key, whatever its class."""
    loader.require("scheduler", use_flow_sigmas=OneOf(False, None))


class JointFamily(Family[S]):
    """Input pictures are more tokens, after the noisy ones. A family gives its conditions and its guidance scale."""

    vae: Autoencoder

    @abstractmethod
    def conditions(self, settings: S, grids: list[Grid]) -> list[Condition]:
        """One for each prompt. `grids` has the output's, and then each reference's."""

    def prepare(self, settings: S, noise: Noise) -> State[S]:
        grid, inputs = self.grid(settings.width, settings.height), settings.inputs
        latents = self.starting_latents(noise, (settings.latent_frames, self.vae.channels, 2 * grid[0], 2 * grid[1]))
        conditions = self.conditions(settings, [grid, *(self.grid(*each.image.size) for each in inputs.references)])
        state = self.new_state(settings, latents, conditions, self.schedule(settings, grid[0] * grid[1]))
        if inputs.references:
            state.references = torch.cat([self.cached(self.encode_picture, each)[0] for each in inputs.references])
        if inputs.canvas and inputs.mask:
            # A latent may change if most of any one of its pixels may.
            free = F.max_pool2d(pixels_of(inputs.mask, self.device), self.vae.zoom) > 0
            free = pack(free.expand(-1, self.vae.channels, -1, -1).to(self.dtype)) > 0
            state.kept = self.cached(self.encode_picture, inputs.canvas), latents, free
        return state

    def branches(self, state: State[S]) -> list[Branch]:
        tokens = state.latents[0] if state.references is None else torch.cat([state.latents[0], state.references])
        time = self.network_time(state.timestep)
        return [Branch(tokens, time, condition) for condition in state.conditions]

    def advance(self, state: State[S], predictions: list[Tensor]) -> None:
        own = [prediction[None, : state.latents.shape[1]] for prediction in predictions]
        state.take_step(own[0] if len(own) == 1 else self.combine(state.settings, *own))
        if state.kept is not None:
            canvas, noise, free = state.kept
            noised = torch.lerp(canvas, noise, float(state.scheduler.sigmas[state.step]))
            state.latents = torch.where(free, state.latents, noised)

    def decode(self, state: State[S]) -> Tensor:
        return self.vae.decode(self.unpacked(state))[0]

    def grid(self, width: int, height: int) -> Grid:
        return height // self.token_side, width // self.token_side

    def unpacked(self, state: State[S]) -> Tensor:
        return unpack(state.latents, self.grid(state.settings.width, state.settings.height))

    def encode_picture(self, picture: Picture) -> Tensor:
        return pack(self.vae.latents_of(pixels_of(picture.image, self.device)))

    def starting_latents(self, noise: Noise, shape: tuple[int, ...]) -> Tensor:
        return initial_latents(noise, shape, self.dtype, self.device, pack)

    def schedule(self, settings: S, image_tokens: int) -> Any:
        return flow_scheduler(self.scheduler, even_sigmas(settings), image_tokens)

    def network_time(self, timestep: Tensor) -> Tensor:
        """Stock divides and multiplies in the model's dtype, and in bfloat16 that rounding is large."""
        return timestep.to(self.dtype) / 1000 * 1000

    def combine(self, settings: Any, *predictions: Tensor) -> Tensor:
        return guide(predictions[0], predictions[1], settings.guidance_scale)

    def guidance_embedding(self, embedder: Any, scale: float) -> Tensor:
        """For a network that was distilled to take the scale as an input."""
        scaled = torch.full((1,), scale, device=self.device).to(self.dtype) * 1000
        return embedder(self.denoisers[0].get_submodule("time_features")(scaled).to(self.dtype))[0]
