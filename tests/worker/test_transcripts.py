"""The record of a turn's events."""

import random
import time
import tracemalloc

import pytest

from plugbox.agents.events import Finished, Text
from plugbox.errors import SessionBusy
from plugbox.settings import Settings
from plugbox.worker.recorder import Recorder
from tests.worker.conftest import TURN, begin


@pytest.fixture
def recorder(rows, tmp_path):
    return Recorder(Settings(home=tmp_path), rows, None)


async def read_from(transcript, since):
    events = []
    while page := await transcript.events(since + len(events)):
        events += page
    return events


async def test_memory_stays_flat_over_many_events(rows, recorder):
    transcript, began = await begin(rows), time.time()
    await transcript.append(Text("first"))
    tracemalloc.start()
    for start in range(1, 50_000, 100):
        await transcript.append(*(Text(f"word {number} ") for number in range(start, start + 100)))
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 300_000
    await transcript.append(Finished("completed"))
    assert began - 1 < (await transcript.timed_events(5))[0][0] < time.time()
    assert await read_from(await recorder.get("s", TURN), 50_000) == [Text("word 50000 "), Finished("completed")]


async def test_any_event_can_be_read_from_whatever_a_kill_left(rows, recorder):
    chance = random.Random(1)
    for session in map(str, range(20)):
        transcript, events, killed = await begin(rows, session), [], chance.random() < 0.5
        for _ in range(chance.randrange(4)):
            sizes = chance.choices([0, 1, 30_000, 70_000, 600_000], k=chance.randint(1, 3))
            events += (batch := [Text(f"{chance.random()}\n\r\u2028" + "é" * size) for size in sizes])
            await transcript.append(*batch)
        since = chance.randint(0, len(events))
        assert await read_from(transcript, since) == events[since:]
        if not killed:
            await transcript.append(Finished("completed"))
        for _ in range(2):
            *kept, last = await read_from(loaded := await recorder.get(session, TURN), since)
            assert kept == events[since:]
            assert last.status == loaded.summary.status == ("failed" if killed else "completed")


async def test_a_turn_that_another_live_worker_runs_is_left_alone(rows, recorder, tmp_path):
    before = {*(tmp_path / "workers").iterdir()}
    Recorder(Settings(home=tmp_path), rows, None)
    [other] = {*(tmp_path / "workers").iterdir()} - before
    await begin(rows, worker=other.name)
    with pytest.raises(SessionBusy):
        await recorder.get("s", TURN)
