"""The family: a request's prefix is read once, and each step runs only the picture's tokens against it."""

from dataclasses import dataclass, replace
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn

from impasto.catalog.hunyuan_checkpoint import HunyuanCheckpoint
from impasto.catalog.hunyuan_settings import HunyuanSettings
from impasto.catalog.inputs import Picture
from impasto.models.config_keys import OneOf, require
from impasto.models.family import Branch, Condition, Family, Preparation, State, guide
from impasto.models.hunyuan.blocks import Decoder
from impasto.models.hunyuan.conversation import Conversation, Eyes, InputPicture, Sections
from impasto.models.hunyuan.prefix import Prefix, Span, picture_positions
from impasto.models.hunyuan.stored import StoredNetwork
from impasto.models.hunyuan.vae import HunyuanVae
from impasto.models.loader import Loader
from impasto.models.sampling import flow_scheduler, generator_of, initial_latents, pixels_of
from impasto.models.tokens import Tokens
from impasto.parallel.attention import self_attention
from impasto.parallel.bands import run_banded
from impasto.parallel.group import Group, SequenceGroup, to_device
from impasto.request import Noise


@dataclass(frozen=True, kw_only=True)
class HunyuanCondition(Condition):
    """Its `text` is the prefix's keys and values: (layers, tokens, 2, key heads, head size).

    The time token that ends the prefix does not see the picture, so it too is read beforehand, for every step.
    """

    times: Tensor  # its keys and values: (layers, steps, 2, key heads, head size)
    rows: int  # of the picture's tokens


def _check_configs(checkpoint: HunyuanCheckpoint) -> None:
    """Beyond the keys that the checkpoint refuses before its weights are fetched."""
    file, config = checkpoint.folder / "config.json", checkpoint.config("transformer")
    require(file, config, norm_type=OneOf("rms", "hf_rms"), add_classification_head=False, tie_word_embeddings=False)
    require(file, config, vae_downsample_factor=[config["vae"]["ffactor_spatial"]] * 2)
    require(file, config["vae"], in_channels=3, out_channels=3)
    require(file, config.get("rope_scaling") or {}, type="custom")
    require(file, config["vit_aligner"], projector_type="mlp_gelu", n_embed=config["hidden_size"])
    generation = "generation_config.json"
    require(checkpoint.folder / generation, checkpoint.read(generation), repetition_penalty=OneOf(1.0, None))


