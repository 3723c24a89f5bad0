"""`POST /v1/chat/completions`: the user's messages are the prompt, and the answer holds data URLs."""

import time
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Response
from fastapi import Request as HttpRequest
from pydantic import BaseModel, ConfigDict, Field

from impasto.config.ceilings import MAX_PROMPT_CHARACTERS
from impasto.errors import RequestError
from impasto.media.images import encode_image
from impasto.request import Result, merge_settings
from impasto.server.bodies.forms import abridged, read_json, validated
from impasto.server.bodies.uploads import UPLOAD_FIELDS
from impasto.server.events import EVENT_STREAM
from impasto.server.json_files import Base64, to_json
from impasto.server.service import Served, blaming, build_request, metrics

router = APIRouter()

# Chat clients send these whatever the model, and they have no meaning unless it writes text before it draws.
_TEXT_FIELDS = {
    *("temperature", "top_p", "top_k", "max_tokens", "max_completion_tokens", "stop", "logprobs", "top_logprobs"),
    *("presence_penalty", "frequency_penalty", "modalities", "metadata", "store", "stream_options"),
    *("service_tier", "reasoning_effort", "parallel_tool_calls", "prompt_cache_key", "repetition_penalty"),
}


class Message(BaseModel):
    role: str
    content: str | Annotated[list[str | dict[str, Any]], Field(fail_fast=True)] | None = None


class TextFormat(BaseModel):
    """What chat clients send when they ask for nothing special."""

    type: Literal["text"]


class ChatCompletion(BaseModel):
    """The body of a chat request.

    Settings stand at the top level, where the SDK's `extra_body=` puts them, or inside a literal `extra_body`.
    """

    model_config = ConfigDict(extra="allow")

    messages: list[Message] = Field(fail_fast=True)  # an error for each of a great many would fill the memory
    model: str | None = None  # not checked, as in vLLM-Omni, whose benchmark sends "default"
    stream: bool | None = Field(default=None, description="The finished answer as one server-sent chunk")
    response_format: TextFormat | None = None
    extra_body: dict[str, Any] | None = None


@router.post("/v1/chat/completions")
async def complete_chat(http: HttpRequest, service: Served) -> Response:
    """Pictures from the user's messages, as data URLs."""
    service.check_kind(video=False)
    body = validated(ChatCompletion, await read_json(http, service.options))
    prompt, pictures = _contents(body.messages)
    fields = _merged(body.model_extra or {}, body.extra_body or {}, {"image": pictures or None})
    with blaming("messages") if pictures else nullcontext():
        uploads = await service.take_uploads(fields)
    if pictures:
        uploads = replace(uploads, params=uploads.params | {("image", n): "messages" for n in range(len(pictures))})
    kind = service.engine.model.family.settings
    if "system_prompt" in kind.model_fields:
        system = _joined("system_prompt", _parts(body.messages, ("system", "developer")))
        fields = merge_settings(fields, {"system_prompt": system or None})
    ignored = _TEXT_FIELDS.difference(kind.model_fields, kind.aliases)
    request = build_request(prompt, {name: value for name, value in fields.items() if name not in ignored})
    request = replace(request, sent_as={**request.sent_as, "prompt": "messages"})
    request_id, result = await service.run(request, uploads, http)
    files = await service.encode_stills(result.outputs, "png", encode_image, http)
    render = partial(_render, request_id, service.names[0], prompt, result, files, bool(body.stream))
    return await service.admission.compute(0, render)


def _merged(*sources: dict[str, Any]) -> dict[str, Any]:
    """`merge_settings`, which must not quote a file that is given twice."""
    for name in UPLOAD_FIELDS:
        values = [source[name] for source in sources if source.get(name) is not None]
        if any(value != values[0] for value in values):
            raise RequestError(f"{name!r} is given twice", param=name)
    return merge_settings(*({name: value for name, value in source.items() if name != "user"} for source in sources))


def _contents(messages: list[Message]) -> tuple[str, list[Any]]:
    """The prompt, and the pictures."""
    if all(message.role != "user" for message in messages):
        raise RequestError("messages must hold at least one message with the role 'user'", param="messages")
    parts = _parts(messages, ("user",))
    pictures = [picture for part in parts if (picture := _picture(part))]
    return _joined("prompt", [part for part in parts if not _picture(part)]), pictures


def _joined(name: str, parts: list[Any]) -> str:
    """The parts' texts as one prompt. They are measured first, since they may fill a whole body."""
    texts = [_text(part) for part in parts]
    if (length := sum(map(len, texts))) > MAX_PROMPT_CHARACTERS:
        problem = f"must have at most {MAX_PROMPT_CHARACTERS} characters (got {length}; --max-prompt-length)"
        raise RequestError(f"{name}: {problem}", param="messages")
    return " ".join(texts)


def _parts(messages: list[Message], roles: tuple[str, ...]) -> list[Any]:
    contents = [message.content or "" for message in messages if message.role in roles]
    return [part for content in contents for part in ([content] if isinstance(content, str) else content)]


def _picture(part: str | dict[str, Any]) -> Any:
    """The picture in a part of a message, if it has one."""
    if isinstance(part, str):
        return None
    return part.get("image_url") or part.get("image")


def _text(part: str | dict[str, Any]) -> str:
    text = part if isinstance(part, str) else part.get("text")
    if not isinstance(text, str):
        assert isinstance(part, dict)
        held = abridged(part.get("type", list(part)))
        raise RequestError(f"a message may hold text and images, and one holds {held!r:.60}", param="messages")
    return text


def _render(request_id: str, model: str, prompt: str, result: Result, files: list[bytes], as_stream: bool) -> Response:
    outputs = [output for output in result.outputs for _ in output.stills]
    content = [
        {
            "type": "image_url",
            "image_url": {"url": Base64(file, prefix=b"data:image/png;base64,")},
            "seed": output.seed,
            **({"revised_prompt": output.revised_prompt} if output.revised_prompt else {}),
            **metrics(result),
        }
        for output, file in zip(outputs, files, strict=True)
    ]
    message = {"role": "assistant", "content": content}
    choice = {"index": 0, "finish_reason": "stop", "logprobs": None, "stop_reason": None}
    words = len(prompt.split())
    completion = {
        "id": f"chatcmpl-{request_id}",
        "object": "chat.completion.chunk" if as_stream else "chat.completion",
        "created": int(time.time()),
        "model": model,
        "choices": [choice | {"delta" if as_stream else "message": message}],
        "usage": {"prompt_tokens": words, "completion_tokens": 1, "total_tokens": words + 1},
        "metrics": None,
    }
    headers = {"X-Request-Id": request_id}
    if as_stream:
        events = to_json(completion, before=b"data: ", after=b"\n\ndata: [DONE]\n\n")
        return Response(events, headers=headers, media_type=EVENT_STREAM)
    return Response(to_json(completion), headers=headers, media_type="application/json")
