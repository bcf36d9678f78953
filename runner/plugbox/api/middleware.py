"""What every request passes: the access check before its body is read, the error envelope, and the counters."""

import asyncio
import time
from contextlib import suppress
from urllib.parse import parse_qsl

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from plugbox.api.http.access import SHARES, Access
from plugbox.api.http.problems import error_response, public
from plugbox.api.service import SERVICE, TENANT, Service
from plugbox.api.uhp.versions import check_version, version_header
from plugbox.errors import AtCapacity, ShuttingDown
from plugbox.log import log

SESSIONS = "/runner/v1/sessions"
_RECHECK_SECONDS = 1
_NOSNIFF = b"x-content-type-options", b"nosniff"


def session_of(scope: Scope) -> str | None:
    """The session that a request names, in its path or as a gateway's `identifier`. It may be no valid id."""
    path: str = scope["path"]
    if path.startswith(SESSIONS):
        return path[len(SESSIONS) + 1 :].partition("/")[0] or None
    return dict(parse_qsl(scope["query_string"].decode("latin-1"))).get("identifier")


class Middleware:
    """Checks access, turns each failure into the envelope, and counts the request."""

    def __init__(self, app: ASGIApp, access: Access, service: Service) -> None:
        self._app, self._access, self._service = app, access, service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return
        status, waited, headers, tenant = 0, 0.0, dict(scope["headers"]), None
        began = checked = time.perf_counter()
        scope[SERVICE], is_uhp = self._service, scope["path"].startswith("/v1/")
        added = (_NOSNIFF, version_header(headers)) if is_uhp else (_NOSNIFF,)

        async def answer(message: Message) -> None:
            nonlocal status, waited, checked
            if message.get("more_body") and tenant and tenant.name and time.perf_counter() > checked + _RECHECK_SECONDS:
                checked = time.perf_counter()
                with suppress(AtCapacity):  # A revocation ends an open stream, but an outage of the database does not.
                    await self._access.check(scope["path"], headers)
            if not status:
                status, waited = message["status"], time.perf_counter() - began
                message["headers"] = [*message.get("headers", ()), *added]
            await send(message)

        try:
            if tenant := await self._access.check(scope["path"], headers):
                scope[TENANT] = tenant
                tenant.count_request()
            if is_uhp:
                check_version(headers)
            await self._app(scope, receive, answer)
        except asyncio.CancelledError:  # uvicorn does this to what is still running when the worker stops.
            if not status:
                await error_response(ShuttingDown())(scope, receive, answer)
        except Exception as error:
            about = log.bind(
                method=scope["method"],
                path=SHARES if scope["path"].startswith(SHARES) else scope["path"][:300],
                session=session_of(scope),
            )
            shown = public(error, about)
            if shown.status == 401:
                about.warning("access_refused", code=shown.code, client=(scope.get("client") or [None])[0])
            else:
                about.debug("request_refused", code=shown.code)
            # An answer that has begun is left unfinished, so that its reader cannot take it for whole.
            if not status:
                await error_response(shown)(scope, receive, answer)
        self._service.metrics.answered(scope["method"], getattr(scope.get("route"), "path", ""), status, waited)
