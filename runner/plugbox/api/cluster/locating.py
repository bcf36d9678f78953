"""Finds the session that a request is about, also where only the database or the request's body says so."""

import asyncio
import re
from contextlib import suppress

import msgspec
from sqlalchemy import select
from starlette.requests import Request
from starlette.types import Message, Receive, Scope

from plugbox.api.http.access import SHARES
from plugbox.api.middleware import session_of
from plugbox.api.routes.backup import BACKUP
from plugbox.api.service import TENANT, service_of, tenant_of
from plugbox.api.uhp.objects import session_in
from plugbox.sessions.records import check_id
from plugbox.worker.store.tables import responses, task_sessions
from plugbox.worker.tasks.responses import first_session_of, response_id_for

_TASK_SESSION = re.compile(r"/v1/(?:sessions|traces|containers)/((?:hsess|cntr_)[0-9a-f]{32})(?:/|$)")
_RESPONSE = re.compile("/v1/responses/([^/]+)")


class _Continuing(msgspec.Struct):
    """The one field of a task's request that says where it runs."""

    previous_response_id: str | None = None


async def locate(scope: Scope, receive: Receive) -> tuple[str | None, Receive]:
    """The session's whole id, or None if any worker can answer, and the way to the request's body."""
    request, path = Request(scope, receive), scope["path"]
    service = service_of(request)
    if path.startswith(f"{SHARES}/") and service.serves_uhp:
        query = select(task_sessions.c.id).filter_by(share=path.removeprefix(f"{SHARES}/"))
        return next((row.id for row in await service.worker.database.rows(query)), None), receive
    if TENANT not in scope:
        return None, receive
    tenant = tenant_of(request)
    if path.startswith(f"{BACKUP}/") and not tenant.name:
        return check_id(path.removeprefix(f"{BACKUP}/")), receive
    if not path.startswith("/v1/"):
        return None if (name := session_of(scope)) is None else tenant.id_of(name), receive
    if not service.serves_uhp:
        return None, receive
    if found := _TASK_SESSION.match(path):
        return tenant.id_of(session_in(found[1])), receive
    response = found[1] if (found := _RESPONSE.match(path)) else None
    if (scope["method"], path) == ("POST", "/v1/responses"):
        body = await service.bodies.read(request, service.settings.worker.body_bytes)
        response, receive = await asyncio.to_thread(_previous_response, body), _replaying(body, receive)
        if not response and (key := request.headers.get("idempotency-key")):
            return tenant.id_of(first_session_of(response_id_for(tenant.name, key))), receive
    rows = (
        await tenant.database.rows(select(responses.c.session).filter_by(id=response, principal=tenant.name))
        if response
        else []
    )
    return rows[0].session if rows else None, receive


def _previous_response(body: bytes) -> str | None:
    with suppress(msgspec.DecodeError, UnicodeError, RecursionError):  # The route names the fault.
        return msgspec.json.decode(body.removeprefix(b"\xef\xbb\xbf"), type=_Continuing).previous_response_id
    return None


def _replaying(body: bytes, receive: Receive) -> Receive:
    waiting: list[Message] = [{"type": "http.request", "body": body}]

    async def replay() -> Message:
        return waiting.pop() if waiting else await receive()

    return replay
