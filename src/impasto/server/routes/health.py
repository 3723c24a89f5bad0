"""Health, for probes and people. Nothing here waits for a thread, a worker or the disk."""

from collections.abc import Mapping
from typing import Any

from fastapi import APIRouter
from fastapi.responses import JSONResponse

from impasto.server.directory import Directory, Models
from impasto.server.errors import RETRY_LATER, without_paths
from impasto.server.fleet.fleet import Fleet

router = APIRouter()

HEALTH_PATHS = ("/health", "/health/live", "/health/ready")
# Hosts, pids and errors are for /admin/replicas.
_PUBLIC = ("index", "device", "stages", "state", "restarts", "waiting", "running")


@router.head("/health", include_in_schema=False)
@router.get("/health")
async def health(models: Models) -> JSONResponse:
    """Readiness, in vLLM-Omni's shape."""
    return _verdict("healthy", "unhealthy", models.trouble())


@router.head("/health/live", include_in_schema=False)
@router.get("/health/live")
async def live(models: Models) -> JSONResponse:
    """Liveness. Fails only when restarting the server would help."""
    return _verdict("alive", "dead", models.breakdown(), **_load(models))


@router.head("/health/ready", include_in_schema=False)
@router.get("/health/ready")
async def ready(models: Models) -> JSONResponse:
    """Readiness. Fails while loading or draining, and while a stage has no worker up or the video store is broken."""
    return _verdict("ready", "not ready", models.trouble(), **_load(models))


def _verdict(good: str, bad: str, trouble: str | None, **details: Any) -> JSONResponse:
    """200 with the good status, or 503 with the bad one and the reason, which anyone may read."""
    if trouble:
        return JSONResponse({"status": bad, "reason": without_paths(trouble), **details}, 503, RETRY_LATER)
    return JSONResponse({"status": good, **details})


def _load(models: Directory) -> dict[str, Any]:
    load: dict[str, Any] = {"waiting": 0, "running": 0, "replicas": [], "pool_workers": []}
    for service in models.services:
        status = service.status()
        model = {"model": service.names[0]} if isinstance(models, Fleet) else {}  # a lone model's name is often a path
        load["waiting"] += status["waiting"]
        load["running"] += status["running"]
        load["replicas"] += [model | _public(each) for each in status["replicas"]]
        load["pool_workers"] += [model | _public(each) for each in status["pool_workers"]]
    return load


def _public(group: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in group.items() if name in _PUBLIC}
