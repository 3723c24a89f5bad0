"""Fetches just the files that a model needs from the Hugging Face hub."""

from contextlib import suppress
from pathlib import Path

from huggingface_hub import errors, file_exists, list_repo_files, snapshot_download

from impasto.catalog.hub_access import current_access
from impasto.errors import CheckpointError, one_line


def has_file(repo: str, commit: str, name: str) -> bool:
    """Whether the repository has the file. False if the hub cannot tell."""
    with suppress(Exception):
        return file_exists(repo, name, revision=commit, token=current_access().token)
    return False


def list_files(repo: str, commit: str) -> frozenset[str]:
    """The paths of a repository's files; none if the hub cannot tell."""
    with suppress(Exception):
        return frozenset(list_repo_files(repo, revision=commit, token=current_access().token))
    return frozenset()


def download(repo: str, revision: str | None, patterns: list[str]) -> Path:
    """The snapshot's folder, whose name is its commit. Without a connection, what the cache holds serves."""
    access = current_access()
    try:
        return Path(
            snapshot_download(
                repo, revision=revision, allow_patterns=patterns, token=access.token, cache_dir=access.cache_dir
            )
        )
    except errors.GatedRepoError:
        problem = f"is gated: accept its terms at huggingface.co/{repo}, then run `hf auth login` or set HF_TOKEN"
    except errors.RevisionNotFoundError:
        problem = f"has no revision {revision!r}"
    except errors.RepositoryNotFoundError:
        problem = "is not a folder here, nor a model on the hub (a private one needs HF_TOKEN)"
    except errors.HFValidationError:
        problem = "is not a folder here, nor a hub id"
    except Exception as error:  # the network and the disk fail in many classes, which change with the hub's client
        problem = f"is not a folder here, and could not be downloaded ({one_line(error.__cause__ or error)})"
    raise CheckpointError(f"the model {repo!r} {problem}")
