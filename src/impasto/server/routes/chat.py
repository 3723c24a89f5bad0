"""`POST /v1/chat/completions`: the user's last turn is the prompt, and the answer holds data URLs."""

from dataclasses import replace
from functools import partial
from typing import Any, Literal

from fastapi import APIRouter, Response
from fastapi import Request as HttpRequest
from pydantic import BaseModel, ConfigDict, Field

from impasto.errors import RequestError
from impasto.request import merge_settings
from impasto.server.bodies.forms import read_json, validated
from impasto.server.bodies.uploads import UPLOAD_FIELDS, Uploads
from impasto.server.directory import Models
from impasto.server.options import ChatFormat
from impasto.server.routes.chat_answers import chat_answer
from impasto.server.routes.conversation import Conversation, Message
from impasto.server.sampling import blaming, build_request
from impasto.server.service import Encoding, Service

router = APIRouter()

# Chat clients send these whatever the model, and they have no meaning unless it writes text before it draws.
_TEXT_FIELDS = {
    *("temperature", "top_p", "top_k", "max_tokens", "max_completion_tokens", "stop", "logprobs", "top_logprobs"),
    *("presence_penalty", "frequency_penalty", "modalities", "metadata", "store", "stream_options"),
    *("service_tier", "reasoning_effort", "parallel_tool_calls", "prompt_cache_key", "repetition_penalty"),
}


class TextFormat(BaseModel):
    """What chat clients send when they ask for nothing special."""

    type: Literal["text"]


class ChatCompletion(BaseModel):
    """The body of a chat request.

    Settings stand at the top level, where the SDK's `extra_body=` puts them, or inside a literal `extra_body`.
    """

    model_config = ConfigDict(extra="allow")

    messages: list[Message] = Field(fail_fast=True)  # an error for each of a great many would fill the memory
    model: str | None = None  # with one model not checked, as in vLLM-Omni
    stream: bool | None = Field(default=None, description="The finished answer in server-sent events")
    response_format: TextFormat | None = None
    chat_format: ChatFormat | None = Field(default=None, description="Where the answer has its pictures")
    extra_body: dict[str, Any] | None = None


class _Format(BaseModel):
    """`chat_format`, from whichever of its two places."""

    chat_format: ChatFormat | None = None


@router.post("/v1/chat/completions")
async def complete_chat(http: HttpRequest, models: Models) -> Response:
    """Pictures from the user's last turn, as data URLs."""
    models.check_kind(video=False)
    body = validated(ChatCompletion, await read_json(http, models.options))
    service = models.choose(body.model, video=False)
    conversation = Conversation(body.messages)
    prompt = conversation.prompt()
    fields = _merged(body.model_extra or {}, body.extra_body or {}, {"chat_format": body.chat_format})
    form = validated(_Format, {"chat_format": fields.pop("chat_format", None)}).chat_format
    uploads = await _take_uploads(conversation, fields, service)
    kind = service.engine.model.family.settings
    if "system_prompt" in kind.model_fields:
        fields = merge_settings(fields, {"system_prompt": conversation.system_prompt() or None})
    if fields.get("n") == 1 and fields.get("num_outputs_per_prompt"):  # chat clients send that whatever is wanted
        del fields["n"]
    ignored = _TEXT_FIELDS.difference(kind.model_fields, kind.aliases)
    request = build_request(prompt, {name: value for name, value in fields.items() if name not in ignored})
    request = replace(request, sent_as={**request.sent_as, "prompt": "messages"})
    accepted = await service.prepare(request, uploads, http)
    result, origin = await service.submit(accepted, http)
    files = await service.encode_stills(result.outputs, origin, Encoding(), http)
    render = partial(chat_answer, accepted.prepared.id, service.names[0], prompt, result, files)
    return await service.admission.compute(0, partial(render, form or service.options.chat_format, bool(body.stream)))


async def _take_uploads(conversation: Conversation, fields: dict[str, Any], service: Service) -> Uploads:
    """Removes the files from the fields, and adds the pictures that the model is to see. No other is even decoded."""
    if pictures := conversation.pictures():
        fields |= _merged(fields, {"image": pictures})
        with blaming("messages"):
            return _from_messages(await service.take_uploads(fields), len(pictures))
    uploads = await service.take_uploads(fields)
    if uploads.pictures or not _edits(service) or (earlier := conversation.earlier_picture()) is None:
        return uploads
    with blaming("messages"):
        if isinstance(earlier, str):  # it may be a copy, cut from a longer text
            service.admission.reserve(len(earlier))
        shown = await service.take_uploads({"image": [earlier]})
    return _from_messages(replace(uploads, pictures=shown.pictures), 1)


def _from_messages(uploads: Uploads, count: int) -> Uploads:
    """The same, with `messages` to blame for a fault in its first pictures."""
    return replace(uploads, params=uploads.params | {("image", index): "messages" for index in range(count)})


def _edits(service: Service) -> bool:
    """Whether the model reads pictures as references, and the server lets it."""
    model = service.engine.model
    return min(model.family.settings.picture_counts(model.checkpoint)[-1], service.options.max_input_images) > 0


def _merged(*sources: dict[str, Any]) -> dict[str, Any]:
    """`merge_settings`, which must not quote a file that is given twice."""
    for name in UPLOAD_FIELDS:
        values = [source[name] for source in sources if source.get(name) is not None]
        if any(value != values[0] for value in values):
            raise RequestError(f"{name!r} is given twice", param=name)
    return merge_settings(*({name: value for name, value in source.items() if name != "user"} for source in sources))
