"""The column types that do more than SQL's own: text that PostgreSQL takes, and documents that hold secrets."""

from hashlib import sha512
from weakref import WeakKeyDictionary

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESSIV
from sqlalchemy import Dialect, Engine, LargeBinary, Text, TypeDecorator

_ciphers: WeakKeyDictionary[Dialect, AESSIV] = WeakKeyDictionary()


def seal_with(engine: Engine, key: str) -> None:
    """Have the engine encrypt each `Sealed` value."""
    _ciphers[engine.dialect] = AESSIV(sha512(key.encode()).digest())


class CleanText(TypeDecorator[str]):
    """Text without NUL, which a caller can send and PostgreSQL refuses."""

    impl, cache_ok = Text, True

    def process_bind_param(self, value: str | None, dialect: Dialect) -> str | None:
        return value and value.replace("\0", "\ufffd")


class Sealed(TypeDecorator[bytes]):
    """Encrypted where the engine has a key. Equal values are stored alike, so that a write can compare and swap.

    A value that does not decrypt reads as empty, which is a damaged document.
    """

    impl, cache_ok = LargeBinary, True

    def process_bind_param(self, value: bytes | None, dialect: Dialect) -> bytes | None:
        return cipher.encrypt(value, None) if value and (cipher := _ciphers.get(dialect)) else value

    def process_result_value(self, value: bytes | None, dialect: Dialect) -> bytes | None:
        try:
            return cipher.decrypt(value, None) if value and (cipher := _ciphers.get(dialect)) else value
        except InvalidTag:
            return b""
