"""The OpenAPI document of this server: its model's settings and defaults, under its operator's limits.

With several models, those are of the first that makes pictures, and of the first that makes video.
"""

from typing import Any

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic import BaseModel

from impasto.catalog.canvas import accepted_pictures
from impasto.catalog.lora_choices import lora_schema
from impasto.server.directory import Directory
from impasto.server.guards.keys import is_open
from impasto.server.guards.limits import LIMIT_OF
from impasto.server.routes import answer_schemas
from impasto.server.routes.admin import Resizing
from impasto.server.routes.admin_models import BODIES
from impasto.server.routes.answer_schemas import Schema
from impasto.server.routes.chat import ChatCompletion, TextFormat
from impasto.server.routes.conversation import Message
from impasto.server.routes.image_fields import ImageFields
from impasto.server.routes.profile import ProfiledStages
from impasto.server.routes.sleep import Rest, Stages
from impasto.server.sampling import Sampling
from impasto.server.service import Service

_JSON = "application/json"
_FORM = "multipart/form-data"
_QUERY = "application/x-www-form-urlencoded"
_PICTURE_PATHS = ("/v1/images", "/v1/chat")
_VIDEO_PATHS = ("/v1/videos",)
_PROFILE_PATHS = ("/start_profile", "/stop_profile")
_EXAMPLE = "a red circle on a white background"
_INLINE = {"type": "string", "description": "A data URL, base64, or a URL on an allowed host"}
_FILE = {"type": "string", "format": "binary"}
_CALL_TYPES = {"bool": "boolean", "int": "integer", "float": "number", "str": "string"}


