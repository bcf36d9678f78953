"""Structured logs on stderr. structlog costs more to import than a sandbox to start, so it loads late."""

import sys
from contextlib import suppress
from datetime import UTC, datetime
from functools import cache
from typing import Any, Literal

import msgspec

Level = Literal["debug", "info", "warning", "error"]
_RANKS = {"debug": 0, "info": 1, "warning": 2, "error": 3}
_threshold = _RANKS["warning"]
_as_json = False


def configure(level: Level = "warning", *, json: bool | None = None) -> None:
    """Set what Plugbox logs, and how. A program that configures structlog itself keeps its own output."""
    global _threshold, _as_json
    _threshold, _as_json = _RANKS[level], _as_json if json is None else json


class _Stderr:
    """Looks stderr up for each line, since a progress display replaces it while it runs."""

    def msg(self, line: str) -> None:
        with suppress(OSError):  # A full disk or a reader that has gone must not fail the work that is logged.
            sys.stderr.write(line + "\n")

    debug = info = warning = error = msg


@cache
def _backend(as_json: bool) -> Any:
    import structlog
    from structlog import dev, processors

    if structlog.is_configured():
        return structlog.get_logger("plugbox")
    render: list[Any] = (
        [processors.format_exc_info, processors.JSONRenderer()]
        if as_json
        else [dev.ConsoleRenderer(colors=False, repr_native_str=True, exception_formatter=dev.plain_traceback)]
    )
    stamps: list[Any] = [processors.add_log_level, processors.TimeStamper(fmt="iso")]
    return structlog.wrap_logger(_Stderr(), processors=[*stamps, *render]).bind()


class Log:
    """A logger with bound fields, such as the session's id."""

    def __init__(self, **fields: Any) -> None:
        self._fields = fields

    def bind(self, **fields: Any) -> "Log":
        return Log(**self._fields | fields)

    def enabled(self, level: Level) -> bool:
        return _RANKS[level] >= _threshold

    def debug(self, event: str, **fields: Any) -> None:
        self._emit("debug", event, fields)

    def info(self, event: str, **fields: Any) -> None:
        self._emit("info", event, fields)

    def warning(self, event: str, **fields: Any) -> None:
        self._emit("warning", event, fields)

    def error(self, event: str, **fields: Any) -> None:
        self._emit("error", event, fields)

    def _emit(self, level: Level, event: str, fields: dict[str, Any]) -> None:
        if self.enabled(level):
            fields = self._fields | fields
            if not (_as_json and "exc_info" not in fields and _write_json(level, event, fields)):
                getattr(_backend(_as_json), level)(event, **fields)


def _write_json(level: Level, event: str, fields: dict[str, Any]) -> bool:
    """The line that structlog would write, at a fraction of the cost: a worker writes one for each tool call."""
    try:
        line = msgspec.json.encode(fields | {"event": event, "level": level, "timestamp": datetime.now(UTC)})
    except (TypeError, ValueError):
        return False
    _Stderr().msg(line.decode())
    return True


log = Log()
