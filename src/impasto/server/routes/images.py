"""`POST /v1/images/generations` and `/v1/images/edits`, and the pictures behind the URLs that they give."""

import io
import time
import zipfile
from dataclasses import replace
from functools import partial
from typing import Any

from fastapi import APIRouter, HTTPException, Response
from fastapi import Request as HttpRequest

from impasto.errors import RequestError
from impasto.media.images import ImageFormat
from impasto.request import Result
from impasto.server.bodies.forms import read_fields, read_json, validated
from impasto.server.bodies.uploads import Uploads
from impasto.server.directory import Models
from impasto.server.downloads import Download
from impasto.server.json_files import Base64, to_json
from impasto.server.picture_urls import PICTURES_PATH
from impasto.server.routes.image_events import ImageEvents
from impasto.server.routes.image_fields import ImageFields, size_of
from impasto.server.routes.image_usage import Usage
from impasto.server.sampling import build_request
from impasto.server.service import Service, metrics

router = APIRouter()


@router.post("/v1/images/generations")
async def generate_images(http: HttpRequest, models: Models) -> Response:
    """Pictures from a prompt."""
    models.check_kind(video=False)
    fields = await read_json(http, models.options)
    service = models.choose(fields.get("model"), video=False)
    return await _answer("image_generation", fields, await service.take_uploads(fields), http, service)


@router.post("/v1/images/edits")
async def edit_images(http: HttpRequest, models: Models) -> Response:
    """A form, or JSON, with the fields of a generation and one or more pictures."""
    models.check_kind(video=False)
    fields = await read_fields(http, models.options)
    service = models.choose(fields.get("model"), video=False)
    uploads = await service.take_uploads(fields)
    if not uploads.pictures:
        raise RequestError("image is required: a file, several as image[], or a data URL", param="image")
    return await _answer("image_edit", fields, uploads, http, service)


@router.head(PICTURES_PATH + "{name}", include_in_schema=False)
@router.get(PICTURES_PATH + "{name}")
async def download_image(name: str, models: Models) -> Response:
    """A picture that was asked for with `response_format=url`. It needs no key."""
    if (file := await models.publisher.get(name, models.admission.outputs)) is None:
        raise HTTPException(404, "there is no such picture; its URL may have expired")
    return Download(file, f"image/{name.rpartition('.')[2]}", models.admission.outputs)


async def _answer(
    topic: str, fields: dict[str, Any], uploads: Uploads, http: HttpRequest, service: Service
) -> Response:
    body = validated(ImageFields, fields)
    body.check_stream()
    service.check_name(body.model)
    can_be_transparent = service.engine.intake.defaults.transparent and body.kind != "jpeg"
    request = replace(build_request(body.prompt, body.settings), previews=body.partial_images or 0)
    if body.background == "transparent" and not can_be_transparent:
        refusal = RequestError(
            "background=transparent needs a model with transparency, and png or webp", param="background"
        )
        request = service.set_aside_or_raise(request, "background", body.background, refusal)
    if body.response_format == "url":
        service.publisher.check_room()
    accepted = await service.prepare(request, uploads, http, body.kind)
    if body.stream:
        return ImageEvents(topic, body, accepted, http, service).response()
    usage = Usage.of(accepted.prepared.jobs[0].settings, service.engine.model.token_side)
    result, origin = await service.submit(accepted, http)
    files = await service.encode_stills(result.outputs, origin, body.encoding, http)
    if body.response_format == "file":
        response = await service.admission.compute(0, partial(_attachment, files, body.kind))
        response.headers["X-Seed"] = str(result.outputs[0].seed)
        return response
    urls = await service.publisher.publish(files, body.kind, http) if body.response_format == "url" else None
    return await service.admission.compute(0, partial(_listing, files, urls, body.kind, result, usage))


def _listing(files: list[bytes], urls: list[str] | None, kind: ImageFormat, result: Result, usage: Usage) -> Response:
    outputs = [output for output in result.outputs for _ in output.stills]
    data = [
        {
            "b64_json": None if urls else Base64(files[index]),
            "url": urls[index] if urls else None,
            "revised_prompt": output.revised_prompt,
            "seed": output.seed,
        }
        for index, output in enumerate(outputs)
    ]
    listing = {
        "created": int(time.time()),
        "data": data,
        "output_format": kind,
        "size": size_of(outputs[0].stills[0]),
        "usage": usage.with_outputs(pixels for output in result.outputs for pixels in output.stills),
        "cot_output": None,
        "metrics": metrics(result),
    }
    return Response(to_json(listing), media_type="application/json")


def _attachment(files: list[bytes], kind: ImageFormat) -> Response:
    """One picture as its file, or several as a zip."""
    if len(files) == 1:
        return _download(files[0], f"image.{kind}", f"image/{kind}")
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for index, file in enumerate(files):
            archive.writestr(f"image_{index}.{kind}", file)
    return _download(buffer.getvalue(), "images.zip", "application/zip")


def _download(content: bytes, name: str, media_type: str) -> Response:
    return Response(content, media_type=media_type, headers={"Content-Disposition": f'attachment; filename="{name}"'})
