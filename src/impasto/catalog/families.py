"""The registry of model families. The docs' table and the tests' layout matrix both come from it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from impasto.catalog import image_settings as image
from impasto.catalog import video_settings as video
from impasto.catalog.checkpoint import Checkpoint
from impasto.catalog.hunyuan_settings import HunyuanSettings
from impasto.catalog.settings import Settings

DEMO = "demo"


def _image_vae_token_side(checkpoint: Checkpoint) -> int:
    return 2 * 2 ** (len(checkpoint.config("vae")["block_out_channels"]) - 1)


def _causal_vae_token_side(checkpoint: Checkpoint) -> int:
    return 2 * 2 ** len(checkpoint.config("vae")["temperal_downsample"])


def _wan_token_side(checkpoint: Checkpoint) -> int:
    return 2 * checkpoint.config("vae").get("scale_factor_spatial", 8)


def _ltx_token_side(checkpoint: Checkpoint) -> int:
    return checkpoint.config("transformer")["vae_scale_factors"][1]


def _hunyuan_token_side(checkpoint: Checkpoint) -> int:
    return checkpoint.config("vae")["ffactor_spatial"]


@dataclass(frozen=True)
class FamilySpec:
    name: str
    implementation: str  # module:class under impasto.models, imported by workers only
    settings: type[Settings]
    cards: dict[str, dict[str, Any]]  # by hub id, what its model card sets differently from the pipeline
    token_side: Callable[[Checkpoint], int] = _image_vae_token_side  # pixels along one side of a token
    heads_key: str = "num_attention_heads"  # in the transformer's config
    text: tuple[str, ...] = ("text_encoder", "tokenizer")  # the components that read a prompt
    parts: tuple[str, ...] = ()  # that the index must name, besides those and a transformer, a VAE and a scheduler
    optional: tuple[str, ...] = ()  # that are read if the index names them
    has_experts: bool = False
    inputs: str = "none"  # the pictures that it takes, for the docs
    warm_up: dict[str, Any] = field(default_factory=dict)  # settings that keep the warm-up short
    chat_tokenizer: str | None = None  # the component whose chat template a prompt is set in

    @property
    def components(self) -> list[str]:
        """All that the family can read. Whatever else an index names is neither fetched nor required."""
        return list(dict.fromkeys(("transformer", "vae", "scheduler", *self.text, *self.parts, *self.optional)))

    @property
    def needs_pictures(self) -> bool:
        return self.inputs.startswith("1")


_WAN = FamilySpec(
    name="Wan",
    implementation="wan:Wan",
    settings=video.WanSettings,
    token_side=_wan_token_side,
    optional=("transformer", "transformer_2", "image_encoder", "image_processor"),
    inputs="none; TI2V-5B: 0 or 1",
    cards={
        "Wan-AI/Wan2.1-T2V-1.3B-Diffusers": {},
        "Wan-AI/Wan2.1-T2V-14B-Diffusers": {},
        "Wan-AI/Wan2.2-T2V-A14B-Diffusers": dict(
            height=720, width=1280, num_inference_steps=40, guidance_scale=4.0, guidance_scale_2=3.0
        ),
        "Wan-AI/Wan2.2-TI2V-5B-Diffusers": dict(height=704, width=1280, num_frames=121, fps=24.0),
    },
    warm_up=dict(num_frames=5),
)
_QWEN_EDIT = FamilySpec(
    name="Qwen-Image-Edit",
    implementation="qwen_edit:QwenEdit",
    settings=image.QwenEditSettings,
    token_side=_causal_vae_token_side,
    parts=("processor",),
    inputs="1",
    cards={"Qwen/Qwen-Image-Edit": dict(negative_prompt=" ")},
    warm_up=dict(input_resolution=256),
)

# By the pipeline class that the checkpoint's index names; or, where it has none, by `Checkpoint.pipeline`.
FAMILIES = {
    "QwenImagePipeline": FamilySpec(
        name="Qwen-Image",
        implementation="qwen_image:QwenImage",
        settings=image.QwenSettings,
        token_side=_causal_vae_token_side,
        cards={
            DEMO: dict(height=128, width=128, num_inference_steps=20, negative_prompt="", true_cfg_scale=2.0),
            "Qwen/Qwen-Image": dict(height=1328, width=1328, negative_prompt=" "),
        },
    ),
    "QwenImageEditPipeline": _QWEN_EDIT,
    "QwenImageEditPlusPipeline": replace(
        _QWEN_EDIT,
        name="Qwen-Image-Edit-2509",
        implementation="qwen_edit:QwenEditPlus",
        settings=image.QwenEditPlusSettings,
        inputs="1 to 10",
        cards={
            name: dict(negative_prompt=" ", num_inference_steps=40)
            for name in ("Qwen/Qwen-Image-Edit-2509", "Qwen/Qwen-Image-Edit-2511")
        },
    ),
    "QwenImageLayeredPipeline": replace(
        _QWEN_EDIT,
        name="Qwen-Image-Layered",
        implementation="qwen_edit:QwenLayered",
        settings=image.QwenLayeredSettings,
        cards={"Qwen/Qwen-Image-Layered": dict(negative_prompt=" ", cfg_normalize=True, use_en_prompt=True)},
        warm_up=dict(layers=1),
    ),
    "ZImagePipeline": FamilySpec(
        name="Z-Image",
        implementation="z_image:ZImage",
        chat_tokenizer="tokenizer",
        settings=image.ZImageSettings,
        heads_key="n_heads",
        cards={
            "Tongyi-MAI/Z-Image-Turbo": dict(num_inference_steps=8, guidance_scale=0.0),
            "Tongyi-MAI/Z-Image": dict(guidance_scale=4.0),
        },
    ),
    "FluxPipeline": FamilySpec(
        name="FLUX.1",
        implementation="flux1:Flux1",
        settings=image.Flux1Settings,
        parts=("text_encoder_2", "tokenizer_2"),
        cards={
            "black-forest-labs/FLUX.1-dev": dict(num_inference_steps=50),
            "black-forest-labs/FLUX.1-schnell": dict(
                num_inference_steps=4, guidance_scale=0.0, max_sequence_length=256
            ),
        },
    ),
    "Flux2Pipeline": FamilySpec(
        name="FLUX.2-dev",
        implementation="flux2:Flux2",
        chat_tokenizer="tokenizer",
        settings=image.Flux2Settings,
        inputs="0 to 10",
        cards={"black-forest-labs/FLUX.2-dev": {}},
    ),
    "Flux2KleinPipeline": FamilySpec(
        name="FLUX.2-klein",
        implementation="flux2:Flux2Klein",
        chat_tokenizer="tokenizer",
        settings=image.Flux2KleinSettings,
        inputs="0 to 10",
        cards={
            "black-forest-labs/FLUX.2-klein-4B": dict(num_inference_steps=4, guidance_scale=1.0),
            "black-forest-labs/FLUX.2-klein-9B": dict(num_inference_steps=4, guidance_scale=1.0),
            "black-forest-labs/FLUX.2-klein-base-4B": {},
            "black-forest-labs/FLUX.2-klein-base-9B": {},
        },
    ),
    "StableDiffusion3Pipeline": FamilySpec(
        name="Stable Diffusion 3",
        implementation="sd3:Sd3",
        settings=image.Sd3Settings,
        parts=("text_encoder_2", "tokenizer_2"),
        optional=("text_encoder_3", "tokenizer_3"),
        cards={
            "stabilityai/stable-diffusion-3-medium-diffusers": {},
            "stabilityai/stable-diffusion-3.5-medium": dict(num_inference_steps=40, guidance_scale=4.5),
            "stabilityai/stable-diffusion-3.5-large": dict(guidance_scale=3.5),
            "stabilityai/stable-diffusion-3.5-large-turbo": dict(num_inference_steps=4, guidance_scale=0.0),
        },
    ),
    "LongCatImagePipeline": FamilySpec(
        name="LongCat-Image",
        implementation="longcat:LongCat",
        settings=image.LongCatSettings,
        parts=("text_processor",),
        cards={"meituan-longcat/LongCat-Image": dict(height=768, width=1344, guidance_scale=4.0)},
        warm_up=dict(enable_prompt_rewrite=False),
    ),
    "LongCatImageEditPipeline": FamilySpec(
        name="LongCat-Image-Edit",
        implementation="longcat:LongCatEdit",
        settings=image.LongCatEditSettings,
        inputs="1",
        parts=("text_processor",),
        cards={"meituan-longcat/LongCat-Image-Edit": {}},
    ),
    "OvisImagePipeline": FamilySpec(
        name="Ovis-Image",
        implementation="ovis:Ovis",
        chat_tokenizer="tokenizer",
        settings=image.OvisSettings,
        cards={"AIDC-AI/Ovis-Image-7B": {}},
    ),
    "OmniGen2Pipeline": FamilySpec(
        name="OmniGen2",
        implementation="omnigen2:OmniGen2",
        chat_tokenizer="processor",
        settings=image.OmniGen2Settings,
        text=("mllm", "processor"),
        inputs="0 to 5",
        cards={"OmniGen2/OmniGen2": {}},
    ),
    "HunyuanImage3ForCausalMM": FamilySpec(
        name="HunyuanImage-3.0",
        implementation="hunyuan.family:Hunyuan",
        settings=HunyuanSettings,
        token_side=_hunyuan_token_side,
        text=("tokenizer",),
        has_experts=True,
        inputs="0 to 3; Instruct only",
        cards={"tencent/HunyuanImage-3.0": {}, "tencent/HunyuanImage-3.0-Instruct": dict(guidance_scale=2.5)},
        warm_up=dict(bot_task="image"),
    ),
    "WanPipeline": _WAN,
    "WanImageToVideoPipeline": replace(
        _WAN,
        name="Wan image-to-video",
        inputs="1; Wan2.2: 1 or 2",
        cards={
            "Wan-AI/Wan2.1-I2V-14B-480P-Diffusers": {},
            "Wan-AI/Wan2.1-I2V-14B-720P-Diffusers": dict(height=720, width=1280),
            "Wan-AI/Wan2.2-I2V-A14B-Diffusers": dict(num_inference_steps=40, guidance_scale=3.5),
        },
    ),
    "LTX2Pipeline": FamilySpec(
        name="LTX-2",
        implementation="ltx2:Ltx2",
        settings=video.LtxSettings,
        token_side=_ltx_token_side,
        parts=("connectors", "audio_vae", "vocoder"),
        cards={"Lightricks/LTX-2": {}},
        warm_up=dict(num_frames=9),
    ),
    "DreamIDOmni": FamilySpec(
        name="DreamID-Omni",
        implementation="dreamid:DreamId",
        settings=video.DreamIdSettings,
        token_side=_wan_token_side,
        inputs="1 to 2; and 1 to 2 voices",
        cards={"XuGuo699/DreamID-Omni": {}},
        warm_up=dict(num_frames=5),
    ),
}
