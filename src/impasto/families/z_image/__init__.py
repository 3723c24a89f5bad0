"""Z-Image."""

from impasto.catalog.architectures import Architecture
from impasto.catalog.families import FamilySpec
from impasto.catalog.releases import UNDISTILLED, Release
from impasto.families.z_image import original_names
from impasto.families.z_image.control_settings import CONTROLNET_SPEC
from impasto.families.z_image.settings import ZImageSettings

_DATE = r"2[5-9](0\d|1[0-2])"  # of a later release, such as 2601

FAMILIES = [
    FamilySpec(
        name="Z-Image",
        pipeline="ZImagePipeline",
        implementation="impasto.families.z_image.stages:ZImage",
        settings=ZImageSettings,
        controlnet=CONTROLNET_SPEC,
        heads_key="n_heads",
        chat_tokenizer="tokenizer",
        architecture=Architecture(
            name="Z-Image",
            signs=("cap_pad_token",),
            blocks="layers",
            blocks_key="n_layers",
            original_layouts={"ZImageTransformer2DModel": original_names.TRANSFORMER},
        ),
        releases={
            "Tongyi-MAI/Z-Image-Turbo": Release(
                brand="zimage",
                named="turbo|distill",
                unless=UNDISTILLED,
                facts=dict(blocks=30),
                distilled=True,
                shift=3.0,
                card=dict(num_inference_steps=8, guidance_scale=0.0),
            ),
            "Tongyi-MAI/Z-Image": Release(
                brand="zimage",
                named=f"{UNDISTILLED}|zimage({_DATE})?$",
                unless=f"zimageturbo$|^(?!.*({UNDISTILLED})).*(turbo|distill)",
                facts=dict(blocks=30),
                shift=6.0,
                card=dict(guidance_scale=4.0),
            ),
        },
    )
]
