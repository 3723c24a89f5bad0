"""From a row's id to the names of its files, which never leave the folder."""

import unicodedata

from impasto.errors import RequestError

_MAX_ID_BYTES = 200  # a name may have 255, with its number and its suffix


def default_id(number: int) -> str:
    """For the row of this number. Its width is fixed, so that a file may grow and rename nothing."""
    return f"{number:05d}"


def checked_id(given: object) -> str:
    """The id, composed as most systems type it. It raises for one that is not a plain name for a file."""
    if type(given) is float and given.is_integer():  # as pandas writes a column that has gaps
        given = int(given)
    if type(given) not in (str, int):
        raise RequestError(f"id must be text or a whole number (got {given!r:.60})")
    name = unicodedata.normalize("NFC", str(given).strip())
    if "/" in name or "\\" in name:
        raise RequestError(f"the id {name!r:.80} has a slash, and must be a file's name with no folder")
    if not name or name.startswith("."):
        raise RequestError(f"the id {name!r:.80} must not be empty or begin with a dot")
    if not name.isprintable():
        raise RequestError(f"the id {name!r:.80} has a control character or an invisible one")
    if (size := len(name.encode())) > _MAX_ID_BYTES:
        raise RequestError(f"the id has {size} bytes, and may have {_MAX_ID_BYTES}")
    return name


def folded(name: str) -> str:
    """The same for all names that are one file on macOS or Windows, to which the folder may be copied."""
    return unicodedata.normalize("NFD", unicodedata.normalize("NFD", name).casefold())


def stems(row_id: str, count: int) -> list[str]:
    """The names of a row's files, less their suffix. Several are numbered as `impasto generate` numbers them."""
    return [row_id] if count == 1 else [f"{row_id}_{index}" for index in range(count)]
