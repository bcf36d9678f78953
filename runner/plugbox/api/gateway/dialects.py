"""Serves both the earlier gateway, of August 2026, and the later ones. The protocol has no version to tell them by."""

from contextlib import suppress
from dataclasses import dataclass, field
from weakref import WeakSet

from fastapi import Request

from plugbox.api.service import tenant_of
from plugbox.errors import FileConflict, FileNotFound, FileTooLarge, OutsideWorkspace
from plugbox.sessions.session import Session

#: The marks around the block that HarnessRouter's own runner adds to the instruction files which it writes.
_BLOCK_START, _BLOCK_END = b"<!-- harness-skills:begin -->", b"<!-- harness-skills:end -->"


@dataclass
class Dialect:
    """What the worker has learnt of the gateway that uses one principal's token."""

    #: It has done what only a later gateway does. So it acknowledges files, and knows the status `incomplete`.
    is_later: bool = False
    #: The sessions whose files it has listed since their last checkpoint.
    listed: WeakSet[Session] = field(default_factory=WeakSet)

    async def before_checkpoint(self, session: Session) -> None:
        """The earlier gateway sends no acknowledgement: for it, the checkpoint that follows a listing is one."""
        if session in self.listed and not (self.is_later or session.claimed):
            await session.files.acknowledge()
        self.listed.discard(session)


def dialect_of(request: Request) -> Dialect:
    dialects: dict[str, Dialect] = request.app.state.dialects
    return dialects.setdefault(tenant_of(request).name, Dialect())


async def remove_old_instructions(session: Session) -> None:
    """HarnessRouter's runner rewrites these files for each turn, so its checkpoint has an old system prompt."""
    for name in "AGENTS.md", "CLAUDE.md":
        with suppress(FileNotFound, FileConflict, FileTooLarge, OutsideWorkspace):
            _, _, block = (await session.files.read(name)).partition(_BLOCK_START)
            if block.rstrip().endswith(_BLOCK_END):
                await session.files.delete(name)
