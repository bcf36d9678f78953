"""The soak has a short form, which runs with the other tests, and a full one, which `scripts/soak` runs."""

import os
import random
from collections import Counter

import pytest

FULL = bool(os.environ.get("SOAK_FULL"))
SEED = os.environ.get("SOAK_SEED", "1")


def times(short, full):
    return full if FULL else short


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
