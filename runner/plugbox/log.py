"""Structured logs on stderr, through structlog. That costs more to import than a sandbox to start, so it loads late."""

import atexit
import os
import select
import sys
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from functools import cache
from typing import Any, Literal

from plugbox.text import as_json

Level = Literal["debug", "info", "warning", "error"]

_RANKS = {"debug": 0, "info": 1, "warning": 2, "error": 3}
_BACKLOG_BYTES = 1 << 20
_LAST_LINES_SECONDS = 1
_threshold = _RANKS["warning"]
_as_json = False
#: Each gets the event and the rows of every line, whatever the level. The worker's metrics count them.
observers: list[Callable[[str, list[dict[str, Any]]], None]] = []


def configure(level: Level = "warning", *, json: bool | None = None) -> None:
    """Set what Plugbox logs, and how. A program that configures structlog itself keeps its own output."""
    global _threshold, _as_json
    _threshold, _as_json = _RANKS[level], _as_json if json is None else json


class _Stderr:
    """Writes lines to stderr without ever waiting for its reader. Past a backlog they are dropped, and counted."""

    def __init__(self) -> None:
        self.dropped = self._unreported = self._backlog_bytes = 0
        self._backlog: deque[bytes] = deque()
        self._lock = threading.RLock()
        self._writer: threading.Thread | None = None
        self._room = select.poll()
        self._room.register(2, select.POLLOUT)

    def write(self, lines: list[bytes]) -> None:
        """Write lines with as few system calls as a pipe takes without waiting."""
        each = max(1, select.PIPE_BUF // (max(map(len, lines), default=0) + 1))
        for at in range(0, len(lines), each):
            self._write(b"\n".join([*lines[at : at + each], b""]))

    def msg(self, line: str) -> None:
        self._write(line.encode(errors="replace") + b"\n")

    debug = info = warning = error = msg

    def finish(self) -> None:
        if self._writer:
            self._writer.join(_LAST_LINES_SECONDS)

    def _write(self, data: bytes) -> None:
        # A full disk or a reader that has gone must not fail the work that is logged.
        with self._lock, suppress(OSError):
            if sys.stderr is not sys.__stderr__:  # A progress display or a test has replaced it.
                sys.stderr.write(data.decode())
            elif not self._backlog and len(data) <= select.PIPE_BUF and self._room.poll(0):
                os.write(2, data)
            elif self._backlog_bytes > _BACKLOG_BYTES:
                self.dropped += data.count(b"\n")
                self._unreported += data.count(b"\n")
            else:
                self._backlog.append(data)
                self._backlog_bytes += len(data)
                if len(self._backlog) == 1:
                    self._writer = threading.Thread(target=self._write_backlog, name="plugbox-log", daemon=True)
                    self._writer.start()

    def _write_backlog(self) -> None:
        while True:
            with suppress(OSError), open(2, "wb", closefd=False) as stderr:
                stderr.write(self._backlog[0])
            with self._lock:
                self._backlog_bytes -= len(self._backlog.popleft())
                if not self._backlog:
                    dropped, self._unreported = self._unreported, 0
                    break
        if dropped:
            log.warning("log_lines_dropped", count=dropped, reason="Nothing was reading stderr.")


_STDERR = _Stderr()
atexit.register(_STDERR.finish)


def dropped_lines() -> int:
    """Return how many lines this process has dropped, because nothing read its stderr."""
    return _STDERR.dropped


@cache
def _output(json: bool) -> Callable[[Level, str, list[dict[str, Any]]], None]:
    import structlog
    from structlog import dev, processors

    def as_json_lines(level: Level, event: str, rows: list[dict[str, Any]]) -> None:
        """A worker logs each tool call, and a logger's chain for each would cost a twentieth of the call."""
        shared = {"event": event, "level": level, "timestamp": datetime.now(UTC)}
        lines = (fields | shared for fields in rows)
        _STDERR.write(
            [as_json(processors.format_exc_info(None, level, it) if "exc_info" in it else it) for it in lines]
        )

    def through_logger(level: Level, event: str, rows: list[dict[str, Any]]) -> None:
        for fields in rows:
            getattr(logger, level)(event, **fields)

    if structlog.is_configured():
        logger = structlog.get_logger("plugbox")
    elif json:
        return as_json_lines
    else:
        render = dev.ConsoleRenderer(colors=False, repr_native_str=True, exception_formatter=dev.plain_traceback)
        logger = structlog.wrap_logger(_STDERR, [processors.add_log_level, processors.TimeStamper(fmt="iso"), render])
    return through_logger


class Log:
    """A logger with bound fields, such as the session's id."""

    def __init__(self, parent: "Log | None" = None, /, **fields: Any) -> None:
        #: The logger that this one hands its lines to.
        self.parent = parent
        self.fields = fields

    def bind(self, **fields: Any) -> "Log":
        return Log(self, **fields)

    def enabled(self, level: Level) -> bool:
        return self.parent.enabled(level) if self.parent else _RANKS[level] >= _threshold or bool(observers)

    def debug(self, event: str, **fields: Any) -> None:
        self.several("debug", event, [fields])

    def info(self, event: str, **fields: Any) -> None:
        self.several("info", event, [fields])

    def warning(self, event: str, **fields: Any) -> None:
        self.several("warning", event, [fields])

    def error(self, event: str, **fields: Any) -> None:
        self.several("error", event, [fields])

    def several(self, level: Level, event: str, rows: list[dict[str, Any]]) -> None:
        """Write a line for each row of fields."""
        if self.fields:
            rows = [self.fields | fields for fields in rows]
        if self.parent:
            self.parent.several(level, event, rows)
            return
        for observe in observers:
            observe(event, rows)
        if _RANKS[level] >= _threshold:
            _output(_as_json)(level, event, rows)


log = Log()
