"""The worker against a guest that it cannot trust."""

import asyncio
import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from plugbox.errors import SandboxError
from plugbox.sandbox.connection import Connection
from plugbox.sandbox.guest import wire
from plugbox.sandbox.listener import StreamListener
from plugbox.sandbox.process import Process
from plugbox.tasks import Tasks

PROCESS, LISTENER = 2, 4


class Recording:
    """A stream on which a guest said these things."""

    def __init__(self, pieces):
        self.pieces = iter(pieces)

    async def read(self):
        await asyncio.sleep(0)
        return next(self.pieces, b"")

    def write(self, data):
        pass

    async def drain(self):
        pass

    async def explain(self):
        return "the recording ended"


async def play(pieces):
    """Why the sandbox ended. Nothing that waited on it may hang."""
    connection, tasks = Connection(Recording(pieces)), Tasks()
    process = Process(connection, None)
    StreamListener(connection, tasks, lambda channel: channel.read())
    await connection.run()
    await process.wait()
    while await process.stdio.read():
        pass
    with pytest.raises(SandboxError):
        await connection.request(6, "spawn")
    await tasks.aclose()
    return connection.cause


def number(value):
    return wire.NUMBER.pack(value)


@pytest.mark.parametrize(
    "frames",
    [
        [b"Traceback (most recent call last):"],
        [wire.HEADER.pack(wire.DATA, PROCESS, 1 << 31)],
        [wire.frame(wire.DATA, PROCESS, bytes(wire.CHUNK))] * (wire.WINDOW // wire.CHUNK + 1),
        [wire.frame(wire.CREDIT, PROCESS, number(1))],
        [wire.frame(wire.EXITED, PROCESS, b"x")],
        [wire.frame(wire.REQUEST, 99, b"")],
        [wire.frame(wire.ACCEPTED, LISTENER, number(PROCESS))],
        [wire.frame(wire.ACCEPTED, LISTENER, number(wire.FIRST_ACCEPTED + n)) for n in range(1, wire.MAX_ACCEPTED + 2)],
    ],
    ids=["text", "huge frame", "past its credit", "false credit", "short", "request", "taken number", "too many"],
)
async def test_a_guest_that_breaks_the_protocol_ends_its_sandbox(frames):
    assert "broke the protocol" in await play(frames)


numbers = st.sampled_from([0, PROCESS, PROCESS + 1, LISTENER, wire.FIRST_ACCEPTED + 1])
payloads = st.binary(max_size=12) | numbers.map(number) | st.integers(-300, 300).map(number)
frames = st.lists(st.tuples(st.integers(0, 11), numbers, payloads), max_size=20)


@given(frames)
def test_any_frames_end_in_a_cause_and_no_other_error(frames):
    cause = asyncio.run(play([wire.frame(*each) for each in frames]))
    assert cause == "the recording ended" or "broke the protocol" in cause


@given(frames, st.lists(st.integers(0, 500)))
def test_frames_are_the_same_however_the_stream_is_cut(frames, cuts):
    stream, reader = b"".join(wire.frame(*each) for each in frames), wire.FrameDecoder(wire.CHUNK)
    pieces = [stream[start:end] for start, end in itertools.pairwise([0, *sorted(cuts), None])]
    assert [each for piece in pieces for each in reader.feed(piece)] == frames
