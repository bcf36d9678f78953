"""Structured logs on stderr. structlog costs more to import than a sandbox to start, so it loads late."""

import sys
from datetime import UTC, datetime
from functools import cache
from typing import Any, Literal

from plugbox.text import as_json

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
        try:
            sys.stderr.write(line + "\n")
        except OSError:
            return  # A full disk or a reader that has gone must not fail the work that is logged.

    debug = info = warning = error = msg


_STDERR = _Stderr()


@cache
def _console() -> Any:
    import structlog
    from structlog import dev, processors

    if structlog.is_configured():
        return structlog.get_logger("plugbox")
    render = dev.ConsoleRenderer(colors=False, repr_native_str=True, exception_formatter=dev.plain_traceback)
    steps: list[Any] = [processors.add_log_level, processors.TimeStamper(fmt="iso"), render]
    return structlog.wrap_logger(_STDERR, processors=steps).bind()


class Log:
    """A logger with bound fields, such as the session's id."""

    def __init__(self, **fields: Any) -> None:
        self._fields = fields

    def bind(self, **fields: Any) -> "Log":
        return Log(**self._fields | fields)

    def enabled(self, level: Level) -> bool:
        return _RANKS[level] >= _threshold

    def debug(self, event: str, **fields: Any) -> None:
        self.several("debug", event, [fields])

    def info(self, event: str, **fields: Any) -> None:
        self.several("info", event, [fields])

    def warning(self, event: str, **fields: Any) -> None:
        self.several("warning", event, [fields])

    def error(self, event: str, **fields: Any) -> None:
        self.several("error", event, [fields])

    def several(self, level: Level, event: str, rows: list[dict[str, Any]]) -> None:
        """A line for each row of fields."""
        if not self.enabled(level):
            return
        if _as_json:
            _STDERR.msg(b"\n".join([_json_line(level, event, self._fields | fields) for fields in rows]).decode())
        else:
            for fields in rows:
                getattr(_console(), level)(event, **self._fields | fields)


def _json_line(level: Level, event: str, fields: dict[str, Any]) -> bytes:
    """Not through structlog's processors, since a worker writes a line for each tool call."""
    if error := fields.pop("exc_info", None):
        from traceback import format_exception

        fields["exception"] = "".join(format_exception(error)).rstrip()
    return as_json(fields | {"event": event, "level": level, "timestamp": datetime.now(UTC)})


log = Log()
