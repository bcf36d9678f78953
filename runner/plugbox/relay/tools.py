"""A server's tools: the list that the relay keeps, and those that are disabled."""

import asyncio
import re
import time
from collections.abc import Callable, Iterable, Mapping, Sequence

from msgspec import Raw, Struct

from plugbox.relay.client import Call, Client
from plugbox.relay.upstream import Upstream
from plugbox_bridge import jsonrpc
from plugbox_bridge.jsonrpc import Malformed, Message

MAX_TOOLS = 10_000
MAX_NAME_LENGTH = 1024
MAX_LIST_BYTES = 16 << 20
#: A list this old is still given at once, and then checked: not every server announces changes.
FRESH_SECONDS = 5.0
#: The least time between two listings, however often a server announces changes.
PAUSE_SECONDS = 0.25

#: Gives each tool's name the one that agents see, one to one.
Rename = Callable[[Sequence[str]], Mapping[str, str]]

_PUNCTUATION = re.compile(r"\0.*|[\W_]+", re.DOTALL)


class _Tool(Struct):
    name: str


def fold(name: str) -> str:
    """What a lenient reader may take for the same name: Go's JSON ignores case, and C ends a string at NUL."""
    return _PUNCTUATION.sub("", name).casefold()


def disabled_for(server: str, entries: Iterable[str]) -> frozenset[str]:
    """An entry is a bare name or `server/tool`. Since a tool's own name may hold a slash, both readings count."""
    return frozenset(name for entry in entries for name in (entry, entry.removeprefix(f"{server}/")))


class Tools:
    """Keeps a server's list of tools current, and filters calls and listings by what is disabled."""

    def __init__(self, on_change: Callable[[], None]) -> None:
        self.disabled: frozenset[str] = frozenset()
        self._folded: frozenset[str] = frozenset()
        self._on_change = on_change
        self._listed: dict[str, Raw] = {}
        self._listed_at = 0.0
        self._current = False
        self._needs_check = asyncio.Event()
        self._rename: Rename | None = None
        self._real_names: dict[str, str] | None = None

    def definition(self, name: str) -> Raw | None:
        return self._listed.get(name)

    @property
    def names(self) -> list[str]:
        return [name for name in self._listed if name not in self.disabled]

    def disable(self, names: frozenset[str]) -> bool:
        """Whether that changes the list."""
        if names == self.disabled:
            return False
        before = self.names
        self.disabled, self._folded, self._real_names = names, frozenset(map(fold, names)), None
        return self.names != before

    def rename_with(self, rename: Rename | None) -> None:
        self._rename, self._real_names = rename, None

    def restore_name(self, call: Call) -> None:
        """Turn the name that an agent sees back into the server's."""
        if self._rename and call.tool is not None:
            if self._real_names is None:
                self._real_names = {shown: name for name, shown in self._rename(self.names).items()}
            if (name := self._real_names.get(call.tool, call.tool)) != call.tool:
                call.tool, call.params["name"] = name, jsonrpc.raw(name)

    def check(self, call: Call) -> None:
        """Refuse whatever a server could take for a call of a disabled tool."""
        names = [call.method] if call.tool is None else [call.tool, *call.params]
        if len(names) > jsonrpc.MAX_MEMBERS or max(map(len, names)) > MAX_NAME_LENGTH:
            raise Malformed(
                f"the limits are {jsonrpc.MAX_MEMBERS} parameters, and {MAX_NAME_LENGTH} characters in a name"
            )
        if call.tool is None:
            if fold(call.method) == "toolscall":
                raise Malformed("the method is spelled `tools/call`", jsonrpc.METHOD_NOT_FOUND)
        elif call.tool in self.disabled or (call.tool not in self._listed and fold(call.tool) in self._folded):
            raise Malformed(f"the tool {call.tool!r:.200} is disabled in this session")
        elif any(key not in ("name", "arguments", "_meta") and fold(key) == "name" for key in call.params):
            raise Malformed("the tool is named twice")

    def remembered(self) -> Message | None:
        """The whole list in one page, unless the server has announced a change since."""
        if time.monotonic() - self._listed_at > FRESH_SECONDS:
            self._needs_check.set()
        return jsonrpc.success({"tools": [self._listed[name] for name in self.names]}) if self._current else None

    def as_shown(self, page: Message, client: Client) -> Message:
        """A page of the list without what is disabled, and for an agent with the names that it can use."""
        rename = self._rename if client.agent else None
        if page.error or not (self.disabled or rename):
            return page
        result = jsonrpc.members(page.result)
        tools = {name: entry for name, entry in _named(result) if name not in self.disabled}
        if rename:
            shown = rename([*dict.fromkeys([*self.names, *tools])])
            self._real_names = {alias: name for name, alias in shown.items()}
            for name in (name for name in list(tools) if shown[name] != name):
                tools[name] = jsonrpc.raw(jsonrpc.members(tools[name]) | {"name": shown[name]})
        return jsonrpc.success(result | {"tools": list(tools.values())})

    def outdate(self) -> None:
        self._current = False
        self._needs_check.set()

    async def load(self, server: Upstream) -> None:
        """Read the list of a server that has just started."""
        self._listed, self._real_names = {}, None
        await self._read(server)
        # Some servers add tools once they know their client, and say so while the first list is on its way.
        if self._needs_check.is_set():
            await self._read(server)

    async def _read(self, server: Upstream) -> bool:
        """Whether the list is another than before. If the server gives none, the last one stands."""
        self._needs_check.clear()
        listed = await _read_pages(server)
        self._listed_at = time.monotonic()
        self._current = listed is not None and not self._needs_check.is_set()
        if listed is None or list(listed.items()) == list(self._listed.items()):
            return False
        self._listed, self._real_names = listed, None
        return True

    async def follow(self, server: Upstream, announce: Callable[[], None]) -> None:
        """Keep the list current. `announce` tells clients of a change that the server did not."""
        while True:
            await self._needs_check.wait()
            unannounced = self._current
            if await self._read(server):
                self._on_change()
                if unannounced:
                    announce()
            await asyncio.sleep(PAUSE_SECONDS)


def _named(result: jsonrpc.Members) -> list[tuple[str, Raw]]:
    tools = jsonrpc.items(result.get("tools"))
    if tools is None or len(tools) > MAX_TOOLS:
        raise Malformed(f"`tools` must be a list of at most {MAX_TOOLS}")
    return [(tool.name, entry) for entry in tools if (tool := jsonrpc.read(entry, _Tool))]


async def _read_pages(server: Upstream) -> dict[str, Raw] | None:
    """None if there is no list to keep. Clients' requests for it then go to the server."""
    if "tools" not in server.greeting.capabilities:
        return None
    listed: dict[str, Raw] = {}
    cursors: set[str] = set()
    size = 0
    params: dict[str, str] = {}
    while True:
        page = await server.ask("tools/list", params)
        try:
            result = jsonrpc.members(page.result)
            listed.update(_named(result))
        except Malformed:
            return None
        size += len(page.result)
        cursor = jsonrpc.read(result.get("nextCursor"), str)
        if size > MAX_LIST_BYTES or max(len(listed), len(cursors)) > MAX_TOOLS or cursor in cursors:
            return None
        if not cursor:
            return listed
        cursors.add(cursor)
        params = {"cursor": cursor}
