"""DreamID-Omni as released: files from three repositories, with no configs, under the original models' names."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from impasto.catalog import hub
from impasto.catalog.checkpoint import Checkpoint
from impasto.catalog.original_names import renamed
from impasto.families.wan.original_names import WAN_22_VAE, WAN_TEXT_ENCODER

_FUSION = "dreamid_omni.safetensors"
_OWN_FOLDER = "DreamID_Omni"  # upstream's download script puts this beside a folder for each of the others
_WAN = "Wan-AI/Wan2.2-TI2V-5B"
_MMAUDIO = "hkchengrex/MMAudio"
_BORROWED = {
    "tokenizer": (_WAN, "google/umt5-xxl"),
    "text_encoder": (_WAN, "models_t5_umt5-xxl-enc-bf16.pth"),
    "vae": (_WAN, "Wan2.2_VAE.pth"),
    "sound_vae": (_MMAUDIO, "ext_weights/v1-16.pth"),
    "vocoder": (_MMAUDIO, "ext_weights/best_netG.pt"),
}
OTHER_SIZES = "impasto_sizes.json"  # by component, for a model that is not of the released size

# Wan 2.2's, for each latent channel.
_MEANS = (
    -0.2289, -0.0052, -0.1323, -0.2339, -0.2799, 0.0174, 0.1838, 0.1557, -0.1382, 0.0542, 0.2813, 0.0891,
    0.1570, -0.0098, 0.0375, -0.1825, -0.2246, -0.1207, -0.0698, 0.5109, 0.2665, -0.2108, -0.2158, 0.2502,
    -0.2055, -0.0322, 0.1109, 0.1567, -0.0729, 0.0899, -0.2799, -0.1230, -0.0313, -0.1649, 0.0117, 0.0723,
    -0.2839, -0.2083, -0.0520, 0.3748, 0.0152, 0.1957, 0.1433, -0.2944, 0.3573, -0.0548, -0.1681, -0.0667,
)  # fmt: skip
_SPREADS = (
    0.4765, 1.0364, 0.4514, 1.1677, 0.5313, 0.4990, 0.4818, 0.5013, 0.8158, 1.0344, 0.5894, 1.0901,
    0.6885, 0.6165, 0.8454, 0.4978, 0.5759, 0.3523, 0.7135, 0.6804, 0.5833, 1.4146, 0.8986, 0.5659,
    0.7069, 0.5338, 0.4889, 0.4917, 0.4069, 0.4999, 0.6866, 0.4093, 0.5709, 0.6065, 0.6415, 0.4944,
    0.5726, 1.2042, 0.5458, 1.6887, 0.3971, 1.0600, 0.3943, 0.5537, 0.5444, 0.4089, 0.7468, 0.7744,
)  # fmt: skip
_CONFIGS: dict[str, dict[str, Any]] = {
    "transformer": dict(num_attention_heads=24, attention_head_dim=128, ffn_dim=14336, num_layers=30, text_dim=4096),
    "text_encoder": dict(model_type="umt5", vocab_size=256384, d_model=4096, d_kv=64, d_ff=10240)
    | dict(num_layers=24, num_heads=64, feed_forward_proj="gated-gelu"),
    "vae": dict(base_dim=160, decoder_base_dim=256, z_dim=48, num_res_blocks=2, is_residual=True, patch_size=2)
    | dict(in_channels=12, out_channels=12, scale_factor_spatial=16, latents_mean=_MEANS, latents_std=_SPREADS),
    "sound_vae": dict(
        mel_bins=80, latent_channels=20, hidden_channels=384, channel_multipliers=(1, 2, 4), layers_per_block=2
    ),
    "vocoder": dict(num_mels=80, upsample_rates=(4, 4, 2, 2, 2, 2), upsample_kernel_sizes=(8, 8, 4, 4, 4, 4)),
    "scheduler": dict(_class_name="UniPCMultistepScheduler", prediction_type="flow_prediction", use_flow_sigmas=True),
}

# From diffusers' names to the stored ones.
_TOWER = {
    r"^video\.": "video_model.",
    r"^sound\.": "audio_model.",
    r"condition_embedder\.(text|time)_embedder\.linear_1": r"\1_embedding.0",
    r"condition_embedder\.(text|time)_embedder\.linear_2": r"\1_embedding.2",
    r"condition_embedder\.time_proj": "time_projection.1",
    r"(\d)\.scale_shift_table": r"\1.modulation.modulation",
    "scale_shift_table": "head.modulation",
    "proj_out": "head.head",
    "attn1": "self_attn",
    "attn2": "cross_attn",
    r"to_out\.0": "o",
    r"to_([qkv])": r"\1",
    "norm2": "norm3",
    r"ffn\.net\.0\.proj": "ffn.0",
    r"ffn\.net\.2": "ffn.2",
}
_RULES = {"transformer": _TOWER, "text_encoder": WAN_TEXT_ENCODER, "vae": WAN_22_VAE}


@dataclass(frozen=True)
class DreamIdCheckpoint(Checkpoint):
    has_index = False
    pipeline = "DreamIDOmni"

    lenders: dict[str, Checkpoint] = field(default_factory=dict)  # of the borrowed files, by hub id

    def is_there(self) -> bool:
        if self.path("transformer").is_file() or (self.folder / OTHER_SIZES).is_file():
            return True
        return self.repo is not None and hub.has_file(self.repo, self.folder.name, _FUSION)

    def with_configs(self) -> Self:
        """The other two repositories are folders beside its own, or else come from the hub."""
        self.fetch([OTHER_SIZES])
        lenders = {}
        for repo, patterns in ((_WAN, ["google/umt5-xxl/*"]), (_MMAUDIO, ["README.md"])):
            beside = self.path("transformer").parent.parent / repo.partition("/")[2]
            is_beside = self.repo is None and beside.is_dir()
            lenders[repo] = Checkpoint(beside) if is_beside else Checkpoint(hub.download(repo, None, patterns), repo)
        return replace(self, lenders=lenders)

    def fetch_weights(self, components: list[str]) -> None:
        self.fetch([_FUSION])
        for repo, name in (_BORROWED[component] for component in components if component in _BORROWED):
            self.lenders[repo].fetch([name])

    def components(self) -> list[str]:
        return [*_CONFIGS, "tokenizer"]

    def config(self, component: str) -> dict[str, Any]:
        changes = self.read(OTHER_SIZES) if (self.folder / OTHER_SIZES).is_file() else {}
        return _CONFIGS[component] | changes.get(component, {})

    def path(self, component: str) -> Path:
        if component not in _BORROWED:
            return self.folder / (_OWN_FOLDER if (self.folder / _OWN_FOLDER).is_dir() else "") / _FUSION
        repo, name = _BORROWED[component]
        return self.lenders[repo].folder / name

    def class_name(self, component: str) -> str:
        return "T5Tokenizer"

    def stored_names(self, component: str, name: str) -> list[str]:
        if component == "vocoder":  # PyTorch has had two ways to name the parts of a normalised weight
            newer = name.replace("weight_g", "parametrizations.weight.original0")
            return [
                f"generator.{each}" for each in (name, newer.replace("weight_v", "parametrizations.weight.original1"))
            ]
        return [renamed(name, _RULES.get(component, {}))]

    def weight_files(self, component: str) -> list[Path]:
        return [self.path(component)]
