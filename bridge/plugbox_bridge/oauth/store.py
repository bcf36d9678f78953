"""Where logins are kept: one private file for each value, which all of a user's processes share."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

import msgspec

_KEYRING_SERVICE = "plugbox-logins"


class _Entry(msgspec.Struct):
    """A file of the store."""

    #: None if the value is in the system's keyring, under the file's path.
    value: str | None
    expires_at: float | None = None


class TokenStore:
    """Strings by name, where a name is a relative path. If `use_keyring` says so, secrets go to the system's keyring.

    Reading takes no lock. All methods but `stamp` may block.
    """

    #: Whether it is a folder of this machine, and so has `locked`, `hold` and `is_held`. A subclass may have none.
    is_local = False

    def __init__(self, folder: str, use_keyring: Callable[[], bool] = bool) -> None:
        self.folder, self._use_keyring = os.path.join(os.path.abspath(folder), "v1"), use_keyring
        self.is_local = True

    @property
    def is_empty(self) -> bool:
        """True only if nothing has ever been stored."""
        return not os.path.isdir(self.folder)

    def stamp(self, name: str) -> object:
        """Something that changes whenever the value does. None if there is no value."""
        try:
            status = os.stat(f"{self.folder}/{name}")
        except OSError:
            return None
        return status.st_ino, status.st_mtime_ns, status.st_size

    def get(self, name: str, *, ask_keyring: bool = True) -> str | None:
        entry = self._entry(name)
        if entry is None or (entry.expires_at and entry.expires_at < time.time()):
            return None
        if entry.value is None and ask_keyring:
            import keyring

            return keyring.get_password(_KEYRING_SERVICE, f"{self.folder}/{name}")
        return entry.value

    def put(self, name: str, value: str | None, ttl: int | None = None) -> None:
        """Store a value that is no secret, or with None delete one."""
        with self.locked():
            self._write(name, value, ttl, to_keyring=False)

    def swap(self, name: str, expected: str | None, value: str | None, ttl: int | None) -> bool:
        """Store or delete a secret, unless the present value is another than `expected`."""
        with self.locked():
            if self.get(name) != expected:
                return False
            self._write(name, value, ttl, to_keyring=self._use_keyring())
            return True

    def remove(self, folder: str, *, only_expired: bool = False) -> None:
        """Delete the values below a name."""
        if not os.path.isdir(top := f"{self.folder}/{folder}"):
            return
        with self.locked():
            for parent, _, files in os.walk(top, topdown=False):
                for name in (os.path.relpath(f"{parent}/{file}", self.folder) for file in files):
                    entry = self._entry(name)
                    if not (only_expired and entry and (entry.expires_at or float("inf")) > time.time()):
                        self._write(name, None, None, to_keyring=False)
                with suppress(OSError):
                    os.rmdir(parent)

    @contextmanager
    def locked(self, name: str = "lock", *, wait: bool = True) -> Iterator[None]:
        """Hold a lock across processes. Without `wait`, raises BlockingIOError if another holds it."""
        import fcntl

        _make_folder(os.path.dirname(path := f"{self.folder}/{name}"))
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            yield
        finally:
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # a child that is being started may hold a copy
            os.close(descriptor)

    def hold(self, folder: str) -> int:
        """Return a descriptor that makes `is_held` true in every process, until it is closed or this one dies."""
        import fcntl

        _make_folder(path := f"{self.folder}/{folder}")
        descriptor = os.open(path, os.O_RDONLY)
        with suppress(OSError):  # Where a folder cannot be locked, it always counts as held.
            fcntl.flock(descriptor, fcntl.LOCK_SH)
        return descriptor

    def is_held(self, folder: str) -> bool:
        import fcntl

        with suppress(OSError), ExitStack() as stack:
            stack.callback(os.close, descriptor := os.open(f"{self.folder}/{folder}", os.O_RDONLY))
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return False
        return True

    def _entry(self, name: str) -> _Entry | None:
        try:
            with open(f"{self.folder}/{name}", "rb") as file:
                return msgspec.json.decode(file.read(), type=_Entry)
        except (FileNotFoundError, msgspec.DecodeError):
            return None

    def _write(self, name: str, value: str | None, ttl: int | None, *, to_keyring: bool) -> None:
        path, old = f"{self.folder}/{name}", self._entry(name)
        was_in_keyring = old is not None and old.value is None
        if was_in_keyring or (to_keyring and value is not None):
            import keyring.errors

            if value is not None:  # What is in the keyring stays there, whichever process renews it.
                keyring.set_password(_KEYRING_SERVICE, path, value)
            else:
                with suppress(keyring.errors.PasswordDeleteError):
                    keyring.delete_password(_KEYRING_SERVICE, path)
        if value is None:
            with suppress(FileNotFoundError):
                os.unlink(path)
            return
        _make_folder(os.path.dirname(path))
        entry = _Entry(None if to_keyring or was_in_keyring else value, time.time() + ttl if ttl else None)
        with open(os.open(f"{path}.partial", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
            file.write(msgspec.json.encode(entry))
            file.flush()
            os.fsync(file.fileno())
        os.replace(f"{path}.partial", path)


def digest(*parts: object) -> str:
    """A file name for these values."""
    import hashlib

    return hashlib.sha256(msgspec.json.encode(parts, order="sorted")).hexdigest()[:40]


def _make_folder(path: str) -> None:
    if not os.path.isdir(path):
        _make_folder(os.path.dirname(path))
        os.makedirs(path, 0o700, exist_ok=True)
