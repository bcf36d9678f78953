"""An MCP server of Plugbox's own, which runs in the worker and is reached through a relay like any other."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

from msgspec import UNSET, Raw, Struct

from plugbox.errors import PlugboxError
from plugbox.log import log
from plugbox.relay import revisions
from plugbox.relay.link import Link
from plugbox.tasks import Tasks
from plugbox_bridge import jsonrpc
from plugbox_bridge.jsonrpc import Id, Message

Json = dict[str, Any]


class LocalTool(Struct, frozen=True):
    """A tool that the worker serves itself. `run` takes the unchecked arguments, and returns the MCP result."""

    name: str
    description: str
    input_schema: Json
    run: Callable[[Json], Awaitable[Json]]
    #: Its definition's `_meta`.
    meta: Json = {}

    @property
    def definition(self) -> Json:
        entry = {"name": self.name, "description": self.description, "inputSchema": self.input_schema}
        return entry | ({"_meta": self.meta} if self.meta else {})


class LocalPrompt(Struct, frozen=True):
    """A prompt that the worker serves itself. `render` takes the values of `arguments`, and returns the message."""

    name: str
    description: str
    arguments: list[Json]
    render: Callable[[Json], Awaitable[str]]


class _Params(Struct, rename="camel"):
    """The parameters of any request to a local server."""

    name: str = ""
    arguments: Json | None = None
    request_id: Id = 0


def text_result(text: str, *, is_error: bool = False) -> Json:
    return {"content": [{"type": "text", "text": text}]} | ({"isError": True} if is_error else {})


class LocalServer:
    """Serves tools and prompts, and is the link to itself. A `PlugboxError` of a tool becomes an `isError` result."""

    backlog = 0

    def __init__(self, tools: Iterable[LocalTool] = (), prompts: Iterable[LocalPrompt] = ()) -> None:
        self.tools, self.prompts = {it.name: it for it in tools}, {it.name: it for it in prompts}
        self._outbox: asyncio.Queue[bytes] = asyncio.Queue()
        self._running: dict[Id, asyncio.Task[None]] = {}
        self._tasks = Tasks()
        self._is_open = False

    def replace(self, tools: Iterable[LocalTool], prompts: Iterable[LocalPrompt] = ()) -> None:
        """Serve these from now on, and announce each list that has changed."""
        before = self.lists()
        self.tools, self.prompts = {it.name: it for it in tools}, {it.name: it for it in prompts}
        for kind, entries in self.lists().items():
            if self._is_open and entries != before[kind]:
                self._outbox.put_nowait(jsonrpc.encode(jsonrpc.notification(f"notifications/{kind}/list_changed")))

    async def open(self) -> Link:
        self._outbox, self._is_open = asyncio.Queue(), True
        return self

    def send(self, message: bytes) -> None:
        request = jsonrpc.decode(message)
        if request.id is not UNSET and request.id is not None:
            self._running[request.id] = self._tasks.start(self._serve(request.id, request.method or "", request.params))
        elif (params := jsonrpc.read(request.params, _Params)) and (task := self._running.pop(params.request_id, None)):
            task.cancel()

    async def drain(self) -> None:
        """Return at once, since each message is taken when it is sent."""

    async def receive(self) -> bytes:
        return await self._outbox.get()

    async def explain(self) -> str:
        return "it was closed"

    async def aclose(self) -> None:
        await self._tasks.aclose()
        self._running.clear()

    def lists(self) -> dict[str, list[Json]]:
        """Return the entries of the lists of `tools` and of `prompts`."""
        tools, prompts = self.tools.values(), self.prompts.values()
        return {
            "tools": [it.definition for it in tools],
            "prompts": [{"name": it.name, "description": it.description, "arguments": it.arguments} for it in prompts],
        }

    async def answer(self, method: str, params: Raw) -> Message:
        """Return the answer to one request."""
        try:
            return await self._run(method, jsonrpc.read(params or b"{}", _Params))
        except PlugboxError as error:
            if method == "tools/call":
                return jsonrpc.success(text_result(error.message, is_error=True))
            return jsonrpc.failure(jsonrpc.INVALID_PARAMS, error.message)
        except Exception as error:
            log.error("local_server_failed", exc_info=error)
            return jsonrpc.failure(jsonrpc.INTERNAL_ERROR, f"Plugbox failed with {type(error).__name__}.")

    async def _serve(self, request: Id, method: str, params: Raw) -> None:
        answer = await self.answer(method, params)
        self._running.pop(request, None)
        answer.id = request
        self._outbox.put_nowait(jsonrpc.encode(answer))

    async def _run(self, method: str, params: _Params | None) -> Message:
        if params is None:
            return jsonrpc.failure(jsonrpc.INVALID_PARAMS, "`name` must be a string, and `arguments` an object.")
        match method:
            case "initialize":
                offered = {kind: {"listChanged": True} for kind in ("tools", "prompts")}
                revision = revisions.HANDSHAKE_REVISIONS[-1]
                return jsonrpc.success({"protocolVersion": revision, "capabilities": offered})
            case "ping":
                return jsonrpc.success({})
            case "tools/list" | "prompts/list":
                kind = method.removesuffix("/list")
                return jsonrpc.success({kind: self.lists()[kind]})
            case "tools/call" if tool := self.tools.get(params.name):
                return jsonrpc.success(await tool.run(params.arguments or {}))
            case "prompts/get" if prompt := self.prompts.get(params.name):
                content = {"type": "text", "text": await prompt.render(params.arguments or {})}
                return jsonrpc.success({"messages": [{"role": "user", "content": content}]})
            case "tools/call" | "prompts/get":
                return jsonrpc.failure(jsonrpc.INVALID_PARAMS, f"Nothing is named {params.name!r:.200}.")
        return jsonrpc.failure(jsonrpc.METHOD_NOT_FOUND, f"The method {method!r:.200} is unknown.")
