"""What clients see of a video job."""

import secrets
import time
from typing import Any

from impasto.catalog.settings_kinds import ClipSettings
from impasto.engine.stopwatch import WAITING_PHASES
from impasto.errors import ContentFilteredError, RequestError, RequestTimeoutError, StorageError
from impasto.messages import Job
from impasto.request import Result, parse_size
from impasto.server.errors import MODERATION_BLOCKED
from impasto.server.stored_jobs.job import Record

ID_PREFIX = "video_gen_"
OWN_FAILURES = ("generation_failed", "storage_failed")  # the codes for which the server is to blame
_CODES: dict[type[Exception], str] = {  # a class stands before its base
    ContentFilteredError: MODERATION_BLOCKED,
    RequestError: "invalid_request",
    RequestTimeoutError: "timeout",
    StorageError: "storage_failed",
}


def new_record(job: Job, prompt: str, model_name: str) -> Record:
    settings = job.settings
    assert isinstance(settings, ClipSettings)
    duration = settings.frames_made / settings.fps
    return dict.fromkeys(("completed_at", "expires_at", "error", "remixed_from_video_id", "file_name")) | {
        "id": f"{ID_PREFIX}{time.time_ns():016x}{secrets.token_hex(12)}",
        "object": "video",
        "model": model_name,
        "prompt": prompt,
        "status": "queued",
        "progress": 0,
        "created_at": int(time.time()),
        "size": settings.size,
        "seconds": f"{settings.seconds or duration:.4g}",
        "quality": "default",
        "media_type": "video/mp4",
        "seed": job.noise.seed,
        "fps": settings.fps,
        "num_frames": settings.frames_made,
        "duration_s": duration,
        "inference_time_s": None,
        "stage_durations": {},
        "peak_memory_mb": 0.0,
    }


def announced_settings(record: Record, job: Job) -> dict[str, Any]:
    """The size, length and rate that the client was told, where the defaults have changed since."""
    settings = job.settings
    announced: dict[str, Any] = {}
    if settings.size != record["size"]:
        announced |= parse_size(record["size"])
    if (settings.frames_made, settings.frame_rate) != (record["num_frames"], record["fps"]):
        announced |= dict(num_frames=record["num_frames"], fps=record["fps"])
    return announced


def clip_details(result: Result, fps: float, file_name: str) -> Record:
    """What a record says of the clip that was made."""
    frames, height, width, _ = result.outputs[0].data.shape
    at_work = [seconds for phase, seconds in result.stage_durations.items() if phase not in WAITING_PHASES]
    return {
        "file_name": file_name,
        "size": f"{width}x{height}",
        "num_frames": frames,
        "duration_s": frames / fps,
        "inference_time_s": sum(at_work),
        "stage_durations": result.stage_durations,
        "peak_memory_mb": result.peak_memory_mb,
    }


def error_code(error: Exception) -> str:
    return next((code for kind, code in _CODES.items() if isinstance(error, kind)), "generation_failed")
