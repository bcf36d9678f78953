"""Finds the files in a shared workspace that git on the host trusts, and disarms those that a sandbox has added.

Git runs what a repository's hooks and settings name, even for `git status`. Everything here blocks, and reads a folder
that a sandbox can write, so it changes nothing through a link.
"""

import fcntl
import os
import re
import stat
import subprocess
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from plugbox.log import log

_FOLDER, _FILE = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
#: Large, and nobody runs git in them.
_SKIPPED = ("node_modules", "site-packages", "__pycache__")
_OTHER_REPOSITORY = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")
_MAX_CONFIG = 1 << 20
_WHY = "They appeared while a sandbox had the folder, and git would run what they name."
#: Takes the place of hooks that were set aside. They may be the user's, and no commit or push should skip them unseen.
_REFUSING_HOOK = b"""#!/bin/sh
cat >&2 <<'END'
This repository appeared while a Plugbox sandbox could write here, so its hooks and any settings that run programs
were renamed to NAME.untrusted-*, in git's own folder. To go on without them:
  rm -r "$(git rev-parse --git-common-dir)/hooks"
If they are yours, or you have read and trust them, put them back instead:
  (cd "$(git rev-parse --git-common-dir)" && rm -r hooks && for it in *.untrusted-*; do mv "$it" "${it%.*}"; done)
END
exit 1
"""
_REFUSING_HOOKS = ("pre-commit", "pre-merge-commit", "pre-push", "pre-receive")
#: The lines of a config file that run nothing, by section. They are what a fresh clone usually has.
_HARMLESS = {
    b"core": rb"repositoryformatversion|filemode|bare|logallrefupdates|ignorecase|precomposeunicode|symlinks|"
    rb"autocrlf|sharedrepository",
    b"extensions": rb"objectformat|refstorage",
    b"receive": rb"denynonfastforwards",
    b"user": rb"name|email",
    b"remote": rb"url|pushurl|gh-resolved|fetch|tagopt|promisor|partialclonefilter",
    b"branch": rb"remote|merge|rebase|vscode-merge-base",
    b"lfs": rb"repositoryformatversion",
    b"submodule": rb"url|active",
}
_SECTION = re.compile(rb'\[(\w+)(?: "[^"\\\r\0]*")?\]\r?')


class Repositories(NamedTuple):
    """What git would take for a repository, below one folder."""

    #: Each `.git` folder or bare repository, with those of its submodules and work trees.
    folders: set[Path]
    #: Each `.git` that is a file or a link, and so names another folder. A link comes with its text.
    pointers: dict[Path, str | None]


class Protected(NamedTuple):
    """What was there before a sandbox started."""

    #: What was mounted read-only.
    paths: set[Path]
    #: As in `Repositories`.
    pointers: list[tuple[Path, str | None]]


def find(root: Path, home: Path, *, unlock: bool = False) -> Repositories:
    """Search all but the state folder."""
    found, pending, hidden = Repositories(set(), {}), [str(root)], str(home)
    while pending:
        entries = list_folder(folder := pending.pop(), unlock=unlock)
        names = {entry.name.lower() for entry in entries}  # The file system may ignore case.
        if ("commondir" in names or {"objects", "refs"} <= names) and os.path.lexists(f"{folder}/HEAD"):
            found.folders.add(Path(folder))
            if ".git/" in f"{folder}/":
                entries = [entry for entry in entries if entry.name.lower() in ("modules", "worktrees", ".git")]
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                if entry.name not in _SKIPPED and entry.path != hidden:
                    pending.append(entry.path)
            elif entry.name.lower() == ".git":
                with suppress(OSError):
                    found.pointers[Path(entry.path)] = os.readlink(entry) if entry.is_symlink() else None
    return found


def list_folder(folder: str, *, unlock: bool = False) -> list[os.DirEntry[str]]:
    """Empty if it cannot be read. With `unlock`, a folder that may be entered but not listed is made readable."""
    with suppress(OSError):
        if unlock and not os.access(folder, os.R_OK) and os.access(folder, os.X_OK):
            os.chmod(folder, stat.S_IMODE(os.lstat(folder).st_mode) | stat.S_IRUSR)
        return list(os.scandir(folder))
    return []


def trusted_paths(root: Path, found: Repositories) -> set[Path]:
    """All that exists in `root` from which git takes hooks or settings. No part of these paths is a link."""
    paths = found.folders | {pointer for pointer, link in found.pointers.items() if link is None}
    trees = {root} | {path.parent for path in (*found.folders, *found.pointers) if path.name == ".git"}
    for tree in trees:
        paths |= {path for path in map(_real, _used_by(root, tree)) if path != tree and os.path.exists(path)}
    return {path for path in paths if path.is_relative_to(root)}


