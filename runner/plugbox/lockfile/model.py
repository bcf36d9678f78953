"""The format of a lock file. It is committed, so it holds no argument, variable, header or URL query."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Struct

from plugbox.errors import InvalidInput
from plugbox.plugins.configuration.composition import NetworkRequest
from plugbox.servers.installs.installers import npm_packages
from plugbox.state import replacing

_MAX_BYTES = 64 << 20


class _Part(Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """What all parts of the file share."""


class LockedServer(_Part, frozen=True, kw_only=True):
    """What the lock file pins of one server."""

    #: Its program and packages, or its URL.
    target: str
    #: The lines of its installer's own lock file. None if the package itself fixes them, or it has none.
    dependencies: list[str] | None = None
    #: Each definition by name. None only outside a file, for a server that could not be listed.
    tools: dict[str, Mapping[str, Any]] | None = None

    def __post_init__(self) -> None:
        npm_packages("\n".join(self.dependencies or ()))


class LockedPlugin(_Part, frozen=True, kw_only=True):
    """What the lock file pins of one plugin."""

    version: str = ""
    #: Where to load it from; a folder is relative to the lock file. None for one that the configuration brings.
    source: str | None = None
    commit: str | None = None
    #: SHA-256 over every file.
    files: str
    #: A digest of each skill, command and agent, so that a difference can name it.
    prompts: dict[str, str] = {}
    hooks: list[str] = []
    hosts: list[str] = []
    servers: dict[str, LockedServer] = {}


class Lock(_Part, frozen=True, kw_only=True):
    """The contents of a lock file."""

    format: Literal[1]
    #: Whether it is of the installed plugins, and else the configuration file, if there was one.
    installed: bool = False
    config: str | None = None
    network: NetworkRequest
    plugins: dict[str, LockedPlugin] = {}
    #: The configuration's own.
    servers: dict[str, LockedServer] = {}
    skills: dict[str, str] = {}


def read_lock(path: Path) -> Lock:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
        if len(data) > _MAX_BYTES:
            raise InvalidInput(f"{path} is larger than {_MAX_BYTES >> 20} MiB.")
        return msgspec.json.decode(data.decode(json.detect_encoding(data)), type=Lock)
    except FileNotFoundError:
        raise InvalidInput(f"There is no {path}; make it with `plugbox lock`, or name it with --lockfile.") from None
    except OSError as error:
        raise InvalidInput(f"{path} cannot be read: {error.strerror}.") from None
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise InvalidInput(f"{path} is damaged, or from a newer Plugbox: {error}. Restore it, or delete it.") from None


def write_lock(path: Path, lock: Lock) -> None:
    """Keys are sorted, and all that is not ASCII is escaped, so that a review sees hidden characters too."""
    text = json.dumps(msgspec.to_builtins(lock), indent=2, sort_keys=True)
    try:
        with replacing(real := path.resolve()) as file:
            file.write(f"{text}\n".encode())
        real.chmod(0o644)
    except OSError as error:
        raise InvalidInput(f"{path} cannot be written: {error.strerror}.") from None
