"""Health, for probes and people. Nothing here waits for a thread, a worker or the disk."""

from collections.abc import Mapping
from typing import Any

from fastapi import APIRouter
from fastapi.responses import JSONResponse

from impasto.server.errors import RETRY_LATER
from impasto.server.service import Served, Service

router = APIRouter()

HEALTH_PATHS = ("/health", "/health/live", "/health/ready")
# Hosts, pids and errors are for /admin/replicas.
_PUBLIC = ("index", "device", "stages", "state", "restarts", "waiting", "running")


@router.head("/health", include_in_schema=False)
@router.get("/health")
async def health(service: Served) -> JSONResponse:
    """Readiness, in vLLM-Omni's shape."""
    return _verdict("healthy", "unhealthy", _trouble(service))


@router.head("/health/live", include_in_schema=False)
@router.get("/health/live")
async def live(service: Served) -> JSONResponse:
    """Liveness. Fails only when restarting the server would help."""
    trouble = service.jobs.trouble() if service.jobs and service.jobs.breakdown else None
    if not service.engine.alive:
        trouble = service.engine.trouble() or "the engine has stopped"
    return _verdict("alive", "dead", trouble, **_load(service))


@router.head("/health/ready", include_in_schema=False)
@router.get("/health/ready")
async def ready(service: Served) -> JSONResponse:
    """Readiness. Fails while loading or draining, and while a stage has no worker up or the video store is broken."""
    return _verdict("ready", "not ready", _trouble(service), **_load(service))


def _trouble(service: Service) -> str | None:
    """Why the server is not ready, or None if it is."""
    return service.admission.trouble() or (service.jobs.trouble() if service.jobs else None)


def _verdict(good: str, bad: str, trouble: str | None, **details: Any) -> JSONResponse:
    """200 with the good status, or 503 with the bad one and the reason."""
    if trouble:
        return JSONResponse({"status": bad, "reason": trouble, **details}, 503, RETRY_LATER)
    return JSONResponse({"status": good, **details})


def _load(service: Service) -> dict[str, Any]:
    status = service.engine.status()
    return {
        "waiting": status["waiting"],
        "running": status["running"],
        "replicas": [_public(each) for each in status["replicas"]],
        "pool_workers": [_public(each) for each in status["pool_workers"]],
    }


def _public(group: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in group.items() if name in _PUBLIC}
