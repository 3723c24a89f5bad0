"""What each route answers, for the OpenAPI document."""

from typing import Any

from impasto.server.errors import MODERATION_BLOCKED
from impasto.server.events import EVENT_STREAM

Schema = dict[str, Any]


def _object(**members: str | Schema) -> Schema:
    """An object's schema, with every member required. A member is a schema, or the names of its types."""
    properties = {name: {"type": each.split()} if isinstance(each, str) else each for name, each in members.items()}
    return {"type": "object", "properties": properties, "required": list(members)}


def _list(items: Schema) -> Schema:
    return {"type": "array", "items": items}


def _json(schema: Schema) -> Schema:
    return {"application/json": {"schema": schema}}


def _files(*media_types: str) -> Schema:
    return {each: {} for each in media_types}


_ERROR = _object(error=_object(message="string", type="string", param="string null", code="integer string"))
_STILLS = _files("image/png", "image/jpeg", "image/webp")
_PICTURE = _object(b64_json="string null", url="string null", revised_prompt="string null", seed="integer")
_METRICS = _object(stage_durations="object", peak_memory_mb="number")
_USAGE = _object(
    **dict.fromkeys(("input_tokens", "output_tokens", "total_tokens"), "integer"),
    input_tokens_details=_object(text_tokens="integer", image_tokens="integer"),
)
_IMAGES = _json(
    _object(
        created="integer", data=_list(_PICTURE), output_format="string", size="string", usage=_USAGE, metrics=_METRICS
    )
)
_IMAGES |= _STILLS | _files("application/zip", EVENT_STREAM)
_PART = _object(type="string", image_url=_object(url="string"), seed="integer")
_MESSAGE = _object(role="string", content=_list(_PART) | {"type": ["array", "string"]})
_MESSAGE["properties"]["images"] = _list(_PART)  # only with chat_format=images
_CHOICE = _object(index="integer", finish_reason="string", message=_MESSAGE)
_COMPLETION = _object(id="string", model="string", choices=_list(_CHOICE), usage="object")
_MODEL = _object(
    id="string",
    object="string",
    created="integer",
    owned_by="string",
    root="string",
    output_modalities=_list({"enum": ["image", "video"]}),
)
_LORA = _object(id="string", object="string", source="string", loaded="boolean", pinned="boolean", scale="number null")
_JOB = _object(
    **dict.fromkeys(("id", "object", "model", "prompt", "size", "seconds"), "string"),
    **dict.fromkeys(("progress", "created_at", "seed", "num_frames"), "integer"),
    **dict.fromkeys(("completed_at", "expires_at"), "integer null"),
    status={"enum": ["queued", "in_progress", "completed", "failed"]},
    error="object null",
    fps="number",
)
_SUCCESS = {
    "post /v1/images/generations": _IMAGES,
    "post /v1/images/edits": _IMAGES,
    "get /v1/images/files/{name}": _STILLS,
    "post /v1/chat/completions": _json(_COMPLETION) | _files(EVENT_STREAM),
    "get /v1/models": _json(_object(object="string", data=_list(_MODEL))),
    "get /v1/models/{name}": _json(_MODEL),
    "get /v1/loras": _json(_object(object="string", data=_list(_LORA))),
    "post /v1/videos": _json(_JOB),
    "post /v1/videos/sync": _files("video/mp4"),
    "get /v1/videos": _json(
        _object(data=_list(_JOB), first_id="string null", last_id="string null", has_more="boolean")
    ),
    "get /v1/videos/{video_id}": _json(_JOB),
    "delete /v1/videos/{video_id}": _json(_object(id="string", deleted="boolean", object="string")),
    "get /v1/videos/{video_id}/content": _files("video/mp4", "image/webp"),
}


def responses(method: str, path: str, declared: Schema) -> Schema:
    """An operation's responses, in place of FastAPI's, which have a 422 that is never sent."""
    answers = {status: answer for status, answer in declared.items() if status != "422"}
    if content := _SUCCESS.get(f"{method} {path}"):
        answers["200"] = {"description": "Success", "content": content}
    if path.startswith("/health"):
        return answers | {
            "503": {"description": "Why not", "content": _json(_object(status="string", reason="string"))}
        }
    meaning = f"An error. Its code is the status, or {MODERATION_BLOCKED}; its param is the field at fault, if one is"
    return answers | {"default": {"description": meaning, "content": _json(_ERROR)}}
