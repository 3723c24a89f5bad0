"""LTX-2's encoder: the prompts, the first frame, and the length that the prompt implies."""

from dataclasses import dataclass, replace

import diffusers
import torch
import torch.nn.functional as F
from diffusers.pipelines.ltx2 import LTX2DurationHead
from torch import Tensor

from impasto.catalog.inputs import Picture
from impasto.families.ltx2.extras import DURATION_HEAD
from impasto.families.ltx2.settings import LtxSettings
from impasto.models.adapter_mixer import changing
from impasto.models.encoders import language_model
from impasto.models.family import Encoded, Encoder
from impasto.models.loader import Loader
from impasto.models.sampling import pixels_of
from impasto.models.vae import Autoencoder, LtxVae


@dataclass(frozen=True, kw_only=True)
class LtxEncoded(Encoded):
    num_frames: int
    refining_texts: tuple[Tensor, ...] = ()  # the prompt for a second stage: the video's features, and the sound's


class LtxAutoencoder(LtxVae, Autoencoder):
    """The video's VAE, as it encodes."""

    def __init__(self, loader: Loader) -> None:
        loader.require("vae", in_channels=3)
        super().__init__(loader)
        self.is_exact_in_bands = self.stock.config.encoder_spatial_padding_mode in ("zeros", "reflect")

    def _normalise(self, latents: Tensor) -> Tensor:
        return ((latents - self._mean) / self._spread).to(latents.dtype)

    def _encode(self, pixels: Tensor) -> Tensor:
        return self.stock.encoder(pixels)


class Ltx2Encoder(Encoder[LtxSettings]):
    """Gemma, and the connectors that make the video's and the sound's text from all of its layers."""

    def __init__(self, loader: Loader) -> None:
        super().__init__(loader)
        self.tokenizer = loader.tokenizer("tokenizer")
        self.text_encoder = language_model(loader)
        self.connectors = loader.load_text_side(loader.diffusers_model("connectors", diffusers.LTX2TextConnectors))
        self.vae = LtxAutoencoder(loader)
        self._world = loader.mesh.world
        if DURATION_HEAD in loader.checkpoint.components():
            self.duration_head = loader.load_whole(loader.diffusers_model(DURATION_HEAD, LTX2DurationHead))

    def run(self, settings: LtxSettings) -> Encoded:
        """A second stage has the prompt once more, since its adapter may change the connectors."""
        encoded = super().run(settings)
        if not settings.two_stage:
            return encoded
        assert isinstance(encoded, LtxEncoded)
        own = self.adapters.targets.own_loras
        self.adapters.admit(own)
        if not changing(self.adapters, own):
            return replace(encoded, refining_texts=(encoded.texts[0], encoded.sound_texts[0]))
        loras = settings.loras + own
        with torch.no_grad(), self.adapters.applied(loras), self.cached.under(changing(self.adapters, loras)):
            texts = self.cached(self.encode_prompt, settings.prompt, settings.max_sequence_length)
        return replace(encoded, refining_texts=texts)

    def encode(self, settings: LtxSettings) -> Encoded:
        pairs = [self.cached(self.encode_prompt, prompt, settings.max_sequence_length) for prompt in settings.prompts]
        texts, sound_texts = zip(*pairs, strict=True)
        first_frames = tuple(self.cached(self.encode_frame, picture) for picture in settings.inputs.references)
        frames = self._predicted_frames(settings, *pairs[0]) if settings.predicts_length else settings.num_frames
        return LtxEncoded(texts, sound_texts=sound_texts, references=first_frames, num_frames=frames)

    def encode_prompt(self, prompt: str, max_tokens: int) -> tuple[Tensor, Tensor]:
        """The features for the video and for the sound. Stock pads on the left; the encoder gives the same without."""
        ids = self.tokenize(prompt.strip(), max_tokens)["input_ids"]
        positions = torch.arange(max_tokens, device=self.device)[None]
        start = max_tokens - ids.shape[1]
        output = self.text_encoder(ids, position_ids=positions[:, start:], output_hidden_states=True, use_cache=False)
        padded = F.pad(torch.stack(output.hidden_states, dim=-1).flatten(2), (0, 0, start, 0))
        video, sound, _ = self.connectors(padded, (positions >= start).long())  # they put learned tokens in the padding
        return video[0], sound[0]

    def encode_frame(self, picture: Picture) -> Tensor:
        return self.vae.latents_of(pixels_of(picture.image, self.device)[:, :, None])

    def _predicted_frames(self, settings: LtxSettings, text: Tensor, sound_text: Tensor) -> int:
        """The duration head's choice. All ranks take the first one's, since they could round apart."""
        frames = self.duration_head.predict_num_frames(
            text[None].nan_to_num(),  # an overflow is reported once the clip is made
            sound_text[None].nan_to_num(),
            frame_rate=settings.network_fps,
            temporal_compression_ratio=settings.frames_per_latent,
            min_seconds=settings.min_seconds,
            max_seconds=settings.max_seconds,
        )
        return self._world.from_first(frames)
