"""`POST /v1/images/generations` and `/v1/images/edits`"""

import asyncio
import base64
import io
import time
import zipfile
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Response
from fastapi import Request as HttpRequest
from fastapi.responses import JSONResponse
from pydantic import Field, ValidationError

from impasto.errors import RequestError, describe_invalid
from impasto.media.images import ImageFormat, encode_image
from impasto.request import Result
from impasto.server.forms import read_fields
from impasto.server.service import Sampling, Served, Service, build_request, metrics
from impasto.server.uploads import Uploads, take_uploads

router = APIRouter()


class ImageGeneration(Sampling):
    prompt: str
    model: str | None = None
    response_format: Literal["b64_json", "file"] | None = None
    output_format: Literal["png", "jpeg", "jpg", "webp"] | None = None
    output_compression: Annotated[int, Field(ge=0, le=100)] | None = None
    background: Literal["auto", "opaque", "transparent"] | None = None
    stream: bool | None = None
    style: Any = None
    moderation: Any = None

    @property
    def kind(self) -> ImageFormat:
        return "jpeg" if self.output_format == "jpg" else self.output_format or "png"


@router.post("/v1/images/generations")
async def generate_images(body: ImageGeneration, http: HttpRequest, service: Served) -> Response:
    service.check_kind(video=False)
    return await _answer(body, await take_uploads(body.model_extra or {}, service.allowed_hosts), http, service)


@router.post("/v1/images/edits")
async def edit_images(http: HttpRequest, service: Served) -> Response:
    """A form, or JSON, with the fields of a generation and one or more pictures."""
    service.check_kind(video=False)
    fields = await read_fields(http)
    uploads = await take_uploads(fields, service.allowed_hosts)
    if not uploads.pictures:
        raise RequestError("image is required: a file, several as image[], or a data URL")
    try:
        body = ImageGeneration.model_validate(fields)
    except ValidationError as error:
        raise RequestError(describe_invalid(error.errors())) from None
    return await _answer(body, uploads, http, service)


async def _answer(body: ImageGeneration, uploads: Uploads, http: HttpRequest, service: Service) -> Response:
    service.check_name(body.model)
    if body.stream:
        raise RequestError("stream is not supported")
    if body.background == "transparent" and not (service.engine.intake.defaults.transparent and body.kind != "jpeg"):
        raise RequestError("background=transparent needs a model that makes layers, and png or webp")
    own_fields = ImageGeneration.model_fields.keys() - Sampling.model_fields.keys()
    request = build_request(body.prompt, body.model_dump(exclude=own_fields))
    request_id, result = await service.run(request, uploads, http)
    response = await asyncio.to_thread(_render, body, result)
    response.headers["X-Request-Id"] = request_id
    return response


def _render(body: ImageGeneration, result: Result) -> Response:
    kind, quality = body.kind, 100 if body.output_compression is None else body.output_compression
    stills = [(pixels, output) for output in result.outputs for pixels in output.stills]
    files = [encode_image(pixels, kind, quality, flatten=body.background == "opaque") for pixels, _ in stills]
    if body.response_format == "file":
        response = _attachment(files, kind)
        response.headers["X-Seed"] = str(result.outputs[0].seed)
        return response
    height, width = stills[0][0].shape[:2]
    data = [
        {
            "b64_json": base64.b64encode(file).decode(),
            "url": None,
            "revised_prompt": output.revised_prompt,
            "seed": output.seed,
        }
        for file, (_, output) in zip(files, stills, strict=True)
    ]
    return JSONResponse(
        {
            "created": int(time.time()),
            "data": data,
            "output_format": kind,
            "size": f"{width}x{height}",
            "cot_output": None,
            "metrics": metrics(result),
        }
    )


def _attachment(files: list[bytes], kind: ImageFormat) -> Response:
    content, name, media_type = files[0], f"image.{kind}", f"image/{kind}"
    if len(files) > 1:
        with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
            for index, file in enumerate(files):
                archive.writestr(f"image_{index}.{kind}", file)
        content, name, media_type = buffer.getvalue(), "images.zip", "application/zip"
    return Response(content, media_type=media_type, headers={"Content-Disposition": f'attachment; filename="{name}"'})