class Hunyuan(Family[HunyuanSettings]):
    can_replay = False  # its router counts the tokens for each expert

    def __init__(self, loader: Loader) -> None:
        super().__init__(loader)
        checkpoint = loader.checkpoint
        assert isinstance(checkpoint, HunyuanCheckpoint)
        _check_configs(checkpoint)
        config = checkpoint.config("transformer")
        stored = loader.model("transformer", lambda: StoredNetwork(config))
        self.conversation = Conversation(loader, stored, self.tokenizer, checkpoint.is_instruct)
        if checkpoint.is_instruct:
            self.eyes = Eyes(loader, stored.vision_aligner.layers)
        self.time_token = loader.load_text_side(stored.timestep_emb)
        self.time_in, self.time_out = map(loader.load_whole, (stored.time_embed, stored.time_embed_2))
        self.to_tokens, self.to_latents = map(loader.load_whole, (stored.patch_embed, stored.final_layer))
        self.denoisers = nn.ModuleList([loader.load_denoiser(Decoder(stored.model, config, loader))])
        self.vae, self.tensor_group = HunyuanVae(loader), loader.mesh.tensor

    @property
    def decoder(self) -> Decoder:
        return cast(Decoder, self.denoisers[0])

    def encode_pictures(self, pictures: tuple[Picture, ...]) -> tuple[Tensor, ...]:
        generator = torch.Generator().manual_seed(0)  # upstream samples these from no seed
        return tuple(self.vae.latents_of(pixels_of(each.image, self.device), generator) for each in pictures)

    def preparation(self, settings: HunyuanSettings, noise: Noise) -> Preparation[HunyuanSettings]:
        if settings.bot_task == "image" and settings.bucket is not None:
            return self.prepare(settings, noise)
        question = self.conversation.question(settings.system_texts[0], self._pictures(settings), settings.prompt)
        generator = generator_of(noise, self.device)
        sections, bucket = yield from self.conversation.write(self.decoder, question, settings, generator)
        if not sections.get("recaption"):  # the budget ran out in its thoughts, which are then all that there is
            sections.pop("recaption", None)
        elif settings.drop_think:
            sections.pop("think", None)
        return self.prepare(settings, noise, sections, bucket)

    def prepare(
        self, settings: HunyuanSettings, noise: Noise, sections: Sections | None = None, bucket: int | None = None
    ) -> State[HunyuanSettings]:
        """After the model has written any `sections`, and chosen any `bucket`."""
        talk, steps, pictures = self.conversation, settings.num_inference_steps, self._pictures(settings)
        bucket = talk.buckets.nearest((settings.width, settings.height)) if bucket is None else bucket
        columns, rows = (side // self.token_side for side in talk.buckets.sizes[bucket])
        latents = initial_latents(noise, (1, self.vae.channels, rows, columns), torch.bfloat16, self.device).float()
        sigmas = torch.linspace(1, 0, steps + 1)[:-1].tolist()
        scheduler = flow_scheduler(self.scheduler, sigmas, rows * columns, settings.flow_shift)
        times = Span(self.time_token(to_device(scheduler.timesteps, self.device)), sees="itself")
        conditions: list[Condition] = []
        for blank in (False, True)[: 1 + settings.guided]:
            question = talk.question(settings.system_texts[1], pictures, settings.prompt, blank)
            spans = [*question, talk.answer(sections or {}, bucket, blank)]
            length = talk.check_length(spans, rows * columns)
            prefix = Prefix(self.decoder, length + steps, times.tokens)
            prefix.read([*spans, times])
            text, by_step = prefix.keys_and_values.split([length, steps], dim=1)
            rope = self.decoder.rope_at(picture_positions(length + 1, rows, columns, self.device))
            conditions.append(HunyuanCondition(text, rope, times=by_step, rows=rows))
        state = self.new_state(settings, latents, conditions, scheduler)
        state.revised_prompt = (sections or {}).get(settings.bot_task.rpartition("_")[2]) or None
        return state

    def branches(self, state: State[HunyuanSettings]) -> list[Branch]:
        tokens, now = state.latents[0].flatten(1).T.to(self.dtype), slice(state.step, state.step + 1)
        conditions = [each for each in state.conditions if isinstance(each, HunyuanCondition)]
        return [Branch(tokens, state.timestep, replace(each, times=each.times[:, now])) for each in conditions]

    def forward(self, branches: list[Branch], group: SequenceGroup) -> list[Tensor]:
        conditions = [each.condition for each in branches if isinstance(each.condition, HunyuanCondition)]
        times, rows = torch.stack([branch.time for branch in branches]), [each.rows for each in conditions]
        ranks = max(group.whole, self.tensor_group, key=lambda each: each.size)
        embed, finish = partial(_convolve, self.to_tokens, ranks), partial(_convolve, self.to_latents, ranks)
        embedded = list(map(embed, (branch.tokens for branch in branches), rows, self.time_in(times)))
        tokens = Tokens.of(embedded, [each.image_rope for each in conditions], group)

        def attention(layer: int, inputs: Tensor, key_of_head: Tensor) -> Tensor:
            prefixes = [torch.cat([each.text[layer], each.times[layer]])[:, :, key_of_head] for each in conditions]
            return self_attention((inputs, tokens.layout), prefixes=prefixes)[0]

        hidden = tokens.layout.gather(self.decoder(tokens.values, tokens.rope, attention))
        return list(map(finish, hidden, rows, self.time_out(times)))

    def advance(self, state: State[HunyuanSettings], predictions: list[Tensor]) -> None:
        prediction, *negative = (each.float() for each in predictions)
        if negative:
            prediction = guide(prediction, negative[0], state.settings.guidance_scale)
        state.take_step(prediction.T.reshape(state.latents.shape))

    def decode(self, state: State[HunyuanSettings]) -> Tensor:
        return self.vae.decode(state.latents)[0]

    def _pictures(self, settings: HunyuanSettings) -> list[InputPicture]:
        """Each is clean, so its time is zero."""
        pictures, inputs, zero = [], settings.inputs, torch.zeros(1, device=self.device)
        all_latents = self.cached(self.encode_pictures, inputs.references)
        for latents, reference, glimpse in zip(all_latents, inputs.references, inputs.glimpses, strict=True):
            rows, columns = latents.shape[2:]
            drawn = self.to_tokens(latents.to(self.dtype), self.time_in(zero))[0].flatten(1).T
            seen, sides = self.cached(self.eyes.forward, glimpse)
            tokens = torch.cat([drawn, self.conversation.embed([self.conversation.tags["<joint_img_sep>"]]), seen])
            span = Span(tokens, "all", ((0, rows, columns), (len(drawn) + 1, int(sides[0]), int(sides[1]))))
            pictures.append(
                InputPicture(self.conversation.buckets.nearest(reference.image.size), self.time_token(zero), span)
            )
        return pictures


def _convolve(network: nn.Module, ranks: Group, tokens: Tensor, rows: int, time: Tensor) -> Tensor:
    """Over the tokens as a picture, a band on each rank."""
    picture = tokens.unflatten(0, (rows, -1)).permute(2, 0, 1)[None]
    return run_banded(lambda band: network(band, time), picture, -2, 1, ranks)[0].flatten(1).T.contiguous()
