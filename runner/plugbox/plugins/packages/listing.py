"""From the entries of a folder, an archive or a commit to a package's files, with links resolved."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import TypeVar

from msgspec import Struct
from msgspec.structs import replace

from plugbox.plugins.packages.package import File
from plugbox.plugins.packages.paths import PackageBudget, bad_path, parents
from plugbox.plugins.packages.tree import Omission, Tree
from plugbox.settings.limits import Limits

Entry = TypeVar("Entry")
_CLUTTER = frozenset({".git", ".venv", ".DS_Store", "__MACOSX", "Thumbs.db", "ehthumbs.db", "desktop.ini"})
_SECRET = r"\.env(rc)?([._-].*)?|.*\.env|\.dev\.vars(\..*)?|\.netrc|\.pypirc|\.git-credentials"
_TEMPLATE_WORDS = frozenset({"example", "sample", "template", "dist", "schema"})
# Linux's limits on the length of a link's target, and on a chain of links.
LINK_BYTES = 4096
_MAX_HOPS = 40


class _BadLink(Struct, frozen=True):
    """A link that is not followed."""

    why: Omission


class Listing:
    """Collects a source's entries, and makes a package of them. Links are followed in this table, never on a disk."""

    def __init__(self, limits: Limits) -> None:
        self.budget = PackageBudget(limits)
        self.files: dict[str, File] = {}
        self.links: dict[str, str] = {}
        self.folders: set[str] = set()
        self.omitted: dict[str, Omission] = {}
        self._admitted: set[str] = set()
        self._limits = limits

    def leaves_out(self, path: str) -> bool:
        """Whether `path` is an author's own, such as `.git` or `.env`, and no part of the package."""
        folder, _, name = path.rpartition("/")
        if folder and folder not in self.folders and any(map(self._is_left_out, reversed([*parents(path)]))):
            return True
        return name.startswith("._") or self._is_left_out(path)  # macOS keeps a file's attributes in `._NAME`.

    def _is_left_out(self, path: str) -> bool:
        name = path.rpartition("/")[2]
        if _is_secret(name.lower()):
            self.omitted[path] = "secret"
            return True
        return name in _CLUTTER

    def admit(self, path: str, size: int = 0) -> None:
        """Count a file or a link, before any of its bytes are read."""
        if path in self._admitted:
            raise bad_path(path, "The package has this path twice.")
        self._admitted.add(path)
        self.budget.add_file(path, size)
        self.add_folder(path.rpartition("/")[0])

    def add_folder(self, path: str) -> None:
        while path and path not in self.folders:
            self.budget.add_folder(path)
            self.folders.add(path)
            path = path.rpartition("/")[0]

    def within(self, folder: str) -> "Listing":
        """The entries with `folder` as the root."""
        prefix, inner = f"{folder}/", Listing(self._limits)
        inner.files = {path: replace(file, path=path) for path, file in _below(prefix, self.files).items()}
        inner.links, inner.omitted = _below(prefix, self.links), _below(prefix, self.omitted)
        inner.folders = set(_below(prefix, dict.fromkeys(self.folders)))
        return inner

    def tree(self, contents: Callable[[File], Iterator[bytes]]) -> Tree:
        if clash := min(self.folders & (self.files.keys() | self.links.keys()), default=None):
            raise bad_path(clash, "The path names both a file and a folder.")
        children: dict[str, list[str]] = defaultdict(list)
        for path in (*self.files, *self.links, *self.folders, *self.omitted):
            children[path.rpartition("/")[0]].append(path)
        targets = self._targets()
        files = list(self.files.values())
        omitted: dict[str, Omission] = dict.fromkeys(self.folders - children.keys(), "empty")
        omitted |= self.omitted

        def follow(path: str, entry: str, within: frozenset[str]) -> None:
            """Show at `path` what `entry` is, or leads to. A linked folder becomes a folder of links."""
            target = targets.get(entry, entry)
            if isinstance(target, _BadLink):
                self.budget.add_file(path, 0)
                omitted[path] = target.why
            elif target in self.files:
                self.budget.add_file(path, self.files[target].size)
                files.append(replace(self.files[target], path=path, link=target))
            else:
                self.budget.add_folder(path)
                if target in within or target in omitted:
                    omitted[path] = "loop" if target in within else omitted[target]
                    return
                for child in children[target]:
                    follow(f"{path}/{child.rpartition('/')[2]}", child, within | {target})

        # Links were admitted as empty files. Now they count as what they show.
        self.budget = PackageBudget(self._limits)
        for file in files if self.links else ():
            self.budget.add_file(file.path, file.size)
        for link in self.links:
            follow(link, link, frozenset({"", *parents(link)}))
        return Tree(files, contents, omitted)

    def _targets(self) -> dict[str, str | _BadLink]:
        """Where each link ends. Each is resolved once, however many others pass through it."""
        targets: dict[str, str | _BadLink] = {}

        def resolve(link: str, hops: int) -> str | _BadLink:
            if link not in targets:
                targets[link] = _BadLink("loop")
                if hops < _MAX_HOPS:
                    targets[link] = walk(link.rpartition("/")[0], self.links[link], hops)
            return targets[link]

        def walk(place: str, target: str, hops: int) -> str | _BadLink:
            if target.startswith("/"):
                return _BadLink("outside")
            for part in target.split("/"):
                if part == "..":
                    if not place:
                        return _BadLink("outside")
                    place = place.rpartition("/")[0]
                elif part not in ("", "."):
                    place = f"{place}/{part}" if place else part
                    if place in self.links:
                        if isinstance(reached := resolve(place, hops + 1), _BadLink):
                            return reached
                        place = reached
                    elif place not in self.files and place not in self.folders:
                        return _BadLink("dangling")
            return place

        for link in sorted(self.links):
            resolve(link, 0)
        return targets


def _is_secret(name: str) -> bool:
    may_be = name.startswith(".") or name.endswith(".env")
    return may_be and bool(re.fullmatch(_SECRET, name)) and _TEMPLATE_WORDS.isdisjoint(re.split("[._-]", name))


def _below(prefix: str, entries: dict[str, Entry]) -> dict[str, Entry]:
    return {path.removeprefix(prefix): entry for path, entry in entries.items() if path.startswith(prefix)}
