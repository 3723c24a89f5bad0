"""Objects in an S3 bucket. boto3 finds the endpoint, the region and the credentials, as every AWS tool does."""

import mimetypes
import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import IO, Any

from impasto.errors import ConfigError, one_line
from impasto.server.outputs.backend import OutputStoreError

try:
    import boto3  # type: ignore[import-untyped]
    from botocore import exceptions  # type: ignore[import-untyped]
    from botocore.config import Config  # type: ignore[import-untyped]
    from urllib3.exceptions import HTTPError
except ImportError:
    raise ConfigError("an s3:// --output-store needs boto3: pip install 'impasto[s3]'") from None

_URL = re.compile(r"s3://([a-zA-Z0-9][a-zA-Z0-9._-]{1,253}[a-zA-Z0-9])((?:/[^/?#\s]+)*)/?")
_PASSING_CODES = ("RequestTimeout", "SlowDown", "Throttling", "ThrottlingException", "429", "408")


class S3Backend:
    """A `Backend`."""

    def __init__(self, url: str) -> None:
        match = _URL.fullmatch(url)
        if not match or {".", ".."} & set(match[2].split("/")):
            raise ConfigError("--output-store must be s3://BUCKET or s3://BUCKET/PREFIX, with no credentials or query")
        self._bucket = match[1]
        self._prefix = f"{match[2]}/".removeprefix("/")
        config = Config(
            connect_timeout=3,
            read_timeout=10,
            retries={"total_max_attempts": 2, "mode": "standard"},  # the later tries are ours
            max_pool_connections=32,
            request_checksum_calculation="when_required",  # many compatible servers refuse the newer checksums
        )
        try:
            self._client = boto3.Session().client("s3", config=config)
        except (exceptions.BotoCoreError, ValueError) as error:
            raise ConfigError(f"the AWS settings for --output-store are wrong: {one_line(error)}") from None

    def put(self, key: str, content: IO[bytes]) -> None:
        media_type = mimetypes.guess_type(key)[0] or "application/octet-stream"
        with _as_store_error():
            self._client.put_object(**self._at(key), Body=content, ContentType=media_type)

    def size(self, key: str) -> int | None:
        with _as_store_error():
            found = _unless_missing(self._client.head_object, self._at(key))
        return None if found is None else found["ContentLength"]

    @contextmanager
    def reading(self, key: str) -> Iterator[IO[bytes] | None]:
        with _as_store_error():
            if found := _unless_missing(self._client.get_object, self._at(key)):
                with closing(found["Body"]) as stream:
                    yield stream
            else:
                yield None

    def delete(self, key: str) -> None:
        with _as_store_error():
            _unless_missing(self._client.delete_object, self._at(key))

    def keys(self, folder: str) -> Iterator[str]:
        listing = dict(Bucket=self._bucket, Prefix=f"{self._prefix}{folder}/", PaginationConfig={"PageSize": 200})
        with _as_store_error():
            for page in self._client.get_paginator("list_objects_v2").paginate(**listing):
                yield from (each["Key"].removeprefix(self._prefix) for each in page.get("Contents", ()))

    def _at(self, key: str) -> dict[str, str]:
        return dict(Bucket=self._bucket, Key=self._prefix + key)


def _unless_missing(call: Any, arguments: dict[str, str]) -> dict[str, Any] | None:
    try:
        return call(**arguments)
    except exceptions.ClientError as error:
        if error.response.get("Error", {}).get("Code") in ("NoSuchKey", "404"):  # a HEAD has no body to say more
            return None
        raise


@contextmanager
def _as_store_error() -> Iterator[None]:
    """Reports an error by its kind alone, since boto3's messages quote the object's URL."""
    try:
        yield
    except exceptions.ClientError as error:
        code = error.response.get("Error", {}).get("Code")
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 500)
        is_refusal = status < 500 and code not in _PASSING_CODES
        reason = f"it answered {status} ({code})"
        if code == "NoSuchBucket":
            reason = "the bucket does not exist"
        elif status in (401, 403):
            reason = f"it refuses the credentials ({code})"
        raise OutputStoreError(reason, is_refusal) from None
    except exceptions.NoCredentialsError:
        raise OutputStoreError("there are no credentials, such as AWS_ACCESS_KEY_ID", is_refusal=True) from None
    except exceptions.SSLError:
        raise OutputStoreError("the TLS connection failed; a private authority goes in AWS_CA_BUNDLE") from None
    except (exceptions.BotoCoreError, HTTPError) as error:
        raise OutputStoreError(f"it does not answer ({type(error).__name__})") from None
