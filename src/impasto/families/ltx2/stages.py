"""LTX-2: video with sound, from a prompt and perhaps a first frame."""

from impasto.families.ltx2.decoder import Ltx2Decoder
from impasto.families.ltx2.denoiser import Ltx2Denoiser
from impasto.families.ltx2.encoder import Ltx2Encoder
from impasto.models.family import Stages

Ltx2 = Stages(Ltx2Encoder, Ltx2Denoiser, Ltx2Decoder)
