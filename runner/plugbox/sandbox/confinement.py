"""What an identity has in a sandbox: its folders, its variables, and the system calls that the guest decides for it."""

from collections.abc import Mapping
from functools import cache
from posixpath import dirname
from typing import Any

from plugbox.sandbox import layout, seccomp
from plugbox.sandbox.identity import Identity, PluginIdentity
from plugbox.sandbox.seccomp import ALLOW, ERRNO, IF_ANY_BIT, IF_EQUAL, LOAD, Call, Instruction, by_argument, verdict

# Each call's number on x86_64 and on aarch64. A key is the method of `guest.mediation.Mediator` that decides it.
# fmt: off
_MEDIATED: dict[str, Call] = {
    "chmod": (90, None), "fchmod": (91, 52), "fchmodat": (268, 53), "fchmodat2": (452, 452),
    "utime": (132, None), "utimes": (235, None), "futimesat": (261, None), "utimensat": (280, 88),
    "openat": (257, 56), "truncate": (76, 45),
}
#: kill, tkill, tgkill, rt_sigqueueinfo and rt_tgsigqueueinfo.
_SIGNALLING: tuple[Call, ...] = ((62, 129), (200, 130), (234, 131), (129, 138), (297, 240))
#: All that set or remove an extended attribute. An access list is one, and changes a file's mode.
_SETS_ATTRIBUTES: tuple[Call, ...] = (
    (188, 5), (189, 6), (190, 7), (197, 14), (198, 15), (199, 16), (463, 463), (466, 466),
)
# fmt: on
_SECCOMP, _PRCTL, _SETRLIMIT, _PRLIMIT = (317, 277), (157, 167), (160, 164), (302, 261)
_OPEN, _OPENAT2, _FCNTL, _IOCTL, _PIDFD_SEND_SIGNAL = (2, None), (437, 437), (72, 25), (16, 29), (424, 424)

# Linux's numbers, since a worker that starts containers may run on another system.
_DENY, _ABSENT, _UNSUPPORTED, _PRETEND, _NOTIFY = ERRNO | 1, ERRNO | 38, ERRNO | 95, ERRNO, 0x7FC00000
_O_ACCMODE, _O_TRUNC, _O_NONBLOCK, _O_PATH, _O_DIRECTORY = 3, 0o1000, 0o4000, 0o10000000, (0o200000, 0o40000)
_PR_SET_DUMPABLE, _RLIMIT_LOCKS = 4, 10
_SETS_OWNER, _SETS_SOCKET_OWNER = (8, 15), (0x8901, 0x8902)  # F_SETOWN(_EX); FIOSETOWN, SIOCSPGRP
_AND = 0x54
#: The versions of Landlock that began to cover these.
_COVERS_TRUNCATION, _COVERS_SIGNALS = 3, 6


def environment(identity: Identity | None, base: Mapping[str, str]) -> dict[str, str]:
    """`base`, with the variables that lead programs to the identity's own home, cache and temporary folder."""
    home, cache, temporary = _own_folders(identity)
    own = {
        "HOME": home,
        # Downloads go to one folder, which can be cleared without touching anything else.
        "XDG_CACHE_HOME": cache,
        "npm_config_cache": f"{cache}/npm",
        "BUN_INSTALL_CACHE_DIR": f"{cache}/bun",
        # `pip install` and `npm install -g` go to the home folder, since the system's folders are read-only.
        "PIP_BREAK_SYSTEM_PACKAGES": "1",
        "npm_config_prefix": f"{home}/.local",
        "NODE_PATH": _joined(":", base.get("NODE_PATH"), f"{home}/.local/lib/node_modules"),
        "PATH": _joined(":", base.get("PATH"), f"{home}/.local/bin"),
    }
    if identity:
        own["TMPDIR"] = temporary
    if isinstance(identity, PluginIdentity):
        own |= {"PLUGIN_ROOT": identity.root, "PLUGIN_DATA": layout.plugin_data(identity.name)}
        # Java ignores HOME and TMPDIR.
        java = f"-Duser.home={home} -Djava.io.tmpdir={temporary}"
        own["JAVA_TOOL_OPTIONS"] = _joined(" ", base.get("JAVA_TOOL_OPTIONS"), java)
    return {**base, **own}


def _joined(separator: str, *parts: str | None) -> str:
    return separator.join(filter(None, parts))


def _own_folders(identity: Identity | None) -> list[str]:
    if isinstance(identity, PluginIdentity):
        return [place(identity.name) for place in (layout.plugin_home, layout.plugin_cache, layout.plugin_temp)]
    return [layout.HOME, layout.CACHE, layout.AGENT_TEMP]


def _plugin_folders(plugin: PluginIdentity) -> list[str]:
    # The last two can be one folder, which only the first of them can make.
    stored = layout.plugin_data, layout.plugin_installs, layout.plugin_views
    return [*_own_folders(plugin), *(place(plugin.name) for place in stored), plugin.root]


def label(identity: Identity) -> str:
    """What the guest calls the identity. Processes with one label may signal each other."""
    return f"plugin {identity.name}" if isinstance(identity, PluginIdentity) else "agent"


