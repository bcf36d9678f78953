"""Finds an agent's program, folders and last conversation in a sandbox, and keeps its client between turns."""

import os
import re
from typing import Annotated, Literal
from weakref import WeakKeyDictionary

import msgspec
from msgspec import Meta, Struct

from plugbox.agents.adapter import Adapter, Setup
from plugbox.agents.process import ClientProcess
from plugbox.errors import UnsupportedBase
from plugbox.gate.model.route import CredentialRoute
from plugbox.plugins.configuration.composition import Composition
from plugbox.sandbox import layout
from plugbox.sandbox.guest import clients
from plugbox.sessions.commands import run_command
from plugbox.sessions.live import Live
from plugbox.tasks import uninterrupted

#: An id goes into command lines and file names.
CONVERSATION_ID = r"\A[A-Za-z0-9]([A-Za-z0-9._-]{0,126}[A-Za-z0-9])?\Z"
_VERSION_SECONDS = 10


class LastTurn(Struct, frozen=True):
    """Names the conversation to continue. It is stored beside that, so that a checkpoint holds both."""

    version: Literal[1]
    conversation: Annotated[str, Meta(pattern=CONVERSATION_ID)]
    #: New for each turn. It shows a kept client that another process, or a restore, has moved the conversation on.
    stamp: str


class ClientInputs(Struct, frozen=True):
    """All that a running client depends on. If any of it changes, the client is started again."""

    record: LastTurn | None
    setup: Setup
    composition: Composition
    env: dict[str, str]


class KeptClient(Struct, frozen=True):
    """A client that stays running for the next turn."""

    client: ClientProcess
    inputs: ClientInputs
    #: Closed. The next turn's route takes over its address and placeholder, which the client has.
    route: CredentialRoute


_kept: WeakKeyDictionary[Live, KeptClient] = WeakKeyDictionary()


class AgentHome:
    """One agent's program, folders and records in a running sandbox."""

    def __init__(self, live: Live, agent: str, adapter: Adapter) -> None:
        self._live, self._sandbox, self._agent, self._adapter = live, live.sandbox, agent, adapter
        self.state, self.scratch, self.cache = (
            f"{folder}/{agent}" for folder in (f"{layout.HOME}/.plugbox", layout.RUN, layout.CACHE)
        )
        self._record_file = f"{self.state}/last-turn.json"
        self.program = ""
        self.autoloaded: list[str] = []
        self.record: LastTurn | None = None

    async def inspect(self) -> None:
        """Find the program and read the record. Raises `UnsupportedBase` if the client is not there."""
        adapter, path = self._adapter, self._sandbox.environment.get("PATH", "")
        folders = adapter.autoloaded + adapter.unavoidable
        answer = await self._sandbox.ask(
            clients.inspect, adapter.commands, adapter.natives, path, self._record_file, folders
        )
        self.program, _, rest = answer.decode(errors="replace").partition("\0")
        if not self.program:
            raise UnsupportedBase(
                f"The agent `{self._agent}` is not installed. Run `{adapter.install}` on the worker. With Docker, set "
                "`agents = true` in [docker] (PLUGBOX_DOCKER__AGENTS=true), or use an image that has it.",
                param="agent",
            )
        record, *self.autoloaded = rest.split("\0")
        if found := [path for path in self.autoloaded if os.path.dirname(path) in adapter.unavoidable]:
            raise UnsupportedBase(
                f"The agent `{self._agent}` would obey {found[0]}, which is no part of the configuration, and cannot "
                "be told not to. Move it away, or use another agent.",
                param="agent",
            )
        try:
            self.record = msgspec.json.decode(record, type=LastTurn)
        except (msgspec.DecodeError, RecursionError):
            self.record = None

    async def missing_runtime(self) -> str | None:
        """Why the client cannot run, if that is its runtime. Asking takes time, so it is left until a start fails."""
        if not self._adapter.runtime:
            return None
        program, least = self._adapter.runtime
        done = await run_command(self._sandbox, ["sh", "-c", f"{program} --version"], b"", None, "/", _VERSION_SECONDS)
        version = found[0].decode() if (found := re.search(rb"\d{1,9}(\.\d{1,9}){1,2}", done.stdout)) else ""
        if done.timed_out or (version and [*map(int, version.split("."))] >= [*map(int, least.split("."))]):
            return None
        return f"The agent `{self._agent}` needs `{program}` {least} or later, and the sandbox has {version or 'none'}."

    async def remember(self, conversation: str) -> None:
        self.record = LastTurn(1, conversation, os.urandom(8).hex())
        await self._sandbox.ask(
            clients.stage, [], {self._record_file: msgspec.json.encode(self.record).decode()}, {}, {}
        )

    @property
    def last_route(self) -> CredentialRoute | None:
        return kept.route if (kept := _kept.get(self._live)) else None

    def keep(self, kept: KeptClient) -> None:
        kept.client.warm = True
        _kept[self._live] = kept

    async def take(self, inputs: ClientInputs) -> ClientProcess | None:
        """The kept client, if it still runs and nothing has changed. Any other is ended."""
        if not (kept := _kept.pop(self._live, None)):
            return None
        if kept.inputs == inputs and kept.client.process.status is None:
            return kept.client
        await uninterrupted(kept.client.aclose())
        return None
