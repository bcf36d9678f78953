"""The worker's tenants: their tokens, limits and model keys. A token is stored only as its hash."""

import re
import secrets
import time
from hashlib import sha256

import msgspec
from msgspec import Struct
from sqlalchemy import Connection, select

from plugbox.errors import InvalidInput
from plugbox.worker.store.database import Database
from plugbox.worker.store.tables import principals, tokens

_NAME = re.compile("[a-z][a-z0-9_-]{0,31}")
TOKEN_PREFIX = "pbx_"


class Principal(Struct, frozen=True):
    """Whoever a token stands for. The operator has no name and no limits. A limit of None is no limit."""

    name: str = ""
    max_sessions: int | None = None
    max_running_turns: int | None = None
    requests_per_minute: int | None = None
    tokens_per_month: int | None = None
    #: By the provider's variable, such as `OPENAI_API_KEY`. With any of these, the operator's keys are not used.
    model_keys: dict[str, str] = {}

    def __repr__(self) -> str:
        return f"Principal({self.name!r})"


class Token(Struct, frozen=True):
    """What is known of a token after it was shown. Its `id` is no secret."""

    id: str
    principal: str
    created: float


OPERATOR = Principal()


class Principals:
    """Stores principals and tokens. Every change counts from the next request on, also in a worker that is running."""

    def __init__(self, database: Database) -> None:
        self._database = database

    async def by_token(self, token: bytes) -> Principal | None:
        query = select(principals.c.document).join(tokens).where(tokens.c.digest == sha256(token).hexdigest())
        return next((_read(row.document) for row in await self._database.rows(query)), None)

    async def all(self) -> list[Principal]:
        return [_read(row.document) for row in await self._database.rows(select(principals).order_by("name"))]

    async def tokens(self) -> list[Token]:
        query = select(tokens.c.id, tokens.c.principal, tokens.c.created).order_by("principal", "created")
        return [Token(**row._asdict()) for row in await self._database.rows(query)]

    async def create_token(self, name: str, changes: dict[str, object], *, rotate: bool) -> tuple[Token, str]:
        """Return a new token, and its secret. This makes the principal if it is new. `rotate` revokes its others."""
        if not _NAME.fullmatch(name):
            raise InvalidInput("A principal's name has 1 to 32 of a-z, 0-9, `_` and `-`, and starts with a letter.")
        token = Token(f"tok_{secrets.token_hex(6)}", name, time.time())
        secret = TOKEN_PREFIX + secrets.token_urlsafe(32)

        def create(connection: Connection) -> None:
            if not _find(connection, name):
                connection.execute(
                    principals.insert(), {"name": name, "document": msgspec.json.encode(Principal(name))}
                )
            _change(connection, name, changes)
            if rotate:
                connection.execute(tokens.delete().filter_by(principal=name))
            digest = sha256(secret.encode()).hexdigest()
            connection.execute(tokens.insert(), msgspec.structs.asdict(token) | {"digest": digest})

        await self._database.write(create)
        await self._database.erase_deleted()
        return token, secret

    async def change(self, name: str, changes: dict[str, object]) -> Principal:
        """Replace fields of a principal."""
        principal = await self._database.write(lambda connection: _change(connection, name, changes))
        await self._database.erase_deleted()
        return principal

    async def revoke(self, which: str) -> int:
        """Revoke the token with this id, or every token of the principal with this name. Its data stays."""
        if not (
            count := await self._database.change(
                tokens.delete().where((tokens.c.id == which) | (tokens.c.principal == which))
            )
        ):
            raise InvalidInput("No token has that id or principal; `plugbox tokens list` shows them.")
        return count


def _read(document: bytes) -> Principal:
    return msgspec.json.decode(document, type=Principal)


def _find(connection: Connection, name: str) -> Principal | None:
    document = connection.scalar(select(principals.c.document).filter_by(name=name))
    return _read(document) if document else None


def _change(connection: Connection, name: str, changes: dict[str, object]) -> Principal:
    if not (principal := _find(connection, name)):
        raise InvalidInput(f"There is no principal `{name}`; `plugbox tokens create {name}` makes it.")
    principal = msgspec.structs.replace(principal, **changes)
    connection.execute(principals.update().filter_by(name=name).values(document=msgspec.json.encode(principal)))
    return principal
