"""What to install for a server, and the rules that all kinds of command share."""

import posixpath
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Literal

from msgspec import Struct

from plugbox.plugins.packages.package import File, Package

Kind = Literal["npx", "bunx", "uvx", "uv-project", "uv-script", "node-project"]

_READ_BYTES = 1 << 20
_LOGIN = re.compile(r"://[^/]*@")


class Recipe(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """All that a server's entry says about its install. Nothing else of the entry reaches the installing sandbox."""

    kind: Kind
    #: Specifiers as they were written, such as `left-pad@1`.
    packages: tuple[str, ...] = ()
    #: The installer's flags. For a Node project, its whole command.
    options: tuple[str, ...] = ()
    #: The installed command that starts the server, with no arguments. If empty, the first package's own.
    program: tuple[str, ...] = ()
    #: What in the plugin's root is installed from, if anything. The path holds the package's digest.
    project: str | None = None
    #: The variables that the installer obeys.
    env: dict[str, str] = {}
    #: Whether the same words always name the same version.
    pinned: bool = False
    #: The installer's own lock file, from `plugbox lock`. It fixes every dependency.
    pins: str | None = None

    @property
    def is_node(self) -> bool:
        return self.kind in ("npx", "bunx", "node-project")


class Recognised(Struct, frozen=True, kw_only=True):
    """A command, split into what is installed once and what runs each time."""

    recipe: Recipe
    #: What follows the recipe's program. For a project, the whole command.
    arguments: tuple[str, ...]
    #: Names what is installed, whatever its version. What a server stores beside its code is kept under this.
    subject: str
    #: The working folder, if the launcher would have changed it.
    cwd: str | None = None


class PluginFiles:
    """A package's files, by their paths in the sandbox."""

    def __init__(self, package: Package, root: str) -> None:
        self._package, self.root = package, root

    @cached_property
    def _files(self) -> dict[str, File]:
        return {f"{self.root}/{file.path}": file for file in self._package.files}

    def has(self, path: str) -> bool:
        return path in self._files

    def has_folder(self, path: str) -> bool:
        return any(within(each, path) for each in self._files)

    def read(self, path: str) -> bytes:
        """Nothing for a file that is absent, or too large to be a manifest or a script."""
        file = self._files.get(path)
        return b"".join(self._package.read(file)) if file and file.size <= _READ_BYTES else b""

    def folders_above(self, folder: str) -> Iterator[str]:
        """`folder` and its parents, as far as they are in the root."""
        while within(folder, self.root):
            yield folder
            folder = posixpath.dirname(folder)

    def nearest(self, folder: str, name: str) -> str | None:
        """The first of `folders_above` that has this file."""
        return next((each for each in self.folders_above(folder) if self.has(f"{each}/{name}")), None)


def leading_flags(
    words: Sequence[str], switches: Collection[str], valued: Mapping[str, str]
) -> tuple[list[tuple[str, str]], list[str]] | None:
    """Split off the flags before the first other word, as (name, value). None if one is unknown or has no value.

    `valued` maps each spelling of a flag that takes a value to its name. A switch has an empty value.
    """
    flags, at = [], 0
    while at < len(words) and (word := words[at]).startswith("-"):
        at += 1
        name, joined, value = word.partition("=")
        if word == "--":
            break
        if word in switches:
            flags.append((word, ""))
            continue
        if not joined and at < len(words):
            value, at = words[at], at + 1
        if name not in valued or not value or value.startswith("-"):
            return None
        flags.append((valued[name], value))
    return flags, list(words[at:])


def values_of(flags: Sequence[tuple[str, str]], name: str) -> list[str]:
    return [value for flag, value in flags if flag == name]


def spelled(flags: Sequence[tuple[str, str]], names: Collection[str]) -> tuple[str, ...]:
    """The flags among `names`, each as one word."""
    return tuple(f"{flag}={value}" if value else flag for flag, value in flags if flag in names)


def is_public(text: str) -> bool:
    """Whether a setting means the same in every session, and holds no secret: it has no path and no login."""
    if "://" in text:
        return text.startswith(("https://", "http://", "git+https://", "git+http://")) and not _LOGIN.search(text)
    return "/" not in text and not text.startswith((".", "~", "file:"))


def within(path: str, root: str) -> bool:
    return f"{path}/".startswith(f"{root}/")
