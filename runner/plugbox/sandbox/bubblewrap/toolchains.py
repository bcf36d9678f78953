"""Finds the programs on the host's PATH that a sandbox should have, and the least that must be shown of each."""

import os
import re
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from plugbox.errors import InvalidInput

_RUNTIMES = ("python3", "python", "uv", "uvx", "node", "npm", "npx", "bun", "bunx", "deno")
#: What servers are launched with, and the agent clients. The `toolchains` setting adds more.
COMMANDS = (
    *_RUNTIMES,
    *("git", "rg", "chromium"),
    *("codex", "goose", "pi", "claude", "gemini", "qwen", "cline", "omp", "dsh"),
    *("goose-binary-linux-x64", "goose-binary-linux-arm64"),
)
SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/nix/store")
SYSTEM_PATH = ("/usr/local/bin", "/usr/bin", "/bin")
# Not `etc`, `share` or `var`, where package managers keep their users' tokens.
_PREFIX_PARTS = ("bin", "lib", "lib64", "libexec", "include", "ssl")
_HOMEBREW_PARTS = ("Cellar", "lib", "opt")
#: Where pyenv and its kin, asdf and mise, and Volta keep what their shims stand for.
_VERSIONS = ("versions/*/bin", "installs/*/*/bin", "installs/*/*", "tools/image/*/*/bin")


class Toolchains(Struct, frozen=True):
    """The host's programs that a sandbox gets."""

    #: The real file of each command.
    commands: dict[str, str]
    #: Files and folders to show at their own paths, beyond the system's.
    paths: tuple[str, ...]
    #: Folders to add to the sandbox's PATH.
    search: tuple[str, ...]
    #: The Python for the guest: the worker's own, outside any virtual environment.
    python: str
    #: Further links to make, each with its target.
    links: tuple[tuple[str, str], ...] = ()


def inside(path: str, folders: Iterable[str]) -> bool:
    return any(path == folder or path.startswith(folder.rstrip("/") + "/") for folder in folders)


def discover(search_path: str, extra: Sequence[str] = ()) -> Toolchains:
    """Each of `extra` is a command's name, or a folder to show whole."""
    python = os.path.realpath(sys.executable)
    if not inside(python, [os.path.realpath(sys.base_prefix)]):  # A virtual environment made with --copies.
        python = os.path.realpath(f"{sys.base_prefix}/bin/python{sys.version_info[0]}.{sys.version_info[1]}")
    folders = [os.path.realpath(os.path.expanduser(each)) for each in extra if "/" in each]
    if missing := [folder for folder in folders if not os.path.isdir(folder)]:
        raise InvalidInput(f"The `toolchains` setting names {missing[0]}, which is not a folder.")
    search = [f"{folder}/bin" if os.path.isdir(f"{folder}/bin") else folder for folder in folders]
    host_path = [folder for folder in dict.fromkeys([*search, *search_path.split(":")]) if os.path.isabs(folder)]
    names = [*COMMANDS, *(each for each in extra if "/" not in each)]
    commands = {"python3": python} | {name: file for name in names if (file := _which(name, host_path))}
    commands.setdefault("python", commands["python3"])
    if os.path.isfile(pip := f"{os.path.dirname(commands['python3'])}/pip3"):  # The system's may be another Python's.
        commands = {"pip": pip, "pip3": pip} | commands

    paths: list[str] = []
    needed = {path for file in {python, *commands.values()} - {pip} for path in _needs(file)}
    needed.update(path for folder in folders for path in _environment_needs(folder))
    for path in sorted(needed):
        if not inside(path, [*SYSTEM, *paths]) and os.path.exists(path):
            paths.append(path)
    return Toolchains(commands, tuple(paths), tuple(search), python)


