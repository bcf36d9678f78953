"""Packs the guest's modules for the trip into a sandbox."""

import marshal
from collections.abc import Sequence
from functools import cache
from importlib.machinery import SourceFileLoader
from importlib.util import MAGIC_NUMBER
from pathlib import Path

from plugbox.sandbox.backend import GUEST_ARGUMENTS

Module = tuple[str, bytes, bytes, bytes]
_BOOT = "plugbox.sandbox.guest.boot"
_ROOT = Path(__file__).parents[2]


def _file(name: str) -> Path:
    return _ROOT / f"{name.replace('.', '/')}.py"


@cache
def modules(name: str) -> list[Module]:
    """The named module, after all of Plugbox's that it imports."""
    file = _file(name)
    code = SourceFileLoader(name, str(file)).get_code(name)
    assert code
    imported = [each for each in code.co_names if each.startswith("plugbox.") and each != _BOOT]
    needed = {module[0]: module for each in imported for module in modules(each)}
    return [*needed.values(), (name, MAGIC_NUMBER, marshal.dumps(code), file.read_bytes())]


def dumps(value: object) -> bytes:
    """Marshal format 4 is one that every Python a guest may have can read."""
    return marshal.dumps(value, 4)  # type: ignore[arg-type]


def counted(data: bytes) -> bytes:
    return b"%d\n%b" % (len(data), data)


def entry(rules: bytes, inodes: Sequence[tuple[str, int | None]] = ()) -> bytes:
    """What a container's Python runs first: see `guest/entry.py`. It then reads the guest as it read this."""
    calls = [f"check_mounts({inodes!r})"] if inodes else []
    source = _file("plugbox.sandbox.guest.entry").read_text()
    return counted("\n".join([source, *calls, f"filter_calls({rules!r})", GUEST_ARGUMENTS[-1]]).encode())


@cache
def program() -> bytes:
    """What a new guest reads first: see `GUEST_ARGUMENTS` and `guest/boot.py`."""
    return counted(_file(_BOOT).read_bytes()) + counted(dumps(modules("plugbox.sandbox.guest.main")))
