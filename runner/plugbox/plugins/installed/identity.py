"""Decides whether two sources are one plugin, and so may use the same data. A package picks its own name."""

import os
import re
import shlex
from hashlib import sha256
from pathlib import Path

from plugbox.state import private_folder, replacing, using_state

_LINKS = "installed/links-v1"


def same_plugin(first: str, second: str, home: Path) -> bool:
    """True if the sources differ at most in their git ref, or the user has linked them. This blocks."""
    first, second = _without_ref(first), _without_ref(second)
    if first == second:
        return True
    with using_state():
        links = [set(os.fsdecode(path.read_bytes()).split("\0")) for path in (home / _LINKS).glob("*.link")]
    reached = {first}
    while more := {source for link in links if link & reached for source in link} - reached:
        reached |= more
    return second in reached


def link_sources(first: str, second: str, home: Path) -> None:
    """Note that two canonical sources are one plugin. This blocks."""
    if not same_plugin(first, second, home):
        pair = os.fsencode("\0".join(sorted(map(_without_ref, (first, second)))))
        with using_state(), replacing(private_folder(home / _LINKS) / f"{sha256(pair).hexdigest()[:32]}.link") as file:
            file.write(pair)


def link_command(first: str, second: str) -> str:
    """What the user runs to say that two sources are one plugin."""
    return shlex.join(("plugbox", "plugins", "link", first, second))


def _without_ref(source: str) -> str:
    if source.startswith("/") or "@/" in source:
        return source
    return re.sub(r"(?:\.git)?(?:#[^:]*(:.*)?)?$", lambda found: f"#{found[1]}" if found[1] else "", source, count=1)
