"""A family's stages with a ControlNet: the control picture's way to the denoiser, and the steps in which it acts.

Each class here goes before a family's own stage, as in `class Denoiser(ControlDenoiser, PlainDenoiser)`.
"""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from impasto.accel.regions import Regions
from impasto.catalog.checkpoint import CONTROLNET
from impasto.models.config_keys import with_defaults
from impasto.models.family import Branch, Denoiser, Encoded, Encoder, Preparation, State
from impasto.models.loader import Loader
from impasto.models.modulation import STEPS_AT_ONCE, StepModulation
from impasto.models.residuals import NO_RESIDUALS, Control, ControlledBranch, Residuals
from impasto.models.sampling import continued_from, generator_of, sample_of
from impasto.request import Noise
from impasto.tensors import to_device
from impasto.weights.packed import Packed


@dataclass(frozen=True, kw_only=True)
class ControlledEncoded(Encoded):
    """What the encoder makes of a request with a control picture."""

    control: Tensor  # the mean of its latents: (1, channels, height, width)
    control_deviation: Tensor


@dataclass(frozen=True)
class ControlInputs:
    """What a job's ControlNet reads in all its steps."""

    picture: Tensor  # (image tokens, channels)
    text: Tensor | None = None
    text_rope: Tensor | None = None
    time_bias: Tensor | None = None


@dataclass(kw_only=True)
class ControlledState(State[Any]):
    """A request with a control picture, between two steps. No step changes what this adds, so no snapshot holds it."""

    control: ControlInputs
    control_scale: Tensor
    control_tables: dict[int, Tensor] = field(default_factory=dict)  # the ControlNet's modulation, by its first step

    def is_controlled(self, step: int) -> bool:
        return self.settings.controls(step, len(self.timesteps))


class Projection(nn.Module):
    """A ControlNet's layer between one of its blocks and the transformer."""

    def __init__(self, layer: nn.Linear, regions: Regions) -> None:
        super().__init__()
        self.layer = layer
        self.regions = regions

    def forward(self, tokens: Tensor) -> Tensor:
        return self.regions.run(Projection.project, self, tokens)

    def project(self, tokens: Tensor) -> Tensor:
        return self.layer(tokens)


def stock_controlnet(loader: Loader, kind: Any, transformer_kind: Any, unneeded: Sequence[str] = ()) -> Any:
    """The ControlNet with placeholders for weights, if it has the transformer's sizes where it must."""
    assert loader.controlnet is not None
    transformer = with_defaults(loader.checkpoint.config("transformer"), transformer_kind)
    loader.require(CONTROLNET, kind, **{key: transformer[key] for key in loader.controlnet.shared_keys})
    return loader.diffusers_model(CONTROLNET, kind, unneeded=unneeded)


class ControlEncoder(Encoder[Any]):
    """Adds the latents of the control picture. No seed goes into them, so they are kept like a prompt's features."""

    def encode(self, settings: Any) -> Encoded:
        encoded = super().encode(settings)  # type: ignore[safe-super]
        if (picture := settings.inputs.control) is None:
            return encoded
        mean, deviation = self.cached(self.distribution_of, picture)
        return ControlledEncoded(**vars(encoded), control=mean, control_deviation=deviation)


