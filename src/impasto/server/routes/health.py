"""Health, for probes and people. Nothing here waits for a thread, a worker or the disk."""

from typing import Any

from fastapi import APIRouter
from fastapi.responses import JSONResponse

from impasto.server.errors import RETRY_LATER
from impasto.server.service import Served, Service

router = APIRouter()

HEALTH_PATHS = ("/health", "/health/live", "/health/ready")
_PUBLIC = ("index", "state", "restarts", "waiting", "running")  # hosts, pids and errors are for /admin/replicas


@router.head("/health", include_in_schema=False)
@router.get("/health")
async def health(service: Served) -> JSONResponse:
    """Readiness, in vLLM-Omni's shape."""
    return _verdict("healthy", "unhealthy", service.lobby.trouble())


@router.head("/health/live", include_in_schema=False)
@router.get("/health/live")
async def live(service: Served) -> JSONResponse:
    """Fails only when restarting the server would help."""
    trouble = None if service.engine.alive else service.engine.trouble() or "the engine has stopped"
    return _verdict("alive", "dead", trouble, **_load(service))


@router.head("/health/ready", include_in_schema=False)
@router.get("/health/ready")
async def ready(service: Served) -> JSONResponse:
    """Fails while loading, while draining, and while no replica is up."""
    return _verdict("ready", "not ready", service.lobby.trouble(), **_load(service))


def _verdict(good: str, bad: str, trouble: str | None, **details: Any) -> JSONResponse:
    if trouble:
        return JSONResponse({"status": bad, "reason": trouble, **details}, 503, RETRY_LATER)
    return JSONResponse({"status": good, **details})


def _load(service: Service) -> dict[str, Any]:
    status = service.engine.status()
    replicas = [{name: value for name, value in each.items() if name in _PUBLIC} for each in status["replicas"]]
    return {"waiting": status["waiting"], "running": status["running"], "replicas": replicas}
