"""`/admin/replicas`: the replicas in full, and their count. `KeyCheck` keeps these routes behind a key."""

from typing import Annotated

from fastapi import APIRouter
from fastapi import Request as HttpRequest
from fastapi.responses import JSONResponse
from pydantic import BaseModel, ConfigDict, Field, StrictInt

from impasto.server.bodies.forms import read_json, validated
from impasto.server.directory import Served

router = APIRouter(prefix="/admin")


class Resizing(BaseModel):
    model_config = ConfigDict(extra="forbid")

    num_replicas: StrictInt | Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]


@router.get("/replicas")
async def describe_replicas(service: Served) -> JSONResponse:
    return JSONResponse(service.status())


@router.post("/replicas", status_code=202)
async def resize(http: HttpRequest, service: Served) -> JSONResponse:
    """Sets the number of replicas, and answers at once. New ones then load; leaving ones finish their requests."""
    body = validated(Resizing, await read_json(http, service.options))
    service.check_steady()
    service.engine.resize(int(body.num_replicas))
    return JSONResponse(service.status(), 202)
