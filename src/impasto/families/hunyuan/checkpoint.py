"""HunyuanImage-3.0 as released: one transformers model that holds its VAE, with code that is never run."""

import ast
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from impasto.catalog.checkpoint import Checkpoint, Facts
from impasto.catalog.weight_names import listed_shards
from impasto.errors import CheckpointError, RequestError

_CONFIG = "config.json"
_GENERATION = "generation_config.json"
_PROMPTS = "system_prompt.py"
_WEIGHTS = "model.safetensors"
# What the released configs have. Another value would need other layers.
_EXPECTED = {
    **dict(hidden_act="silu", patch_size=1, img_proj_type="unet", moe_layer_num_skipped=0),
    **dict(cond_token_attn_type="joint_full", cond_image_type="vae_vit"),
    **dict.fromkeys(["use_qk_norm", "use_mixed_mlp_moe", "norm_topk_prob", "use_rotary_pos_emb"], True),
    **dict.fromkeys(["attention_bias", "mlp_bias", "moe_drop_tokens", "group_limited_greedy", "use_cla"], False),
    **dict(cfg_distilled=False, use_meanflow=False, quantization_config=None),
}
_DEFAULTS: dict[str, Any] = dict(
    image_base_size=1024, patch_embed_hidden_dim=1024, rope_theta=10_000.0, rms_norm_eps=1e-5
)
_SETTINGS = dict(diff_infer_steps="num_inference_steps", diff_guidance_scale="guidance_scale") | {
    name: name
    for name in (
        *("flow_shift", "bot_task", "use_system_prompt", "drop_think"),
        *("temperature", "top_k", "top_p", "max_new_tokens"),
    )
}


class HunyuanCheckpoint(Checkpoint):
    has_index = False
    pipeline = "HunyuanImage3ForCausalMM"

    def is_there(self) -> bool:
        self.fetch([_CONFIG])
        if not (self.folder / _CONFIG).is_file():
            return False
        config = self.read(_CONFIG)
        return config.get("model_type") == "hunyuan_image_3_moe" or config.get("architectures") == [self.pipeline]

    def with_configs(self) -> Self:
        for key, value in _EXPECTED.items():
            if (found := self.read(_CONFIG).get(key, value)) != value:
                raise CheckpointError(f"{self.folder / _CONFIG} has {key}={found!r:.60}, which is not supported")
        self.fetch([_GENERATION, _PROMPTS, "tokenizer*.json", "special_tokens_map.json", f"{_WEIGHTS}.index.json"])
        return self

    @property
    def is_instruct(self) -> bool:
        return self.read(_GENERATION).get("sequence_template") == "instruct"

    def facts(self) -> Facts:
        return {"instruct": self.is_instruct}

    def defaults(self) -> dict[str, Any]:
        config = self.read(_GENERATION)
        values = {name: config[key] for key, name in _SETTINGS.items() if config.get(key) is not None}
        return values | ({"temperature": 0} if config.get("do_sample") is False else {})

    def system_prompt(self, preset: str) -> str:
        """They are licensed text, so they are read from the user's copy."""
        variable = "unified_system_prompt_en" if preset == "en_unified" else f"t2i_system_prompt_{preset}"
        if variable not in self._texts_in_source:
            raise RequestError(
                f"the checkpoint has no {_PROMPTS} with the system prompt {preset!r};"
                " give system_prompt, or set use_system_prompt to 'None'",
                param="use_system_prompt",
            )
        return self._texts_in_source[variable]

    @cached_property
    def _texts_in_source(self) -> dict[str, str]:
        try:
            statements = ast.parse((self.folder / _PROMPTS).read_bytes()).body
        except (OSError, SyntaxError, ValueError):
            return {}
        texts = {}
        for statement in statements:
            match statement:
                case ast.Assign([ast.Name(name)], ast.Constant(str(text))):
                    texts[name] = text
        return texts

    def components(self) -> list[str]:
        return ["transformer", "vae", "tokenizer", "scheduler"]

    def weighted_components(self) -> list[str]:
        return ["transformer"]

    def config(self, component: str) -> dict[str, Any]:
        if component == "scheduler":
            return {"_class_name": "FlowMatchEulerDiscreteScheduler"}
        config = _DEFAULTS | self.read(_CONFIG)
        return config["vae"] if component == "vae" else config

    def path(self, component: str) -> Path:
        return self.folder

    def class_name(self, component: str) -> str:
        return "PreTrainedTokenizerFast"

    def owns(self, component: str, key: str) -> bool:
        """The files hold every component. The vision tower's pooling head is never run."""
        first = key.partition(".")[0]
        owner = first if first in ("vae", "vision_model") else "transformer"
        return owner == component and not key.startswith("vision_model.head.")

    def stored_names(self, component: str, name: str) -> list[str]:
        return [name if component == "transformer" else f"{component}.{name}"]

    def weight_names(self, component: str) -> list[str]:
        if not (self.folder / (index := f"{_WEIGHTS}.index.json")).is_file():
            return [_WEIGHTS]
        return listed_shards(str(self.folder / index), self.read(index))
