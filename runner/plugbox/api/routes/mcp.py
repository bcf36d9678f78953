"""The routes that serve a session's MCP servers over Streamable HTTP."""

import re
from contextlib import AsyncExitStack

from fastapi import Request, Response
from msgspec import Raw
from starlette.types import ASGIApp, Receive, Scope, Send

from plugbox.api import routing
from plugbox.api.http.responses import EVENT_HEADERS, EVENT_STREAM, KEEP_ALIVE_SECONDS, Streamed, while_connected
from plugbox.api.mcp.connection import Connection, answering
from plugbox.api.mcp.messages import (
    VERSION_HEADER,
    Posted,
    called_tool,
    read_posted,
    stateless_fault,
    stateless_status,
)
from plugbox.api.mcp.streams import Stream
from plugbox.api.middleware import SESSIONS
from plugbox.api.routing import JSON, gives, takes
from plugbox.api.service import service_of, tenant_of
from plugbox.errors import InvalidInput, MethodNotAllowed
from plugbox.relay.revisions import HANDSHAKE_REVISIONS, STATELESS_REVISION
from plugbox.sessions.session import Session
from plugbox_bridge import jsonrpc

SESSION_HEADER = b"mcp-session-id"
_PATH = re.compile(f"{SESSIONS}/([^/]+)/mcp(?:/(.*))?", re.DOTALL)
_HANDSHAKE_VERSIONS = {None, *(revision.encode() for revision in HANDSHAKE_REVISIONS)}
_STATELESS_VERSION, _EVENT_STREAM = STATELESS_REVISION.encode(), EVENT_STREAM.encode()
#: Most calls end within this, and are spared the task that watches for a caller who hangs up.
_BRIEF_SECONDS = 0.1
_SERVER = {"parameters": [{"name": "server", "in": "path", "required": True, "schema": {"type": "string"}}]}

router = routing.router("MCP", SESSIONS + "/{id}/mcp")


@router.post("", name="send_to_all", openapi_extra=takes(JSON))
@router.post("/{server:path}", openapi_extra=takes(JSON) | _SERVER)
async def send_to_server(request: Request, id: str) -> Response:
    """Streamable HTTP. The answer is an event stream if the server has more to say, and the client accepts one."""
    return await _post(request, id, _server_of(request))


@router.get("", name="listen_to_all", response_class=Response, responses=gives(EVENT_STREAM))
@router.get("/{server:path}", response_class=Response, responses=gives(EVENT_STREAM), openapi_extra=_SERVER)
async def listen_to_server(request: Request, id: str) -> Response:
    """What the server says of its own accord, for the client with this `Mcp-Session-Id`."""
    connection = _named(request, id)
    return _streamed(connection, connection.listen(), AsyncExitStack())


@router.delete("", name="leave_all", status_code=204)
@router.delete("/{server:path}", status_code=204, openapi_extra=_SERVER)
async def leave_server(request: Request, id: str) -> Response:
    """End the MCP session with this `Mcp-Session-Id`. The server runs on."""
    service_of(request).mcp.close(_named(request, id))
    return Response(status_code=204)


class Shortcut:
    """Takes the route's POSTs past FastAPI, which would cost more than the call itself."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["method"] == "POST" and (found := _PATH.fullmatch(scope["path"])):
            scope["route"] = router.routes[0 if found[2] else 1]
            await (await _post(Request(scope, receive), found[1], found[2] or ""))(scope, receive, send)
        else:
            await self._app(scope, receive, send)


def _server_of(request: Request) -> str:
    """Empty for the one endpoint of all the session's servers."""
    return str(request.path_params.get("server", ""))


def _named(request: Request, id: str) -> Connection:
    if not (connection_id := request.headers.get(SESSION_HEADER.decode())):
        raise MethodNotAllowed("Without an Mcp-Session-Id, this route takes only POST.", allow="POST")
    return service_of(request).mcp.find(tenant_of(request).id_of(id), _server_of(request), connection_id)


async def _post(request: Request, id: str, server: str) -> Response:
    service, tenant = service_of(request), tenant_of(request)
    headers = dict(request.scope["headers"])
    messages, batch = read_posted(await service.bodies.read(request, service.settings.limits.message_bytes))
    first, version = messages[0], headers.get(VERSION_HEADER)
    opens = first.message.method == "initialize" and first.request is not None
    stateless = not opens and bool(first.meta.revision or version == _STATELESS_VERSION)
    if stateless and batch:
        raise InvalidInput(f"MCP {STATELESS_REVISION} has no batches.")
    if version not in _HANDSHAKE_VERSIONS and not (opens or stateless):
        known = [STATELESS_REVISION, *reversed(HANDSHAKE_REVISIONS)]
        raise InvalidInput("The MCP-Protocol-Version is not supported.", supported=known)

    stream = Stream(takes_events=_EVENT_STREAM in headers.get(b"accept", b""))
    if (named := headers.get(SESSION_HEADER)) and not (opens or stateless):
        connection = service.mcp.find(tenant.id_of(id), server, named.decode("latin-1"))
        if any(it.request is not None for it in messages):
            await tenant.configurations.enforce(connection.session)
        return await _exchange(request, connection, messages, stream, batch)

    await tenant.configurations.enforce(session := await tenant.session(id))
    if stateless and first.request is not None:
        tool = await _definition(session, server, name) if server and (name := called_tool(first)) else None
        if fault := stateless_fault(first, headers, tool):
            return Response(answering(first.request, fault), 400, media_type=JSON)

    # A request with no MCP session stands alone, in any revision, and is cancelled if its caller hangs up.
    connection = service.mcp.open(session, server)
    async with AsyncExitStack() as holding:
        holding.callback(connection.close)
        response = await _exchange(request, connection, messages, stream, batch, holding)
        if opens and stream.messages and not jsonrpc.decode(stream.messages[0]).error:
            service.mcp.keep(connection)
            holding.pop_all()
            response.headers["Mcp-Session-Id"] = connection.id
        elif stateless and stream.messages and not isinstance(response, Streamed):
            response.status_code = stateless_status(stream.messages[0])
        return response


async def _definition(session: Session, server: str, tool: str) -> Raw | None:
    async with session.using() as live:
        while not (found := live.servers.tool(server, tool)) and live.servers.status(server).state == "starting":
            await live.servers.changed()
        return found


async def _exchange(
    request: Request,
    connection: Connection,
    messages: list[Posted],
    stream: Stream,
    batch: bool,
    holding: AsyncExitStack | None = None,
) -> Response:
    """An answer that streams takes over what is in `holding`."""
    if not await connection.post(messages, stream):
        return Response(status_code=202)
    try:
        if not await stream.wait(_BRIEF_SECONDS):
            await while_connected(request.receive, stream.wait(KEEP_ALIVE_SECONDS if stream.takes_events else None))
    except BaseException:
        connection.release(stream)
        raise
    if stream.has_events or not (stream.ended and stream.messages):
        return _streamed(connection, stream, holding.pop_all() if holding else AsyncExitStack())
    connection.release(stream)
    return Response(b"[%b]" % b",".join(stream.messages) if batch else stream.messages[0], media_type=JSON)


def _streamed(connection: Connection, stream: Stream, holding: AsyncExitStack) -> Response:
    holding.callback(connection.release, stream)
    return Streamed(stream.events(), EVENT_HEADERS, EVENT_STREAM, holding)
