"""A package in a git repository. It is read from the objects, with no checkout, so no hook or filter runs."""

import base64
import os
import posixpath
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO
from urllib.parse import unquote

from plugbox.errors import FetchFailed, FileTooLarge, PluginNotFound
from plugbox.plugins.packages.listing import LINK_BYTES, Listing
from plugbox.plugins.packages.paths import SOURCE_GROWTH, checked_path, too_large, too_many
from plugbox.plugins.packages.sources import GitSource
from plugbox.plugins.packages.spool import Spool, scratch_folder
from plugbox.plugins.packages.tree import PIECE_BYTES, Tree
from plugbox.settings import Limits, Settings
from plugbox.state import private_folder, using_state

_FETCH_SECONDS = 900
_ENTRIES_PER_FILE = 10
_CONFIG = {
    "core.hooksPath": os.devnull,
    "protocol.ext.allow": "never",
    "fetch.recurseSubmodules": "false",
    # One pack, so that a limit on the size of a file bounds the download.
    "fetch.unpackLimit": "1",
    "gc.auto": "0",
    "maintenance.auto": "false",
    "http.lowSpeedLimit": "1",
    "http.lowSpeedTime": "60",
}
#: Set when Plugbox is itself run by a hook. They would point git at the user's own repository.
_REPOSITORY_VARIABLES = ("GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_OBJECT_DIRECTORY", "GIT_COMMON_DIR", "GIT_PREFIX")


def read_commit(source: GitSource, settings: Settings, kept: Path | None = None) -> Tree:
    """The commit is not fetched if `read_first_file` has left it in `kept`, and it can be read there."""
    if kept and (kept / source.ref).is_dir():
        with suppress(PluginNotFound, EOFError, OSError):
            return _Repository(kept / source.ref, source, settings.limits).read(source.ref, Spool(settings.home))
    with _repository(source, settings) as repository:
        return repository.read(repository.fetch(), Spool(settings.home))


def read_first_file(
    source: GitSource, paths: Sequence[str], max_bytes: int, settings: Settings, kept: Path | None = None
) -> tuple[str, bytes]:
    """The commit's id, and the first of `paths` that it has. The commit stays in `kept`. Raises `PluginNotFound`."""
    with _repository(source, settings) as repository:
        commit = repository.ask(100, "rev-parse", "--verify", f"{repository.fetch()}^{{commit}}").decode().strip()
        for path in paths:
            with suppress(PluginNotFound):
                data = repository.ask(max_bytes, "cat-file", "blob", f"{commit}:{posixpath.join(source.folder, path)}")
                if kept:
                    repository.move(private_folder(kept) / commit)
                return commit, data
    raise PluginNotFound(f"{source} has none of these files: {', '.join(paths)}.")


@contextmanager
def _repository(source: GitSource, settings: Settings) -> Iterator["_Repository"]:
    if not shutil.which("git"):
        raise FetchFailed(f"Loading {source} needs git, which is not installed.")
    scratch = scratch_folder(settings.home)
    with using_state():
        _remove_abandoned(scratch)
        with tempfile.TemporaryDirectory(prefix="fetch-", dir=scratch) as folder:
            try:
                yield _Repository(Path(folder), source, settings.limits)
            except EOFError:
                raise FetchFailed(f"The repository of {source} lacks a file that its commit lists.") from None


def _remove_abandoned(scratch: Path) -> None:
    for folder in scratch.glob("*-*"):
        with suppress(FileNotFoundError):
            if folder.stat().st_mtime < time.time() - 4 * _FETCH_SECONDS:
                shutil.rmtree(folder, ignore_errors=True)


def _environment(folder: Path, source: GitSource) -> dict[str, str]:
    """The user's own, for their proxy and credential helper. Credentials in the URL stay off the command line."""
    config = dict(_CONFIG)
    if source.url.startswith("http") and (userinfo := source.url.split("/")[2].rpartition("@")[0]):
        if ":" in userinfo:
            token = base64.b64encode(unquote(userinfo).encode()).decode()
            # After a redirect git would send the header on to the new host.
            config |= {"http.extraHeader": f"Authorization: Basic {token}", "http.followRedirects": "false"}
        else:
            config["credential.username"] = unquote(userinfo)
    environment = {name: value for name, value in os.environ.items() if name not in _REPOSITORY_VARIABLES}
    first = int(environment.get("GIT_CONFIG_COUNT") or 0)
    for index, (key, value) in enumerate(config.items(), first):
        environment |= {f"GIT_CONFIG_KEY_{index}": key, f"GIT_CONFIG_VALUE_{index}": value}
    if not os.isatty(0):
        environment["GIT_TERMINAL_PROMPT"] = "0"
    fixed = {"GIT_DIR": str(folder), "GIT_NO_LAZY_FETCH": "1", "LC_ALL": "C"}
    return environment | fixed | {"GIT_CONFIG_COUNT": str(first + len(config))}


