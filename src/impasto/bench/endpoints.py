"""One request to each kind of route, sent as vLLM-Omni's benchmark sends it."""

import asyncio
import base64
from argparse import Namespace
from dataclasses import dataclass
from typing import Any

import httpx
import numpy as np

from impasto.bench.workload import Sample
from impasto.errors import ConfigError
from impasto.media.images import encode_image

CHAT = "/v1/chat/completions"
GENERATIONS = "/v1/images/generations"
EDITS = "/v1/images/edits"
VIDEOS = "/v1/videos"
VIDEOS_SYNC = "/v1/videos/sync"
_POLL_SECONDS = 0.1


class FailedError(Exception):
    pass


@dataclass(frozen=True)
class Answer:
    files: list[bytes]
    suffix: str
    metrics: dict[str, Any]  # may hold stage_durations and peak_memory_mb


def choose_route(endpoint: str | None, task: str) -> str:
    if endpoint is None:
        return VIDEOS if task.endswith("v") else CHAT if task == "t2i" else EDITS
    route = {"vllm-omni": CHAT, "openai": GENERATIONS}.get(endpoint, "/" + endpoint.strip("/"))
    if route not in (routes := (CHAT, GENERATIONS, EDITS, VIDEOS, VIDEOS_SYNC)):
        raise ConfigError(f"--endpoint must be one of {', '.join(routes)} (got {endpoint!r})")
    return route


class Endpoint:
    def __init__(self, client: httpx.AsyncClient, route: str, model: str, args: Namespace) -> None:
        self._client = client
        self._route = route
        self._model = model
        self._bot_task = args.bot_task
        self._extra = {"return_stage_metrics": True} if args.return_stage_metrics else {}
        self._withheld = {} if args.send_urgency else {"slo_ms": None, "priority": None}
        noise = np.random.default_rng(0).integers(0, 256, (args.num_input_images, 512, 512, 3), np.uint8)
        self._inputs = [] if args.task.startswith("t2") else [encode_image(pixels) for pixels in noise]

    async def send(self, sample: Sample) -> Answer:
        senders = {CHAT: self._chat, GENERATIONS: self._images, EDITS: self._images}
        return await senders.get(self._route, self._video)(sample.model_copy(update=self._withheld))

    async def _chat(self, sample: Sample) -> Answer:
        urls = [f"data:image/png;base64,{base64.b64encode(file).decode()}" for file in self._inputs]
        parts = [
            {"type": "text", "text": sample.prompt},
            *({"type": "image_url", "image_url": {"url": url}} for url in urls),
        ]
        request = {
            "model": self._model,
            "messages": [{"role": "user", "content": parts if urls else sample.prompt}],
            "extra_body": sample.model_dump(exclude_none=True, exclude={"prompt"}) | self._extra,
        }
        body = (await self._call("POST", CHAT, json=request)).json()
        content = body["choices"][0]["message"]["content"]
        files = [base64.b64decode(part["image_url"]["url"].partition(",")[2]) for part in content]
        return Answer(files, ".png", (body.get("metrics") or {}) | content[0])

    async def _images(self, sample: Sample) -> Answer:
        fields = sample.model_dump(exclude_none=True, exclude={"width", "height"}) | self._extra
        fields |= {"model": self._model, "response_format": "b64_json"}
        if sample.width or sample.height:
            fields["size"] = f"{sample.width or sample.height}x{sample.height or sample.width}"
        if self._route == GENERATIONS:
            response = await self._call("POST", GENERATIONS, json=fields | {"n": 1})
        else:
            files = [("image", ("input.png", file, "image/png")) for file in self._inputs]
            response = await self._call("POST", EDITS, data=fields | {"bot_task": self._bot_task}, files=files)
        body = response.json()
        metrics = (body.get("usage") or {}) | (body.get("metrics") or {})
        return Answer([base64.b64decode(item["b64_json"]) for item in body["data"]], ".png", metrics)

    async def _video(self, sample: Sample) -> Answer:
        files = [("input_reference", ("input.png", file, "image/png")) for file in self._inputs[:1]]
        response = await self._call(
            "POST", self._route, data=sample.model_dump(exclude_none=True) | self._extra, files=files
        )
        if self._route == VIDEOS_SYNC:
            return Answer(
                [response.content], ".mp4", {"peak_memory_mb": float(response.headers.get("X-Peak-Memory-MB", 0))}
            )
        job = response.json()
        address = f"{VIDEOS}/{job['id']}"
        while job["status"] != "completed":
            if job["status"] == "failed":
                raise FailedError(f"the job failed: {job.get('error')}")
            await asyncio.sleep(_POLL_SECONDS)
            job = (await self._call("GET", address)).json()
        content = (await self._call("GET", f"{address}/content")).content
        await self._client.delete(address)
        return Answer([content], ".mp4", job)

    async def _call(self, method: str, route: str, **options: Any) -> httpx.Response:
        response = await self._client.request(method, route, **options)
        if response.status_code != 200:
            raise FailedError(f"HTTP {response.status_code} from {route}: {response.text!r:.300}")
        return response
