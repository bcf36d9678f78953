"""Finds an adapter by its name."""

from functools import cache
from importlib import import_module
from typing import cast

from plugbox.agents.adapter import Adapter
from plugbox.errors import UnsupportedBase

ENTRY_POINTS = "plugbox.agents"
#: Each is the class of that name, capitalised, in that module of `clients`. Entry points are far slower to read.
BUILT_IN = ("codex", "goose", "pi", "claude", "gemini", "qwen", "cline", "omp", "dsh")


def names() -> list[str]:
    from importlib.metadata import entry_points

    return sorted({*BUILT_IN, *entry_points(group=ENTRY_POINTS).names})


@cache
def find(name: str) -> Adapter:
    if name in BUILT_IN:
        return cast(Adapter, getattr(import_module(f"plugbox.agents.clients.{name}"), name.capitalize())())
    from importlib.metadata import entry_points

    for entry in entry_points(group=ENTRY_POINTS, name=name):
        return cast(Adapter, entry.load()())
    known = names()
    raise UnsupportedBase(f"There is no agent `{name}`; there are {', '.join(known)}.", param="agent", supported=known)
