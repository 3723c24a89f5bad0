"""Makes rows with a server that is already running, and waits for one that is busy or restarting."""

import asyncio
import base64
import json
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any
from urllib.parse import quote

import httpx

from impasto.batch.maker import PNG_QUALITY, Made, StoppedError
from impasto.batch.rows import Row
from impasto.errors import ConfigError, GenerationError, RequestError, one_line, printable
from impasto.media.pictures import file_bytes
from impasto.request import IGNORED_FIELDS

_PICTURES = "/v1/images/generations"
_CLIPS = "/v1/videos/sync"  # a stored job would outlive a killed batch, and be made twice
_OPEN_PICTURES = 16  # for each replica; fewer than of an engine of one's own, since a server has other clients
_OPEN_CLIPS = 2
_BUSY = 429
_AWAY = (502, 503)
_LONGEST_PAUSE = 60


class RemoteMaker:
    """A client of one served model. `retry_for` is how many seconds a row waits for a server that is away."""

    suffix: str
    concurrency: int

    def __init__(self, url: str, model: str, key: str | None, retry_for: float, say: Callable[[str], None]) -> None:
        self._url = _base_url(url)
        if key and not (key.isascii() and key.isprintable()):
            raise ConfigError("the API key must be printable ASCII")
        self._headers = {"Authorization": f"Bearer {key.strip()}"} if key else {}
        self._model = model
        self._retry_for = retry_for
        self._say = say
        self._has_answered = False
        self._is_away = False
        self._outages = 0

    async def connect(self, concurrency: int | None = None) -> None:
        """Learns what the server serves. It must be called first."""
        async with self.running():
            card = await self._model_card()
            self._root = card.get("root")  # what the server has loaded under that name
            makes_video = await self._makes_video(card)
            self.suffix = ".mp4" if makes_video else ".png"
            self.concurrency = concurrency or await self._replicas() * (_OPEN_CLIPS if makes_video else _OPEN_PICTURES)

    def check(self, row: Row) -> Any:
        if dropped := row.settings.keys() & IGNORED_FIELDS:  # a column of such a name means something to its author
            raise RequestError(f"{min(dropped)!r} is not a supported setting")
        return [self._model, self._root]

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        transport = httpx.AsyncHTTPTransport(
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=None, keepalive_expiry=1),
            socket_options=_keepalive_options(),
        )
        timeout = httpx.Timeout(None, connect=30)
        client = httpx.AsyncClient(base_url=self._url, headers=self._headers, timeout=timeout, transport=transport)
        async with client as self._client:
            yield

    async def make(self, row: Row) -> Made:
        outages = self._outages
        was_away = self._is_away
        if self.suffix == ".png":
            made = await self._pictures(row)
        else:  # the route gives one clip at a time
            clips = [await self._clip(row, row.seed + index) for index in range(row.count or 1)]
            made = Made([file for clip in clips for file in clip.files], clips[0].warning)
        if (was_away or self._outages != outages) and (await self._model_card()).get("root") != self._root:
            raise StoppedError(f"the server has come back with another model as {self._model!r}")
        return made

    async def _pictures(self, row: Row) -> Made:
        response = await self._generate(_PICTURES, row, seed=row.seed, n=row.count, output_compression=PNG_QUALITY)
        try:
            files = [(base64.b64decode(item["b64_json"]), int(item["seed"])) for item in response.json()["data"]]
        except (ValueError, LookupError, TypeError):
            files = []
        if not files or not all(data.startswith(b"\x89PNG") for data, _ in files):
            raise GenerationError(f"the server's answer holds no PNG with its seed: {response.content[:100]!r}")
        return Made(files, _warning_of(response))

    async def _clip(self, row: Row, seed: int) -> Made:
        response = await self._generate(_CLIPS, row, seed=seed)
        if response.content[4:8] != b"ftyp":
            raise GenerationError(f"the server's answer is no MP4: {response.content[:100]!r}")
        return Made([(response.content, seed)], _warning_of(response))

    async def _generate(self, route: str, row: Row, **fields: Any) -> httpx.Response:
        # Inside extra_params, no column can pass for a field that changes the answer's form, such as `stream`.
        fields |= dict(model=self._model, prompt=row.prompt, extra_params=row.settings)
        body = await asyncio.to_thread(_body, fields, row.inputs)
        response = await self._send("POST", route, content=body, headers={"Content-Type": "application/json"})
        if response.status_code == 200:
            return response
        if response.status_code in (404, 405) or _error_of(response).get("param") == "model":
            raise StoppedError(_described(response))
        raise GenerationError(_described(response))

    async def _model_card(self) -> dict[str, Any]:
        response = await self._send("GET", f"/v1/models/{quote(self._model)}")
        if response.status_code != 200:
            raise StoppedError(f"{_described(response)}; MODEL must be a name that the server lists at /v1/models")
        with suppress(ValueError):
            if isinstance(card := response.json(), dict):
                return card
        raise StoppedError(f"the server does not answer as Impasto does: {response.content[:100]!r}")

    async def _makes_video(self, card: dict[str, Any]) -> bool:
        if "output_modalities" in card:
            return card["output_modalities"] == ["video"]
        # An older server does not say. There, only a model that makes video asks for the missing prompt.
        refusal = _error_of(await self._send("POST", _CLIPS, json={"model": self._model}))
        return refusal.get("param") == "prompt"

    async def _replicas(self) -> int:
        """Of the model, where the server says whose they are; or else all."""
        # A proxy may keep this route to itself.
        with suppress(httpx.HTTPError, ValueError, LookupError, TypeError, AttributeError):
            replicas = (await self._client.get("/health/ready")).json()["replicas"]
            own = [each for each in replicas if each.get("model") == self._model]
            return max(1, len(own or replicas))
        return 1

    async def _send(self, method: str, route: str, **options: Any) -> httpx.Response:
        """The first answer that is neither "busy" nor "away". A busy server is waited for without end."""
        waited = 0.0
        backoff = 0.125
        while True:
            backoff = min(2 * backoff, 5)
            try:
                response = await self._client.request(method, route, **options)
            except httpx.RequestError as error:
                if not self._has_answered:  # more likely a wrong address than a restart
                    raise StoppedError(f"cannot reach {self._url.netloc.decode()}: {one_line(error)}") from None
                trouble, pause = one_line(error), backoff
            else:
                self._has_answered = True
                if response.status_code in (401, 403):
                    raise StoppedError(f"{_described(response)}; pass --api-key, or set IMPASTO_API_KEY")
                if response.status_code not in (_BUSY, *_AWAY):
                    self._is_away = False
                    return response
                trouble, pause = _described(response), _retry_after(response) or backoff
                if response.status_code == _BUSY:
                    await asyncio.sleep(pause)
                    continue
            if waited >= self._retry_for:
                raise StoppedError(f"the server is still away after {self._retry_for:g} s (--retry-for): {trouble}")
            self._note_away(trouble)
            await asyncio.sleep(pause)
            waited += pause

    def _note_away(self, trouble: str) -> None:
        if not self._is_away:
            self._say(f"Waiting for the server: {trouble}")
        self._is_away = True
        self._outages += 1


