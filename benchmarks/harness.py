"""What the benchmarks share: the result type, interleaved rounds, and where the peers are."""

import os
import sys
from collections import deque
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from statistics import median

ROOT = Path(__file__).parents[1]
TOOLS = Path(os.environ.get("PLUGBOX_TEST_TOOLS", ROOT / ".tools"))
BIN = Path(sys.executable).parent


class Unavailable(Exception):
    """The machine lacks something that a benchmark needs."""


@dataclass(frozen=True)
class Result:
    """One figure of Plugbox beside the same figure of a peer, or of a floor, from the same run."""

    name: str
    unit: str
    ours: float
    peer: str
    theirs: float
    #: The least acceptable ratio. 0.5 reads "at most twice the peer's time". None sets no target.
    target: float | None = None
    higher_is_better: bool = False

    @property
    def ratio(self) -> float:
        """How many times better Plugbox is."""
        better, worse = (self.ours, self.theirs) if self.higher_is_better else (self.theirs, self.ours)
        return 1 if better == worse else better / worse if worse else float("inf")


def tool(path: str) -> Path:
    found = TOOLS / path
    if not found.exists():
        raise Unavailable(f"{path} is missing; run scripts/install-tools {Path(path).parts[0]}")
    return found


def put_clients_on_path(group: str = "agents") -> None:
    os.environ["PATH"] = f"{tool('node/bin')}:{tool(f'{group}/node_modules/.bin')}:{os.environ['PATH']}"


async def interleaved(rounds: int, trials: Mapping[str, Callable[[], Awaitable[float]]]) -> dict[str, float]:
    """Each trial's median. Rounds rotate the order, so that drift hits all alike; a first round warms up."""
    figures: dict[str, list[float]] = {name: [] for name in trials}
    order = deque(trials)
    for _ in range(rounds + 1):
        for name in order:
            figures[name].append(await trials[name]())
        order.rotate()
    return {name: median(values[1:]) for name, values in figures.items()}
