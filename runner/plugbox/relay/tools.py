"""A server's tools: the list that the relay keeps, and those that are disabled."""

import asyncio
import re
import time
from collections.abc import Callable, Collection, Iterable

from msgspec import Raw

from plugbox.relay import names as naming
from plugbox.relay.client import Call, Client
from plugbox.relay.definitions import MAX_NAME_LENGTH, Tool, usable
from plugbox.relay.redaction import Redactor
from plugbox.relay.upstream import Upstream
from plugbox.tasks import within
from plugbox.text import printable
from plugbox_bridge import jsonrpc
from plugbox_bridge.jsonrpc import Malformed, Message

MAX_TOOLS = 10_000
MAX_LIST_BYTES = 16 << 20
MAX_WARNINGS = 20
#: A list this old is still given at once, and then checked: not every server announces changes.
FRESH_SECONDS = 5.0
#: The least time between two listings, however often a server announces changes.
PAUSE_SECONDS = 0.25
#: How long a start waits for the list of a server that declares no tools, and so may never answer.
UNDECLARED_SECONDS = 2.0
EVERY_TOOL = "*"

_USUAL_PARAMS = frozenset({"name", "arguments", "_meta"})
_PUNCTUATION = re.compile(r"\0.*|[\W_]+", re.DOTALL)


def fold(name: str) -> str:
    """What a lenient reader may take for the same name: Go's JSON ignores case, and C ends a string at NUL."""
    return _PUNCTUATION.sub("", name).casefold()


def disabled_for(server: str, entries: Collection[str], others: Collection[str] = ()) -> frozenset[str]:
    """Return the tool names that entries of `disabledTools` give for one server, among the session's `others`.

    An entry is a bare name, or starts with the server's as any client spells it. Both readings count, since a tool's
    own name may look like that too.
    """
    if not entries:
        return frozenset()
    spelled = "|".join(map(re.escape, sorted(naming.server_spellings(server, others), key=len, reverse=True)))
    qualified = re.compile(rf"(?:mcp__?(?:plugin_.+?_)??)?(?:{spelled})(?:__|[_/.:])(.+)", re.DOTALL)
    whole = re.compile(rf"mcp__(?:plugin_.+_)?(?:{spelled})")
    found = {match[1] for match in map(qualified.fullmatch, entries) if match}
    return frozenset({*entries, *found, *([EVERY_TOOL] if any(map(whole.fullmatch, entries)) else [])})


