"""How to know each released model: by what its configs and weights say, and by the names that its copies go under."""

import re
from dataclasses import dataclass, field

from impasto.catalog.architectures import Facts

# Words of a file's name that say how it is stored, and not which model it is.
_FORMAT_WORDS = re.compile(
    r"(?<![a-z0-9])(b?fp?\d+|e\dm\d(fn)?|int\d|nf4|nvfp4|i?q\d(_[0-9a-z]{1,2})*|\dbit|bnb|scaled|mixed|convrot"
    r"|comfy(ui)?|diffusers|gguf|safetensors|sft)(?![a-z0-9])"
)
_UNDISTILLED = "base|deturbo|(de|un|non)distill"
_DISTILLED = "turbo|distill|schnell|lightning|lightx2v"
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
# These say nothing inside another word, as in "based" or "edition", unless that is only known words run together.
_SHORT_WORDS = re.compile("base|edit|dev")
_RUN_TOGETHER = re.compile("(z|image|qwen|flux|klein|longcat|turbo|base|edit(ing|or)?|dev|plus|b|v|fp?)+")
_DATE = r"2[5-9](0\d|1[0-2])"  # of a later release, such as 2601


def plain_name(name: str) -> str:
    """A name without its case, its separators and its format: `zimageturbo`, of `Z_Image-Turbo-Q4_K_M.gguf`."""
    return re.sub(r"[^a-z0-9]", "", _FORMAT_WORDS.sub("", name.lower()))


def words_of(name: str) -> list[str]:
    """In lower case: `flux`, `fill` and `v`, of `fluxFill_v2`."""
    return [word.lower() for word in _WORD.findall(name)]


def _searchable(name: str) -> str:
    """The plain name, less the short words that are only parts of longer ones."""

    def masked(match: re.Match[str]) -> str:
        word = match[0].lower()
        return word if _RUN_TOGETHER.fullmatch(word) else _SHORT_WORDS.sub("x", word)

    return plain_name(_WORD.sub(masked, name))


def sounds_distilled(name: str) -> bool:
    return bool(re.search(_DISTILLED, _searchable(name))) and not re.search(_UNDISTILLED, _searchable(name))


@dataclass(frozen=True)
class Release:
    brand: str  # the word that the names of all its relatives have
    named: str  # a pattern in the plain names of its copies, and of its later releases
    unless: str = "(?!)"  # a pattern that says that a name is a relative's
    facts: Facts = field(default_factory=dict)
    distilled: bool = False
    shift: float | None = None  # its scheduler's, where a relative's differs. A fine-tune may have either

    def is_named(self, name: str) -> bool:
        return bool(re.search(self.named, _searchable(name))) and not re.search(self.unless, _searchable(name))

    def is_vague(self, name: str) -> bool:
        """Whether a name ends with the family and gives no model of it, as `photo_zImage_fp8` does."""
        plain = _searchable(name)
        return bool(re.search(f"({self.brand})$", plain)) and not re.search(f"{_DISTILLED}|{_UNDISTILLED}", plain)

    def agrees_with(self, name: str, value: object) -> bool:
        return self.facts.get(name, value) == value


def _qwen(named: str, unless: str = "(?!)", layered: bool = False, zero_cond_t: bool = False) -> Release:
    return Release("qwen", named, unless, dict(blocks=60, use_additional_t_cond=layered, zero_cond_t=zero_cond_t))


def _klein(size: int, distilled: bool) -> Release:
    other_size, facts = ("9b" if size == 4 else "4b"), dict(blocks=20 if size == 4 else 24, guidance_embeds=False)
    if distilled:
        return Release("klein", r"klein\db|distill", f"{other_size}|{_UNDISTILLED}", facts, distilled=True)
    return Release("klein", _UNDISTILLED, other_size, facts)


def _sd3(named: str, unless: str, blocks: int, qk_norm: bool = True, distilled: bool = False) -> Release:
    return Release("sd3|stablediffusion3", named, unless, dict(blocks=blocks, qk_norm=qk_norm), distilled)


def _wan(named: str, unless: str, blocks: int, channels: int, two_stages: bool, shift: float | None = None) -> Release:
    sees = channels == 36 and not two_stages
    facts = dict(
        blocks=blocks, in_channels=channels, two_stages=two_stages, image_dim=sees, expand_timesteps=channels == 48
    )
    return Release("wan", named, unless, facts, shift=shift)


