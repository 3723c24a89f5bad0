"""A file or a folder as a user names it: on this machine, or in a repository on the hub."""

import difflib
import glob
import json
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any, Self
from urllib.parse import quote, unquote

from impasto.catalog import hub
from impasto.catalog.weight_names import choose_weights
from impasto.errors import CheckpointError

WEIGHT_SUFFIXES = (".safetensors", ".sft", ".gguf")
PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt")
SMALL_SUFFIXES = (".json", ".txt", ".model", ".jinja")
_REPO = r"(?P<repo>\w[\w.-]*/\w[\w.-]*)"
_IN_REPO = re.compile(rf"{_REPO}(?:/(?P<name>[^:]*))?(?::(?P<type>\w+))?")
_HUB_URL = re.compile(
    rf"https://(?:huggingface\.co|hf\.co)/{_REPO}/(?:resolve|blob|tree)/(?P<revision>[^/]+)/?(?P<name>[^?]*)(?:\?.*)?"
)


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is damaged: {error}") from None
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} is damaged: it holds no JSON object")
    return content


@dataclass(frozen=True)
class Source:
    """A file or a folder, local or on the hub, which need not be downloaded yet."""

    root: Path  # a local folder; or, with a repository, its snapshot in the cache
    name: str = ""  # inside the root
    repo: str | None = None
    listing: frozenset[str] = field(default=frozenset(), repr=False)  # the repository's files, if the hub answered

    def __str__(self) -> str:
        return f"{self.repo}/{self.name}".rstrip("/") if self.repo else str(self.path)

    @property
    def path(self) -> Path:
        return self.root / self.name

    @property
    def pinned(self) -> str:
        """A name that leads another machine to the same bytes."""
        if self.repo is None:
            return str(self.path)
        return f"https://huggingface.co/{self.repo}/resolve/{self.root.name}/{quote(self.name)}"

    @property
    def is_file(self) -> bool:
        return self.name in self.listing or self.path.is_file()

    def child(self, name: str) -> Self:
        return replace(self, name=str(PurePosixPath(self.name, name)))

    def file_names(self) -> set[str]:
        """The files that stand directly in this folder, fetched or not."""
        listed = (PurePosixPath(name) for name in self.listing)
        names = {path.name for path in listed if path.parent == PurePosixPath(self.name)}
        return names | {path.name for path in self.path.glob("*") if path.is_file()}

    def weights(self, library: str) -> list[Self]:
        """This file, or the files of this folder that hold its weights."""
        if self.is_file:
            return [self]
        names = choose_weights(str(self), self.file_names(), library, lambda name: read_json(self.path / name))
        return [self.child(name) for name in names]

    def fetch(self, files: Iterable["Source"]) -> None:
        """Downloads these files of its repository."""
        if self.repo is not None and (patterns := [glob.escape(file.name) for file in files]):
            hub.download(self.repo, self.root.name, patterns)

    def fetch_small_files(self) -> None:
        self.fetch(self.child(name) for name in self.file_names() if name.endswith(SMALL_SUFFIXES))


def names_a_file(given: str) -> bool:
    """Whether this stands for one file of weights, and not for a folder or a whole repository."""
    path = os.path.expanduser(given)  # noqa: PTH111 (unlike Path's, these take any text)
    if os.path.exists(path):  # noqa: PTH110
        return os.path.isfile(path)  # noqa: PTH113
    in_repo = _IN_REPO.fullmatch(given)
    return given.partition("?")[0].lower().endswith(WEIGHT_SUFFIXES) or bool(in_repo and in_repo["type"])


def find_source(given: str, revision: str | None = None) -> Source:
    """The source that a local path, `REPO`, `REPO/PATH`, `REPO:Q4_K_M` or a hub URL names. No file is fetched."""
    source = _find(given, revision)
    if source.is_file and source.path.suffix.lower() not in ("", *WEIGHT_SUFFIXES, *PICKLE_SUFFIXES):
        raise CheckpointError(f"{source} is not a .safetensors or .gguf file; name such a file, or a folder")
    return source


