"""Every failure, in the error shape that OpenAI clients read."""

from http import HTTPStatus

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from impasto.errors import (
    ConflictError,
    ContentFilteredError,
    GenerationError,
    ImpastoError,
    OverloadedError,
    ProfileError,
    RequestError,
    RequestTimeoutError,
    StorageError,
    UnavailableError,
    describe_invalid,
    invalid_field,
)
from impasto.server.request_tracing import note_error

CLIENT_GONE = 499  # nginx's code; no client sees it
RETRY_LATER = {"Retry-After": "5"}
MODERATION_BLOCKED = "moderation_blocked"  # OpenAI's code for a picture that its safety system withheld
INTERNAL_ERROR = "an internal error; the server's log has the details"
_MAX_PARAM_LENGTH = 80  # an unknown field's name is the client's own text


def error_response(
    status: int, message: str, headers: dict[str, str] | None = None, param: str | None = None, **other: str
) -> JSONResponse:
    """An error's answer, whose reason also goes to the request's log line. `other` replaces its type or its code."""
    kind = "Client Closed Request" if status == CLIENT_GONE else HTTPStatus(status).phrase
    message = _encodable(message)
    param = _encodable(param)[:_MAX_PARAM_LENGTH] if param else None
    note_error(message, param)
    error = {"message": message, "type": kind, "param": param, "code": status}
    return JSONResponse({"error": error | other}, status, headers)


def _encodable(text: str) -> str:
    """Text that can be sent. What a client wrote may not be valid Unicode."""
    return text.encode(errors="replace").decode()


def response_for(error: BaseException) -> JSONResponse:
    match error:
        case RequestValidationError():
            problems = [problem | {"loc": problem["loc"][1:]} for problem in error.errors()]
            return error_response(400, describe_invalid(problems), param=invalid_field(problems))
        case ContentFilteredError():
            kind = "image_generation_user_error"
            return error_response(400, str(error), None, error.param, type=kind, code=MODERATION_BLOCKED)
        case ConflictError():
            return error_response(409, str(error))
        case RequestError():
            return error_response(400, str(error), param=error.param)
        case GenerationError() | ProfileError():
            return error_response(500, str(error))
        case StorageError():
            return error_response(507, str(error))
        case UnavailableError():
            return error_response(503, str(error), RETRY_LATER)
        case OverloadedError():
            return error_response(429, str(error), {"Retry-After": str(error.retry_after)})
        case RequestTimeoutError():
            return error_response(504, str(error))
        case HTTPException():
            return error_response(error.status_code, error.detail, dict(error.headers or {}))
        case ClientDisconnect():
            return error_response(CLIENT_GONE, "the client disconnected")
    return error_response(500, INTERNAL_ERROR)


def handle_errors(app: FastAPI) -> None:
    async def handle(http: Request, error: Exception) -> JSONResponse:
        is_not_found = isinstance(error, HTTPException) and error.status_code == 404
        if is_not_found and "route" not in http.scope:
            advice = "a client's base URL ends in /v1, and /docs lists the routes"
            return error_response(404, f"there is no route {http.scope['path']!r:.80}; {advice}")
        return response_for(error)

    for kind in (RequestValidationError, ImpastoError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, handle)
