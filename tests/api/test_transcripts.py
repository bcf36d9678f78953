"""The record of a turn's events."""

import time
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from plugbox.agents.events import Finished, Text
from plugbox.errors import PlugboxError, SessionBusy
from plugbox.worker.transcript import Transcript, TurnSummary


def begin(folder):
    return Transcript.create(folder, TurnSummary(id="t", session="s", created=0))


async def read_from(transcript, since):
    events = []
    while page := await transcript.events(since + len(events)):
        events += page
    return events


async def test_memory_stays_flat_over_many_events(tmp_path):
    transcript, began = begin(tmp_path), time.time()
    tracemalloc.start()
    for number in range(100_000):
        transcript.append(Text(f"word {number} "))
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 100_000
    transcript.append(Finished("completed"))
    assert began - 1 < (await transcript.timed_events(5))[0][0] < time.time()
    assert await read_from(Transcript.load(tmp_path, "t"), 99_999) == [Text("word 99999 "), Finished("completed")]


@settings(max_examples=25)
@given(st.lists(st.sampled_from([0, 1, 30_000, 70_000, 600_000]), max_size=8), st.integers(0, 10), st.integers(0, 60))
async def test_any_event_can_be_read_from_whatever_a_crash_left(tmp_path_factory, sizes, since, lost):
    folder = tmp_path_factory.mktemp("turns")
    transcript = begin(folder)
    summary = (folder / "t.json").read_bytes()
    events = [Text(f"{number}\n\r\u2028" + "é" * size) for number, size in enumerate(sizes)]
    for event in *events, Finished("completed"):
        transcript.append(event)
    assert await read_from(transcript, since) == [*events, Finished("completed")][since:]

    (folder / "t.json").write_bytes(summary)
    with (folder / "t.events").open("r+b") as file:
        file.truncate(transcript.size - lost)
    for _ in range(2):
        *kept, last = await read_from(loaded := Transcript.load(folder, "t"), 0)
        assert kept == events and last.status == loaded.summary.status == ("failed" if lost else "completed")


def test_a_turn_that_another_worker_runs_or_a_later_version_stored_is_left_alone(tmp_path):
    transcript = begin(tmp_path)
    with pytest.raises(SessionBusy):
        Transcript.load(tmp_path, "t")
    transcript.append(Finished("completed"))
    (tmp_path / "t.json").write_text('{"format": 2, "value": 0}')
    with pytest.raises(PlugboxError, match="later Plugbox"):
        Transcript.load(tmp_path, "t")
