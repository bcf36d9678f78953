"""Slips in calls of the library."""

from pathlib import Path

import pytest

from plugbox.errors import InvalidInput


async def test_a_value_of_the_wrong_type_is_named(runner):
    session = await runner.open("s")
    assert (await session.exec(["ls", "-d", Path("/tmp")], cwd=Path("/"))).stdout == b"/tmp\n"
    slips = {
        "list of words": lambda: session.exec(["sleep", 1]),
        "stdin must be bytes": lambda: session.exec(["cat"], stdin="text"),
        "must be text": lambda: session.exec(["env"], env={"A": 1}),
        "content must be bytes": lambda: session.files.write("a", "text"),
        "Configuration`, not dict": lambda: runner.open("s", {"plugins": []}),
    }
    for cause, slip in slips.items():
        with pytest.raises(InvalidInput, match=cause):
            await slip()
