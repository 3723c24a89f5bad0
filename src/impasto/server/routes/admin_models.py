"""`/admin/models`: lists, loads and unloads models, and swaps their weights. Each call answers when it is done."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any

from fastapi import APIRouter, Depends, HTTPException
from fastapi import Request as HttpRequest

from impasto.errors import CheckpointError, ConfigError, RequestError
from impasto.server.bodies.forms import read_json
from impasto.server.directory import Models
from impasto.server.fleet.fleet import Fleet, Slot
from impasto.server.fleet.models_file import ModelEntry

router = APIRouter(prefix="/admin/models")

_TEXT = {"type": "string"}
BODIES = {
    "/admin/models": {"type": "object", "properties": {"name": _TEXT, "model": _TEXT, "devices": _TEXT}},
    "/admin/models/{name}/swap": {"type": "object", "properties": {"model": _TEXT, "revision": _TEXT}},
}


async def _fleet(models: Models) -> Fleet:
    if not isinstance(models, Fleet):
        raise HTTPException(404, "models can be loaded and swapped only on a server that has a --models-file")
    return models


Managed = Annotated[Fleet, Depends(_fleet)]


@router.get("")
async def list_models(fleet: Managed) -> dict[str, Any]:
    return {"object": "list", "data": [_describe(slot) for slot in fleet.slots.values()]}


@router.post("")
async def load_model(http: HttpRequest, fleet: Managed) -> dict[str, Any]:
    """Takes a `name`, and the settings of an entry in the models file."""
    settings = await read_json(http, fleet.options)
    if (name := settings.pop("name", settings.get("model"))) is None:
        raise RequestError("name is required, or model for one that goes by its checkpoint's", param="name")
    with _changing(fleet):
        entry = ModelEntry.read(name, settings)
        await fleet.load(entry)
    return _describe(_find(fleet, entry.name))


@router.post("/{name:path}/swap")
async def swap_weights(name: str, http: HttpRequest, fleet: Managed) -> dict[str, Any]:
    """Takes the new `model`, or other settings that name weights."""
    weights = await read_json(http, fleet.options)
    slot = _find(fleet, name)
    with _changing(fleet):
        await fleet.swap(slot, weights)
    return _describe(slot)


@router.delete("/{name:path}")
async def unload_model(name: str, fleet: Managed) -> dict[str, Any]:
    """Its open requests and video jobs finish first."""
    slot = _find(fleet, name)
    with _changing(fleet):
        await fleet.unload(slot)
    return {"name": slot.entry.name, "state": "unloaded"}


@contextmanager
def _changing(fleet: Fleet) -> Iterator[None]:
    """Here a faulty setting or checkpoint is the caller's."""
    fleet.admission.check_open()
    try:
        yield
    except (ConfigError, CheckpointError) as error:
        raise RequestError(str(error)) from None


def _find(fleet: Fleet, name: str) -> Slot:
    if (slot := fleet.find(name)) is None:
        raise HTTPException(404, f"the model {name!r:.80} is not served here")
    return slot


def _describe(slot: Slot) -> dict[str, Any]:
    member = slot.member
    return {
        "name": slot.entry.name,
        "aliases": slot.entry.aliases,
        "model": slot.config.model,
        "devices": sorted(slot.devices),
        "state": member.state if member else "loading",
        "version": member.versions[member.engine] if member else None,
        "trouble": member.trouble() if member else None,
        "last_error": slot.last_error,
        **(member.status() if member else {}),
    }