def _used_by(root: Path, tree: Path) -> Iterator[Path]:
    """What git uses in a work tree, that may lie outside its `.git`."""
    hooks = tree / ".git/hooks"
    yield from (tree / ".git", tree / ".git/config")
    for name, value in _settings(root, tree):
        if name == "core.hookspath":
            hooks = tree / os.path.expanduser(value)
        elif name.startswith("include") and name.endswith(".path"):
            yield tree / ".git" / os.path.expanduser(value)
    yield from (hooks, *(Path(entry.path) for entry in list_folder(str(hooks)) if entry.is_symlink()))
    # `git status` enters each submodule's folder, so one that is not checked out must not get a `.git`.
    for entry in re.findall(rb"(?:^|\0)160000 \w+ \d\t([^\0]+)", _ask(root, tree, "ls-files", "--stage", "-z")):
        if not os.path.lexists((submodule := tree / os.fsdecode(entry)) / ".git"):
            yield submodule


def hold_placeholder(path: Path, stack: ExitStack) -> None:
    """Where there is no `.git`, keep an empty one to mount over, which git ignores. Its last user removes it."""

    def remove(folder: int) -> None:
        with suppress(OSError):
            fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
            path.rmdir()
        os.close(folder)

    while not os.path.lexists(path) or (path.is_dir() and not os.listdir(path)):
        try:
            path.mkdir(exist_ok=True)
        except OSError:
            return  # Then the sandbox cannot make one either.
        with suppress(FileNotFoundError):  # Another command has just removed it.
            folder = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            fcntl.flock(folder, fcntl.LOCK_SH)
            if os.fstat(folder).st_nlink:
                _give_to_owner(folder, path.parent.stat())
                stack.callback(remove, folder)
                return
            os.close(folder)


def identity(root: Path) -> dict[str, str]:
    """The variables with which git in a sandbox commits under the name that it has on the host."""
    settings = dict(_settings(root, root))
    return {
        f"GIT_{role}_{field.upper()}": value
        for role in ("AUTHOR", "COMMITTER")
        for field in ("name", "email")
        if (value := settings.get(f"{role.lower()}.{field}") or settings.get(f"user.{field}"))
    }


def linked_repository(tree: Path) -> Path | None:
    """The repository of a linked work tree or a submodule. It must point back, since a sandbox can write a `.git`."""
    if not (folder := _target(tree / ".git")):
        return None
    if folder.parent.name == "worktrees" and _real(folder / _read(folder / "gitdir")) == tree / ".git":
        return folder.parents[1]
    own_tree = re.search(r"(?m)^[ \t]*+worktree = (.+)$", _read(folder / "config"))
    return folder if own_tree and _real(folder / own_tree[1]) == tree else None


def disarm(root: Path, before: Protected, home: Path) -> None:
    """Rename whatever would make git run a program, in each repository that is new."""
    now = find(root, home, unlock=True)
    new = [folder for folder in sorted(now.folders) if before.paths.isdisjoint([folder, *folder.parents])]
    template = _template_hooks(root) if new else None
    for folder in new:
        is_work_tree = _read(folder / "commondir") == "../.." and folder.parents[1] in now.folders
        _in_folder(root, folder, partial(_disarm_repository, is_work_tree=is_work_tree, template=template))
    for pointer, _ in now.pointers.items() - set(before.pointers):
        linked = linked_repository(pointer.parent)
        is_users = linked and not linked.is_relative_to(root) and not linked.is_relative_to(home)
        if _target(pointer) not in now.folders and not is_users:
            _in_folder(root, pointer.parent, partial(_set_aside, names=[pointer.name]))


def _template_hooks(root: Path) -> Path | None:
    """The hooks that the user's git copies into each new repository, unless a sandbox could change them."""
    named = os.environ.get("GIT_TEMPLATE_DIR") or dict(_settings(root, Path("/"))).get("init.templatedir", "")
    hooks = Path(os.path.expanduser(named), "hooks")
    return hooks if hooks.is_absolute() and not any(it.is_relative_to(root) for it in (hooks, _real(hooks))) else None


def _disarm_repository(folder: Path, fd: int, *, is_work_tree: bool, template: Path | None) -> None:
    config, is_whole = _harmless_config(fd)
    hooks = folder / "hooks"
    has_hooks = os.path.islink(hooks) or not all(
        _is_harmless_hook(entry, template) for entry in list_folder(str(hooks), unlock=True)
    )
    risky = {"config": not is_whole, "commondir": not is_work_tree, "config.worktree": True, "rebase-merge": True}
    names = [name for name, is_risky in risky.items() if is_risky and os.path.lexists(folder / name)]
    if not names and not has_hooks:
        return
    _set_aside(folder, fd, [*names, "hooks"] if os.path.lexists(hooks) else names)
    if "config" in names:
        _create(fd, "config", config, 0o644)
    os.mkdir("hooks", dir_fd=fd)
    with ExitStack() as stack:
        stack.callback(os.close, hooks_fd := os.open("hooks", _FOLDER, dir_fd=fd))
        _give_to_owner(hooks_fd, os.fstat(fd))
        for name in _REFUSING_HOOKS:
            _create(hooks_fd, name, _REFUSING_HOOK, 0o755)


def _is_harmless_hook(hook: os.DirEntry[str], template: Path | None) -> bool:
    if hook.name.endswith(".sample"):
        return True
    with suppress(OSError):
        status, own = hook.stat(follow_symlinks=False), template and template / hook.name
        known = [_REFUSING_HOOK, *([own.read_bytes()] if own and own.is_file() else [])]
        if _has_one_name(status) and status.st_size in map(len, known):
            with open(os.open(hook, _FILE), "rb") as file:
                return file.read(status.st_size + 1) in known
    return False


