"""Every failure, in the error shape that OpenAI clients read."""

import re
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
from impasto.server.customers.customer import OPERATOR, Customer, customer_of
from impasto.server.request_tracing import note_error

CLIENT_GONE = 499  # nginx's code; no client sees it
RETRY_LATER = {"Retry-After": "5"}
MODERATION_BLOCKED = "moderation_blocked"  # OpenAI's code for a picture that its safety system withheld
INTERNAL_ERROR = "an internal error; the server's log has the details"
_MAX_PARAM_LENGTH = 80  # an unknown field's name is the client's own text
# From the first word that has a slash. A path may hold spaces, so its end cannot be found.
_PATH_AND_REST = re.compile(r"(?<!\S)(?!I/O |Input/output )[^\s/]*/.*", re.DOTALL)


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


def without_paths(message: str) -> str:
    """A failure's message for anyone but an admin. It may quote a worker's error, and so the server's folders."""
    return _PATH_AND_REST.sub("... (the server's log has the details)", message)


def _own_failure(
    status: int, error: Exception, customer: Customer, headers: dict[str, str] | None = None
) -> JSONResponse:
    note_error(str(error), None)  # first, so that the log has it whole
    return error_response(status, str(error) if customer.is_admin else without_paths(str(error)), headers)


def response_for(error: BaseException, customer: Customer = OPERATOR) -> JSONResponse:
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
            return _own_failure(500, error, customer)
        case StorageError():
            return _own_failure(507, error, customer)
        case UnavailableError():
            return _own_failure(503, error, customer, RETRY_LATER)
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
        return response_for(error, customer_of(http.scope))

    for kind in (RequestValidationError, ImpastoError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, handle)
