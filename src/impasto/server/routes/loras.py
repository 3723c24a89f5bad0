"""`GET /v1/loras`: the adapters that a request may name, and those that are merged into the weights."""

from typing import Any

from fastapi import APIRouter

from impasto.server.directory import Served

router = APIRouter()


@router.get("/v1/loras")
def list_loras(service: Served) -> dict[str, Any]:
    """Lists the adapters. A request names one by its id."""
    # Not a coroutine, so that a slow disk holds up a thread and not the event loop.
    return {"object": "list", "data": service.engine.loras.cards()}
