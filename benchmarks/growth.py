"""Times a feature at its usual size and at ten times that, through each interface, and writes the plugins for it."""

import inspect
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from time import perf_counter

from benchmarks.harness import Result, interleaved
from tests.agents.conftest import hooks
from tests.support.packages import skill, write

Trial = Callable[[], Awaitable[float]]
#: Figures by the size and the way.
Figures = Mapping[tuple[int, str], float]
#: Ten times the input may cost about ten times as much.
LINEAR = 1 / 12
_TEXT = "Read the change, and say what could go wrong with it.\n" * 100


def kit(folder: Path, each: int = 3, more: Mapping[str, object] = {}) -> Path:
    """A plugin in Claude Code's layout, with `each` skills, commands and agents, and a hook. It has about 60 kB."""
    files = {".claude-plugin/plugin.json": {"name": folder.name, "version": "1.0.0", "description": "Reviews code."}}
    for name in (f"{folder.name}-{number}" for number in range(each)):
        # Published packages often have frontmatter that only a whole YAML parser can read.
        head = f"---\nname: {name}\ndescription: Reviews a change,\n  and reports.\n"
        files[f"skills/{name}/SKILL.md"], files[f"skills/{name}/notes.md"] = skill(name) + _TEXT, _TEXT
        files[f"commands/do-{name}.md"] = f"---\ndescription: Reviews.\n---\n{_TEXT}$ARGUMENTS"
        files[f"agents/{name}.md"] = f"{head}---\n{_TEXT}"
    return write(folder, files | hooks(PreToolUse="cat > /dev/null") | dict(more))


def timed(work: Callable[[], object], expected: object = True, undo: Callable[[], object] = lambda: None) -> Trial:
    """A trial of work that must give `expected`. The time of `undo`, which follows it, does not count."""

    async def done(step: Callable[[], object]) -> object:
        return await outcome if inspect.isawaitable(outcome := step()) else outcome

    async def trial() -> float:
        began = perf_counter()
        if (outcome := await done(work)) != expected:
            raise RuntimeError(f"{outcome!r:.500} is not {expected!r:.500}")
        elapsed = perf_counter() - began
        await done(undo)
        return elapsed * 1000

    return trial


def rows(case: str, ms: Figures, beside: str | None = None, target: float | None = None) -> list[Result]:
    """Each way at the usual size beside the way `beside`, and at the larger size beside itself at the usual one.

    `case` has `{}` for the size. With a target, `beside` is a peer, and is compared at both sizes.
    """
    (usual, large), results = sorted({size for size, _ in ms}), []
    for way in dict.fromkeys(way for _, way in ms if way != beside):
        for size in (usual, large) if target else (usual,) if beside else ():
            results.append(Result(f"{case.format(size)}, {way}", "ms", ms[size, way], beside, ms[size, beside], target))
        row = f"{case.format(large)}, {way}"
        results.append(Result(row, "ms", ms[large, way], f"itself with {usual:,}", ms[usual, way], LINEAR))
    return results


async def compare(rounds: int, trials: Mapping[int, Mapping[str, Trial]]) -> Figures:
    """Time each size's ways in the same rounds."""
    return await interleaved(rounds, {(size, way): it for size, ways in trials.items() for way, it in ways.items()})