def describe(identity: Identity, landlock: int, conversations: str) -> dict[str, Any]:
    """The arguments of `guest.processes.Confinement`. The agent alone gets the folder `conversations`."""
    if isinstance(identity, PluginIdentity):
        writable = [*_plugin_folders(identity), layout.plugin_host_folders(identity.name)]
        readable = [dirname(identity.root)]
    else:
        writable = [*_own_folders(identity), conversations, *identity.folders]
        writable += [folder for plugin in identity.writes for folder in (layout.plugin_data(plugin.name), plugin.root)]
        readable = [folder for plugin in identity.reads for folder in _plugin_folders(plugin)]
        readable += [layout.SKILLS, *(dirname(plugin.root) for plugin in (*identity.reads, *identity.writes))]
    # Landlock can grant only a folder that exists. A root is never made, since it would pass for a whole package.
    given = layout.PLUGINS, layout.SKILLS, layout.HOST_FOLDERS
    needed = [folder for folder in writable + readable if not folder.startswith(given)]
    return {
        "label": label(identity),
        "landlock": landlock,
        "folders": needed,
        "writable": writable,
        "readable": readable,
        "sockets": layout.RUN,
        "filters": _filters(landlock),
    }


@cache
def _filters(landlock: int) -> dict[str, tuple[int, bytes, dict[int | None, str]]]:
    """For each processor: the number of `seccomp`, the filter, and the names of the calls that it hands over."""
    filters = {}
    for machine, (column, _) in seccomp.MACHINES.items():
        names = {call[column]: name for name, call in _MEDIATED.items()} | {it[column]: "kill" for it in _SIGNALLING}
        filters[machine] = _SECCOMP[column], seccomp.assemble(machine, _rules(landlock, column).items()), names
    return filters


def _rules(landlock: int, column: int) -> dict[Call, list[Instruction]]:
    rules = {call: [verdict(_NOTIFY)] for call in _MEDIATED.values()}
    rules |= {call: [verdict(_UNSUPPORTED)] for call in _SETS_ATTRIBUTES}
    # A time is set by descriptor for each file that is unpacked, and only on a file that the program could open.
    rules[_MEDIATED["utimensat"]] = [*_if_null(1, ALLOW), verdict(_NOTIFY)]
    # Bun opens every folder above its own, and fails if it cannot. `opendir`, which has O_NONBLOCK, stays quick.
    listing = _if_flags(2, _O_DIRECTORY[column] | _O_NONBLOCK | _O_PATH, _O_DIRECTORY[column], _NOTIFY)
    rules[_MEDIATED["openat"]] = [*_unchecked_openings(2), *listing, verdict(ALLOW)]
    rules[_OPEN] = [*_unchecked_openings(1), verdict(ALLOW)]
    # The guest must be able to read a caller's memory. Landlock keeps other identities out of it.
    rules[_PRCTL] = by_argument(0, IF_EQUAL, (_PR_SET_DUMPABLE,), _PRETEND, ALLOW)
    # A limit could end another's process, and RLIMIT_LOCKS is the mark by which the guest knows whose a process is.
    rules[_SETRLIMIT] = by_argument(0, IF_EQUAL, (_RLIMIT_LOCKS,), _DENY, ALLOW)
    rules[_PRLIMIT] = [
        *_if_null(2, ALLOW),
        *_if_flags(1, 0xFFFFFFFF, _RLIMIT_LOCKS, _DENY),
        *by_argument(0, IF_EQUAL, (0,), ALLOW, _DENY),
    ]
    if landlock >= _COVERS_TRUNCATION:
        del rules[_MEDIATED["truncate"]]
    else:
        rules[_OPENAT2] = [verdict(_ABSENT)]
    if landlock < _COVERS_SIGNALS:
        rules |= {call: by_argument(0, IF_ANY_BIT, (0xFFFFFFFF,), _NOTIFY, ALLOW) for call in _SIGNALLING}
        rules[_PIDFD_SEND_SIGNAL] = [verdict(_ABSENT)]
        rules[_FCNTL] = by_argument(1, IF_EQUAL, _SETS_OWNER, _DENY, ALLOW)
        rules[_IOCTL] = by_argument(1, IF_EQUAL, _SETS_SOCKET_OWNER, _DENY, ALLOW)
    return rules


def _unchecked_openings(index: int) -> list[Instruction]:
    """Landlock asks no right to open a file for neither reading nor writing, and at first none to truncate it."""
    return [*_if_flags(index, _O_ACCMODE, _O_ACCMODE, _DENY), *_if_flags(index, _O_ACCMODE | _O_TRUNC, _O_TRUNC, _DENY)]


def _if_flags(index: int, mask: int, value: int, outcome: int) -> list[Instruction]:
    """End with `outcome` if an argument has `value` in the bits of `mask`. Otherwise go on."""
    return [(LOAD, 0, 0, 16 + 8 * index), (_AND, 0, 0, mask), (IF_EQUAL, 0, 1, value), verdict(outcome)]


def _if_null(index: int, outcome: int) -> list[Instruction]:
    """End with `outcome` if both halves of an argument are 0. Otherwise go on."""
    low, high = (LOAD, 0, 0, 16 + 8 * index), (LOAD, 0, 0, 20 + 8 * index)
    return [low, (IF_EQUAL, 0, 3, 0), high, (IF_EQUAL, 0, 1, 0), verdict(outcome)]
