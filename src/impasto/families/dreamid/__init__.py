"""DreamID-Omni."""

from impasto.catalog.families import FamilySpec
from impasto.catalog.releases import Release
from impasto.families.dreamid.checkpoint import DreamIdCheckpoint
from impasto.families.dreamid.settings import DreamIdSettings
from impasto.families.wan import wan_token_side

FAMILIES = [
    FamilySpec(
        name="DreamID-Omni",
        pipeline=DreamIdCheckpoint.pipeline,
        implementation="impasto.families.dreamid.stages:DreamId",
        settings=DreamIdSettings,
        token_side=wan_token_side,
        has_stock_pipeline=False,
        inputs="1 to 2; and 1 to 2 voices",
        warm_up=dict(num_frames=5),
        checkpoint=DreamIdCheckpoint,
        releases={"XuGuo699/DreamID-Omni": Release(brand="dreamid", named="dreamid", facts=dict(blocks=30))},
    )
]
