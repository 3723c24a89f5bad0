"""`POST /v1/images/generations`"""

import asyncio
import base64
import io
import time
import zipfile
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Response
from fastapi import Request as HttpRequest
from fastapi.responses import JSONResponse
from pydantic import Field

from impasto.media.images import ImageFormat, encode_image
from impasto.request import Result
from impasto.server.service import Sampling, Served, build_request, metrics

router = APIRouter()


class ImageGeneration(Sampling):
    prompt: str
    model: str | None = None
    response_format: Literal["b64_json", "file"] | None = None
    output_format: Literal["png", "jpeg", "jpg", "webp"] | None = None
    output_compression: Annotated[int, Field(ge=0, le=100)] | None = None
    background: Literal["auto", "opaque"] | None = None
    stream: Literal[False] | None = None
    style: Any = None
    moderation: Any = None


@router.post("/v1/images/generations")
async def generate_images(body: ImageGeneration, http: HttpRequest, service: Served) -> Response:
    service.check_name(body.model)
    own_fields = ImageGeneration.model_fields.keys() - Sampling.model_fields.keys()
    request_id, result = await service.run(build_request(body.prompt, body.model_dump(exclude=own_fields)), http)
    response = await asyncio.to_thread(_render, body, result)
    response.headers["X-Request-Id"] = request_id
    return response


def _render(body: ImageGeneration, result: Result) -> Response:
    kind: ImageFormat = "jpeg" if body.output_format == "jpg" else body.output_format or "png"
    quality = 100 if body.output_compression is None else body.output_compression
    files = [encode_image(output.data, kind, quality) for output in result.outputs]
    if body.response_format == "file":
        response = _attachment(files, kind)
        response.headers["X-Seed"] = str(result.outputs[0].seed)
        return response
    height, width, _ = result.outputs[0].data.shape
    data = [
        {"b64_json": base64.b64encode(file).decode(), "url": None, "revised_prompt": None, "seed": output.seed}
        for file, output in zip(files, result.outputs, strict=True)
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
