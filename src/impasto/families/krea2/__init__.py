"""Krea 2, and its distilled Turbo."""

from impasto.catalog.architectures import Architecture
from impasto.catalog.checkpoint import Checkpoint, Facts
from impasto.catalog.families import FamilySpec
from impasto.catalog.releases import UNDISTILLED, Release
from impasto.families.krea2 import original_names
from impasto.families.krea2.settings import TURBO_DEFAULTS, Krea2Settings


class _Krea2Architecture(Architecture):
    """The two models have the same configs. A modular index has no `is_distilled`, and tells by its blocks."""

    def facts_of_checkpoint(self, checkpoint: Checkpoint) -> Facts:
        facts = super().facts_of_checkpoint(checkpoint)
        if checkpoint.is_modular and checkpoint.denoiser not in checkpoint.replaced:
            facts["turbo_blocks"] = checkpoint.has_turbo_blocks
        return facts


def _token_side(checkpoint: Checkpoint) -> int:
    halvings = checkpoint.config("vae").get("temperal_downsample", range(3))  # some copies leave it to the class
    return 2 * 2 ** len(halvings)


FAMILIES = [
    FamilySpec(
        name="Krea 2",
        pipeline="Krea2Pipeline",
        other_pipelines=("Krea2ModularPipeline", "Krea2TurboModularPipeline"),
        implementation="impasto.families.krea2.stages:Krea2",
        settings=Krea2Settings,
        token_side=_token_side,
        architecture=_Krea2Architecture(
            name="Krea 2",
            signs=(r"(txtfusion|text_fusion)\.projector",),
            blocks="blocks|transformer_blocks",
            original_layouts={"Krea2Transformer2DModel": original_names.TRANSFORMER},
        ),
        releases={
            "krea/Krea-2-Raw": Release(
                brand="krea2",
                named=f"(^|krea2|oss)raw|{UNDISTILLED}",
                facts=dict(blocks=28, turbo_blocks=False),
            ),
            "krea/Krea-2-Turbo": Release(
                brand="krea2",
                named="turbo",
                unless=UNDISTILLED,
                facts=dict(blocks=28, turbo_blocks=True),
                distilled=True,
                card=TURBO_DEFAULTS,
            ),
        },
    )
]