class ControlDenoiser(Denoiser[Any]):
    """Gives a job's branches their control in the steps of its range. In other steps they are plain."""

    controlnet: Any  # with a `modulation`; it takes what the transformer passes to `steer`
    samples_control = True  # the stock pipeline draws the control picture's latents; or else it takes their means

    @abstractmethod
    def control_inputs(self, state: State[Any], encoded: Encoded, latents: Tensor) -> ControlInputs:
        """The ControlNet's inputs, from the control picture's latents: (1, channels, height, width)."""

    def attach(self, loader: Loader, controlnet: nn.Module) -> None:
        """Loads the ControlNet, and has the transformer ask it for residuals."""
        transformer: Any = self.networks[0]
        self.controlnet = loader.load_transformer(controlnet, runs_with=transformer)
        transformer.steer = self._residuals
        self.can_replay &= all(part.can_replay for part in controlnet.modules() if isinstance(part, Packed))
        # HSDP's ranks gather each block together. Where they run different rows, all must need the ControlNet or none,
        # so controlled rows get a forward of their own, as those of a second network would.
        self._controlled_network = 0
        if loader.mesh.hsdp is not None and loader.mesh.cfg.size > 1:
            self._controlled_network = len(self.networks)
            self.networks.append(transformer)

    def preparation(self, settings: Any, encoded: Encoded, noise: Noise) -> Preparation[Any]:
        if not isinstance(encoded, ControlledEncoded):
            return (yield from super().preparation(settings, encoded, noise))
        latents = encoded.control
        if self.samples_control:
            latents, noise = _sampled_first(encoded, noise)
        state = yield from super().preparation(settings, encoded, noise)
        scale = torch.full((), settings.controlnet_conditioning_scale, dtype=self.dtype, device=self.device)
        return ControlledState(**vars(state), control=self.control_inputs(state, encoded, latents), control_scale=scale)

    def branches(self, state: State[Any]) -> list[Branch]:
        branches = super().branches(state)  # type: ignore[safe-super]
        if not (isinstance(state, ControlledState) and state.is_controlled(state.step)):
            return branches
        inputs = state.control
        control = Control(inputs.picture, state.control_scale, self._modulation(state), inputs.text, inputs.text_rope)
        branches = [replace(branch, network=self._controlled_network) for branch in branches]
        return [ControlledBranch(**vars(branch), control=control) for branch in branches]

    def advance(self, state: State[Any], predictions: list[Tensor]) -> None:
        super().advance(state, predictions)
        if state.cache is None or not isinstance(state, ControlledState):
            return
        if state.is_controlled(state.step) != state.is_controlled(state.step - 1):
            state.cache.start_afresh()

    def next_step(self, state: State[Any]) -> tuple[int, int]:
        rows, tokens = super().next_step(state)
        if isinstance(state, ControlledState) and state.is_controlled(state.step):
            tokens += state.settings.control_tokens(rows * len(state.control.picture))
        return rows, tokens

    def _residuals(self, branches: list[Branch], *tokens: Any) -> Residuals:
        is_needed = any(isinstance(branch, ControlledBranch) for branch in branches)
        return self.controlnet(branches, *tokens) if is_needed else NO_RESIDUALS

    def _modulation(self, state: ControlledState) -> StepModulation:
        """The ControlNet's modulation in the next step. As the transformer's, it is computed for many at once."""
        row = state.step % STEPS_AT_ONCE
        first_step = state.step - row
        if first_step not in state.control_tables:
            modulation = self.controlnet.modulation
            loras = state.settings.loras  # Z-Image's ControlNet embeds the time with the transformer's layers

            def compute(timesteps: list[float]) -> Tensor:
                times = to_device(torch.tensor(timesteps, dtype=state.timestep.dtype), self.device)
                with self.adapters.applied(loras):
                    return modulation(self.network_time(times), state.control.time_bias)

            with modulation.cached.under(loras):
                table = modulation.cached(compute, state.timesteps[first_step : first_step + STEPS_AT_ONCE])
            state.control_tables = {first_step: table}
        table = state.control_tables[first_step]
        return StepModulation(table[row], table[-1])


def _sampled_first(encoded: ControlledEncoded, noise: Noise) -> tuple[Tensor, Noise]:
    """A sample of the control picture's latents, and the noise from there on: stock draws it before all else."""
    generator = generator_of(noise, encoded.control.device)
    for _ in range(2 * noise.skip + 1):  # each earlier output has drawn this, and its latents
        sample = sample_of(encoded.control, encoded.control_deviation, generator)
    return sample, replace(continued_from(noise, generator), skip=0)
