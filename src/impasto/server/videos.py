"""`POST /v1/videos/sync`: a form goes in, and an MP4 comes back."""

import asyncio
import json
import time
from typing import Any
from urllib.parse import quote

from fastapi import APIRouter, Response
from fastapi import Request as HttpRequest

from impasto.errors import RequestError
from impasto.media.videos import encode_video
from impasto.request import merge_settings
from impasto.server.service import Served, build_request

router = APIRouter()

_JSON_FIELDS = ("extra_params", "extra_args", "sigmas")


@router.post("/v1/videos/sync")
async def generate_video(http: HttpRequest, service: Served) -> Response:
    started = time.perf_counter()
    fields = await _read_form(http)
    service.check_name(fields.pop("model", None))
    if "prompt" not in fields:
        raise RequestError("prompt is required, in a form (multipart or URL-encoded)")
    request = build_request(fields.pop("prompt"), fields)
    if (request.count or 1) > 1:
        raise RequestError("num_outputs_per_prompt must be 1 on this route, which returns one file")
    request_id, result = await service.run(request, http, video=True)
    output = result.outputs[0]
    headers = {
        "X-Request-Id": request_id,
        "X-Model": quote(service.names[0]),
        "X-Seed": str(output.seed),
        "X-Inference-Time-S": f"{time.perf_counter() - started:.3f}",
        "X-Stage-Durations": json.dumps(result.stage_durations),
        "X-Peak-Memory-MB": f"{result.peak_memory_mb:.1f}",
    }
    assert output.fps is not None
    return Response(await asyncio.to_thread(encode_video, output.data, output.fps), 200, headers, "video/mp4")


async def _read_form(http: HttpRequest) -> dict[str, Any]:
    async with http.form() as form:
        return merge_settings(*({name: _field(name, value)} for name, value in form.multi_items()))


def _field(name: str, value: Any) -> Any:
    if not isinstance(value, str):
        raise RequestError(f"this model takes text only, and {name!r:.80} is a file")
    try:
        return json.loads(value) if name in _JSON_FIELDS else value
    except (ValueError, RecursionError):
        raise RequestError(f"{name} must be JSON") from None
