"""The boxes with which a request places elements in the picture, for the prompt upsampler."""

from typing import Annotated, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from impasto.catalog.settings import Prompt, Share

_Corners = tuple[Share, Share, Share, Share]


def _with_area(corners: _Corners) -> _Corners:
    top, left, bottom, right = corners
    if bottom <= top or right <= left:
        raise ValueError("must be [y_min, x_min, y_max, x_max], with each minimum below its maximum")
    return corners


Corners = Annotated[_Corners, AfterValidator(_with_area)]


class LayoutBox(BaseModel):
    """One element: at `bbox` in a new picture; or in an edit, moved from `src_bbox` of a reference to `tgt_bbox`."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, serialize_by_alias=True)

    id: str | None = Field(default=None, pattern=r"^[A-Za-z][A-Za-z0-9_]{0,63}$")
    desc: Prompt = ""
    bbox: Corners | None = None
    origin: str | None = Field(default=None, alias="from", pattern=r"^(target|ref_image_[0-9])$")
    src_bbox: Corners | None = None
    tgt_bbox: Corners | None = None

    @model_validator(mode="after")
    def _has_one_form(self) -> Self:
        if self.bbox and (self.src_bbox or self.tgt_bbox or self.origin):
            raise ValueError("a box with bbox takes no from, src_bbox or tgt_bbox")
        if not (self.bbox or self.src_bbox or self.tgt_bbox):
            raise ValueError("a box needs bbox, src_bbox or tgt_bbox")
        return self

    @property
    def reference(self) -> int | None:
        """The number of the input picture that the element comes from."""
        return None if self.origin in (None, "target") else int(self.origin[-1])
