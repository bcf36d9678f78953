"""One new session through the library, timed to its server's `tools/list` answer."""

import os
from time import perf_counter

from benchmarks.stdio import NOTES
from plugbox import Configuration, Runner, load


async def time_new_session(runner: Runner) -> float:
    name, began = os.urandom(6).hex(), perf_counter()
    configuration = Configuration(plugins=[load(NOTES, settings=runner.settings)])
    [report] = (await runner.open(name, configuration)).report().servers
    elapsed = perf_counter() - began
    # The next trial must not share the machine with this one's removal, nor with the pool's refill.
    await runner.remove(name)
    await runner.warmed()
    if list(report.tools) != ["add", "list"]:
        raise RuntimeError(f"wrong report: {report}")
    return elapsed * 1000
