"""Z-Image-Turbo as a ComfyUI user holds it, from its released configs and key lists, with random weights.

The transformer is one scaled-fp8 file in the original layout, and the folder has the rest. The released vocabulary is
not at hand, so the tokenizer is the tests' own, which takes about one token for each letter.
"""

import json
import random
import shutil
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from math import prod
from pathlib import Path

import diffusers
import torch
import transformers
from accelerate import init_empty_weights

from tests.support.published import FOLDER, Config, config_file, made, published, published_index
from tests.support.random_weights import randomise
from tests.support.text_encoders import qwen_tokenizer

MODEL, SINGLE_FILE = "Z-Image-Turbo", "z_image_turbo_fp8_scaled.safetensors"
_ORIGINAL_NAMES = {
    "all_final_layer.2-1.": "final_layer.",
    "all_x_embedder.2-1.": "x_embedder.",
    ".to_q.": ".qkv.",
    ".to_out.0.": ".out.",
    ".norm_q.": ".q_norm.",
    ".norm_k.": ".k_norm.",
}
_DTYPE_NAMES = {torch.bfloat16: "BF16", torch.float32: "F32", torch.float8_e4m3fn: "F8_E4M3"}
_POOL, _WINDOW = 2**26, 2**24  # in values
_FP8_SPREAD = 64  # so that the largest of many draws is near e4m3's limit of 448


@dataclass(frozen=True)
class Stored:
    """A tensor whose data is made only as it is written."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    chunks: Iterable[torch.Tensor]


class Pool:
    """Normal values, drawn once: ten billion would take minutes. A tensor is made of windows at random offsets."""

    def __init__(self) -> None:
        self._values = torch.randn(_POOL, generator=torch.Generator().manual_seed(0))
        self._fp8 = (self._values * _FP8_SPREAD).clamp(-448, 448).to(torch.float8_e4m3fn)

    def plain(self, name: str, shape: tuple[int, ...]) -> Stored:
        mean, spread = _distribution(name, shape)
        chunks = (window.mul(spread).add_(mean).bfloat16() for window in _windows(self._values, name, shape))
        return Stored(shape, torch.bfloat16, chunks)

    def scaled(self, name: str, shape: tuple[int, ...]) -> dict[str, Stored]:
        """A weight in fp8, and its scale, which differs from layer to layer."""
        scale = _distribution(name, shape)[1] / _FP8_SPREAD * random.Random(name).uniform(0.8, 1.2)
        return {
            name: Stored(shape, torch.float8_e4m3fn, _windows(self._fp8, name, shape)),
            name.replace(".weight", ".scale_weight"): Stored((), torch.float32, [torch.tensor([scale])]),
        }


def _windows(pool: torch.Tensor, name: str, shape: tuple[int, ...]) -> Iterator[torch.Tensor]:
    offsets, count = random.Random(name), prod(shape)
    for done in range(0, count, _WINDOW):
        start = offsets.randrange(_POOL - _WINDOW)
        yield pool[start : start + min(_WINDOW, count - done)]


def _distribution(name: str, shape: tuple[int, ...]) -> tuple[float, float]:
    """A mean and a spread that keep activations near 1."""
    if name.endswith("bias"):
        return 0.0, 0.05
    if name.endswith(("embed_tokens.weight", "pad_token")):
        return 0.0, 1.0
    if len(shape) == 1:  # a norm's scale
        return 1.0, 0.1
    gain = 0.3 if name.endswith(("o_proj.weight", "down_proj.weight")) else 1.0  # or the encoder blurs all its tokens
    return 0.0, gain * shape[1] ** -0.5


def _write_safetensors(path: Path, tensors: dict[str, Stored]) -> None:
    """The library would want all of the data in memory at once. The widest come first, so that all are aligned."""
    tensors = dict(sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize))
    entries, start = {"__metadata__": {"format": "pt"}}, 0
    for name, tensor in tensors.items():
        stop = start + prod(tensor.shape) * tensor.dtype.itemsize
        entries[name] = dict(dtype=_DTYPE_NAMES[tensor.dtype], shape=tensor.shape, data_offsets=[start, stop])
        start = stop
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for tensor in tensors.values():
            for chunk in tensor.chunks:
                file.write(chunk.view(torch.uint8).numpy())


def released_shapes(component: str, kind: type, config: Config) -> dict[str, tuple[int, ...]]:
    """The released key list, less the layers that `config` leaves out."""
    with init_empty_weights():
        weights = made(kind, config).state_dict()
    listed = json.loads((FOLDER / MODEL / component / "keys.json").read_text())["keys"]
    names = [name.format(layer) for name, count in listed.items() for layer in range(count)]
    if config == published(f"{MODEL}/{component}"):
        return {name: tuple(weights[name].shape) for name in names}
    return {name: tuple(weights[name].shape) for name in names if name in weights}


def text_encoder_tensors(config: Config, pool: Pool) -> dict[str, Stored]:
    shapes = released_shapes("text_encoder", transformers.Qwen3ForCausalLM, config)
    return {name: pool.plain(name, shape) for name, shape in shapes.items()}


def transformer_tensors(config: Config, pool: Pool) -> dict[str, Stored]:
    """The blocks' linear layers are in fp8, and the rest is in bfloat16."""
    tensors = {"scaled_fp8": Stored((0,), torch.float8_e4m3fn, [])}  # ComfyUI's marker
    for name, shape in released_shapes("transformer", diffusers.ZImageTransformer2DModel, config).items():
        if ".to_k." in name or ".to_v." in name:
            continue
        if ".to_q." in name:
            shape = (3 * shape[0], shape[1])
        for ours, original in _ORIGINAL_NAMES.items():
            name = name.replace(ours, original)
        in_fp8 = len(shape) == 2 and name.startswith(("layers.", "noise_refiner.", "context_refiner."))
        tensors |= pool.scaled(name, shape) if in_fp8 else {name: pool.plain(name, shape)}
    return tensors


