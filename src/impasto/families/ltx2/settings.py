"""The settings and rules of LTX-2."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Self

from PIL import Image
from pydantic import BeforeValidator, Field, NonNegativeInt

from impasto.catalog.checkpoint import Checkpoint
from impasto.catalog.inputs import Given, Inputs, Picture, opaque
from impasto.catalog.samplers import Sigmas, check_gaps, first_rise, one_or_more, predictions_for, sampler_of
from impasto.catalog.settings import FrameRate, Phase, Scale, Share, Side, Steps
from impasto.catalog.settings_kinds import ClipSettings
from impasto.config.ceilings import MAX_FRAMES
from impasto.errors import ConfigError, RequestError
from impasto.families.ltx2.extras import DIFFUSION_DECODER, DISTILLED_LORA, DURATION_HEAD, UPSAMPLER
from impasto.families.ltx2.first_frame import as_compressed_frame

DISTILLED_SIGMAS = [1.0, 0.99375, 0.9875, 0.98125, 0.975, 0.909375, 0.725, 0.421875]
_NO_GUIDANCE = dict(guidance_scale=1.0, stg_scale=0.0, modality_scale=1.0, guidance_rescale=0.0)
UNGUIDED = {prefix + name: value for prefix in ("", "audio_") for name, value in _NO_GUIDANCE.items()}

_VLLM_OMNI_ENDINGS = {
    "cfg_scale": "guidance_scale",
    "cfg_guidance_scale": "guidance_scale",
    "stg_guidance_scale": "stg_scale",
    "rescale_scale": "guidance_rescale",
}
_VLLM_OMNI_NAMES = {
    **{f"video_{theirs}": ours for theirs, ours in _VLLM_OMNI_ENDINGS.items()},
    **{f"audio_{theirs}": f"audio_{ours}" for theirs, ours in _VLLM_OMNI_ENDINGS.items()},
    **dict.fromkeys(("video_stg_blocks", "audio_stg_blocks"), "spatio_temporal_guidance_blocks"),
    **dict.fromkeys(("video_modality_scale", "a2v_guidance_scale"), "modality_scale"),
    "video_stg_scale": "stg_scale",
    "v2a_guidance_scale": "audio_modality_scale",
}

_Blocks = Annotated[list[NonNegativeInt], BeforeValidator(one_or_more)]
_Seconds = Annotated[float, Field(ge=0.25)]


class LtxSettings(ClipSettings):
    """The arguments of `LTX2Pipeline` and `LTX2ImageToVideoPipeline`, and of a second stage after either."""

    reads_frame_rate = True
    frames_per_latent = 8
    aliases: ClassVar[dict[str, str]] = ClipSettings.aliases | _VLLM_OMNI_NAMES
    read_by_vllm_omni = frozenset({"audio_latents", "decode_timestep", "decode_noise_scale"})
    text_in_sequence = False
    min_tokens_across = 2  # its VAE pads by reflection

    height: Side = 512
    width: Side = 768
    num_frames: int = Field(default=121, ge=1, le=MAX_FRAMES)  # where a duration head chooses, the most that it may
    fps: FrameRate = 24.0
    num_inference_steps: Steps = 30
    max_sequence_length: int = Field(default=1024, ge=128, le=1024, multiple_of=128)
    guidance_scale: Scale = 3.0
    stg_scale: Scale = 1.0
    modality_scale: Scale = 3.0
    guidance_rescale: Share = 0.7
    # As in the pipeline, a zero here takes the video's value.
    audio_guidance_scale: Scale = 7.0
    audio_stg_scale: Scale = 1.0
    audio_modality_scale: Scale = 3.0
    audio_guidance_rescale: Share = 0.7
    spatio_temporal_guidance_blocks: _Blocks = Field(default=[28], min_length=1)
    motion_speed: float = Field(default=1.0, ge=0.01, le=100)
    generate_sound: bool = True
    image_crf: int | None = Field(default=None, ge=0, le=51)  # None is what the checkpoint was trained with
    use_cross_timestep: bool = True
    min_seconds: _Seconds = 1.0
    max_seconds: _Seconds = 20.0
    two_stage: bool = False
    stage_1_sigmas: Sigmas | None = None  # unlike `sigmas`, these and the next are not shifted
    stage_2_sigmas: Sigmas = DISTILLED_SIGMAS[-3:]
    use_diffusion_decoder: bool | None = None  # None is wherever there is one, and the clip is large enough

    _can_perturb: bool = False  # the checkpoint, in any of the chosen blocks
    _predicts_length: bool = False

    @property
    def guided(self) -> bool:
        return max(self.guidance_scale, self.audio_guidance_scale) > 1

    @property
    def perturbs(self) -> bool:
        """Whether a step has a branch for spatio-temporal guidance."""
        return self._can_perturb and max(self.stg_scale, self.audio_stg_scale) > 0

    @property
    def isolates(self) -> bool:
        """Whether a step has a branch for modality guidance."""
        return max(self.modality_scale, self.audio_modality_scale) > 1

    @property
    def predicts_length(self) -> bool:
        """Whether the checkpoint's duration head chooses the frames."""
        return self._predicts_length

    @property
    def stages(self) -> list[Self]:
        """The settings of each run: itself, or a run at half the size and then an unguided one that refines it."""
        if not self.two_stage:
            return [self]
        first = self.derive(two_stage=False, height=self.height // 2, width=self.width // 2)
        levels: dict[str, Any] = dict(sigmas=None, timesteps=None, flow_shift=None, stage_1_sigmas=self.stage_2_sigmas)
        return [first, self.derive(two_stage=False, num_inference_steps=len(self.stage_2_sigmas), **levels, **UNGUIDED)]

    @property
    def text_tokens(self) -> int:
        return self.max_sequence_length

    @property
    def rows(self) -> int:
        """The branches of a step. Of two stages the second is the larger: it has one, with four times the tokens."""
        if self.two_stage:
            return 1
        return super().rows + (1 if self.perturbs else 0) + (1 if self.isolates else 0)

    @property
    def expected_steps(self) -> int:
        return sum(predictions_for(stage.num_inference_steps, self.sample_solver) for stage in self.stages)

    def picture_tokens(self, side: int) -> int:
        """An input picture adds none, since it is the first frame."""
        return self.height * self.width // side**2 * self.latent_frames * self.rows

    def phases(self, side: int) -> tuple[Phase, ...]:
        if not self.two_stage:
            return ()
        return tuple(Phase(stage.expected_steps, stage.rows, stage.tokens(side)) for stage in self.stages)

    def stock_values(self) -> dict[str, Any]:
        for name in ("two_stage", "use_diffusion_decoder", "stage_1_sigmas"):
            if getattr(self, name):
                raise ConfigError(f"check runs one stock pipeline, which has no {name}; turn it off in the request")
        length = dict(num_frames=None) if self.predicts_length else {}
        return length | dict(two_stage=None, use_diffusion_decoder=None)

    @classmethod
    def picture_counts(cls, checkpoint: Checkpoint) -> range:
        return range(2)

    def check_sampling(self, given: Given) -> None:
        super().check_sampling(given)
        sampler = self.sample_solver or sampler_of(given.checkpoint.config("scheduler"))
        for name in ("stage_1_sigmas", "stage_2_sigmas"):
            if (sigmas := getattr(self, name)) is None:
                continue
            if rise := first_rise(sigmas):
                raise RequestError(f"{name} must descend, and {rise}", param=name)
            check_gaps(sigmas, sampler, name)
        if "stage_1_sigmas" not in given.names or self.stage_1_sigmas is None:
            return
        if rivals := sorted(given.names & {"sigmas", "timesteps"}):
            raise RequestError(
                f"stage_1_sigmas and {rivals[0]} both set the noise levels; give one of them", param="stage_1_sigmas"
            )
        if "num_inference_steps" in given.names and self.num_inference_steps != len(self.stage_1_sigmas):
            raise RequestError(
                f"num_inference_steps is {self.num_inference_steps}, but the stage_1_sigmas make it"
                f" {len(self.stage_1_sigmas)}; leave one of them out",
                param="stage_1_sigmas",
            )

    def implied_values(self) -> dict[str, Any]:
        """With two stages, the default size is that of the first."""
        open_sides = {"height", "width"} - self.model_fields_set if self.two_stage else set()
        return super().implied_values() | {name: 2 * getattr(self, name) for name in open_sides}

    def fit_size(self, given: Given) -> Self:
        return super().fit_size(replace(given, token_side=2 * given.token_side) if self.two_stage else given)

    def check(self, given: Given) -> None:
        blocks = given.checkpoint.config("transformer")["num_layers"]
        if "spatio_temporal_guidance_blocks" in given.names and max(self.spatio_temporal_guidance_blocks) >= blocks:
            raise RequestError(
                f"spatio_temporal_guidance_blocks must be below {blocks}, the number of blocks",
                param="spatio_temporal_guidance_blocks",
            )
        if self.num_frames / self.network_fps < 0.04:
            raise RequestError(
                "num_frames / fps must be at least 0.04 s, the length of one sound token", param="num_frames"
            )
        for name, part in (("two_stage", UPSAMPLER), ("use_diffusion_decoder", DIFFUSION_DECODER)):
            if getattr(self, name) and part not in given.checkpoint.components():
                raise RequestError(
                    f"{name} needs the {part}, which is not loaded; start with --component-paths.{part}", param=name
                )

    def adapt(self, given: Given) -> Self:
        config = given.checkpoint.config("transformer")
        names_a_block = min(self.spatio_temporal_guidance_blocks) < config["num_layers"]
        adapted = self.derive(_can_perturb=bool(config.get("perturbed_attn")) and names_a_block)
        return adapted._with_levels(given)._with_longest_length(given)._with_decoder(given)

    def scale_inputs(self, given: Given) -> Inputs:
        """The first frame, at the size of the first stage."""
        crf = self.image_crf
        if crf is None:
            crf = 18 if str(given.checkpoint.config("text_encoder").get("model_type")).startswith("gemma4") else 33
        picture = opaque(given.pictures[0])
        if crf:
            picture = as_compressed_frame(picture, crf)
        first = self.stages[0]
        return Inputs((Picture.of(picture.resize((first.width, first.height), Image.Resampling.BILINEAR)),))

    def find_warnings(self, given: Given) -> Iterator[str]:
        yield from super().find_warnings(given)
        checkpoint = given.checkpoint
        can_perturb = checkpoint.config("transformer").get("perturbed_attn")
        for name in sorted(given.names & {"stg_scale", "audio_stg_scale"}):
            if getattr(self, name) > 0 and not can_perturb:
                yield f"{name} has no effect, since this checkpoint cannot perturb its attention"
        for name in sorted(given.names & {"modality_scale", "audio_modality_scale"}):
            if 0 < getattr(self, name) < 1 and not self.isolates:
                yield f"{name} has no effect below 1"
        for name in ("stg_scale", "guidance_rescale"):
            if f"audio_{name}" in given.names and getattr(self, f"audio_{name}") == 0 and getattr(self, name) > 0:
                yield f"audio_{name}=0 stands for the video's {name}; to turn it off, give a tiny number"
        if not self.predicts_length:
            for name in sorted(given.names & {"min_seconds", "max_seconds"}):
                yield f"{name} has no effect, since no duration head chooses this clip's length"
        if "stage_2_sigmas" in given.names and not self.two_stage:
            yield "stage_2_sigmas has no effect without two_stage"
        if "image_crf" in given.names and not given.pictures:
            yield "image_crf has no effect without an input image"
        if checkpoint.is_distilled and not (self.stage_1_sigmas or self.levels_name):
            yield f"this checkpoint is distilled for {len(DISTILLED_SIGMAS)} steps; other numbers are spaced evenly"
        if self.two_stage and not checkpoint.is_distilled and DISTILLED_LORA not in checkpoint.adapters:
            yield f"the second stage has too few steps without --component-paths.{DISTILLED_LORA}"

    def _with_levels(self, given: Given) -> Self:
        """A copy with the first stage's levels in one setting. A request's own schedule beats a default's."""
        rivals = given.names & {"sigmas", "timesteps", "num_inference_steps"}
        is_overruled = bool(rivals) and "stage_1_sigmas" not in given.names
        if self.stage_1_sigmas and not is_overruled:
            return self.derive(num_inference_steps=len(self.stage_1_sigmas), sigmas=None, timesteps=None)
        if given.checkpoint.is_distilled and self.num_inference_steps == len(DISTILLED_SIGMAS) and not self.levels_name:
            return self.derive(stage_1_sigmas=None, sigmas=DISTILLED_SIGMAS)
        return self.derive(stage_1_sigmas=None)

    def _with_longest_length(self, given: Given) -> Self:
        """Where the duration head chooses, a copy with the most frames that it may, by which the request is judged."""
        if DURATION_HEAD not in given.checkpoint.components() or self.model_fields_set & {"num_frames", "seconds"}:
            return self
        longest = min(self.max_seconds, MAX_FRAMES / self.network_fps)
        if longest < self.max_seconds and "max_seconds" in given.names:
            raise RequestError(f"max_seconds x fps must be at most {MAX_FRAMES} frames", param="max_seconds")
        if self.min_seconds >= longest:
            raise RequestError(f"min_seconds must be below max_seconds, which is {longest:g}", param="min_seconds")
        frames = self.derive(num_frames=max(1, round(longest * self.network_fps))).frames_made
        if frames < round(self.min_seconds * self.network_fps):  # no length fits, and the head takes a neighbour
            frames += self.frames_per_latent
        return self.derive(num_frames=frames, max_seconds=longest, _predicts_length=True)

    def _with_decoder(self, given: Given) -> Self:
        """A copy that says whether the diffusion decoder runs, whose windows must fit into the clip."""
        if self.use_diffusion_decoder is False or DIFFUSION_DECODER not in given.checkpoint.components():
            return self.derive(use_diffusion_decoder=False)
        config = given.checkpoint.config(DIFFUSION_DECODER)
        least_side = given.token_side * max(config["decoder_stage_kernels"][0][1:])
        least_frames = config["decoder_stage5_kernel"][0]
        shortest = max(1, round(self.min_seconds * self.network_fps)) if self.predicts_length else self.num_frames
        fits = (
            min(self.height, self.width) >= least_side and self.derive(num_frames=shortest).frames_made >= least_frames
        )
        if self.use_diffusion_decoder and not fits:
            raise RequestError(
                f"the diffusion decoder needs sides of at least {least_side}, and at least {least_frames} frames",
                param="use_diffusion_decoder",
            )
        return self.derive(use_diffusion_decoder=fits)
