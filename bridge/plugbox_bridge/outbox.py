"""The client's messages, from when the bridge takes them until the server has dealt with them."""

from collections import deque
from collections.abc import Callable

from plugbox_bridge.http.replies import Failure
from plugbox_bridge.http.transfer import Transfer
from plugbox_bridge.jsonrpc import Id, Message, decode_all
from plugbox_bridge.loop import Alarm

Outcome = Message | Failure | None

MAX_REQUESTS = 256
_MAX_FLYING_BYTES = 64 << 20
_MAX_QUEUED_BYTES = 1 << 20
#: Roughly what a queued message takes besides its text.
_OVERHEAD_BYTES = 512


class Call:
    """One outgoing message: a request, a notification, a response, or a batch of these."""

    transfer: Transfer | None = None
    alarm: Alarm | None = None
    lane: "Lane | None" = None
    #: Takes the outcome of a message that the bridge sends for itself. The client never sees it.
    then: Callable[[Outcome], None] | None = None
    #: The revision, if the message names a stateless one.
    revision: str | None = None
    #: Which session it was sent in. None until it is sent.
    session: int | None = None
    #: Its place in the order in which the client sent.
    sequence = 0
    #: What it fails with if no answer comes, since an unreadable message may have been that answer.
    doubt: Failure | None = None
    #: Whether its error could mean that its session is gone.
    refused = False
    done = retried = False

    def __init__(self, raw: bytes) -> None:
        self.raw, messages = decode_all(raw)
        self.method, self.params = messages[0].method, messages[0].params
        #: The requests in it that have no answer yet.
        self.ids: list[Id] = []
        for message in messages:
            if message.method is not None and isinstance(message.id, Id):
                self.ids.append(message.id)
        self.is_request = bool(self.ids)


class Lane:
    """The queue of one kind of message, and the room for more of them in flight."""

    def __init__(self, width: int) -> None:
        self.queue: deque[Call] = deque()
        self.room = width
        self.flying_bytes = 0


class Outbox:
    """Bounds what is in flight, and otherwise keeps the client's order.

    Each kind has its own lane, since a call may be waiting for the very response or cancellation that is behind it.
    Notifications go one at a time, so that they arrive in order.
    """

    def __init__(self) -> None:
        self._lanes = self._requests, self._notifications, self._responses = Lane(MAX_REQUESTS), Lane(1), Lane(16)
        self._queued_bytes = self._sequence = 0
        #: How many messages are queued or in flight.
        self.unfinished = 0

    @property
    def waiting(self) -> bool:
        return self._queued_bytes > 0

    @property
    def full(self) -> bool:
        return self._queued_bytes > _MAX_QUEUED_BYTES

    def add(self, call: Call) -> None:
        """Queue a message. One that was refused, and comes again, goes first."""
        lane = self._requests if call.is_request else self._responses if call.method is None else self._notifications
        if call.retried:
            lane.queue.appendleft(call)
        else:
            self._sequence = call.sequence = self._sequence + 1
            lane.queue.append(call)
        call.lane, call.session = lane, None
        self._queued_bytes += len(call.raw) + _OVERHEAD_BYTES
        self.unfinished += 1

    def take(self, only_responses: bool) -> Call | None:
        """The oldest message that has room to go."""
        first = None
        for lane in (self._responses,) if only_responses else self._lanes:
            ready = lane.queue and lane.room and lane.flying_bytes < _MAX_FLYING_BYTES
            if ready and (first is None or lane.queue[0].sequence < first.queue[0].sequence):
                first = lane
        if first is None:
            return None
        call = first.queue.popleft()
        first.room -= 1
        first.flying_bytes += len(call.raw)
        self._queued_bytes -= len(call.raw) + _OVERHEAD_BYTES
        return call

    def remove(self, call: Call) -> None:
        if (lane := call.lane) is None:
            return
        call.lane = None
        self.unfinished -= 1
        if call.session is None:
            lane.queue.remove(call)
            self._queued_bytes -= len(call.raw) + _OVERHEAD_BYTES
        else:
            lane.room += 1
            lane.flying_bytes -= len(call.raw)

    def queued(self) -> list[Call]:
        return [call for lane in self._lanes for call in lane.queue]