def with_project_python(tools: Toolchains, project: Path) -> Toolchains:
    """Add the Python that the project's virtual environment links to.

    A sandbox can write that link, so it is followed only to an installation of Python.
    """
    for name in (".venv", "venv"):
        link = f"{project}/{name}/bin/python"
        real = os.path.realpath(link)
        version = re.fullmatch(r"(.*)/bin/(python3\.\d+t?)", real)
        if not version or inside(real, [str(project)]) or not os.path.isfile(f"{version[1]}/lib/{version[2]}/os.py"):
            continue
        paths = (*tools.paths, *(it for it in _needs(real) if os.path.exists(it) and not inside(it, tools.paths)))
        for _ in range(8):
            if inside(link, [str(project)]) and os.path.islink(link):
                link = os.path.normpath(os.path.join(os.path.dirname(link), os.readlink(link)))
        is_shown = inside(link, [*SYSTEM, *paths, str(project), "/proc", "/dev", "/etc", *dict(tools.links)])
        tools = replace(tools, paths=paths, links=(*tools.links, *([] if is_shown else [(link, real)])))
    return tools


def identify(tools: Toolchains) -> str:
    """A text that changes when a runtime or an installer is replaced."""
    files = [tools.commands[name] for name in _RUNTIMES if name in tools.commands]
    return " ".join(
        [os.uname().machine, *(f"{file}@{os.stat(file).st_mtime_ns}" for file in files if os.path.exists(file))]
    )


def _which(name: str, folders: Sequence[str]) -> str | None:
    for folder in folders:
        if os.access(file := f"{folder}/{name}", os.X_OK) and os.path.isfile(file):
            real = os.path.realpath(file)
            if not folder.rstrip("/").endswith("/shims") and not real.endswith("/volta-shim"):
                return real
            if shimmed := _behind_shim(name, os.path.dirname(folder.rstrip("/"))):
                return shimmed
    return None


def _behind_shim(name: str, root: str) -> str | None:
    """A shim needs its manager's config in the user's home, so take the worker's own version, or the newest."""
    if inside(own := f"{sys.base_prefix}/bin/{name}", [root]) and os.path.isfile(own):
        return os.path.realpath(own)
    import glob

    found = [file for pattern in _VERSIONS for file in glob.glob(f"{glob.escape(root)}/{pattern}/{name}")]
    found = sorted(filter(os.path.isfile, found), key=lambda file: [int(n) for n in re.findall(r"\d+", file)])
    return os.path.realpath(found[-1]) if found else None


def _is_script(file: str) -> bool:
    with suppress(OSError), open(file, "rb") as program:
        return program.read(2) == b"#!"
    return False


def _environment_needs(folder: str) -> list[str]:
    """A virtual environment, with the Python that it links to. That may lie behind a linked folder."""
    python = f"{folder}/bin/python"
    if not os.path.islink(python):
        return [folder]
    while os.path.islink(python) and inside(python, [folder]) and os.path.exists(python):
        python = os.path.normpath(os.path.join(os.path.dirname(python), os.readlink(python)))
    return [folder, python, *_needs(python), *_needs(os.path.realpath(python))]


def _needs(file: str) -> list[str]:
    """The paths without which a program does not run."""
    if inside(file, SYSTEM):
        return []
    if "/Cellar/" in file:
        return [f"{file.partition('/Cellar/')[0]}/{part}" for part in _HOMEBREW_PARTS]
    if "/node_modules/" in file:
        return [f"{file.partition('/node_modules/')[0]}/node_modules"]
    folder, name = os.path.split(file)
    prefix = os.path.dirname(folder)
    if os.path.exists(f"{prefix}/pyvenv.cfg") and _is_script(file):  # As pipx, `uv tool` and pip install one.
        return _environment_needs(prefix)
    if os.path.basename(folder) != "bin" or not name.startswith(("python", "node", "git")):
        return [file]
    home = os.path.realpath(os.path.expanduser("~"))
    if prefix in (home, f"{home}/.local"):  # These hold the user's own scripts and libraries too.
        return [file, f"{prefix}/lib/{name}", f"{prefix}/lib/lib{name}.so.1.0"]
    return [f"{prefix}/{part}" for part in _PREFIX_PARTS]
