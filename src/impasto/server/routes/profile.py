"""vLLM-Omni's `/start_profile` and `/stop_profile`, which exist only with `--profiler-config`."""

import asyncio
from typing import Any, Literal

from fastapi import APIRouter
from fastapi import Request as HttpRequest
from pydantic import BaseModel, ConfigDict

from impasto.server.bodies.forms import read_json, validated
from impasto.server.directory import Served
from impasto.server.service import Service

router = APIRouter()


class ProfiledStages(BaseModel):
    """The body of both routes, which may be left out."""

    model_config = ConfigDict(extra="forbid")

    stages: list[Literal[0]] | None = None


@router.post("/start_profile")
async def start_profile(http: HttpRequest, service: Served) -> dict[str, Any]:
    """Answers once every worker records. A profile that is running already goes on."""
    await _check_body(http, service)
    service.check_steady()
    await asyncio.wrap_future(service.engine.start_profile())
    return {"status": "SUCCESS"}


@router.post("/stop_profile")
async def stop_profile(http: HttpRequest, service: Served) -> dict[str, Any]:
    """Answers once every rank's trace is written, with their paths."""
    await _check_body(http, service)
    return {"status": "SUCCESS", **await asyncio.wrap_future(service.engine.stop_profile())}


async def _check_body(http: HttpRequest, service: Service) -> None:
    if int(http.headers.get("content-length", 0)) or "transfer-encoding" in http.headers:
        validated(ProfiledStages, await read_json(http, service.options))
