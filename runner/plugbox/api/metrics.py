"""The worker's Prometheus metrics."""

from collections.abc import Callable
from functools import cache
from http import HTTPMethod

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from plugbox.worker.transcript import TurnSummary

_REQUEST_SECONDS = (0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10, 60)
_TURN_SECONDS = (1, 5, 15, 60, 300, 1800, 7200)


class Metrics:
    """Counts requests and turns. No label holds what a caller wrote, so their number is bounded."""

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        requests = Counter("plugbox_requests", "HTTP requests.", ["method", "route", "status"], registry=registry)
        waits = Histogram(
            "plugbox_request_seconds",
            "Time to an answer's start.",
            ["route"],
            buckets=_REQUEST_SECONDS,
            registry=registry,
        )
        self._series = cache(
            lambda method, route, status: (requests.labels(method, route, status), waits.labels(route))
        )
        self._turns = Histogram(
            "plugbox_turn_seconds", "Turns that ended.", ["agent", "status"], buckets=_TURN_SECONDS, registry=registry
        )

    def gauge(self, name: str, meaning: str, read: Callable[[], float]) -> None:
        Gauge(f"plugbox_{name}", meaning, registry=self.registry).set_function(read)

    def answered(self, method: str, route: str, status: int, seconds: float) -> None:
        requests, waits = self._series(method if method in HTTPMethod.__members__ else "other", route, status)
        requests.inc()
        waits.observe(seconds)

    def turn_ended(self, turn: TurnSummary) -> None:
        self._turns.labels(turn.agent or "", turn.status).observe((turn.ended or turn.created) - turn.created)
