"""Bria 3.2 for Impasto: its settings and its declaration. The front process imports this, so it imports no torch."""

from pydantic import Field

from impasto.extend import CfgSettings, FamilySpec, Scale, Steps


class BriaSettings(CfgSettings):
    """The arguments of `BriaPipeline`, with its defaults."""

    rounds_size_down = True

    num_inference_steps: Steps = 30
    guidance_scale: Scale = 5.0
    max_sequence_length: int = Field(default=128, ge=1, le=512)

    @property
    def text_tokens(self) -> int:
        return self.max_sequence_length


FAMILIES = [
    FamilySpec(
        name="Bria",
        pipeline="BriaPipeline",
        implementation="impasto_bria.stages:Bria",
        settings=BriaSettings,
    )
]
