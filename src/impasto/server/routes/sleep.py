"""vLLM-Omni's sleep and wake-up: the weights leave the GPUs, and the processes stay."""

import asyncio
from typing import Any, Literal

from fastapi import APIRouter
from pydantic import BaseModel, ConfigDict

from impasto.engine.sleep import States, overtaken
from impasto.server.directory import Served
from impasto.server.service import Service

PREFIX = "/v1/omni"
router = APIRouter(prefix=PREFIX)

_MOMENT = 0.1


class Stages(BaseModel):
    """The body of a wake-up."""

    model_config = ConfigDict(extra="forbid")

    stage_ids: list[Literal[0]] | None = None


class Rest(Stages):
    """The body of a request to sleep."""

    level: Literal[1, 2] = 1  # vLLM's level 2 discards the weights; here both keep them in the host's memory


@router.post("/sleep")
async def sleep(service: Served, body: Rest | None = None) -> dict[str, Any]:
    """Frees the devices, and answers once the open requests have finished and that is done. New requests get 503."""
    return await _change(service, asleep=True)


@router.post("/wakeup")
async def wake_up(service: Served, body: Stages | None = None) -> dict[str, Any]:
    if service.engine.config.enable_sleep_mode and (service.deployment or service.engine).is_awake:
        return {"status": "SKIPPED", "reason": "the model is awake"}
    return await _change(service, asleep=False)


async def _change(service: Service, asleep: bool) -> dict[str, Any]:
    service.check_steady()
    states = await (_fall_asleep(service) if asleep else _set_asleep(service, False))
    acks = [{"stage_id": 0, "replica_id": index, "state": state} for index, state in sorted(states.items())]
    return {"status": "SUCCESS", "acks": acks}


async def _fall_asleep(service: Service) -> States:
    """Also waits for the work that has yet to reach the engine, since it would take the devices again."""
    while True:
        states = await _set_asleep(service, True)
        has_jobs = service.jobs and service.jobs.has_unfinished and service.engine.alive
        if not has_jobs and (service.deployment is None or service.deployment.is_idle):
            return states
        await asyncio.sleep(_MOMENT)
        if not (service.deployment or service.engine).asleep:
            raise overtaken(asleep=True)


async def _set_asleep(service: Service, asleep: bool) -> States:
    if service.deployment:
        return await service.deployment.set_asleep(asleep)
    return await asyncio.wrap_future(service.engine.set_asleep(asleep))