class _Repository:
    """A scratch bare repository, into which one commit is fetched."""

    def __init__(self, folder: Path, source: GitSource, limits: Limits) -> None:
        self._folder, self._source, self._limits = folder, source, limits
        self._environment = _environment(folder, source)

    def fetch(self) -> str:
        """Download the commit, and return a name for it."""
        url, ref = str(GitSource(self._source.url)), self._source.ref or "HEAD"
        fetch = ("fetch", "--quiet", "--no-tags")
        name, failure = "FETCH_HEAD", self._run("init", "--quiet", "--bare", "--template=")
        failure = failure or self._run(*fetch, "--depth=1", "--", url, ref)
        if "shallow" in failure:  # A plain web server has only whole histories to give.
            failure = self._run(*fetch, "--", url, ref)
        if "ref" in failure and set(ref) <= set("0123456789abcdef"):  # Only a history explains a short commit id.
            name, failure = ref, self._run(*fetch, "--", url, "refs/heads/*:refs/heads/*", "refs/tags/*:refs/tags/*")
        if failure:
            raise FetchFailed(f"Cannot fetch {self._source}: {failure}")
        return name

    def move(self, place: Path) -> None:
        """Outlast the scratch folder, in place of an earlier copy."""
        shutil.rmtree(place, ignore_errors=True)
        with suppress(OSError):  # Another command has just put the same commit there.
            self._folder.rename(place)

    def read(self, commit: str, spool: Spool) -> Tree:
        listing = Listing(self._limits)
        blobs = self._list(f"{commit}:{self._source.folder}", listing)
        with self._objects(name for _, name, _ in blobs.values()) as output:
            for path, (mode, _, size) in blobs.items():
                if not output.readline().endswith(b" blob %d\n" % size):
                    raise EOFError
                if mode == b"120000":
                    listing.links[path] = os.fsdecode(output.read(size))
                else:
                    listing.files[path] = spool.add(path, output, size, executable=mode == b"100755")
                output.read(1)
        return listing.tree(spool.finish())

    def ask(self, max_bytes: int, *arguments: str) -> bytes:
        """The output of a git command."""
        with self._output(*arguments) as output:
            if len(data := output.read(max_bytes + 1)) > max_bytes:
                raise FileTooLarge(f"A file of {self._source} has over {max_bytes:,} bytes.", max_bytes=max_bytes)
        return data

    def _list(self, tree: str, listing: Listing) -> dict[str, tuple[bytes, bytes, int]]:
        """The mode, object name and size of each file and link."""
        blobs = {}
        with self._output("ls-tree", "-r", "-t", "-l", "-z", tree) as output:
            for count, entry in enumerate(_entries(output), 1):
                if count > _ENTRIES_PER_FILE * self._limits.package_files:
                    raise too_many(self._limits)
                facts, _, raw_path = entry.partition(b"\t")
                mode, kind, name, size = facts.split()
                if listing.leaves_out(path := checked_path(os.fsdecode(raw_path))):
                    continue
                if kind == b"tree":
                    listing.add_folder(path)
                elif kind == b"commit":
                    listing.admit(path)
                    listing.omitted[path] = "submodule"
                elif not size.isdigit():
                    raise EOFError
                elif mode == b"120000" and int(size) > LINK_BYTES:
                    listing.admit(path)
                    listing.omitted[path] = "dangling"
                else:
                    listing.admit(path, int(size))
                    blobs[path] = (mode, name, int(size))
        return blobs

    @contextmanager
    def _objects(self, names: Iterable[bytes]) -> Iterator[IO[bytes]]:
        with tempfile.TemporaryFile(dir=self._folder) as wanted:
            wanted.writelines(name + b"\n" for name in names)
            wanted.seek(0)
            with self._output("cat-file", "--batch", "--buffer", stdin=wanted) as output:
                yield output

    def _run(self, *arguments: str) -> str:
        """Why git failed, or nothing."""
        max_bytes = SOURCE_GROWTH * self._limits.package_bytes + PIECE_BYTES
        limited = ("/bin/sh", "-c", f'ulimit -c 0; ulimit -f {max_bytes // 512}; exec git "$@"', "git", *arguments)
        with tempfile.TemporaryFile(dir=self._folder) as errors:
            try:
                status = subprocess.call(
                    limited,
                    env=self._environment,
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    stderr=errors,
                    timeout=_FETCH_SECONDS,
                )
            except subprocess.TimeoutExpired:
                return f"git did not finish in {_FETCH_SECONDS} s."
            if status == 0:
                return ""
            if any(it.stat().st_size >= max_bytes // 512 * 512 for it in self._folder.glob("objects/pack/*")):
                raise too_large(self._limits)
            errors.seek(0)
            lines = errors.read(4096).decode(errors="replace").splitlines()
        causes = [line.partition(": ")[2] for line in lines if line.startswith(("fatal: ", "error: ", "ssh: "))]
        return causes[0] if causes else f"git ended with status {status}."

    @contextmanager
    def _output(self, *arguments: str, stdin: IO[bytes] | int = subprocess.DEVNULL) -> Iterator[IO[bytes]]:
        with subprocess.Popen(
            ("git", *arguments), env=self._environment, stdin=stdin, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        ) as process:
            assert process.stdout
            try:
                yield process.stdout
                complete = process.wait() == 0
            finally:
                process.kill()
        if not complete:
            raise PluginNotFound(f"The repository has no such commit or folder: {self._source}.")


def _entries(output: IO[bytes]) -> Iterator[bytes]:
    rest = b""
    while piece := output.read(1 << 16):
        *entries, rest = (rest + piece).split(b"\0")
        yield from entries
        rest = rest[: 1 << 16]  # Far longer than any path that is accepted.
