"""New sessions take spares while the worker, or a spare, is killed at a random moment."""

import asyncio
import json
import os
import time
from itertools import count

import httpx
import pytest

from tests.api.conftest import WITH_NOTES, call
from tests.soak.census import census, descendants, kill, kill_and_restart, sandboxes_on
from tests.soak.conftest import meanwhile, times
from tests.support.sandboxes import eventually
from tests.support.worker import SESSIONS, ok

POOL = 3


@pytest.mark.parametrize("victim", times(["worker"], ["worker", "spare", "spare's server"]))
async def test_no_spare_serves_two_sessions_or_outlasts_its_worker(start_worker, victim, chance, counts):
    worker, numbers, acknowledged, storages = start_worker(pool_size=POOL), count(), [], []
    marks = worker.home / "pool" / "bubblewrap"

    def visit():
        name, spares = f"s{next(numbers)}", [mark.name for mark in marks.glob("*")]
        ok(worker.http.put(url := f"{SESSIONS}/{name}", json=WITH_NOTES))
        storages.append(
            storage := json.loads((worker.home / "sessions" / name / "session.json").read_text())["storage"]
        )
        counts["sessions that took a spare"] += storage in spares
        assert call(worker, "notes", "add", url, text=url) == "Saved note 1.", "it had another session's data"
        acknowledged.append(url)

    def visit_later():
        time.sleep(chance.uniform(0, 0.4))
        visit()

    for _ in range(times(1, 10)):
        visit()
        async with meanwhile(visit_later, visit_later, ends_with=httpx.TransportError if victim == "worker" else ()):
            await asyncio.sleep(chance.uniform(0.2, 1))
            if victim == "worker":
                counts["kills"] += await kill(worker.process.pid)
        if victim == "worker":
            await kill_and_restart(worker)
        else:
            for pid in await eventually(lambda: sandboxes_on(worker, os.listdir(marks))):
                counts["kills"] += await kill([pid, *descendants(pid)][0 if victim == "spare" else -1])
        visit()
        while acknowledged:
            assert call(worker, "notes", "list", url := acknowledged.pop()) == url
            counts["sessions that kept their own note alone"] += 1
        for session in ok(worker.http.get(SESSIONS))["sessions"]:
            ok(worker.http.delete(f"{SESSIONS}/{session['id']}"))

    assert len(set(storages)) == len(storages)
    await eventually(lambda: sorted(os.listdir(worker.home / "storage")) == sorted(os.listdir(marks)))
    assert len(os.listdir(marks)) <= POOL and census(worker)["processes"] <= 3 * POOL
    assert "Traceback" not in worker.log
    assert worker.stop() == 0 and os.listdir(worker.home / "storage") == []
