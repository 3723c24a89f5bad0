"""`/v1/videos`: jobs that are created, polled, listed, downloaded and deleted; and one route that waits."""

import json
import time
from dataclasses import replace
from functools import partial
from math import prod
from operator import gt, itemgetter, lt
from typing import Annotated, Any, Literal
from urllib.parse import quote

from fastapi import APIRouter, HTTPException, Query, Response
from fastapi import Request as HttpRequest
from fastapi.responses import FileResponse, JSONResponse

from impasto.delivery import Origin
from impasto.errors import ImpastoError, RequestError
from impasto.media.videos import first_frame, thumbnail_bytes
from impasto.request import Request, parse_size
from impasto.server.bodies.forms import read_fields
from impasto.server.bodies.uploads import Uploads
from impasto.server.customers.customer import Customer, customer_of
from impasto.server.directory import Directory, Models
from impasto.server.downloads import Download
from impasto.server.errors import without_paths
from impasto.server.guards.footprint import clip_encoding_bytes
from impasto.server.sampling import build_request
from impasto.server.service import Service
from impasto.server.stored_jobs.job import Record
from impasto.server.stored_jobs.records import ID_PREFIX, OWN_FAILURES

router = APIRouter(prefix="/v1/videos")

_POLL_HINT = {"openai-poll-after-ms": "500"}


@router.post("")
async def create_video(http: HttpRequest, models: Models) -> Response:
    service, request, uploads = await _read(http, models)
    (job,) = (await service.prepare(request, uploads, http)).prepared.jobs
    return JSONResponse(await service.video_jobs().create(job, request, uploads, customer_of(http.scope).name))


@router.post("/sync")
async def generate_video(http: HttpRequest, models: Models) -> Response:
    started = time.perf_counter()
    service, request, uploads = await _read(http, models)
    accepted = await service.prepare(request, uploads, http)
    result, origin = await service.submit(accepted, http)
    output = result.outputs[0]
    headers = {
        "X-Model": quote(service.names[0]),
        "X-Seed": str(output.seed),
        "X-Inference-Time-S": f"{time.perf_counter() - started:.3f}",
        "X-Stage-Durations": json.dumps(result.stage_durations),
        "X-Peak-Memory-MB": f"{result.peak_memory_mb:.1f}",
    }
    encode = partial(service.delivery.clip, output, origin)
    return Response(await service.admission.compute(clip_encoding_bytes(result), encode), 200, headers, "video/mp4")


@router.get("")
async def list_videos(
    http: HttpRequest,
    models: Models,
    after: str | None = None,
    limit: Annotated[int | None, Query(ge=0, le=100)] = None,
    order: Literal["asc", "desc"] = "desc",
) -> dict[str, Any]:
    customer = customer_of(http.scope)
    visible = customer.visible_jobs
    records = [record for service in models.with_video_jobs() for record in await service.video_jobs().listed(visible)]
    records.sort(key=itemgetter("id"), reverse=order == "desc")
    if after is not None:  # ids sort by age, so one that has been deleted still marks its place
        follows = gt if order == "asc" else lt
        records = [record for record in records if after.startswith(ID_PREFIX) and follows(record["id"], after)]
    page = [_shown_to(customer, record) for record in records[:limit]]
    first = page[0]["id"] if page else None
    last = page[-1]["id"] if page else None
    return {"object": "list", "data": page, "first_id": first, "last_id": last, "has_more": len(records) > len(page)}


@router.get("/{video_id}")
async def retrieve_video(video_id: str, http: HttpRequest, models: Models) -> Response:
    _, record = await _find(video_id, http, models)
    return JSONResponse(record, headers=_POLL_HINT)


@router.delete("/{video_id}")
async def delete_video(video_id: str, http: HttpRequest, models: Models) -> dict[str, Any]:
    service, _ = await _find(video_id, http, models)
    await service.video_jobs().delete(video_id)
    return {"id": video_id, "deleted": True, "object": "video.deleted"}


@router.head("/{video_id}/content", include_in_schema=False)
@router.get("/{video_id}/content")
async def download_video(
    video_id: str, http: HttpRequest, models: Models, variant: Literal["video", "thumbnail"] = "video"
) -> Response:
    service, record = await _find(video_id, http, models)
    path = service.video_jobs().store.file(video_id)
    if record["status"] == "failed":
        raise HTTPException(422, f"the job failed: {record['error']['message']}")
    if record["status"] != "completed":
        raise HTTPException(404, f"the video is not ready: it is {record['status']}, at {record['progress']}%")
    if not await service.video_jobs().has_clip(video_id):
        raise HTTPException(404, "the video's file is gone: it is missing from the store")
    if not await service.video_jobs().is_intact(record):
        raise HTTPException(410, "the video's file is damaged: it has been cut short or changed in the store")
    if variant == "thumbnail":
        needed = thumbnail_bytes(prod(parse_size(record["size"]).values()))
        origin = Origin(service.screening(http).context)
        still = partial(service.delivery.still, origin=origin, kind="webp", quality=90)
        file = await service.admission.compute(needed, lambda: still(first_frame(path)))
        return Download(file, "image/webp", service.admission.outputs)
    return FileResponse(path, media_type="video/mp4", filename=path.name)


async def _find(video_id: str, http: HttpRequest, models: Directory) -> tuple[Service, Record]:
    """A job and its model. Another customer's job is answered as an unknown one is."""
    customer = customer_of(http.scope)
    trouble = None
    for service in models.with_video_jobs():
        try:
            if record := await service.video_jobs().get(video_id, customer.visible_jobs):
                return service, _shown_to(customer, record)
        except ImpastoError as error:  # as from an output store that is down; a later model may still have the job
            trouble = error
    raise trouble or HTTPException(404, f"there is no video {video_id!r:.80}; it may have expired or been deleted")


def _shown_to(customer: Customer, record: Record) -> Record:
    error = record.get("error")
    if customer.is_admin or not error or error["code"] not in OWN_FAILURES:
        return record
    return record | {"error": error | {"message": without_paths(error["message"])}}


async def _read(http: HttpRequest, models: Directory) -> tuple[Service, Request, Uploads]:
    models.check_kind(video=True)
    fields = await read_fields(http, models.options)
    service = models.choose(fields.get("model"), video=True)
    service.check_name(fields.pop("model", None))
    if not isinstance(prompt := fields.pop("prompt", None), str):
        raise RequestError("prompt is required, in a form (multipart or URL-encoded) or in JSON", param="prompt")
    uploads = await service.take_uploads(fields)
    count_field = "n" if "n" in fields else "num_outputs_per_prompt"
    size = fields.get("size")
    request = build_request(prompt, fields)
    if service.engine.config.sets_aside:  # vLLM-Omni's video routes alone let `size` beat the two sides
        request = replace(request, settings=request.settings | parse_size(size))
    if (request.count or 1) > 1:
        refusal = RequestError(
            "num_outputs_per_prompt must be 1 on the video routes, which give one file", param=count_field
        )
        request = service.set_aside_or_raise(request, "num_outputs_per_prompt", request.count, refusal)
    return service, replace(request, count=1), uploads
