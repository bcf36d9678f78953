"""How long to wait before opening a stream again."""

from time import monotonic

from plugbox_bridge.http.transfer import Transfer

_FIRST_S, _LONGEST_S = 0.1, 30.0
#: A stream that lasted this long was healthy, so the waits start again from the shortest.
_HEALTHY_S = 5.0
_LONGEST_ASKED_S = 3600.0


class Backoff:
    """The wait before each reconnection of one stream, and the event id to resume from."""

    def __init__(self) -> None:
        self.last_id = b""
        self.asked_s: float | None = None
        #: Connections in a row that ended soon and brought nothing new.
        self.failures = 0
        self._due = monotonic()

    def after(self, transfer: Transfer) -> float:
        """The seconds to wait, now that this connection has ended."""
        self.failures += 1
        if events := transfer.events:
            if events.last_id not in (None, self.last_id) or monotonic() - self._due > _HEALTHY_S:
                self.failures = 0
            if events.last_id is not None:
                self.last_id = events.last_id
            if events.retry_ms is not None:
                self.asked_s = min(events.retry_ms / 1000, _LONGEST_ASKED_S)
        polling = events and self.asked_s is not None
        doublings = 0 if polling else min(self.failures, 16)
        delay = max(self.asked_s or 0, min(_FIRST_S * 2.0**doublings, _LONGEST_S))
        self._due = monotonic() + delay
        return delay


def is_transient(transfer: Transfer) -> bool:
    """Whether a stream that ended like this is worth another try."""
    status = transfer.status
    return bool(transfer.events or transfer.auth_error) or status in (0, 408, 409, 429) or status >= 500