class Tools:
    """Keeps a server's list of tools current, and filters calls and listings by what is disabled."""

    def __init__(self, server: str, redactor: Redactor, on_change: Callable[[], None]) -> None:
        self.disabled: frozenset[str] = frozenset()
        #: The names of the tools that are listed and not disabled.
        self.names: list[str] = []
        #: What was odd about the last listing.
        self.warnings: list[str] = []
        #: Whether the kept list is all that the server had when it was last asked.
        self.is_whole = False
        #: If set, only the tools whose definitions it accepts are listed and callable. Set it before a listing.
        self.approves: Callable[[Raw], bool] | None = None
        self._server, self._redactor, self._on_change = server, redactor, on_change
        self._listed: dict[str, Tool] = {}
        self._hidden: set[str] = set()
        self._folded: frozenset[str] = frozenset()
        self._listed_at = 0.0
        self._current = self._pages_fail = False
        self._needs_check = asyncio.Event()

    def definition(self, name: str) -> Raw | None:
        return tool.definition if (tool := self._listed.get(name)) else None

    def definitions(self) -> list[Raw]:
        """Every tool's definition, disabled or not."""
        return [tool.definition for tool in self._listed.values()]

    def matching(self, wanted: Collection[str]) -> set[str]:
        """Return the listed tools that have one of these names, as their own or as the one that a client shows."""
        return self._matching(wanted, self._listed)

    def disable(self, names: frozenset[str]) -> bool:
        """Set the disabled tools, and return whether that changed the list."""
        if names == self.disabled:
            return False
        before, self.disabled, self._folded = self.names, names, frozenset(map(fold, names))
        self._keep(self._listed)
        return self.names != before

    def recall(self, definitions: Iterable[Raw]) -> None:
        """Take a remembered list in place of the kept one."""
        self._keep(usable(definitions, self._redactor)[0])
        self.warnings, self.is_whole = [], False

    def admit(self, call: Call) -> None:
        """Refuse a call that this client may not make, and put the server's own name for the tool into it."""
        view, asked = call.client.view, call.tool
        if view and asked is not None:
            call.tool = view.original_name(asked, self.names)
            if view.only is not None and call.tool not in view.only:
                raise Malformed(f"the tool {asked!r:.200} is not among this agent's tools")
        if self.disabled or self.approves or (view and view.only is not None):
            self._check(call)
        if call.tool is not None:
            name = tool.real_name if (tool := self._listed.get(call.tool)) else call.tool
            if name != asked:
                call.params["name"] = jsonrpc.raw(name)

    def kept(self, client: Client) -> list[Raw]:
        """Return the kept list as a client sees it. If it is old, it is checked afterwards."""
        if time.monotonic() - self._listed_at > FRESH_SECONDS:
            self._needs_check.set()
        return self._shown(self._listed, self._hidden, client)

    def answer(self, call: Call) -> Message | None:
        """Answer a `tools/list` from the kept list, or return None if the server should."""
        # A client that asks again may know of a change that the server did not announce.
        is_first, call.client.has_listed = not call.client.has_listed, True
        if call.params.get("cursor", jsonrpc.NULL) != jsonrpc.NULL or not (is_first or self._pages_fail):
            return None
        return jsonrpc.success({"tools": self.kept(call.client)}) if self._current or self._pages_fail else None

    def as_shown(self, page: Message, client: Client) -> Message:
        """Return a page that the server sent, repaired and filtered for this client."""
        if page.error:
            return page
        result = jsonrpc.members(page.result)
        tools = usable(_entries(result), self._redactor)[0]
        hidden = self._hidden | self._matching(self.disabled, tools) | self._unapproved(tools)
        cursor = {"nextCursor": result["nextCursor"]} if "nextCursor" in result else {}
        rest = Message(result=jsonrpc.raw({key: it for key, it in result.items() if key != "tools"}))
        self._redactor.message(rest)
        return jsonrpc.success(jsonrpc.members(rest.result) | cursor | {"tools": self._shown(tools, hidden, client)})

    def outdate(self) -> None:
        self._current = False
        self._needs_check.set()

    async def load(self, server: Upstream) -> None:
        """Read the list of a server that has just started."""
        declared = "tools" in server.greeting.capabilities
        if not await within(None if declared else UNDECLARED_SECONDS, self._read(server, is_first=True)):
            self.recall([])
            self.outdate()
        # Some servers add tools once they know their client, and say so while the first list is on its way.
        elif declared and self._needs_check.is_set():
            await self._read(server)

    async def follow(self, server: Upstream, announce: Callable[[], None]) -> None:
        """Keep the list current. `announce` tells clients of a change that the server did not."""
        while True:
            await self._needs_check.wait()
            before, warned = self.definitions(), self.warnings
            unannounced = self._current or self._pages_fail or "tools" not in server.greeting.capabilities
            await self._read(server)
            if (changed := self.definitions() != before) or self.warnings != warned:
                self._on_change()
            if changed and unannounced:
                announce()
            await asyncio.sleep(PAUSE_SECONDS)

    async def _read(self, server: Upstream, *, is_first: bool = False) -> None:
        """If a later listing gives no tool because it fails, the last list stands."""
        self._needs_check.clear()
        self._listed_at = time.monotonic()
        entries, fault = await _read_pages(server)
        tools, warnings = usable(entries, self._redactor)
        if tools or is_first or not fault:
            self._keep(tools)
        if tools:
            server.greeting.capabilities.setdefault("tools", {"listChanged": True})
        self._listed_at, self.is_whole = time.monotonic(), not fault
        self._current = not fault and not self._needs_check.is_set()
        self._pages_fail = bool(fault and tools) and fault != _TOO_LONG
        if unapproved := sorted(self._unapproved(tools)):
            warnings.insert(0, f"These tools are not as plugbox.lock has them: {', '.join(unapproved):.1000}.")
        warnings = [fault, *warnings] if fault else warnings
        if len(warnings) > MAX_WARNINGS:
            warnings[MAX_WARNINGS:] = [f"{len(warnings) - MAX_WARNINGS} more tools were left out or renamed."]
        warnings = [self._redactor.secrets.redact(printable(it)) for it in warnings]
        news, self.warnings = [it for it in warnings if is_first or it not in self.warnings], warnings
        for warning in news:
            await server.peer.log_output(f"[plugbox] {warning}\n".encode())

    def _keep(self, tools: dict[str, Tool]) -> None:
        self._listed, self._hidden = tools, self._matching(self.disabled, tools) | self._unapproved(tools)
        self.names = [name for name in tools if name not in self._hidden]

    def _unapproved(self, tools: dict[str, Tool]) -> set[str]:
        return {name for name, it in tools.items() if not self.approves(it.definition)} if self.approves else set()

    def _matching(self, wanted: Collection[str], tools: dict[str, Tool]) -> set[str]:
        if not wanted or EVERY_TOOL in wanted:
            return set(tools) if wanted else set()
        found = {name for name, tool in tools.items() if name in wanted or tool.real_name in wanted}
        if aliases := {*wanted} - tools.keys():
            found |= naming.tools_spelled(aliases, self._server, tools)
        return found

    def _shown(self, tools: dict[str, Tool], hidden: set[str], client: Client) -> list[Raw]:
        view, names = client.view, [name for name in tools if name not in hidden]
        aliases = view.shown_names(self.names, names) if view else {}
        return [
            renamed(tools[name].definition, aliases[name])
            if aliases.get(name, name) != name
            else tools[name].definition
            for name in names
            if not view or view.only is None or name in view.only
        ]

    def _check(self, call: Call) -> None:
        """Refuse whatever a server could take for a call of a disabled tool."""
        tool = call.tool
        if tool in self._listed and tool not in self._hidden and call.params.keys() <= _USUAL_PARAMS:
            return
        names = [call.method] if tool is None else [tool, *call.params]
        if len(names) > jsonrpc.MAX_MEMBERS or max(map(len, names)) > MAX_NAME_LENGTH:
            limits = f"{jsonrpc.MAX_MEMBERS} parameters, and {MAX_NAME_LENGTH} characters in a name"
            raise Malformed(f"the limits are {limits}")
        if tool is None:
            if fold(call.method) == "toolscall":
                raise Malformed("the method is spelled `tools/call`", jsonrpc.METHOD_NOT_FOUND)
        elif self.approves and not (tool in self._listed and self.approves(self._listed[tool].definition)):
            raise Malformed(f"the tool {tool!r:.200} is not as plugbox.lock has it; review it with `plugbox lock`")
        elif tool in self._hidden or (tool not in self._listed and self._resembles_disabled(tool)):
            raise Malformed(f"the tool {tool!r:.200} is disabled in this session")
        elif any(key not in _USUAL_PARAMS and fold(key) == "name" for key in call.params):
            raise Malformed("the tool is named twice")

    def _resembles_disabled(self, unlisted: str) -> bool:
        folded = fold(unlisted)
        hidden = (fold(self._listed[name].real_name) for name in self._hidden)
        return EVERY_TOOL in self.disabled or folded in self._folded or folded in hidden


