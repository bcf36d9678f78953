"""Finds an agent's program, folders and last conversation in a sandbox, and starts its client there."""

import os
import re
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from plugbox.agents.adapter import Adapter, Launch, Setup
from plugbox.errors import UnsupportedBase
from plugbox.sandbox import layout
from plugbox.sandbox.guest import clients
from plugbox.sandbox.identity import AgentIdentity
from plugbox.sandbox.process import Process
from plugbox.sandbox.sandbox import Sandbox
from plugbox.sessions.commands import run_command

#: An id goes into command lines and file names.
CONVERSATION_ID = r"\A[A-Za-z0-9]([A-Za-z0-9._-]{0,126}[A-Za-z0-9])?\Z"
_VERSION_SECONDS = 10


class LastTurn(Struct, frozen=True):
    """Names the conversation to continue. It is stored beside that, so that a checkpoint holds both."""

    version: Literal[1]
    conversation: Annotated[str, Meta(pattern=CONVERSATION_ID)]
    #: New for each turn. It shows a kept client that another process, or a restore, has moved the conversation on.
    stamp: str
    #: Whether the conversation has images.
    vision: bool = False
    #: What hooks know the conversation by. They run before a client that picks its own id has done so.
    hook_id: str = ""


class AgentHome:
    """One agent's program, folders and records in a running sandbox."""

    def __init__(self, sandbox: Sandbox, agent: str, adapter: Adapter, identity: AgentIdentity) -> None:
        self._sandbox, self._agent, self._adapter, self.identity = sandbox, agent, adapter, identity
        self.state, self.scratch, self.cache = (
            f"{folder}/{agent}" for folder in (sandbox.conversations, layout.AGENT_TEMP, layout.CACHE)
        )
        self._record_file = f"{self.state}/last-turn.json"
        self.program = ""
        self.autoloaded: list[str] = []
        self.record: LastTurn | None = None
        self.record_damaged = False

    async def inspect(self) -> None:
        """Find the program and read the record. Raises `UnsupportedBase` if the client is not there."""
        adapter, path = self._adapter, self._sandbox.environment.get("PATH", "")
        folders = adapter.autoloaded + adapter.unavoidable
        answer = await self._sandbox.ask(
            clients.inspect,
            adapter.commands,
            adapter.natives,
            path,
            self._record_file,
            folders,
            identity=self.identity,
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
            self.record, self.record_damaged = None, bool(record)

    async def bring_over(self, conversation: str) -> None:
        """Copy into a user's project a conversation that the caller has named, from the session's own workspace."""
        if self._sandbox.workspace and re.match(CONVERSATION_ID, conversation):
            own = f"{layout.CONVERSATIONS}/{layout.OWN_PROJECT}/{self._agent}"
            identity = AgentIdentity(folders=(own,))
            await self._sandbox.ask(clients.bring_over, own, self.state, conversation, identity=identity)

    async def stage(self, launch: Launch, setup: Setup) -> bool:
        """Write a launch's files. Returns whether the saved conversation was damaged."""
        # Any other state folder is a sub-agent's, whose last conversation ended with its task.
        clear = [setup.scratch] if setup.state == self.state or setup.resume else [setup.scratch, setup.state]
        arguments = clear, launch.files, launch.links, launch.sql, setup.state, setup.conversation
        return bool(await self._sandbox.ask(clients.stage, *arguments, identity=self.identity))

    async def write(self, files: dict[str, str]) -> None:
        await self._sandbox.ask(clients.stage, [], files, {}, {}, identity=self.identity)

    async def spawn(self, launch: Launch, env: dict[str, str], *, terminal: bool = False) -> Process:
        env = env | launch.env
        return await self._sandbox.spawn(
            launch.argv, env=env, cwd=launch.cwd, terminal=terminal, identity=self.identity
        )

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

    async def remember(self, setup: Setup, hook_id: str) -> None:
        self.record = LastTurn(1, setup.conversation, os.urandom(8).hex(), setup.vision, hook_id)
        await self.write({self._record_file: msgspec.json.encode(self.record).decode()})