def describe_api(app: FastAPI, models: Directory, keyed: bool) -> Schema:
    about = (
        f"A body has at most {models.options.max_body_size:d} bytes. A setting that the model lacks is refused by"
        " name. vLLM-Omni's names for settings, and OpenAI's fields that have no meaning here, are accepted too."
        " Every answer has the header X-Request-Id, with the request's own value if it has one."
    )
    document = get_openapi(title=app.title, version=app.version, description=about, routes=app.routes)
    bodies = {path: {_JSON: {"schema": schema}} for path, schema in BODIES.items()}
    for is_video, paths in ((False, _PICTURE_PATHS), (True, _VIDEO_PATHS)):
        if service := next((each for each in models.services if each.engine.makes_video == is_video), None):
            bodies |= {path: body for path, body in _bodies(service).items() if path.startswith(paths)}
        else:
            document["paths"] = {path: each for path, each in document["paths"].items() if not path.startswith(paths)}
    bodies["/admin/replicas"] = {_JSON: {"schema": Resizing.model_json_schema()}}
    kinds = Message, TextFormat, Rest, Stages
    parts = {kind.__name__: kind.model_json_schema() for kind in kinds}
    document["components"] = {"schemas": parts, "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}}
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            operation["responses"] = answer_schemas.responses(method, path, operation["responses"])
            if method == "post" and path in bodies:
                operation["requestBody"] = {"required": True, "content": bodies[path]}
            if path in _PROFILE_PATHS:
                operation["requestBody"] = {"content": {_JSON: {"schema": ProfiledStages.model_json_schema()}}}
            if keyed and not is_open(path):
                operation["security"] = [{"key": []}]
    return document


def _bodies(service: Service) -> dict[str, Schema]:
    settings = _settings(service)
    image = _properties(ImageFields, but=Sampling) | settings
    chat = {name: each for name, each in settings.items() if name != "prompt"}
    chat |= _properties(ChatCompletion) | {"extra_body": {"type": ["object", "null"], "properties": dict(chat)}}
    video = settings | {"model": {"type": ["string", "null"]}, "n": settings["n"] | {"maximum": 1}}
    prompt = {"prompt": _EXAMPLE}
    messages = {"messages": [{"role": "user", "content": _EXAMPLE}]}
    clip = {
        _JSON: _body(video | _pictures(service, "input_reference", _INLINE), prompt),
        _FORM: _body(video | _pictures(service, "input_reference", _FILE), prompt, form=True),
        _QUERY: _body(video, prompt, form=True),
    }
    return {
        "/v1/images/generations": {_JSON: _body(image | _control(service, _INLINE), prompt)},
        "/v1/images/edits": {
            _FORM: _body(image | _pictures(service, "image", _FILE), prompt, "image", form=True),
            _JSON: _body(image | _pictures(service, "image", _INLINE), prompt, "image"),
        },
        "/v1/chat/completions": {_JSON: _body(chat, messages)},
        "/v1/videos": clip,
        "/v1/videos/sync": clip,
    }


def _body(properties: Schema, example: dict[str, Any], *also_required: str, form: bool = False) -> Schema:
    if form:  # Swagger UI sends what it shows, and makes up a value for a field with no example
        properties = {name: _in_form(each, example.get(name, "")) for name, each in properties.items()}
    schema = {"type": "object", "properties": properties, "required": [*example, *also_required]}
    return {"schema": schema} | ({} if form else {"example": example})


def _in_form(schema: Schema, example: str) -> Schema:
    if schema.get("items") == _FILE:
        return schema | {"example": []}
    if any(kind in schema.get("type", "") for kind in ("array", "object")):
        schema = {"type": "string", "contentMediaType": _JSON, "contentSchema": schema, "description": "As JSON"}
    return schema | {"example": example}


def _pictures(service: Service, name: str, one: Schema) -> Schema:
    model = service.engine.model
    kind = model.family.settings
    most = min(accepted_pictures(kind, model.checkpoint)[-1], service.options.max_input_images)
    fields = {name: one if most == 1 else {"type": "array", "items": one, "maxItems": most}}
    if kind.takes_mask:
        fields["mask"] = one
    if kind.takes_video(model.checkpoint):
        fields["video_reference"] = one
    if kind.video_is_control:
        fields["mask_video"] = one
    if videos := kind.video_counts[-1]:
        fields["video_reference"] = {"type": "array", "items": one, "maxItems": videos}
    fields |= _control(service, one)
    if voices := kind.voice_counts[-1]:
        fields["audio"] = {"type": "array", "items": one, "maxItems": voices}
    return fields


def _control(service: Service, one: Schema) -> Schema:
    model = service.engine.model
    return {"control_image": one} if model.has_controlnet or "control_image" in model.checkpoint.call else {}


def _settings(service: Service) -> Schema:
    model = service.engine.model
    options = service.options
    own = _properties(model.family.settings)
    shared = _properties(Sampling)
    for name, argument in model.checkpoint.call.items():  # of a stock pipeline
        if argument["type"] and name not in own:
            own[name] = {"type": _CALL_TYPES.get(argument["type"], "array")}
    fields = {name: shared[name] for name in ("size", "n", "seed", "generator_device")}
    fields |= {name: each | shared.get(name, {}) for name, each in own.items()}
    defaults = service.engine.intake.defaults.model_dump(mode="json", exclude={"prompt"}, exclude_none=True)
    for name, schema in fields.items():
        if name in LIMIT_OF:
            limit = getattr(options, LIMIT_OF[name])
            schema["maximum"] = min(limit, schema.get("maximum", limit))
        if "maxLength" in schema:
            schema["maxLength"] = options.max_prompt_length
        if name in defaults and model.has_family:
            schema["default"] = defaults[name]
    pixels = service.engine.config.max_generated_image_size
    fields["size"]["description"] = f"WIDTHxHEIGHT or auto; at most {pixels} pixels"
    if service.engine.config.lora_dir or service.engine.config.lora_modules:
        fields["lora"] = lora_schema()
    fields["extra_params"] = {"type": ["object", "null"], "description": "Another place for the model's settings"}
    return fields


def _properties(kind: type[BaseModel], but: type[BaseModel] | None = None) -> Schema:
    properties = kind.model_json_schema(ref_template="#/components/schemas/{model}")["properties"]
    return {name: _flat(each) for name, each in properties.items() if not (but and name in but.model_fields)}


def _flat(schema: Schema) -> Schema:
    """A field's schema without its title and default, and with an optional value as one schema.

    Pydantic writes that as a choice of two, which would hide its bounds.
    """
    schema = {key: value for key, value in schema.items() if key not in ("title", "default")}
    match schema.get("anyOf"):
        case [{"type": kind} as value, {"type": "null"}] if "const" not in value:
            del schema["anyOf"]
            choices = {"enum": [*value["enum"], None]} if "enum" in value else {}
            return schema | value | {"type": [kind, "null"]} | choices
    return schema