def renamed(entry: Raw, name: str) -> Raw:
    """Return a list's entry under another name."""
    return jsonrpc.raw(jsonrpc.members(entry) | {"name": name})


_TOO_LONG = f"Its list of tools is past the limit of {MAX_TOOLS} tools or {MAX_LIST_BYTES >> 20} MiB, and was cut."


def _entries(result: jsonrpc.Members) -> list[Raw]:
    # Go writes an empty list as null.
    entries = [] if result.get("tools") == jsonrpc.NULL else jsonrpc.items(result.get("tools"))
    if entries is None:
        raise Malformed("`tools` must be a list")
    if len(entries) > MAX_TOOLS:
        raise Malformed(f"a page may have at most {MAX_TOOLS} tools")
    return entries


async def _read_pages(server: Upstream) -> tuple[list[Raw], str | None]:
    """Return the entries of each page that could be read, and why there were no more if that is a fault."""
    entries: list[Raw] = []
    cursors: set[str] = set()
    size = 0
    params: dict[str, str] = {}
    while True:
        page = await server.ask("tools/list", params)
        if page.error:
            problem = jsonrpc.problem(page)
            if "tools" not in server.greeting.capabilities and problem.code == jsonrpc.METHOD_NOT_FOUND:
                return entries, None
            return entries, f"It refused to list {'more' if cursors else 'its'} tools: {problem.message[:1000]}"
        try:
            result = jsonrpc.members(page.result)
            entries += _entries(result)
        except Malformed as error:
            return entries, f"Its list of tools cannot be read: {error}."
        size += len(page.result)
        cursor = jsonrpc.read(result.get("nextCursor"), str)
        if size > MAX_LIST_BYTES or max(len(entries), len(cursors)) > MAX_TOOLS:
            return entries[:MAX_TOOLS], _TOO_LONG
        # Only 2026-07-28 says that an empty cursor is one. Earlier servers write it for "no more".
        if cursor is None or not (cursor or server.stateless):
            return entries, None
        if cursor in cursors:
            return entries, "Its list of tools repeats a cursor, so it may have more tools than these."
        cursors.add(cursor)
        params = {"cursor": cursor}
