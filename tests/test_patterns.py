"""Regular expressions that mean the same on every supported Python."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_a_group_that_repeats_possessively_is_atomic():
    """Before 3.11.5, and so on Debian 12, `(?:…)*+` keeps part of a failed repetition. `(?>…)*+` does not."""
    files = [file for folder in ("runner", "bridge") for file in (ROOT / folder).rglob("*.py")]
    lines = [line for file in files for line in file.read_text().splitlines()]
    repeats = {line: found for line in lines if (found := re.findall(r"(?<!\\)\)[*+?]\+", line))}
    assert repeats and [line for line, found in repeats.items() if len(found) > line.count("(?>")] == []
