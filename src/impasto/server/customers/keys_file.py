"""`--keys-file`: customers' names and keys, in YAML, read again whenever the file changes.

A fault is named by its line alone, since a key may have been put where a name belongs.
"""

import hashlib
import logging
import re
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from impasto.config.yaml_file import fault, read_yaml
from impasto.errors import ConfigError, nearest
from impasto.server.customers.customer import Customer

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.25
_NAME = re.compile(r"\w[\w .@+-]{0,63}")
_EXPECTED = dict(
    key="must be printable ASCII, with no space",
    admin="must be true or false",
    max_open_requests="must be a whole number, and not negative",
)
_TEMPLATE = re.compile(r"\$\{.*|\$[A-Z_]+|\{\{.*|<.*>")
# In place of the YAML reader's messages that would quote a key, or mislead here.
_SYNTAX_HINTS = {
    r"(found undefined alias|could not determine a constructor|found undefined tag).*": "put quotes round the key",
    r"(?<=\d: )['\"].* is given twice": "a name or a field is given twice",
    r"a comma ends a value.*": "what stands in { } is no list of fields; fill in a template, or put quotes round a key",
}


class _Entry(BaseModel):
    model_config = ConfigDict(extra="forbid")

    key: str = Field(pattern=r"^[!-~]+$")
    admin: bool = False
    max_open_requests: int | None = Field(default=None, ge=0)


def digest_of(key: bytes) -> bytes:
    """What keys are compared by, so that the time of a comparison tells nothing of one."""
    return hashlib.sha256(key).digest()


def read_keys(path: Path, api_keys: Collection[str] = ()) -> dict[bytes, Customer]:
    """The file's customers, by the digests of their keys. None may have one of the `api_keys`."""
    try:
        written = read_yaml(path)
    except ConfigError as error:
        message = str(error)
        for pattern, hint in _SYNTAX_HINTS.items():
            message = re.sub(pattern, hint, message)
        raise ConfigError(message) from None
    if not written:  # as a failed export leaves it
        raise ConfigError(f"the --keys-file {str(path)!r} names no customer")
    customers: dict[bytes, Customer] = {}
    for name, fields in written.items():
        entry = _read_entry(name, fields)
        digest = digest_of(entry.key.encode())
        if digest in customers:
            raise fault(name, "this customer has the same key as an earlier one")
        if entry.key in api_keys:
            raise fault(name, "this key is also an --api-key, or in IMPASTO_API_KEY, and so would open everything")
        customers[digest] = Customer(str(name), entry.admin, entry.max_open_requests)
    return customers


def _read_entry(name: str, fields: Any) -> _Entry:
    if not isinstance(fields, dict):
        raise fault(name, "each name needs a line such as `key: sk-...` under it, indented")
    if not _NAME.fullmatch(name):
        raise fault(name, "a name has up to 64 letters, digits, spaces and . @ + - _")
    given: dict[str, Any] = {}
    for written, value in fields.items():
        field = str(written).replace("-", "_")
        if field not in _EXPECTED:
            hint = nearest(field, _EXPECTED)
            raise fault(written, f"this is an unknown field{hint}; the fields are {', '.join(_EXPECTED)}")
        if field in given:
            raise fault(written, f"{field} is given twice, in two spellings")
        if value is None:  # often a secret that a template failed to fill in
            raise fault(written, f"{field} has no value")
        given[field] = value
    if "key" not in given:
        raise fault(name, "this customer has no key")
    if isinstance(given["key"], str) and _TEMPLATE.fullmatch(given["key"]):
        raise fault(given["key"], "the key is a template that has not been filled in; this file takes no variables")
    try:
        return _Entry(**given)
    except ValidationError as error:
        field = str(error.errors()[0]["loc"][0])
        raise fault(given[field], f"{field} {_EXPECTED[field]}") from None


class KeysFile:
    """The customers of the file's latest good contents. A change that cannot be read changes nothing."""

    def __init__(self, path: Path, api_keys: Collection[str] = ()) -> None:
        self._path = path.expanduser()
        self._api_keys = api_keys
        self._seen = self._applied = self._stamp()
        self.customers = read_keys(self._path, api_keys)
        self.is_current = True

    @contextmanager
    def watching(self) -> Iterator["KeysFile"]:
        """Follows the file from a thread of its own, so that a slow disk holds up no request."""
        stop = threading.Event()

        def watch() -> None:
            while not stop.wait(_POLL_SECONDS):
                self.refresh()

        threading.Thread(target=watch, name="impasto-keys", daemon=True).start()
        try:
            yield self
        finally:
            stop.set()

    def refresh(self) -> None:
        """Applies a change once it has stood since the last call: half a written file could hold half a key."""
        stamp = self._stamp()
        is_settled = stamp == self._seen
        self._seen = stamp
        if not is_settled or stamp == self._applied:
            return
        self._applied = stamp
        try:
            self.customers = read_keys(self._path, self._api_keys)
        except ConfigError as error:
            self.is_current = False
            logger.error("The keys stay as they were, since the --keys-file cannot be used: %s", error)
        else:
            self.is_current = True
            logger.info("The --keys-file has changed, and has %d customers", len(self.customers))

    def _stamp(self) -> tuple[int, ...] | None:
        """What changes with the file, also when a link to it is moved, as Kubernetes does."""
        try:
            status = self._path.stat()
        except OSError:
            return None
        return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
