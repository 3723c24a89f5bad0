"""The settings of the HTTP face: what a request may ask for, picture URLs, CORS and TLS. Each is also a flag."""

import json
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, ByteSize, ConfigDict, DirectoryPath, Field, FilePath, model_validator

from impasto.config.ceilings import MAX_FRAMES, MAX_OUTPUTS, MAX_PICTURES, MAX_PROMPT_CHARACTERS, MAX_STEPS


def _listed(words: Iterable[str]) -> list[str]:
    """The items in a flag's words. vLLM takes a JSON list here, and people write commas."""
    lists = (json.loads(word) if word.lstrip().startswith("[") else word.replace(",", " ").split() for word in words)
    return [item for items in lists for item in items]


def _folder(path: object) -> Path | None:
    """An empty path is vLLM's word for none. It must never mean the working folder."""
    if path is not None and not isinstance(path, str | os.PathLike):
        raise ValueError("must be a path")
    return Path(os.path.expanduser(path)).absolute() if path else None  # noqa: PTH111


def _url_prefix(path: object) -> str:
    if not isinstance(path, str) or not re.fullmatch(r"[\w.~/-]*", path, re.ASCII):
        raise ValueError("must be the start of a URL's path, such as /images")
    prefix = f"/{path.strip('/')}".rstrip("/")
    if prefix == "/v1":
        raise ValueError("cannot be /v1, with which the routes themselves begin")
    return prefix


Words = Annotated[tuple[str, ...], BeforeValidator(_listed)]
ChatFormat = Literal["parts", "images", "markdown"]


class HttpOptions(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, validate_default=True)

    max_body_size: ByteSize = Field(default=ByteSize(2**27), gt=0, description="most bytes in a request, such as 1GiB")
    max_steps: int = Field(default=200, ge=1, le=MAX_STEPS, description="most denoising steps")
    max_frames: int = Field(default=MAX_FRAMES, ge=1, le=MAX_FRAMES, description="most frames in a clip")
    max_outputs: int = Field(
        default=10, ge=1, le=MAX_OUTPUTS, description="most pictures or clips in one request (its n)"
    )
    max_prompt_length: int = Field(
        default=MAX_PROMPT_CHARACTERS, ge=1, le=MAX_PROMPT_CHARACTERS, description="most characters in a prompt"
    )
    max_input_images: int = Field(default=MAX_PICTURES, ge=0, le=MAX_PICTURES, description="most input images")
    max_json_depth: int = Field(default=16, ge=5, le=100, description="deepest nesting of lists and objects")
    max_working_bytes: ByteSize = Field(
        default=ByteSize(4 * 2**30), ge=2**26, description="most memory for parsing, decoding and encoding at one time"
    )
    max_output_bytes: ByteSize = Field(
        default=ByteSize(16 * 2**30), gt=0, description="most memory for open requests' outputs and unread answers"
    )

    image_url_ttl: float = Field(default=3600, gt=0, lt=2**30, description="seconds that a picture's URL lasts")
    image_url_memory: ByteSize = Field(
        default=ByteSize(2**30), gt=0, description="most bytes of pictures behind URLs; the oldest go first"
    )
    public_url: str | None = Field(
        default=None,
        pattern=r"^https?://[^\s/?#]+[^\s?#]*$",
        description="where clients reach this server, for picture URLs; by default the request's Host",
    )
    chat_format: ChatFormat = Field(
        default="parts",
        description="where a chat's answer has its pictures: in content parts, in images, or as markdown text",
    )
    allowed_local_media_path: Annotated[DirectoryPath | None, BeforeValidator(_folder)] = Field(
        default=None, description="the folder into which an input's file: URL may point; by default none"
    )

    root_path: Annotated[str, BeforeValidator(_url_prefix)] = Field(
        default="", description="the path under which a proxy offers this server, such as /images"
    )
    middleware: Words = Field(
        default=(),
        description="code to run around each request: ASGI classes or async functions, as package.module.name",
    )
    disable_fastapi_docs: bool = Field(default=False, description="serve neither /docs nor /openapi.json")

    allowed_origins: Words = Field(default=(), description="sites whose pages may call the server (CORS), or *")
    allowed_methods: Words = Field(default=("*",), description="HTTP methods that those pages may use")
    allowed_headers: Words = Field(default=("*",), description="headers that those pages may send")
    allow_credentials: bool = Field(default=False, description="let those pages send cookies")

    ssl_certfile: FilePath | None = Field(default=None, description="serve HTTPS with this PEM certificate")
    ssl_keyfile: FilePath | None = Field(default=None, description="its key, unless that is in the same file")
    ssl_ca_certs: FilePath | None = Field(default=None, description="authorities that sign clients' certificates")
    ssl_cert_reqs: int = Field(default=0, ge=0, le=2, description="a client's certificate is 1: optional, 2: required")
    ssl_ciphers: str | None = Field(default=None, description="the ciphers for TLS 1.2, as a list in OpenSSL's format")

    @model_validator(mode="after")
    def _refuse_what_would_not_apply(self) -> "HttpOptions":
        needs = {
            "ssl_keyfile": "ssl_certfile",
            "ssl_ca_certs": "ssl_certfile",
            "ssl_ciphers": "ssl_certfile",
            "ssl_cert_reqs": "ssl_ca_certs",
            "allow_credentials": "allowed_origins",
        }
        for name, needed in needs.items():
            if getattr(self, name) and not getattr(self, needed):
                raise ValueError(f"{name} needs {needed}")
        return self
