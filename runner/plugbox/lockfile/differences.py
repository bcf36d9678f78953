"""Says how two descriptions differ, one line for each difference. These are pure functions.

A line starts with `+` for what is new, `-` for what is gone, and `~` for what has changed.
"""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from plugbox.lockfile.model import Lock, LockedPlugin, LockedServer
from plugbox.servers.installs.installers import npm_packages

T = TypeVar("T")
_SAME_VERSION = "the same version with other contents"


def lock_differences(old: Lock, new: Lock) -> list[str]:
    return [
        *_changed("network policy", old.network.policy, new.network.policy),
        *_members("network host", old.network.allow_hosts, new.network.allow_hosts),
        *_by_name("plugin", old.plugins, new.plugins, plugin_differences),
        *_by_name("server", old.servers, new.servers, _server),
        *_by_name("skill", old.skills, new.skills, _digest),
    ]


def plugin_differences(name: str, old: LockedPlugin, new: LockedPlugin) -> Iterator[str]:
    yield from _changed(f"{name}: source", old.source, new.source)
    yield from _changed(f"{name}: version", old.version, new.version)
    yield from _digest(f"{name}: files", old.files, new.files)
    yield from _by_name(f"{name}:", old.prompts, new.prompts, _digest)
    yield from _members(f"{name}: hook", old.hooks, new.hooks)
    yield from _members(f"{name}: host", old.hosts, new.hosts)
    yield from _by_name(f"{name}: server", old.servers, new.servers, _server)


def behaviour_differences(name: str, old: LockedServer, new: LockedServer) -> Iterator[str]:
    """Those of a server's dependencies and tools."""
    yield from _by_name(f"{name}: dependency", versions(old.dependencies), versions(new.dependencies), _dependency)
    if old.tools is not None and new.tools is not None:
        yield from _by_name(f"{name}: tool", old.tools, new.tools, _tool, lambda tool: tool.get("description"))


def versions(pins: Sequence[str] | None) -> dict[str, tuple[str, str]]:
    """Each dependency's version and its whole entry, from a `package-lock.json` or a list of requirements."""
    text = "\n".join(pins or ())
    if packages := npm_packages(text):
        return {
            path.removeprefix("node_modules/"): (entry.get("version", ""), json.dumps(entry, sort_keys=True))
            for path, entry in packages.items()
            if path
        }
    found: dict[str, tuple[str, str]] = {}
    for line in filter(str.strip, text.replace("\\\n", " ").splitlines()):
        name, version = [*re.split("==| @ ", line.partition(" --hash")[0], maxsplit=1), ""][:2]
        version, _, marker = (part.strip() for part in version.partition(";"))
        found[f"{name.strip()} ({marker})" if marker else name.strip()] = version, line
    return found


def _server(name: str, old: LockedServer, new: LockedServer) -> Iterator[str]:
    yield from _changed(name, old.target, new.target)
    yield from behaviour_differences(name, old, new)


def _dependency(name: str, old: tuple[str, str], new: tuple[str, str]) -> Iterator[str]:
    if old != new:
        yield f"~ {name}: {_SAME_VERSION if old[0] == new[0] else f'{old[0]} -> {new[0]}'}"


def _tool(name: str, old: Mapping[str, Any], new: Mapping[str, Any]) -> Iterator[str]:
    for member in sorted(old.keys() | new.keys()):
        yield from _changed(f"{name}: {member}", old.get(member), new.get(member))


def _by_name(
    kind: str,
    old: Mapping[str, T],
    new: Mapping[str, T],
    compare: Callable[[str, T, T], Iterator[str]],
    summary: Callable[[T], object] = lambda _: None,
) -> Iterator[str]:
    for name in sorted(old.keys() | new.keys()):
        if name not in new:
            yield f"- {kind} {name}"
        elif name not in old:
            yield f"+ {kind} {name}" + (f": {_quoted(said)}" if (said := summary(new[name])) else "")
        else:
            yield from compare(f"{kind} {name}", old[name], new[name])


def _members(kind: str, old: Sequence[str], new: Sequence[str]) -> Iterator[str]:
    yield from (f"- {kind} {each}" for each in old if each not in new)
    yield from (f"+ {kind} {each}" for each in new if each not in old)


def _digest(name: str, old: str, new: str) -> Iterator[str]:
    if old != new:
        yield f"~ {name}: changed"


def _changed(name: str, old: object, new: object) -> Iterator[str]:
    if old != new:
        yield f"~ {name}: {_quoted(old)} -> {_quoted(new)}"


def _quoted(value: object) -> str:
    """Whole, and with hidden characters escaped: a cut description could hide what was added at its end."""
    text = json.dumps(value, ensure_ascii=False, sort_keys=True)
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