def configs_of(layers: int | None) -> dict[str, Config]:
    configs = {part: published(f"{MODEL}/{part}") for part in ("transformer", "text_encoder", "vae", "scheduler")}
    if layers is not None:
        configs["transformer"] |= dict(n_layers=layers, n_refiner_layers=min(layers, 2))
        configs["text_encoder"] |= dict(num_hidden_layers=layers + 1)  # its last layer is never read
    return configs


def write_z_image(root: Path, layers: int | None = None) -> tuple[Path, Path]:
    """The model's folder and the transformer's file, in `root`. Those of an earlier run are used again."""
    folder, file, configs = root / MODEL, root / SINGLE_FILE, configs_of(layers)
    if folder.is_dir() and file.is_file():
        if json.loads((folder / config_file("transformer")).read_text()) != configs["transformer"]:
            raise SystemExit(f"{folder} has another number of layers; choose another folder")
        return folder, file
    if folder.exists() or file.exists():
        raise SystemExit(f"{root} holds only one of {MODEL} and {SINGLE_FILE}; choose another folder")
    staged, pool = root / f".{MODEL}.partial", Pool()
    shutil.rmtree(staged, ignore_errors=True)
    randomise(vae := made(diffusers.AutoencoderKL, configs["vae"]), "z-image/vae")
    vae.bfloat16().save_pretrained(staged / "vae")
    qwen_tokenizer().save_pretrained(staged / "tokenizer")
    (staged / "model_index.json").write_text(json.dumps(published_index(MODEL), indent=2))
    for component, config in configs.items():
        (staged / component).mkdir(exist_ok=True)
        (staged / config_file(component)).write_text(json.dumps(config, indent=2))
    _write_safetensors(staged / "text_encoder/model.safetensors", text_encoder_tensors(configs["text_encoder"], pool))
    _write_safetensors(staged / SINGLE_FILE, transformer_tensors(configs["transformer"], pool))
    (staged / SINGLE_FILE).rename(file)
    return staged.rename(folder), file
