"""The frames between worker and guest: a kind, a channel's number, and a payload."""

from __future__ import annotations

import struct

HEADER = struct.Struct("!BQI")
NUMBER = struct.Struct("!q")

# Both ways.
DATA = 1
END = 2  # The sender has no more to send on this channel.
CREDIT = 3  # The sender has consumed this many bytes.
CLOSE = 4  # The sender takes no more from this channel.
DATAGRAM = 5  # A peer's address, then one datagram.
# To the guest: an operation's name and arguments, marshalled. The worker itself never unmarshals.
REQUEST = 6
# To the worker.
DONE = 7  # A request's result, as a number.
FAILED = 8  # Why a request failed, as text.
EXITED = 9  # A process's exit status.
ACCEPTED = 10  # The number of a listener's new connection.

#: The most that one DATA frame holds, and the most that may be unconsumed on one channel.
CHUNK = 128 << 10
WINDOW = 512 << 10
#: The guest numbers the channels that it opens from here, and opens at most so many at once.
FIRST_ACCEPTED = 1 << 62
MAX_ACCEPTED = 256
#: The bits of the answer to `prepare`: the storage needs `migration.recover`; it needs `migration.hand_out`.
NEEDS_RECOVERY, NEEDS_HANDING_OUT = 1, 2
#: The label of the programs that are not confined.
OPERATOR = "operator"
#: An IPv4 address and a port.
ADDRESS = struct.Struct("!4sH")


def frame(kind: int, number: int, payload: bytes | memoryview = b"") -> bytes:
    return HEADER.pack(kind, number, len(payload)) + payload


class FrameDecoder:
    """Cuts a byte stream into frames."""

    def __init__(self, max_payload: int) -> None:
        self._max_payload = max_payload
        self._partial = bytearray()
        self._needed = 0

    def feed(self, data: bytes) -> list[tuple[int, int, bytes]]:
        if self._partial:
            self._partial += data
            if len(self._partial) < self._needed:
                return []
            data = bytes(self._partial)
        frames = []
        start = self._needed = 0
        while len(data) - start >= HEADER.size:
            kind, number, size = HEADER.unpack_from(data, start)
            if size > self._max_payload:
                raise ValueError(f"a frame of {size} bytes")
            end = start + HEADER.size + size
            if end > len(data):
                self._needed = end - start
                break
            frames.append((kind, number, data[end - size : end]))
            start = end
        self._partial = bytearray(memoryview(data)[start:])
        return frames
