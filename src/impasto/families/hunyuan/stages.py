"""HunyuanImage-3.0: a request's prefix is read once, and each step runs only the picture's tokens against it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn

from impasto.families.hunyuan.blocks import Layers, Transformer
from impasto.families.hunyuan.checkpoint import HunyuanCheckpoint
from impasto.families.hunyuan.conversation import Conversation, InputPicture, Section, VisionTower
from impasto.families.hunyuan.prefix import Prefix, Span, picture_positions
from impasto.families.hunyuan.settings import HunyuanSettings
from impasto.families.hunyuan.stored import StoredNetwork
from impasto.families.hunyuan.vae import HunyuanVae
from impasto.models.config_keys import OneOf, require
from impasto.models.family import (
    Branch,
    Condition,
    Decoder,
    Denoiser,
    Encoded,
    Encoder,
    Preparation,
    Stages,
    State,
    guide,
)
from impasto.models.loader import Loader
from impasto.models.sampling import Schedule, continued_from, generator_of, initial_latents, sample_of
from impasto.models.tokens import Tokens
from impasto.parallel.attention import Keys, Source
from impasto.parallel.bands import run_banded
from impasto.parallel.group import Group, SequenceGroup
from impasto.request import Noise


@dataclass(frozen=True, kw_only=True)
class HunyuanCondition(Condition):
    """A condition whose `text` is the prefix's keys and values: (layers, tokens, 2, key heads, head size).

    The time token that ends the prefix does not see the picture, so it too is read beforehand, for every step.
    """

    times: Tensor  # its keys and values: (layers, steps, 2, key heads, head size)
    rows: int  # of the picture's tokens

    @property
    def token_count(self) -> int:
        return len(self.image_rope)  # the prefix is only attended to


@dataclass(frozen=True)
class HunyuanEncoded(Encoded):
    """What the encoder makes of the input pictures. `references` are the means of their latents, so no seed enters."""

    deviations: tuple[Tensor, ...] = ()  # around each of `references`
    vision_grids: tuple[tuple[int, int], ...] = ()  # the rows and columns of each picture's vision features


def _check_configs(checkpoint: HunyuanCheckpoint) -> None:
    """Refuses unsupported keys, beyond those that the checkpoint refuses before its weights are fetched."""
    file = checkpoint.folder / "config.json"
    config = checkpoint.config("transformer")
    require(file, config, norm_type=OneOf("rms", "hf_rms"), add_classification_head=False, tie_word_embeddings=False)
    require(file, config, vae_downsample_factor=[config["vae"]["ffactor_spatial"]] * 2)
    require(file, config["vae"], in_channels=3, out_channels=3)
    require(file, config.get("rope_scaling") or {}, type="custom")
    require(file, config["vit_aligner"], projector_type="mlp_gelu", n_embed=config["hidden_size"])
    generation = "generation_config.json"
    require(checkpoint.folder / generation, checkpoint.read(generation), repetition_penalty=OneOf(1.0, None))


class HunyuanEncoder(Encoder[HunyuanSettings]):
    """The encoder of the input pictures. The transformer reads the prompt itself."""

    def __init__(self, loader: Loader) -> None:
        super().__init__(loader)
        self.vae = HunyuanVae(loader)
        if loader.takes_pictures:
            self.vision_tower = VisionTower(loader)

    def encode(self, settings: HunyuanSettings) -> HunyuanEncoded:
        seen = [self.cached(self.vision_tower.forward, picture) for picture in settings.inputs.vision_inputs]
        distributions = [self.cached(self.distribution_of, picture) for picture in settings.inputs.references]
        return HunyuanEncoded(
            references=tuple(mean for mean, _ in distributions),
            deviations=tuple(deviation for _, deviation in distributions),
            vision_features=tuple(features for features, _ in seen),
            vision_grids=tuple(sides for _, sides in seen),
        )


class HunyuanDenoiser(Denoiser[HunyuanSettings]):
    """The language model, which reads the prompt, may write about it, and draws."""

    can_replay = False  # its router counts the tokens for each expert

    def __init__(self, loader: Loader) -> None:
        super().__init__(loader)
        checkpoint = loader.checkpoint
        assert isinstance(checkpoint, HunyuanCheckpoint)
        _check_configs(checkpoint)
        config = checkpoint.config("transformer")
        self.channels = config["vae"]["latent_channels"]
        self.tensor_group = loader.mesh.tensor
        stored = loader.model("transformer", lambda: StoredNetwork(config))
        self.conversation = Conversation(loader, stored, loader.tokenizer("tokenizer"), checkpoint.is_instruct)
        if checkpoint.is_instruct:
            self.vision_aligner = loader.load_text_side(stored.vision_aligner.layers)
        self.time_token = loader.load_text_side(stored.timestep_emb)
        self.time_in = loader.load_whole(stored.time_embed)
        self.time_out = loader.load_whole(stored.time_embed_2)
        self.to_tokens = loader.load_whole(stored.patch_embed)
        self.to_latents = loader.load_whole(stored.final_layer)
        self.networks = nn.ModuleList([loader.load_transformer(Transformer(stored.model, config, loader))])

    @property
    def transformer(self) -> Transformer:
        return cast(Transformer, self.networks[0])

    def schedule(self, settings: HunyuanSettings, image_tokens: int) -> Schedule:
        steps = settings.num_inference_steps
        return Schedule(steps, torch.linspace(1, 0, steps + 1)[:-1].tolist(), shift=3.0)

    def preparation(self, settings: HunyuanSettings, encoded: Encoded, noise: Noise) -> Preparation[HunyuanSettings]:
        if settings.bot_task == "image" and settings.bucket is not None:
            return self.prepare(settings, encoded, noise)
        pictures, _ = self._pictures(settings, encoded, noise)
        question = self.conversation.question(settings.system_texts[0], pictures, settings.prompt)
        generator = generator_of(noise, self.device)
        sections, bucket = yield from self.conversation.write(self.transformer, question, settings, generator)
        return self.prepare(settings, encoded, noise, sections, bucket)

    def prepare(
        self,
        settings: HunyuanSettings,
        encoded: Encoded,
        noise: Noise,
        sections: Sequence[Section] = (),
        bucket: int | None = None,
    ) -> State[HunyuanSettings]:
        """The state after the model has written any `sections`, and chosen any `bucket`."""
        conversation = self.conversation
        if bucket is None:
            bucket = conversation.buckets.nearest((settings.width, settings.height))
        columns, rows = (side // self.token_side for side in conversation.buckets.sizes[bucket])
        pictures, later_noise = self._pictures(settings, encoded, noise)
        latents = initial_latents(later_noise, (1, self.channels, rows, columns), torch.bfloat16, self.device).float()
        state = self.new_state(settings, noise, latents, [], rows * columns)
        self.start_from_canvas(state, encoded)
        texts = {section.tag: section.text for section in sections}
        state.revised_prompt = texts.get(settings.bot_task.rpartition("_")[2]) or None

        system = settings.system_texts[1 if "recaption" in texts else 0]
        if settings.drop_think and settings.bot_task != "recaption":
            sections = _without_thoughts(sections)
        steps = len(state.timesteps)
        times = Span(self.time_token(state.scheduler.timesteps[state.steps_left_out :]), sees="itself")
        for blank in (False, True) if settings.guided else (False,):
            question = conversation.question(system, pictures, settings.prompt, blank)
            spans = [*question, conversation.answer(sections, bucket, blank)]
            length = conversation.check_length(spans, rows * columns)
            prefix = Prefix(self.transformer, length + steps, times.tokens)
            prefix.read([*spans, times])
            text, by_step = prefix.keys_and_values.split([length, steps], dim=1)
            rope = self.transformer.rope_at(picture_positions(length + 1, rows, columns, self.device))
            state.conditions.append(HunyuanCondition(text, rope, times=by_step, rows=rows))
        return state

    def branches(self, state: State[HunyuanSettings]) -> list[Branch]:
        tokens = state.latents[0].flatten(1).T.to(self.dtype)
        now = slice(state.step, state.step + 1)
        conditions = [each for each in state.conditions if isinstance(each, HunyuanCondition)]
        return [Branch(tokens, state.timestep, replace(each, times=each.times[:, now])) for each in conditions]

    def forward(self, branches: list[Branch], group: SequenceGroup) -> list[Tensor]:
        conditions = [each.condition for each in branches if isinstance(each.condition, HunyuanCondition)]
        times = torch.stack([branch.time for branch in branches])
        rows = [each.rows for each in conditions]
        ranks = max(group.whole, self.tensor_group, key=lambda each: each.size)
        embed = partial(_convolve, self.to_tokens, ranks)
        finish = partial(_convolve, self.to_latents, ranks)
        embedded = list(map(embed, [branch.tokens for branch in branches], rows, self.time_in(times)))
        tokens = Tokens.of(embedded, [each.image_rope for each in conditions], group)
        prefix_lengths = tuple(each.text.shape[1] + each.times.shape[1] for each in conditions)

        def attend(index: int, layers: Layers, values: Tensor) -> Tensor:
            prefixes = torch.cat([part[index] for each in conditions for part in (each.text, each.times)])
            source = Source(Layers.before_attention, (layers, values, tokens.rope), tokens.layout)
            return self.attention(layers.inputs.heads, source, prefix=Keys(prefixes, prefix_lengths))[0]

        hidden = tokens.layout.gather(self.transformer(tokens.values, attend))
        return list(map(finish, hidden, rows, self.time_out(times)))

    def velocity(self, state: State[HunyuanSettings], predictions: list[Tensor]) -> Tensor:
        prediction = predictions[0].float()
        if len(predictions) == 2:
            prediction = guide(prediction, predictions[1].float(), state.settings.guidance_scale)
        return prediction.T.reshape(state.latents.shape)

    def _pictures(self, settings: HunyuanSettings, encoded: Encoded, noise: Noise) -> tuple[list[InputPicture], Noise]:
        """The input pictures as the transformer reads them, and the generator after their latents were sampled.

        Upstream samples each in turn, once for both branches, before it draws the noise.
        """
        assert isinstance(encoded, HunyuanEncoded)
        generator = generator_of(noise, self.device)
        conversation = self.conversation
        zero = torch.zeros(1, device=self.device)  # the time of a clean picture
        pictures = []
        for index, reference in enumerate(settings.inputs.references):
            latents = sample_of(encoded.references[index], encoded.deviations[index], generator)
            rows, columns = latents.shape[2:]
            drawn = self.to_tokens(latents.to(self.dtype), self.time_in(zero))[0].flatten(1).T
            separator = conversation.embed([conversation.tags["<joint_img_sep>"]])
            seen = self.vision_aligner(encoded.vision_features[index])
            grids = ((0, rows, columns), (len(drawn) + 1, *encoded.vision_grids[index]))
            span = Span(torch.cat([drawn, separator, seen]), "all", grids)
            bucket = conversation.buckets.nearest(reference.image.size)
            pictures.append(InputPicture(bucket, self.time_token(zero), span))
        return pictures, continued_from(noise, generator)


class HunyuanDecoder(Decoder[HunyuanSettings]):
    """The VAE's decoder."""

    def __init__(self, loader: Loader) -> None:
        super().__init__(loader, HunyuanVae(loader))


def _without_thoughts(sections: Sequence[Section]) -> list[Section]:
    """What `drop_think` leaves, as upstream: a rewritten prompt, now closed, or else thoughts that were cut off."""
    rewritten = [replace(section, is_closed=True) for section in sections if section.tag == "recaption"]
    return rewritten or [section for section in sections if not section.is_closed]


def _convolve(network: nn.Module, ranks: Group, tokens: Tensor, rows: int, time: Tensor) -> Tensor:
    """Runs a network over the tokens as a picture, a band on each rank."""
    picture = tokens.unflatten(0, (rows, -1)).permute(2, 0, 1)[None]
    return run_banded(lambda band: network(band, time), picture, -2, 1, ranks)[0].flatten(1).T.contiguous()


Hunyuan = Stages(HunyuanEncoder, HunyuanDenoiser, HunyuanDecoder)
