"""Copies of weights in the host's memory, which the workers of one machine share where they are identical.

A shared copy is an anonymous file in memory. It takes no room in /dev/shm, which containers keep small, and it is freed
with the last process that holds it, however that ends. The workers' folder has only notes of who holds which.
"""

import fcntl
import hashlib
import logging
import mmap
import os
import weakref
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from impasto.errors import one_line

logger = logging.getLogger(__name__)

_SAMPLES = 1024  # bytes of each part, which name a copy


def host_copy(parts: Sequence[Tensor], shared_folder: Path | None = None) -> Tensor:
    """The parts' bytes end to end, in whole pages, since CUDA refuses to pin a page twice. Nobody may write to it."""
    size = sum(map(len, parts))
    size += -size % mmap.PAGESIZE
    if shared_folder is not None and size:
        try:
            return _shared_copy(parts, size, shared_folder)
        except (OSError, RuntimeError) as error:  # torch raises the latter for a file that it cannot map
            _warn_once(getattr(error, "strerror", None) or one_line(error))
    spare = torch.empty(size + mmap.PAGESIZE, dtype=torch.uint8)
    start = -spare.data_ptr() % mmap.PAGESIZE
    return _filled(spare[start : start + size], parts)


def places_in(copy: Tensor, parts: Sequence[Tensor]) -> Sequence[Tensor]:
    """Where each of the parts lies in their copy."""
    sizes = [len(part) for part in parts]
    return copy[: sum(sizes)].split(sizes)


@cache
def _warn_once(reason: str) -> None:
    logger.warning("This worker keeps a host copy of its own of the offloaded weights: %s", reason)


def _filled(copy: Tensor, parts: Sequence[Tensor]) -> Tensor:
    for place, part in zip(places_in(copy, parts), parts, strict=True):
        place.copy_(part)
    return copy


def _shared_copy(parts: Sequence[Tensor], size: int, folder: Path) -> Tensor:
    """Another worker's copy if one has the same bytes, or else a new one. Either way later workers find it here."""
    if not hasattr(os, "memfd_create"):
        raise OSError("this system has no anonymous files")
    name = f"weights-{_fingerprint(parts)}"
    with (folder / name).open("a+") as notes:
        fcntl.flock(notes, fcntl.LOCK_EX)  # ranks load the same layer at the same time, and only one is to copy it
        notes.seek(0)
        holders = [holder for holder in notes.read().split() if _still_holds(holder, name)]
        copy, descriptor = _find(holders, parts, size) or _create(name, parts, size)
        notes.truncate(0)
        notes.write("\n".join([*holders, f"/proc/{os.getpid()}/fd/{descriptor}"]))
    return copy


def _fingerprint(parts: Sequence[Tensor]) -> str:
    """A name that equal weights share. It reads only a sample, since hashing a whole model would take a minute."""
    digest = hashlib.sha256()
    for part in parts:
        stride = len(part) // _SAMPLES | 1  # odd, to meet every byte of a number
        digest.update(b"%d:" % len(part) + bytes(part[::stride].tolist()))  # `numpy` would fix the storage's size
    return digest.hexdigest()[:32]


def _still_holds(holder: str, name: str) -> bool:
    """A worker may have ended since it left its note, and another process may have its number."""
    try:
        return str(Path(holder).readlink()).startswith(f"/memfd:{name}")
    except OSError:
        return False


def _find(holders: list[str], parts: Sequence[Tensor], size: int) -> tuple[Tensor, int] | None:
    """The first of the holders' copies that equals the parts in every byte, and our descriptor of it."""
    for holder in holders:
        with suppress(OSError):
            descriptor = os.open(holder, os.O_RDWR)  # CUDA pins only what is writable
            if os.fstat(descriptor).st_size != size:
                os.close(descriptor)
                continue
            copy = _mapped(descriptor, size)
            pairs = zip(places_in(copy, parts), parts, strict=True)
            if all(torch.equal(place.to(part.device), part) for place, part in pairs):
                return copy, descriptor
    return None


def _create(name: str, parts: Sequence[Tensor], size: int) -> tuple[Tensor, int]:
    descriptor = os.memfd_create(name)
    os.ftruncate(descriptor, size)
    return _filled(_mapped(descriptor, size), parts), descriptor


def _mapped(descriptor: int, size: int) -> Tensor:
    """The file's bytes. The descriptor, through which other workers reach them, is closed with the tensor."""
    copy = torch.from_file(f"/proc/self/fd/{descriptor}", shared=True, size=size, dtype=torch.uint8)
    weakref.finalize(copy, os.close, descriptor)
    return copy