_WAN_22 = "wan22|a14b|(high|low)noise"
_ONLY_I2V = "(?<!t)i2v"
_ONLY_TURBO = f"zimageturbo$|^(?!.*({_UNDISTILLED})).*(turbo|distill)"

# By hub id, as the families' cards are.
RELEASES = {
    "Qwen/Qwen-Image": _qwen("qwenimage", unless="edit|layered"),
    "Qwen/Qwen-Image-Edit": _qwen("imageedit", unless=r"edit(plus|2\d\d\d)"),
    "Qwen/Qwen-Image-Edit-2509": _qwen("2509|editplus"),
    "Qwen/Qwen-Image-Edit-2511": _qwen(r"edit2(51\d|[6-9]\d\d)", zero_cond_t=True),
    "Qwen/Qwen-Image-Layered": _qwen("imagelayered", layered=True),
    "Tongyi-MAI/Z-Image-Turbo": Release("zimage", "turbo|distill", _UNDISTILLED, dict(blocks=30), True, shift=3.0),
    "Tongyi-MAI/Z-Image": Release(
        "zimage", f"{_UNDISTILLED}|zimage({_DATE})?$", _ONLY_TURBO, dict(blocks=30), shift=6.0
    ),
    "black-forest-labs/FLUX.1-dev": Release("flux", "dev", facts=dict(blocks=19, guidance_embeds=True)),
    "black-forest-labs/FLUX.1-schnell": Release(
        "flux", "schnell", facts=dict(blocks=19, guidance_embeds=False), distilled=True
    ),
    "black-forest-labs/FLUX.2-dev": Release("flux", "flux2dev", facts=dict(blocks=48, guidance_embeds=True)),
    "black-forest-labs/FLUX.2-klein-4B": _klein(4, distilled=True),
    "black-forest-labs/FLUX.2-klein-9B": _klein(9, distilled=True),
    "black-forest-labs/FLUX.2-klein-base-4B": _klein(4, distilled=False),
    "black-forest-labs/FLUX.2-klein-base-9B": _klein(9, distilled=False),
    "stabilityai/stable-diffusion-3-medium-diffusers": _sd3("3medium", "35", blocks=24, qk_norm=False),
    "stabilityai/stable-diffusion-3.5-medium": _sd3("35m", "large", blocks=24),
    "stabilityai/stable-diffusion-3.5-large": _sd3("35l", "turbo", blocks=38),
    "stabilityai/stable-diffusion-3.5-large-turbo": _sd3("turbo", "medium", blocks=38, distilled=True),
    "meituan-longcat/LongCat-Image": Release("longcat", "longcatimage", "edit", dict(blocks=10)),
    "meituan-longcat/LongCat-Image-Edit": Release("longcat", "edit", facts=dict(blocks=10)),
    "AIDC-AI/Ovis-Image-7B": Release("ovis", "ovis", facts=dict(blocks=6)),
    "OmniGen2/OmniGen2": Release("omnigen", "omnigen2", facts=dict(blocks=32)),
    "tencent/HunyuanImage-3.0": Release("hunyuan", "hunyuanimage3", "instruct", dict(instruct=False)),
    "tencent/HunyuanImage-3.0-Instruct": Release("hunyuan", "instruct", facts=dict(instruct=True)),
    "Wan-AI/Wan2.1-T2V-1.3B-Diffusers": _wan("13b", _ONLY_I2V, 30, 16, two_stages=False),
    "Wan-AI/Wan2.1-T2V-14B-Diffusers": _wan("wan21", f"13b|{_ONLY_I2V}", 40, 16, two_stages=False),
    "Wan-AI/Wan2.2-T2V-A14B-Diffusers": _wan(_WAN_22, "i2v|5b", 40, 16, two_stages=True),
    "Wan-AI/Wan2.2-TI2V-5B-Diffusers": _wan("ti2v|5b", "14b", 30, 48, two_stages=False),
    "Wan-AI/Wan2.1-I2V-14B-480P-Diffusers": _wan("480p", _WAN_22, 40, 36, two_stages=False, shift=3.0),
    "Wan-AI/Wan2.1-I2V-14B-720P-Diffusers": _wan("720p", _WAN_22, 40, 36, two_stages=False, shift=5.0),
    "Wan-AI/Wan2.2-I2V-A14B-Diffusers": _wan(_WAN_22, "t2v|5b", 40, 36, two_stages=True),
    "Lightricks/LTX-2": Release("ltx", "ltx2", facts=dict(blocks=48)),
    "XuGuo699/DreamID-Omni": Release("dreamid", "dreamid", facts=dict(blocks=30)),
}
