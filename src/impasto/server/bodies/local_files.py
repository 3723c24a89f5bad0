"""Reads a `file:` URL, inside the one folder that the operator allows."""

import asyncio
import os
import stat
from collections.abc import Callable
from pathlib import Path
from urllib.parse import unquote, urlsplit

from impasto.errors import ImpastoError, RequestError


def is_file_url(text: str) -> bool:
    return text[:5].lower() == "file:"


async def read_local_file(name: str, url: str, folder: Path | None, *size_checks: Callable[[int], None]) -> bytes:
    """The bytes of the file that the field `name` points to. Each check hears of their number first, and may raise."""
    if folder is None:
        problem = "is a file: URL, and this server reads no local files (--allowed-local-media-path)"
        raise RequestError(f"{name} {problem}; send the file itself", param=name)
    try:
        with os.fdopen(await asyncio.to_thread(_open_inside, folder, url), "rb") as file:
            size = os.fstat(file.fileno()).st_size
            for check in size_checks:
                check(size)
            return await asyncio.to_thread(file.read, size)
    except ImpastoError:
        raise
    except (OSError, ValueError, RuntimeError):  # one answer for all, which tells nothing of what lies outside
        problem = "is not a readable file inside the folder of --allowed-local-media-path"
        raise RequestError(f"{name} {problem}", param=name) from None


def _open_inside(folder: Path, url: str) -> int:
    """A descriptor of the regular file. Links are followed first, so they may lead anywhere within the folder."""
    if len(url) > 2**14:
        raise ValueError("no path is that long")
    address = urlsplit(url)
    if address.netloc not in ("", "localhost") or not address.path.startswith("/"):
        raise ValueError("not a path on this machine")
    root = folder.resolve()
    parts = Path(unquote(address.path)).resolve().relative_to(root).parts
    descriptor = os.open(root, os.O_RDONLY | os.O_DIRECTORY)
    try:
        for part in parts:  # one at a time, or a link that was made meanwhile could lead out
            outer = descriptor
            descriptor = os.open(part, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=outer)
            os.close(outer)
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):
            raise ValueError("not a regular file")
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor
