"""The public names with which another package builds its stages. They need torch, so only workers import them."""

from impasto.models.encoders import t5
from impasto.models.family import Condition, Encoded, Encoder, Stages
from impasto.models.joint import JointDenoiser, PackedImageDecoder, stock_transformer
from impasto.models.joint_blocks import JointTransformer
from impasto.models.loader import Loader
from impasto.models.rope import grid, rope_table
from impasto.models.sampling import Schedule

__all__ = [
    "Condition",
    "Encoded",
    "Encoder",
    "JointDenoiser",
    "JointTransformer",
    "Loader",
    "PackedImageDecoder",
    "Schedule",
    "Stages",
    "grid",
    "rope_table",
    "stock_transformer",
    "t5",
]
