"""The stages of the families whose tokens are 2 x 2 patches of a picture's latents."""

from abc import abstractmethod
from dataclasses import replace
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from impasto.catalog.inputs import Picture
from impasto.catalog.settings import Settings
from impasto.models.config_keys import OneOf
from impasto.models.family import Branch, Condition, Decoder, Denoised, Denoiser, Encoded, Encoder, State, guide
from impasto.models.loader import Loader
from impasto.models.sampling import Schedule, even_sigmas, initial_latents, size_shift
from impasto.models.vae import ImageVae, latent_channels
from impasto.request import Noise

S = TypeVar("S", bound=Settings)
Grid = tuple[int, int]  # rows and columns of tokens


def pack(latents: Tensor) -> Tensor:
    """Latents, (frames, channels, height, width), as tokens, (1, tokens, channels * 2 * 2)."""
    return F.pixel_unshuffle(latents, 2).movedim(1, -1).flatten(0, 2)[None]


def unpack(tokens: Tensor, grid: Grid) -> Tensor:
    """The reverse of `pack`."""
    return F.pixel_shuffle(tokens[0].unflatten(0, (-1, *grid)).movedim(-1, 1), 2)


def noise_in_patches(noise: Noise, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Tokens of noise for latents of this shape, drawn with the patches already in the channels."""
    _, channels, height, width = shape
    patches = initial_latents(noise, (1, 4 * channels, height // 2, width // 2), dtype, device)
    return pack(F.pixel_shuffle(patches, 2))


def stock_transformer(loader: Loader, kind: Any, vae_kind: Any = None) -> Any:
    """A transformer in FLUX.1's layout, which takes the VAE's patches and gives as many channels."""
    channels = 4 * latent_channels(loader, vae_kind)
    loader.require("transformer", kind, in_channels=channels, out_channels=OneOf(channels, None), patch_size=1)
    return loader.diffusers_model("transformer", kind)


class JointEncoder(Encoder[S]):
    """An encoder that adds the latents of any input pictures to a family's prompts."""

    @abstractmethod
    def encode_prompts(self, settings: S) -> Encoded: ...

    def encode(self, settings: S) -> Encoded:
        encoded = self.encode_prompts(settings)
        return replace(encoded, references=tuple(map(self.encode_picture, settings.inputs.references)))

    def encode_picture(self, picture: Picture) -> Tensor:
        """The mean of its latents. A canvas of the same size then comes from the cache."""
        return self.cached(self.distribution_of, picture)[0]


class JointDenoiser(Denoiser[S]):
    """A denoiser whose input pictures are more tokens, after the noisy ones."""

    def __init__(self, loader: Loader, vae_kind: Any = None) -> None:
        super().__init__(loader)
        self.channels = latent_channels(loader, vae_kind)

    @abstractmethod
    def conditions(self, settings: S, encoded: Encoded, grids: list[Grid]) -> list[Condition]:
        """A condition for each prompt. `grids` has the output's, and then each reference's."""

    def schedule(self, settings: S, image_tokens: int) -> Schedule:
        steps = settings.num_inference_steps
        return Schedule(steps, even_sigmas(steps), size_shift(self.scheduler.config, image_tokens))

    def prepare(self, settings: S, encoded: Encoded, noise: Noise) -> State[S]:
        rows, columns = self.grid(settings)
        latents = self.starting_latents(noise, (settings.latent_frames, self.channels, 2 * rows, 2 * columns))
        reference_grids = [(each.shape[2] // 2, each.shape[3] // 2) for each in encoded.references]
        conditions = self.conditions(settings, encoded, [(rows, columns), *reference_grids])
        state = self.new_state(settings, noise, latents, conditions, rows * columns)
        if encoded.references:
            state.references = torch.cat([pack(each)[0] for each in encoded.references])
        return state

    def branches(self, state: State[S]) -> list[Branch]:
        tokens = state.latents[0] if state.references is None else torch.cat([state.latents[0], state.references])
        return self.modulated(state, tokens)

    def velocity(self, state: State[S], predictions: list[Tensor]) -> Tensor:
        own = [prediction[None, : state.latents.shape[1]] for prediction in predictions]
        return own[0] if len(own) == 1 else self.combine(state.settings, *own)

    def denoised(self, state: State[S]) -> Denoised:
        return Denoised(unpack(state.latents, self.grid(state.settings)), state.revised_prompt)

    def packed(self, latents: Tensor) -> Tensor:
        return pack(latents)

    def grid(self, settings: S) -> Grid:
        return settings.height // self.token_side, settings.width // self.token_side

    def starting_latents(self, noise: Noise, shape: tuple[int, ...]) -> Tensor:
        return initial_latents(noise, shape, self.dtype, self.device, pack)

    def network_time(self, timestep: Tensor) -> Tensor:
        """The timestep as the network takes it. Stock scales it down and up in the model's dtype, which rounds it."""
        return timestep.to(self.dtype) / 1000 * 1000

    def combine(self, settings: Any, *predictions: Tensor) -> Tensor:
        """The guidance rule for a step with several branches."""
        return guide(predictions[0], predictions[1], settings.guidance_scale)

    def guidance_embedding(self, embedder: Any, scale: float) -> Tensor:
        """The scale as an input, for a network that was distilled to take it."""
        scaled = torch.full((1,), scale, device=self.device).to(self.dtype) * 1000
        return embedder(self.networks[0].get_submodule("time_features")(scaled).to(self.dtype))[0]


class ImageDecoder(Decoder[Settings]):
    """The decoder of the families with the plain KL autoencoder."""

    autoencoder = ImageVae

    def __init__(self, loader: Loader) -> None:
        super().__init__(loader, ImageVae(loader))


class PackedImageDecoder(ImageDecoder):
    """The same, where the stock pipeline returns its latents as tokens."""

    def final_latents(self, settings: Settings, denoised: Denoised) -> Tensor:
        return pack(denoised.latents)
