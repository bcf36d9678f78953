"""One message of a client on its way to the server."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING, Any

from msgspec import UNSET, UnsetType

from plugbox.relay import revisions, wire
from plugbox.relay.wire import Id, Malformed, Message

if TYPE_CHECKING:
    from plugbox.relay.client import Batch, Client


class Call:
    """A request, or a notification if it has no id. Its parameters are taken apart by one level."""

    #: What the relay calls it. The server also sees this as its progress token.
    number = 0
    #: Its id at the server, while the server has it.
    sent_as: int | None = None
    tool: str | None = None
    progress_token = wire.ABSENT
    #: The revision that a 2026-07-28 request names for itself, and the least level of the log lines it wants.
    revision: str | None = None
    level: str | None = None
    done = refused = False

    def __init__(self, client: Client, message: Message, size: int, batch: Batch | None) -> None:
        self.client = client
        self.id: Id | UnsetType = UNSET if message.id is None else message.id
        self.method = message.method or ""
        #: What it costs to hold, in bytes.
        self.weight = size + 1024
        self.batch = batch
        self.started = time.monotonic()
        self.capabilities: dict[str, Any] = client.capabilities
        self.has_params = bool(message.params)
        self.params: wire.Members = {}
        self.meta: wire.Members = {}

    def parse(self, message: Message) -> None:
        self.params = wire.members(message.params)
        if self.method == "tools/call":
            self.tool = _text(self.params, "name")
        elif self.method == "initialize":
            self.capabilities = wire.read_small(self.params.get("capabilities"), dict[str, Any]) or {}
            return
        if (meta := self.params.get("_meta")) is None or meta == wire.NULL:
            return
        self.meta = wire.members(meta)
        if self.id is not UNSET and (token := self.meta.get("progressToken", wire.NULL)) != wire.NULL:
            self.progress_token = token.copy()
        if revisions.META_REVISION in self.meta:
            self.revision = _text(self.meta, revisions.META_REVISION)
            self.capabilities = wire.read_small(self.meta.get(revisions.META_CAPABILITIES), dict[str, Any]) or {}
            self.level = wire.read(self.meta.get(revisions.META_LEVEL), str)

    def text(self, name: str) -> str:
        """A parameter that must be a string."""
        return _text(self.params, name)


def _text(members: wire.Members, name: str) -> str:
    if (text := wire.read_small(members.get(name), str)) is None:
        raise Malformed(f"`{name}` must be a string")
    return text
