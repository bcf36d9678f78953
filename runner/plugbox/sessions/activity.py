"""A bounded record of the tools that a session's plugins were called for, and of the hosts that they asked for."""

import asyncio
import fcntl
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Struct

from plugbox.log import Level, Log, log
from plugbox.state import opened_folder, replacing
from plugbox.tasks import Tasks

MOST_FOR_EACH_PLUGIN = 200
_FILE = "activity.json"
_SAVE_SECONDS = 5

Kind = Literal["tool", "host"]
_Key = tuple[str | None, Kind, str, str]


class Use(Struct):
    """How often one tool was called, or one host asked for, with one outcome."""

    plugin: str | None
    kind: Kind
    #: `SERVER/TOOL`, or a host with its port.
    name: str
    outcome: str
    count: int = 0
    #: Unix seconds.
    last: float = 0
    #: For a refused host, how to allow it.
    fix: str | None = None


class _Contents(Struct):
    """The file."""

    format: Literal[1]
    uses: list[Use]


class ActivityLog(Log):
    """A session's logger. It counts the audit lines that pass through it, whether or not they are written."""

    def __init__(self, session_id: str, folder: Path) -> None:
        super().__init__(log, session=session_id)
        #: The plugin of each server.
        self.plugins: dict[str, str] = {}
        self._folder = folder
        self._unsaved: dict[_Key, Use] = {}
        self._tasks = Tasks()
        self._saving: asyncio.Task[None] | None = None

    def enabled(self, level: Level) -> bool:
        return level == "info" or super().enabled(level)

    def several(self, level: Level, event: str, rows: list[dict[str, Any]]) -> None:
        for row in rows:
            if event == "tool_call":
                self._count((self.plugins.get(row["server"]), "tool", f"{row['server']}/{row['tool']}", row["outcome"]))
            elif event == "connection" and row["via"] != "model":
                host = f"[{row['host']}]" if ":" in row["host"] else row["host"]
                name = f"{host[:260]}:{row['port']}" if row["port"] else host[:260]
                self._count((row.get("plugin"), "host", name, row["outcome"])).fix = row.get("fix")
        if super().enabled(level):
            super().several(level, event, rows)

    async def save(self) -> None:
        """Write what has been counted, now."""
        await self._tasks.aclose()
        await self._write()

    def _count(self, key: _Key) -> Use:
        if not (use := self._unsaved.get(key)):
            if len(self._unsaved) > MOST_FOR_EACH_PLUGIN * (len(self.plugins) + 1) * 2:
                self._unsaved = {_key(it): it for it in _newest(self._unsaved.values())}
            use = self._unsaved[key] = Use(*key)
            if not self._saving or self._saving.done():
                self._saving = self._tasks.start(self._save_soon())
        use.count += 1
        use.last = time.time()
        return use

    async def _save_soon(self) -> None:
        while self._unsaved:
            await asyncio.sleep(_SAVE_SECONDS)
            await self._write()

    async def _write(self) -> None:
        unsaved, self._unsaved = self._unsaved, {}
        if unsaved:
            await asyncio.shield(asyncio.to_thread(_add_to_file, self._folder, list(unsaved.values())))


def read_activity(folder: Path) -> list[Use]:
    """Return the record in a session's folder. This blocks."""
    try:
        return msgspec.json.decode((folder / _FILE).read_bytes(), type=_Contents).uses
    except (FileNotFoundError, NotADirectoryError):
        return []
    except (msgspec.DecodeError, UnicodeError) as error:
        log.warning("activity_unreadable", file=str(folder / _FILE), damage=str(error))
        return []


def merged(uses: Iterable[Use]) -> list[Use]:
    """Return the uses with those of one thing added up, oldest first."""
    totals: dict[_Key, Use] = {}
    for use in sorted(uses, key=lambda use: use.last):
        earlier = totals.pop(_key(use), None)
        totals[_key(use)] = msgspec.structs.replace(use, count=use.count + (earlier.count if earlier else 0))
    return list(totals.values())


def _key(use: Use) -> _Key:
    return use.plugin, use.kind, use.name, use.outcome


def _newest(uses: Iterable[Use]) -> list[Use]:
    """The bound is for each plugin, so that none can push another's entries out."""
    by_plugin: dict[str | None, list[Use]] = {}
    for use in merged(uses):
        by_plugin.setdefault(use.plugin, []).append(use)
    return [use for own in by_plugin.values() for use in own[-MOST_FOR_EACH_PLUGIN:]]


def _add_to_file(folder: Path, uses: list[Use]) -> None:
    # The session may have been removed, and a full disk must not fail its stop.
    with suppress(OSError), opened_folder(folder) as descriptor:
        fcntl.flock(descriptor, fcntl.LOCK_EX)  # Other commands of the session add to the same file.
        with replacing(folder / _FILE) as file:
            file.write(msgspec.json.encode(_Contents(1, _newest([*read_activity(folder), *uses]))))
