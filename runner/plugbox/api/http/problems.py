"""Any failure as a UHP error envelope that gives away nothing of the host."""

import errno
import math
import os
import re
import sqlite3

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import Response

from plugbox.errors import (
    InvalidInput,
    MethodNotAllowed,
    PlugboxError,
    RouteNotFound,
    ServerFailed,
    ShuttingDown,
    StorageFull,
)
from plugbox.log import Log

#: An absolute path, or a URL such as that of a Docker engine.
_PLACE = re.compile(r"""(?:\b[a-z+]+://|(?<![\w.])/)[^\s'"`,;()]+(?<![.:])""")


def public(error: BaseException, log: Log) -> PlugboxError:
    """The error as a caller may see it. What is withheld goes to the log, under an id that the caller gets."""
    match error:
        case BaseExceptionGroup(exceptions=[only]):
            return public(only, log)
        case HTTPException(status_code=404):
            return RouteNotFound("There is no such route; /openapi.json lists them.")
        case HTTPException(status_code=405):
            return MethodNotAllowed("The route does not take this method.", allow=(error.headers or {}).get("Allow"))
        case HTTPException():
            return InvalidInput(str(error.detail))
        case ClientDisconnect():
            return InvalidInput("The request was cut off.")
        case PlugboxError() if (
            error.status < 500
            or error.status == 501
            or isinstance(error, ServerFailed)
            or "retry_after_ms" in error.detail
        ):
            return error
    reference = os.urandom(8).hex()
    if _is_full_disk(error) and not isinstance(error, StorageFull):
        error = StorageFull("There is no room left on the disk; delete sessions or files, and try again.")
    if isinstance(error, PlugboxError):
        log.error("request_failed", correlation_id=reference, code=error.code, cause=error.message, **error.detail)
        shown = type(error).__new__(type(error))
        PlugboxError.__init__(shown, without_places(error.message), correlation_id=reference)
        return shown
    log.error("request_failed", correlation_id=reference, exc_info=error)
    return PlugboxError("The worker failed; its log has the cause.", correlation_id=reference)


def without_places(message: str) -> str:
    return _PLACE.sub("[withheld]", message)


def _is_full_disk(error: BaseException | None) -> bool:
    """Whether that lies behind an error, wherever it was met."""
    while error:
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
            return True
        if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL:
            return True
        error = error.__cause__ or error.__context__
    return False


def error_response(error: PlugboxError) -> Response:
    headers = {}
    if error.status == 401:
        headers["WWW-Authenticate"] = "Bearer"
    elif error.status == 405 and error.detail.get("allow"):
        headers["Allow"] = error.detail["allow"]
    elif error.status == 503 or (error.status == 429 and "retry_after_ms" in error.detail):
        headers["Retry-After"] = str(math.ceil(error.detail.get("retry_after_ms", 1000) / 1000))
    if isinstance(error, ShuttingDown):  # A balancer picks a worker for each connection, so a retry needs a new one.
        headers["Connection"] = "close"
    return Response(msgspec.json.encode(error.envelope()), error.status, headers, "application/json")
