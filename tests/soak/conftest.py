"""The soak has a short form, which runs with the other tests, and a full one, which `scripts/soak` runs."""

import asyncio
import math
import os
import random
import shlex
import threading
from collections import Counter
from contextlib import asynccontextmanager, suppress

import pytest

from tests.support.sessions import PLUGBOX

FULL = bool(os.environ.get("SOAK_FULL"))
SEED = os.environ.get("SOAK_SEED", "1")
PERCENT = int(os.environ.get("SOAK_PERCENT", "100"))


def times(short, full):
    """What the form that runs should use. A number of the full form is scaled by `SOAK_PERCENT`."""
    if not FULL:
        return short
    return max(short, math.ceil(full * PERCENT / 100)) if isinstance(full, int) else full


@pytest.fixture
def chance(request):
    """The seed fixes every choice, though not the machine's timing."""
    return random.Random(f"{SEED} {request.node.name}")


@pytest.fixture
def counts(request, capsys):
    """What a test did and found. The full form prints it."""
    counted = Counter()
    yield counted
    if FULL:
        with capsys.disabled():
            print(f"\n{request.node.name}", *(f"  {name}: {value}" for name, value in counted.items()), sep="\n")


@pytest.fixture
def launch_through(tmp_path, monkeypatch):
    """Has each worker of the test started by a command, which gets the worker's own as its last arguments."""

    def use(*words):
        (script := tmp_path / "plugbox").write_text(f'#!/bin/sh\nexec {shlex.join([*words, PLUGBOX])} "$@"\n')
        script.chmod(0o755)
        monkeypatch.setattr("tests.support.worker.PLUGBOX", str(script))

    return use


@asynccontextmanager
async def meanwhile(*works, ends_with=()):
    """Repeat each work on a thread during the block, or until it raises `ends_with`. Yields the future of them all."""

    def keep_at(work):
        with suppress(ends_with):
            while not over.is_set():
                work()

    over = threading.Event()
    working = asyncio.gather(*(asyncio.to_thread(keep_at, work) for work in works))
    try:
        yield working
    finally:
        over.set()
        await working
