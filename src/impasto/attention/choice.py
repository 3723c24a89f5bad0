"""Chooses the denoiser's kernel. On a GPU each candidate must first give the formula's result on a small batch."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product

import torch
from torch import Tensor

from impasto.accel.compiler import Compiler
from impasto.attention.kernel import Heads, Kernel, Lengths, RowKernel
from impasto.attention.optional import FLASH_3_MODULES, SAGE_MODULE, Flash3, Sage, installed
from impasto.attention.pytorch import PLAN_UNIT, Cudnn, Efficient, Flash, Portable
from impasto.errors import ConfigError, one_line

_AMPERE = 8
_HOPPER = 9
_BLACKWELL = 10  # the B200. The RTX 50 series is 12, where cuDNN is no faster than FlashAttention 2.
_TRIAL_LENGTHS = (2 * PLAN_UNIT + 37, 70)  # a row that every kernel takes, with a remainder, and a short one
_TRIAL_KEY_HEADS = 2


@dataclass(frozen=True)
class Needs:
    """What a model asks of a kernel."""

    device: torch.device
    generation: int  # of an NVIDIA card, from `generation_of`
    dtype: torch.dtype
    heads: frozenset[Heads]
    is_ring: bool = False


def generation_of(device: torch.device) -> int:
    """An NVIDIA card's major compute capability, and zero for any other device."""
    return torch.cuda.get_device_capability(device)[0] if device.type == "cuda" and not torch.version.hip else 0


def steer_libraries(backend: str, has_family: bool) -> None:
    """Sets which kernels `F.scaled_dot_product_attention` may choose, in every thread. `Cudnn` does not go through it.

    With cuDNN a text encoder would pay for a plan at each new length of prompt, and a model that writes at each token.
    So only a stock pipeline, whose denoiser has no other way to that kernel, can ask for it.
    """
    torch.backends.cuda.enable_cudnn_sdp(backend == "CUDNN_ATTN" and not has_family)
    if has_family:
        return
    if backend == "SAGE_ATTN":
        raise ConfigError("--diffusion-attention-backend SAGE_ATTN needs a model of a supported family")
    if backend == "EFFICIENT_ATTN" and torch.cuda.is_available():  # a CPU's fused kernel has the same switch
        torch.backends.cuda.enable_flash_sdp(False)


def choose_kernel(backend: str, needs: Needs, compiler: Compiler) -> Kernel:
    """The kernel for `--diffusion-attention-backend`. If one fails its trial, the next is taken, with a warning."""
    if backend == "SAGE_ATTN":
        return _sage(needs)
    if not needs.generation:
        return Portable()
    for name, build in _candidates(backend, needs, compiler).items():
        try:
            kernel = build()
            check(kernel, needs)
        except Exception as error:  # each library fails in its own way
            message = f"{name} cannot be used for attention, so a slower kernel is: {one_line(error)}"
            compiler.fallbacks.note("attention_kernel", message)
        else:
            return kernel
    return Portable()


def _candidates(backend: str, needs: Needs, compiler: Compiler) -> dict[str, Callable[[], Kernel]]:
    """By name, fastest first."""
    if backend == "EFFICIENT_ATTN":
        return {Efficient.name: Efficient}
    generation = needs.generation
    if not _has_flash(needs):
        if backend in ("CUDNN_ATTN", "FLASH_ATTN"):
            message = f"{backend} needs 16 bits and an Ampere card or later, so {Portable.name} is used"
            compiler.fallbacks.note("attention_kernel", message)
        return {}
    candidates: dict[str, Callable[[], Kernel]] = {}
    if backend in ("auto", "FLASH_ATTN") and generation == _HOPPER and (module := installed(*FLASH_3_MODULES)):
        candidates[Flash3.name] = lambda: Flash3(module, Flash())
    if backend == "CUDNN_ATTN" or (backend != "FLASH_ATTN" and generation in (_HOPPER, _BLACKWELL)):
        candidates[Cudnn.name] = lambda: Cudnn(Flash(), compiler)
    return candidates | {Flash.name: Flash}


def _has_flash(needs: Needs) -> bool:
    is_16_bits = needs.dtype in (torch.bfloat16, torch.float16)
    is_aligned = all(heads.size % 8 == 0 for heads in needs.heads)
    return is_16_bits and is_aligned and needs.generation >= _AMPERE


def _sage(needs: Needs) -> Kernel:
    """SageAttention, or an error. It was asked for by name and changes the picture, so nothing stands in for it."""
    if not needs.generation:
        raise ConfigError("--diffusion-attention-backend SAGE_ATTN needs an NVIDIA GPU")
    if not installed(SAGE_MODULE):
        raise ConfigError("--diffusion-attention-backend SAGE_ATTN needs the sageattention package")
    exact: RowKernel = Flash() if _has_flash(needs) else Portable()
    try:
        kernel = Sage(exact)
        check(kernel, needs)
    except Exception as error:
        raise ConfigError(f"SageAttention cannot run this model on this card: {one_line(error)}") from None
    if needs.is_ring and kernel.is_version_1:
        raise ConfigError("Ring needs version 2 of SageAttention, which is built from source")
    return kernel


def check(kernel: Kernel, needs: Needs) -> None:
    """Raises unless the kernel gives the formula's result, for a batch and for a lone row."""
    for heads in needs.heads:
        _check_heads(kernel, heads, needs)


def _check_heads(kernel: Kernel, heads: Heads, needs: Needs) -> None:
    generator = torch.Generator().manual_seed(0)
    # Queries, keys and values lie side by side, as they do in a block.
    shape = (sum(_TRIAL_LENGTHS), _TRIAL_KEY_HEADS, heads.group + 2, heads.size)
    inputs = torch.randn(shape, generator=generator).to(needs.device, needs.dtype)
    for counts, with_lse in product((_TRIAL_LENGTHS, _TRIAL_LENGTHS[:1]), (False, True)):
        own = inputs[: sum(counts)]
        query, key, value = own[:, :, :-2].flatten(1, 2), own[:, :, -2], own[:, :, -1]
        lengths = Lengths(counts, counts, needs.device)
        outputs, lses = zip(*(_formula(*row) for row in lengths.rows(query, key, value)), strict=True)
        result = kernel(query, key, value, lengths, with_lse)
        expected = torch.cat(outputs)
        error = (result.output.float() - expected).norm() / expected.norm()
        if with_lse:
            assert result.lse is not None
            error = error.maximum((result.lse - torch.cat(lses)).abs().mean())
        if not error <= kernel.tolerance:
            raise RuntimeError(f"its result is off by {float(error):.1%}")


def _formula(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    group = query.shape[1] // key.shape[1]
    key, value = (each.float().repeat_interleave(group, dim=1) for each in (key, value))
    scores = torch.einsum("qhd,khd->qhk", query.float(), key) / query.shape[2] ** 0.5
    return torch.einsum("qhk,khd->qhd", scores.softmax(-1), value), scores.logsumexp(-1)