def _has_one_name(status: os.stat_result) -> bool:
    """Whether it is a plain file that no later sandbox can change through a hard link."""
    return stat.S_ISREG(status.st_mode) and status.st_nlink == 1


def _create(folder: int, name: str, content: bytes, mode: int) -> None:
    with open(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode, dir_fd=folder), "wb") as file:
        file.write(content)
        _give_to_owner(file.fileno(), os.fstat(folder))


def _give_to_owner(fd: int, folder: os.stat_result) -> None:
    """What root makes in a user's folder should be that user's."""
    if not os.geteuid():
        os.fchown(fd, folder.st_uid, folder.st_gid)


def _set_aside(folder: Path, fd: int, names: list[str]) -> None:
    if not (mode := stat.S_IMODE(os.fstat(fd).st_mode)) & stat.S_IWUSR:
        os.fchmod(fd, mode | stat.S_IWUSR)
    ending = f".untrusted-{os.urandom(4).hex()}"
    for name in names:
        os.rename(name, name + ending, src_dir_fd=fd, dst_dir_fd=fd)
    log.warning("git_files_renamed", folder=str(folder), names=" ".join(names), ending=ending, reason=_WHY)


def _in_folder(root: Path, folder: Path, work: Callable[[Path, int], None]) -> None:
    """Call `work` with the folder and its descriptor, reached through no link. A failure costs that folder alone."""
    try:
        with ExitStack() as stack:
            stack.callback(os.close, fd := os.open(root, _FOLDER))
            for name in folder.relative_to(root).parts:
                inner = os.open(name, _FOLDER, dir_fd=fd)
                os.dup2(inner, fd, inheritable=False)
                os.close(inner)
            work(folder, fd)
    except OSError as error:
        log.warning("git_files_not_checked", folder=str(folder), reason=str(error))


def _harmless_config(folder: int) -> tuple[bytes, bool]:
    """The harmless lines of a repository's config file, and whether it has no others."""
    try:
        with open(os.open("config", _FILE, dir_fd=folder), "rb") as file:
            if not stat.S_ISREG((status := os.fstat(file.fileno())).st_mode):
                return b"", False
            *lines, unread = file.read(_MAX_CONFIG).split(b"\n")
            whole = not unread and not file.read(1) and _has_one_name(status)
    except OSError:
        return b"", False
    kept, keys = [], None
    for line in lines:
        if line.lstrip().startswith(b"["):
            section = _SECTION.fullmatch(line)
            if keys := section and _HARMLESS.get(section[1].lower()):
                kept.append(line)
        elif not line or (keys and re.fullmatch(rb"(?i)[ \t]*(?:%b) = [^\\\r\0]*\r?" % keys, line)):
            kept.append(line)
    return b"".join(line + b"\n" for line in kept), whole and kept == lines


def _target(pointer: Path) -> Path | None:
    """The folder that a `.git` file or link names, unless the way there has a link, which could be changed."""
    named = os.readlink(pointer) if os.path.islink(pointer) else _read(pointer).removeprefix("gitdir: ")
    path = Path(os.path.normpath(pointer.parent / named))
    return path if named and _real(pointer.parent / named) == path and os.path.isdir(path) else None


def _real(path: Path) -> Path:
    # The kernel gives up on a long chain of links, where `realpath` would run out of stack.
    return Path(os.path.realpath(path) if os.path.exists(path) else os.path.normpath(path))


def _read(path: Path) -> str:
    """A small file of git's, or nothing."""
    with suppress(OSError), open(os.open(path, _FILE), "rb") as file:
        return os.fsdecode(file.read(_MAX_CONFIG) or b"").rstrip("\r\n").replace("\0", "?")
    return ""


def _settings(root: Path, tree: Path) -> list[tuple[str, str]]:
    entries = os.fsdecode(_ask(root, tree, "config", "--list", "-z")).split("\0")
    return [(name, value) for name, _, value in (entry.partition("\n") for entry in entries)]


def _ask(root: Path, tree: Path, *arguments: str) -> bytes:
    """What the host's git prints, if there is one. These settings keep it from running any other program."""
    options = ["-c", "core.fsmonitor=", "-c", "safe.directory=*", "-C", str(tree)]
    variables = {name: value for name, value in os.environ.items() if name not in _OTHER_REPOSITORY}
    # An active virtual environment puts a folder on PATH that a sandbox can write.
    search = [it for it in os.get_exec_path() if os.path.isabs(it) and not _real(Path(it)).is_relative_to(root)]
    try:
        return subprocess.run(
            ["git", *options, *arguments],
            env=variables
            | {"PATH": ":".join(search) or os.defpath, "GIT_ALLOW_PROTOCOL": "none", "GIT_NO_LAZY_FETCH": "1"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=20,
        ).stdout
    except (FileNotFoundError, subprocess.TimeoutExpired):
        return b""
