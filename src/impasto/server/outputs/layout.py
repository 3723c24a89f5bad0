"""The keys of the stored objects. Only a name that a server could have made is asked for, so none leaves the prefix."""

import math
import re
import secrets

from impasto.server.stored_jobs.records import ID_PREFIX

_VERSION = "v1"
PICTURES = f"{_VERSION}/pictures"
VIDEOS = f"{_VERSION}/videos"
EXPIRIES = f"{_VERSION}/expiries"
PROBE = f"{_VERSION}/probe"

# What expires begins with its time, in a fixed width, so a listing gives the expired first.
_TIME = r"([0-9]{13})"
_JOB_ID = rf"{ID_PREFIX}[0-9a-f]{{40}}"
_PICTURE_KEY = re.compile(rf"{PICTURES}/{_TIME}-[\w-]{{32}}\.(?:png|jpeg|webp)", re.ASCII)
_EXPIRY_KEY = re.compile(rf"{EXPIRIES}/{_TIME}-{_JOB_ID}")


def new_picture_name(expires_at: float, suffix: str) -> str:
    return f"{math.ceil(expires_at):013d}-{secrets.token_urlsafe(24)}.{suffix}"


def picture_key(name: str) -> str:
    return f"{PICTURES}/{name}"


def is_job_id(text: str) -> bool:
    return re.fullmatch(_JOB_ID, text) is not None


def record_key(job_id: str) -> str:
    return f"{VIDEOS}/{job_id}.json"


def clip_key(job_id: str) -> str:
    return f"{VIDEOS}/{job_id}.mp4"


def expiry_key(job_id: str, expires_at: float) -> str:
    return f"{EXPIRIES}/{math.ceil(expires_at):013d}-{job_id}"


def expiry_of(key: str) -> int | None:
    """When a picture or an expiry marker is due, or None for any other key."""
    match = _PICTURE_KEY.fullmatch(key) or _EXPIRY_KEY.fullmatch(key)
    return int(match[1]) if match else None


def expiring_with(key: str) -> list[str]:
    """The objects that go when this one is due. It is the last itself, so that a sweep that is cut short is redone."""
    if not key.startswith(EXPIRIES):
        return [key]
    job_id = key.partition("-")[2]
    return [record_key(job_id), clip_key(job_id), key]
