"""A package in a folder that a sandbox may be writing to.

A folder is used only if it is the very one that the walk saw in its parent, and a file is opened from its folder
without following links. A later read compares each piece with its checksum before handing it on.
"""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from plugbox.errors import PluginInvalid
from plugbox.plugins.packages.listing import Listing
from plugbox.plugins.packages.package import File
from plugbox.plugins.packages.paths import is_unicode, readable
from plugbox.plugins.packages.tree import PIECE_BYTES, Tree, hashed_file, is_intact
from plugbox.settings import Settings

_FOLDER = os.O_RDONLY | os.O_DIRECTORY
_FILE = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY


def read_folder(root: Path, settings: Settings) -> Tree:
    """`root` is a real path, with no link in it."""
    return _Folder(root, settings).scan()


class _Folder:
    """Lists one folder, and later reads the files that it listed."""

    def __init__(self, root: Path, settings: Settings) -> None:
        self._root = str(root)
        self._limits = settings.limits
        self._folders = {"": os.lstat(root)}
        self._state: os.stat_result | None = None
        with suppress(OSError):
            self._state = settings.home.stat()

    def scan(self) -> Tree:
        listing = Listing(self._limits)
        found: dict[str, os.stat_result] = {}
        # All is counted before anything is read, so a package past a limit is refused at once.
        self._walk("", listing, found)
        for path, status in found.items():
            pieces = self._pieces(path, status.st_size)
            listing.files[path] = hashed_file(path, pieces, executable=bool(status.st_mode & stat.S_IXUSR))
        return listing.tree(self._contents)

    def _walk(self, folder: str, listing: Listing, found: dict[str, os.stat_result]) -> None:
        below = []
        descriptor = self._open_folder(folder, folder)
        try:
            with os.scandir(descriptor) as entries:
                for entry in entries:
                    path = f"{folder}/{entry.name}" if folder else entry.name
                    status = entry.stat(follow_symlinks=False)
                    if listing.leaves_out(path) or (self._state and os.path.samestat(status, self._state)):
                        continue
                    if not is_unicode(path):
                        listing.budget.add_file(path, 0)
                        listing.omitted[readable(path)] = "name"
                    elif stat.S_ISDIR(status.st_mode):
                        listing.add_folder(path)
                        self._folders[path] = status
                        below.append(path)
                    elif stat.S_ISREG(status.st_mode):
                        listing.admit(path, status.st_size)
                        found[path] = status
                    elif stat.S_ISLNK(status.st_mode):
                        listing.admit(path)
                        listing.links[path] = self._target(path)
                    else:
                        listing.admit(path)
                        listing.omitted[path] = "special"
        except OSError as error:
            raise _unreadable(folder, error) from None
        finally:
            os.close(descriptor)
        for path in below:
            self._walk(path, listing, found)

    def _target(self, link: str) -> str:
        """Where a link ends, from its own folder. It is only a name, to look up among the files of the walk."""
        path = f"{self._root}/{link}"
        try:
            os.stat(path)
        except OSError as error:
            if error.errno == errno.ELOOP:  # `realpath` has no bound on a chain's length.
                return os.path.basename(path)
        return os.path.relpath(os.path.realpath(path), os.path.dirname(path))

    def _contents(self, file: File) -> Iterator[bytes]:
        for index, piece in enumerate(self._pieces(file.path, file.size)):
            if not is_intact(file, index * PIECE_BYTES, piece):
                raise _changed(file.path)
            yield piece

    def _pieces(self, path: str, size: int) -> Iterator[bytes]:
        descriptor = self._open_file(path)
        try:
            if not stat.S_ISREG(os.fstat(descriptor).st_mode):
                raise _changed(path)
            for offset in range(0, size, PIECE_BYTES):
                wanted = min(PIECE_BYTES, size - offset)
                piece = os.read(descriptor, wanted)
                if len(piece) != wanted:
                    raise _changed(path)
                yield piece
        except OSError as error:
            raise _unreadable(path, error) from None
        finally:
            os.close(descriptor)

    def _open_folder(self, folder: str, wanted: str) -> int:
        try:
            descriptor = os.open(f"{self._root}/{folder}", _FOLDER)
        except OSError as error:
            raise _unreadable(wanted, error) from None
        if not os.path.samestat(os.fstat(descriptor), self._folders[folder]):
            os.close(descriptor)
            raise _changed(wanted)
        return descriptor

    def _open_file(self, path: str) -> int:
        folder, _, name = path.rpartition("/")
        parent = self._open_folder(folder, path)
        try:
            return os.open(name, _FILE, dir_fd=parent)
        except OSError as error:
            raise _unreadable(path, error) from None
        finally:
            os.close(parent)


def _changed(path: str) -> PluginInvalid:
    return _failure(path, "It has changed since the package was loaded; load the package again.")


def _unreadable(path: str, error: OSError) -> PluginInvalid:
    return _failure(path, f"It cannot be read ({error.strerror}).")


def _failure(path: str, reason: str) -> PluginInvalid:
    return PluginInvalid(f"{path or '.'}: {reason}", path=path or ".", reason=reason)
