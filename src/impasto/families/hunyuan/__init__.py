"""HunyuanImage-3.0: one mixture-of-experts language model reads the prompt, may write, and then denoises."""

from impasto.catalog.checkpoint import Checkpoint
from impasto.catalog.families import FamilySpec
from impasto.catalog.releases import Release
from impasto.families.hunyuan.checkpoint import HunyuanCheckpoint
from impasto.families.hunyuan.settings import HunyuanSettings


def _token_side(checkpoint: Checkpoint) -> int:
    return checkpoint.config("vae")["ffactor_spatial"]


FAMILIES = [
    FamilySpec(
        name="HunyuanImage-3.0",
        pipeline=HunyuanCheckpoint.pipeline,
        implementation="impasto.families.hunyuan.stages:Hunyuan",
        settings=HunyuanSettings,
        token_side=_token_side,
        has_experts=True,
        has_stock_pipeline=False,
        inputs="0 to 3; Instruct only",
        warm_up=dict(bot_task="image"),
        text=("tokenizer",),
        checkpoint=HunyuanCheckpoint,
        releases={
            "tencent/HunyuanImage-3.0": Release(
                brand="hunyuan", named="hunyuanimage3", unless="instruct", facts=dict(instruct=False)
            ),
            "tencent/HunyuanImage-3.0-Instruct": Release(
                brand="hunyuan", named="instruct", facts=dict(instruct=True), card=dict(guidance_scale=2.5)
            ),
        },
    )
]
