"""The chaos run's requests, and the client that sends one and judges what comes back."""

import asyncio
import base64
import http.client
import io
import json
import random
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tests.support.requests import as_file, sample_picture
from tests.support.server import Server
from tests.support.stock import decode_picture

POISON = "poison"  # the workers make NaN of a prompt with this word, so its one right answer is an error
ANSWER_SECONDS = 180  # after which a request counts as lost


@dataclass
class Variant:
    path: str
    body: dict[str, Any]
    pictures: list[np.ndarray] = field(default_factory=list)  # from the undisturbed run


@dataclass(frozen=True)
class Call:
    variant: Variant
    leaves_after: float | None = None  # seconds, for a client that disconnects
    share_sent: float = 1.0  # of the request, before it does


def draw_variant(index: int, dice: random.Random) -> Variant:
    prompt = f"picture {index} " + "of a cat " * dice.randrange(4)
    size = f"{dice.choice([32, 48, 64])}x{dice.choice([32, 48])}"
    settings = dict(size=size, seed=index, num_inference_steps=dice.randint(2, 4), max_sequence_length=32)
    settings |= dict(guidance_scale=dice.choice([1.0, 3.0]), n=dice.choice([1, 1, 1, 2]))
    match index % 4:
        case 0:
            return Variant("/v1/chat/completions", dict(settings, messages=[dict(role="user", content=prompt)]))
        case 1:
            image = base64.b64encode(as_file(sample_picture(index, (64, 64)))).decode()
            return Variant("/v1/images/edits", dict(settings, prompt=prompt, image=image))
    return Variant("/v1/images/generations", dict(settings, prompt=prompt))


def draw_call(variants: list[Variant], dice: random.Random) -> Call:
    variant, chance = dice.choice(variants), dice.random()
    if chance < 0.02:
        return Call(variant, leaves_after=dice.uniform(0, 0.3), share_sent=dice.random())
    if chance < 0.10:
        return Call(variant, leaves_after=dice.uniform(0, 0.3))
    if chance < 0.11:
        return Call(Variant("/v1/images/generations", dict(prompt=POISON, size="32x32", num_inference_steps=2)))
    return Call(variant)


def pictures_in(answer: dict[str, Any]) -> list[np.ndarray]:
    if "choices" in answer:
        return [decode_picture(part["image_url"]["url"]) for part in answer["choices"][0]["message"]["content"]]
    return [decode_picture(item["b64_json"]) for item in answer["data"]]


class Clients:
    """Each call has its own connection, which is read to its end, so that a second answer would be seen."""

    def __init__(self, server: Server) -> None:
        self._server = server
        self._answered: set[str] = set()
        self.outcomes: Counter[str] = Counter()
        self.errors: Counter[str] = Counter()

    async def send(self, call: Call) -> None:
        try:
            received = await asyncio.wait_for(self._exchange(call), ANSWER_SECONDS)
        except (TimeoutError, OSError):
            received = b""
        self.outcomes["disconnected" if received is None else self.judge(call.variant, received)] += 1

    def judge(self, variant: Variant, received: bytes) -> str:
        stream = io.BytesIO(received)
        status_line, headers = stream.readline(), http.client.parse_headers(stream)
        content, length = stream.read(), int(headers.get("content-length", 1))
        if len(content) < length:
            return "lost"
        if len(content) > length or headers["x-request-id"] in self._answered:
            return "answered twice"
        status, answer = int(status_line.split()[1]), json.loads(content)
        if status != 200:
            message = answer["error"]["message"]
            if variant.body.get("prompt") == POISON and status == 500 and "not finite" in message:
                return "rightly an error"
            self.errors[f"{status} {message}"] += 1
            return "failed"
        self._answered.add(headers["x-request-id"])
        pictures = pictures_in(answer)
        same = len(pictures) == len(variant.pictures) and all(map(_same, pictures, variant.pictures))
        return "right" if same else "wrong picture"

    async def _exchange(self, call: Call) -> bytes | None:
        content = json.dumps(call.variant.body).encode()
        request = self._server.head(call.variant.path, len(content), Connection="close") + content
        reader, writer = await asyncio.open_connection("127.0.0.1", self._server.port)
        try:
            writer.write(request[: round(len(request) * call.share_sent)])
            with suppress(TimeoutError):
                return await asyncio.wait_for(reader.read(), call.leaves_after)
            return None
        finally:
            writer.close()


def _same(ours: np.ndarray, reference: np.ndarray) -> bool:
    """Another batch may round a pixel the other way."""
    return ours.shape == reference.shape and np.abs(ours.astype(int) - reference).max() <= 1
