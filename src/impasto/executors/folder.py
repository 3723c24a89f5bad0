"""The private folder that an engine's workers on one machine share."""

import shutil
import tempfile
from pathlib import Path


class SharedFolder:
    """A temporary folder that lasts while any group of workers uses it, so that it outlives one group's restart.

    Each group's rendezvous lies directly inside it.
    """

    def __init__(self, secret: str | None = None) -> None:
        """Processes that give the same `secret` get the same folder. The first of them to leave removes it."""
        self._secret = secret
        self._path = Path()
        self._rendezvous: set[Path] = set()

    def enter(self) -> Path:
        """A new, empty rendezvous."""
        if not self._rendezvous:
            self._path = self._make()
        self._path.mkdir(mode=0o700, exist_ok=True)  # a cleaner of old temporary files may have taken it
        rendezvous = Path(tempfile.mkdtemp(prefix="group-", dir=self._path))
        self._rendezvous.add(rendezvous)
        return rendezvous

    def leave(self, rendezvous: Path) -> None:
        """Removes a rendezvous, and with the last one the whole folder."""
        self._rendezvous.remove(rendezvous)
        shutil.rmtree(rendezvous if self._rendezvous else self._path, ignore_errors=True)

    def _make(self) -> Path:
        if self._secret is None:
            return Path(tempfile.mkdtemp(prefix="impasto-"))
        return Path(tempfile.gettempdir(), f"impasto-{self._secret}")


def shared_folder_of(rendezvous: str) -> Path:
    """The folder that a worker with this rendezvous shares with the others."""
    return Path(rendezvous).parent
