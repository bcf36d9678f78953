"""Prometheus metrics of what sessions do: tokens, tool calls, connections, spares and failures."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from itertools import groupby, product
from operator import itemgetter
from typing import Any

from msgspec.structs import asdict
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from plugbox import log
from plugbox.api.service import Service
from plugbox.worker.transcript import TurnSummary

_CALL_SECONDS = (0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10, 60, 300)
_CALL_OUTCOMES = ("ok", "tool_error", "input_required", "failed", "refused", "cancelled")
_FAILURES = ("sandbox_ended", "server_failed", "server_restarting")


@contextmanager
def counting_sessions(service: Service) -> Iterator[None]:
    """Add these metrics to the service's, and count this process's events during the block."""
    registry, runner = service.metrics.registry, service.worker.runner
    spares = Gauge("plugbox_spares", "Sandboxes that wait for a session.", ["kind"], registry=registry)
    spares.labels("bare").set_function(lambda: runner.spares[0])
    spares.labels("ready").set_function(lambda: runner.spares[1])
    counters = _Counters(registry)
    service.worker.turns.on_end.append(counters.turn_ended)
    log.observers.append(counters.logged)
    try:
        yield
    finally:
        log.observers.remove(counters.logged)


class _Counters:
    """Counts turns' tokens, and the events that are logged. No label holds what a caller or a plugin wrote."""

    def __init__(self, registry: CollectorRegistry) -> None:
        def counter(name: str, meaning: str, **labels: tuple[str, ...]) -> Callable[..., Counter]:
            """Each series starts at 0, since Prometheus does not see a first event as a rise."""
            series = cache(Counter(f"plugbox_{name}", meaning, list(labels), registry=registry).labels)
            for values in product(*labels.values()):
                series(*values)
            return series

        self._tokens = Counter("plugbox_tokens", "Tokens of turns that ended.", ["agent", "kind"], registry=registry)
        self._calls = counter(
            "tool_calls", "Tool calls that ended.", client=("agent", "caller"), outcome=_CALL_OUTCOMES
        )
        self._call_seconds = Histogram(
            "plugbox_tool_call_seconds", "Time to a tool's result.", buckets=_CALL_SECONDS, registry=registry
        )
        self._connections = counter(
            "connections",
            "Connections and refused lookups at the gate.",
            via=("proxy", "direct", "dns", "model", "worker"),
            outcome=("allowed", "refused", "unreachable"),
        )
        self._starts = counter("sandbox_starts", "Sandboxes that sessions took.", spare=("true", "false"))
        self._failures = counter("failures", "Sandboxes and servers that ended unasked.", event=_FAILURES)

    def turn_ended(self, turn: TurnSummary) -> None:
        for field, count in asdict(turn.usage).items() if turn.usage else ():
            if 0 <= count < 1 << 53:  # A model's server can claim any number.
                self._tokens.labels(turn.agent or "", field.removesuffix("_tokens")).inc(count)

    def logged(self, event: str, rows: list[dict[str, Any]]) -> None:
        if event == "tool_call":
            for labels, alike in groupby(rows, itemgetter("client", "outcome")):
                self._calls(*labels).inc(len(list(alike)))
            for row in rows:
                self._call_seconds.observe(row["ms"] / 1000)
        elif event == "connection":
            for row in rows:
                self._connections(row["via"], row["outcome"]).inc()
        elif event == "session_started":
            for row in rows:
                self._starts("true" if row["spare"] else "false").inc()
        elif event in _FAILURES:
            self._failures(event).inc(len(rows))
