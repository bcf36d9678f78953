"""The operator's stored secrets."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from plugbox.errors import InvalidInput, StateError
from plugbox.settings import Settings
from plugbox.state import private_folder, replacing, using_state

MAX_BYTES = 64 << 10
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,127}")
_SERVICE = "plugbox"


class SecretStore:
    """Keeps each secret in a private file of the state folder. Every method blocks.

    A secret that went to the system's keyring has an empty file, since a keyring cannot be listed.
    """

    def __init__(self, settings: Settings) -> None:
        self._folder, self._use_keyring = settings.home / "secrets" / "v1", settings.secret_store == "keyring"

    def names(self) -> list[str]:
        return sorted(file.name for file in self._folder.glob("*") if _NAME.fullmatch(file.name))

    def get(self, name: str) -> str | None:
        if not (_NAME.fullmatch(name) and (file := self._folder / name).exists()):
            return None
        with using_state():
            if value := file.read_text("utf-8", "replace"):
                return value
        with _keyring() as keyring:
            kept: str | None = keyring.get_password(_SERVICE, str(file))
        return kept

    def look_up(self, name: str, environ: Mapping[str, str]) -> str:
        """Return the variable of this name, or else the stored secret. Empty if there is neither."""
        return environ.get(name) or self.get(name) or ""

    def set(self, name: str, value: str) -> None:
        file = self._folder / check_name(name)
        if not value or "\0" in value or len(value.encode()) > MAX_BYTES:
            raise InvalidInput(f"A secret is text of 1 to {MAX_BYTES} bytes, with no NUL.", param="value")
        if self._use_keyring:
            with _keyring() as keyring:
                keyring.set_password(_SERVICE, str(file), value)
        elif name in self.names() and not file.stat().st_size:
            self.remove(name)
        with using_state():
            private_folder(self._folder)
            with replacing(file) as draft:
                draft.write(b"" if self._use_keyring else value.encode())

    def remove(self, name: str) -> None:
        if name not in self.names():
            raise InvalidInput("No secret has that name; `plugbox secrets list` shows those there are.", param="name")
        if not (file := self._folder / name).stat().st_size and self.get(name):
            with _keyring() as keyring:
                keyring.delete_password(_SERVICE, str(file))
        with using_state():
            file.unlink()


def check_name(name: str) -> str:
    """The error does not quote the name, since a common slip is to give the secret itself."""
    if not _NAME.fullmatch(name):
        raise InvalidInput("A secret is named like a variable: letters, digits and `_`, such as GITHUB_TOKEN.")
    return name


@contextmanager
def _keyring() -> Iterator[Any]:
    import keyring

    try:
        yield keyring
    except keyring.errors.KeyringError as error:
        raise StateError(f"The system's keyring (the `secret_store` setting) cannot be used: {error}") from None