def _base_url(given: str) -> httpx.URL:
    """The server's address, with or without the /v1 that OpenAI's clients are given."""
    with suppress(httpx.InvalidURL):
        url = httpx.URL(given.rstrip("/").removesuffix("/v1"))
        if url.scheme in ("http", "https") and url.host and (url.port or 0) < 2**16:
            return url
    raise ConfigError("--server must be a URL, such as http://127.0.0.1:8000")


def _keepalive_options() -> list[tuple[int, int, int]]:
    """An answer may take hours, so only TCP's own probes can tell that the server's machine is gone."""
    options = [(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)]
    if hasattr(socket, "TCP_KEEPIDLE"):  # macOS lacks it, and begins to probe after two hours
        options.append((socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 60))
    return options


def _body(fields: dict[str, Any], inputs: dict[str, list[str]]) -> bytes:
    files = {kind: [base64.b64encode(file_bytes(path)).decode() for path in paths] for kind, paths in inputs.items()}
    return json.dumps(fields | files).encode()


def _retry_after(response: httpx.Response) -> int | None:
    seconds = response.headers.get("Retry-After", "")
    return min(int(seconds), _LONGEST_PAUSE) if seconds.isdecimal() else None


def _error_of(response: httpx.Response) -> dict[str, Any]:
    with suppress(ValueError, LookupError, TypeError):
        return dict(response.json()["error"])
    return {}


def _described(response: httpx.Response) -> str:
    message = _error_of(response).get("message") or response.text[:200]
    return printable(f"{message} (HTTP {response.status_code})")


def _warning_of(response: httpx.Response) -> str:
    set_aside = response.headers.get("X-Settings-Set-Aside")
    return "; ".join(filter(None, (response.headers.get("X-Warning"), set_aside and f"{set_aside} is set aside")))
