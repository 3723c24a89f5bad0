"""A chat's answer, with its pictures where the client looks for them."""

import time
from typing import Any

from fastapi import Response

from impasto.request import Output, Result
from impasto.server.events import EVENT_STREAM
from impasto.server.json_files import Base64, Joined, to_json
from impasto.server.options import ChatFormat
from impasto.server.service import metrics

_DATA_URL = b"data:image/png;base64,"
_DONE = b"\n\ndata: [DONE]\n\n"


def chat_answer(
    request_id: str, model: str, prompt: str, result: Result, files: list[bytes], form: ChatFormat, as_stream: bool
) -> Response:
    """The completion, whole or as server-sent chunks. `files` has a PNG for each picture or layer."""
    message = {"role": "assistant", **_pictures(result, files, form)}
    words = len(prompt.split())
    totals = {
        "usage": {"prompt_tokens": words, "completion_tokens": 1, "total_tokens": words + 1},
        "metrics": None if form == "parts" else metrics(result),
    }
    head = {
        "id": f"chatcmpl-{request_id}",
        "object": "chat.completion.chunk" if as_stream else "chat.completion",
        "created": int(time.time()),
        "model": model,
    }
    if not as_stream:
        completion = head | _choices("stop", message=message) | totals
        return Response(to_json(completion), media_type="application/json")
    if form == "parts":
        first = head | _choices("stop", delta=message) | totals
        rest = _DONE
    else:  # as OpenAI ends a stream; LiteLLM drops the pictures of a chunk that has a finish_reason
        first = head | _choices(None, delta=message)
        rest = to_json(head | _choices("stop", delta={}) | totals, before=b"\n\ndata: ", after=_DONE)
    return Response(to_json(first, before=b"data: ", after=rest), media_type=EVENT_STREAM)


def _choices(finish_reason: str | None, **message: dict[str, Any]) -> dict[str, Any]:
    return {"choices": [{"index": 0, "finish_reason": finish_reason, "logprobs": None, "stop_reason": None, **message}]}


def _pictures(result: Result, files: list[bytes], form: ChatFormat) -> dict[str, Any]:
    """The fields of the message that hold the pictures."""
    outputs = [output for output in result.outputs for _ in output.stills]
    pictures = list(zip(outputs, files, strict=True))
    if form == "markdown":
        images = [Base64(file, b"![seed %r](" % output.seed + _DATA_URL, suffix=b")") for output, file in pictures]
        return {"content": Joined(images, separator="\n\n")}
    parts = [_part(output, file) for output, file in pictures]
    if form == "images":
        return {"content": "", "images": [part | {"index": index} for index, part in enumerate(parts)]}
    return {"content": [part | metrics(result) for part in parts]}


def _part(output: Output, file: bytes) -> dict[str, Any]:
    revised = {"revised_prompt": output.revised_prompt} if output.revised_prompt else {}
    return {"type": "image_url", "image_url": {"url": Base64(file, _DATA_URL)}, "seed": output.seed, **revised}