def _find(given: str, revision: str | None) -> Source:
    if os.path.exists(local := os.path.expanduser(given)):  # noqa: PTH110, PTH111
        path = Path(local).absolute()
        return Source(path.parent, path.name) if path.is_file() else Source(cached_snapshot(path, revision))
    if url := _HUB_URL.fullmatch(given):
        return _on_hub(given, url["repo"], unquote(url["revision"]), unquote(url["name"]))
    match = _IN_REPO.fullmatch(given)
    if match is None or match["repo"].lower().endswith(WEIGHT_SUFFIXES):
        raise CheckpointError(f"{given!r:.300} is not a file or folder here, nor REPO/FILE or REPO:Q4_K_M on the hub")
    source = _on_hub(given, match["repo"], revision, match["name"] or "")
    return _gguf_of_type(source, match["type"]) if match["type"] else source


def cached_snapshot(folder: Path, revision: str | None) -> Path:
    """The snapshot that a hub cache's `models--ORG--NAME` folder holds of a revision. Any other folder is itself."""
    if not is_cache_folder(folder):
        return folder
    refs = {str(ref.relative_to(folder / "refs")): ref for ref in folder.glob("refs/**/*") if ref.is_file()}
    snapshots = sorted(path.name for path in folder.glob("snapshots/*") if path.is_dir())
    wanted = revision or "main"
    if wanted in refs:
        found = [name for name in snapshots if name == refs[wanted].read_text(errors="replace").strip()]
    else:
        found = [name for name in snapshots if name.startswith(revision or "")]
    if len(found) != 1:
        held = ", ".join([*sorted(refs), *snapshots]) or "none"
        raise CheckpointError(f"{folder} has no snapshot of {wanted!r:.80}; give as revision one that it has ({held})")
    return folder / "snapshots" / found[0]


def is_cache_folder(folder: Path) -> bool:
    return (folder / "snapshots").is_dir() and (folder.name.startswith("models--") or (folder / "refs").is_dir())


def _on_hub(given: str, repo: str, revision: str | None, name: str) -> Source:
    try:
        snapshot = hub.download(repo, revision, [])
    except CheckpointError as error:
        raise CheckpointError(f"{given!r:.300} is not a file here, and {error}") from None
    source = Source(snapshot, name.strip("/"), repo, hub.list_files(repo, snapshot.name))
    known = _all_files(source)
    if source.name and not any(f"{file}/".startswith(f"{source.name}/") for file in known):
        place = repo if source.listing else f"the hub cannot be reached, and the cache of {repo}"
        alike = difflib.get_close_matches(source.name, known, n=1, cutoff=0.75)
        hint = f" (did you mean {alike[0]!r}?)" if alike else ""
        raise CheckpointError(f"{place} has no {source.name!r:.200}{hint}")
    return source


def _all_files(source: Source) -> set[str]:
    cached = (path for path in source.root.rglob("*") if path.is_file())
    return set(source.listing) or {str(path.relative_to(source.root)) for path in cached}


def _gguf_of_type(folder: Source, kind: str) -> Source:
    """The one GGUF file under a folder whose name ends in a type such as Q4_K_M."""
    inside = f"{folder.name}/".lstrip("/")
    files = sorted(name for name in _all_files(folder) if name.startswith(inside) and name.endswith(".gguf"))
    found = [name for name in files if re.search(rf"(^|[-_./]){kind}\.gguf$", name, re.IGNORECASE)]
    if len(found) != 1:
        problem = f"{len(found)} GGUF files" if found else "no GGUF file"
        choices = ", ".join((found or files)[:20]) or "none"
        raise CheckpointError(f"{folder} has {problem} of type {kind}; name one as {folder.repo}/FILE ({choices})")
    return replace(folder, name=found[0])
