"""Logging in to the remote servers of a configuration, and out of them."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self
from urllib.parse import parse_qs

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from plugbox.errors import InvalidInput, LoginFailed, ServerNotFound
from plugbox.gate.gate import Gate, Permissions
from plugbox.gate.oauth.stored import LOCAL, login_of, token_store
from plugbox.log import log
from plugbox.plugins.configuration.composition import Composition, Configuration, compose
from plugbox.plugins.model import RemoteServer
from plugbox.servers.plans import Dial, plan
from plugbox.settings import Settings
from plugbox_bridge.oauth.auth import client_for
from plugbox_bridge.oauth.login import Approval, Login, LoginError
from plugbox_bridge.oauth.store import TokenStore, digest
from plugbox_bridge.remote import has_credentials

_PENDING, _PENDING_SECONDS = "pending", 30 * 60


class LoggedIn(Struct, frozen=True):
    """A login that has come about, with the scopes that were granted."""

    server: str
    origin: str
    scopes: tuple[str, ...]


class _Pending(Struct):
    """What another process needs to finish a login, stored under the `state` of its callback."""

    owner: str
    principal: str
    account: str | None
    #: Without its headers, which may hold keys.
    dial: Dial
    issuer: str


class Logins:
    """The OAuth logins of one owner. They serve the sessions whose `login_owners` name it, and no others.

    `principal` is the owner's tenant in a worker, or empty for the operator.
    """

    def __init__(self, settings: Settings | None = None, owner: str = LOCAL, *, principal: str = "") -> None:
        self._settings, self.owner, self.principal = settings or Settings.load(), owner, principal
        self._store = token_store(self._settings)

    @classmethod
    async def of_callback(cls, settings: Settings, callback_url: str) -> Self:
        """The logins of whoever started the login that a callback belongs to."""
        pending = await _pending(token_store(settings), callback_url)
        return cls(settings, pending.owner, principal=pending.principal)

    async def login(self, configuration: Configuration | Composition, server: str, *, browser: bool = True) -> LoggedIn:
        """Log in as `plugbox login` does: in this machine's browser, or else with the callback pasted on stdin."""
        login, _ = await self._login(configuration, server)
        with _explained(server):
            await client_for(login)
            from plugbox_bridge.oauth.terminal import log_in

            return LoggedIn(server, str(login.origin), await log_in(login, browser=browser))

    async def start(
        self, configuration: Configuration | Composition, server: str, *, redirect_uri: str | None = None
    ) -> Approval:
        """Begin a login. Show the user the approval's origin, issuer and scopes, and send them to its `url`.

        `redirect_uri` should have `{issuer_hash}` in its path. A client that is registered for another keeps its own.
        """
        login, dial = await self._login(configuration, server)
        with _explained(server):
            approval = await (await client_for(login)).start(redirect_uri)
            spec = replace(dial.server, url=login.url, headers={}, auth=None)
            dial = replace(dial, server=spec, headers={})
            pending = _Pending(self.owner, self.principal, login.options.account, dial, approval.issuer)
            name, text = f"{_PENDING}/{digest(approval.state)}", msgspec.json.encode(pending).decode()
            await asyncio.to_thread(self._store.remove, _PENDING, only_expired=True)
            await asyncio.to_thread(self._store.put, name, text, _PENDING_SECONDS)
        return approval

    async def finish(self, callback_url: str) -> LoggedIn:
        """End a login that this owner started, in any process, with the whole URL that the browser was sent to."""
        pending = await _pending(self._store, callback_url)
        if (pending.owner, pending.principal) != (self.owner, self.principal):
            raise _unknown_callback()
        gate = self._gate(replace(self._settings, oauth=replace(self._settings.oauth, account=pending.account)))
        dial = pending.dial
        gate.commit(Permissions(dial.network, hosts={dial.plugin: dial.hosts} if dial.plugin else {}))
        login = login_of(self.owner, dial.server, dial.plugin, gate)
        with _explained(dial.server.name):
            scopes = await (await client_for(login)).finish(callback_url.strip(), pending.issuer)
        return LoggedIn(dial.server.name, str(login.origin), scopes)

    async def logout(self, configuration: Configuration | Composition, server: str) -> bool | None:
        """Delete a login. True if its tokens were revoked too, False if they were not, None if there was no login."""
        login, _ = await self._login(configuration, server, to_use=False)
        with _explained(server):
            return await (await client_for(login)).logout()

    async def delete_all(self) -> None:
        """Delete all of this owner's logins, without contacting any server."""
        await asyncio.to_thread(self._store.remove, digest(self.owner))

    def _gate(self, settings: Settings) -> Gate:
        return Gate(settings, log, principal=self.principal)

    async def _login(
        self, configuration: Configuration | Composition, server: str, *, to_use: bool = True
    ) -> tuple[Login, Dial]:
        composition = configuration if isinstance(configuration, Composition) else compose(configuration)
        remote = {it.spec.name: it for it in composition.servers if isinstance(it.spec, RemoteServer)}
        if server not in remote:
            known = f"there are {', '.join(remote)}" if remote else "there are none"
            raise ServerNotFound(f"There is no remote server `{server}`; {known}.", servers=list(remote))
        gate = self._gate(self._settings)
        await gate.configure(composition)
        dial = plan(remote[server], gate.permissions)
        assert isinstance(dial, Dial)
        if to_use and has_credentials(dial.headers):
            raise InvalidInput(f"`{server}` is given an Authorization header, so it would not use a login.")
        try:
            return login_of(self.owner, dial.server, dial.plugin, gate), dial
        except ValueError as error:
            raise InvalidInput(f"`{server}` cannot be reached: {error}.") from None


async def _pending(store: TokenStore, callback_url: str) -> _Pending:
    state = parse_qs(callback_url.strip().partition("?")[2].partition("#")[0]).get("state", [""])[0]
    if not (state.isascii() and (text := await asyncio.to_thread(store.get, f"{_PENDING}/{digest(state)}"))):
        raise _unknown_callback()
    return msgspec.json.decode(text, type=_Pending)


def _unknown_callback() -> LoginFailed:
    return LoginFailed("This callback belongs to no login that was started in the last 30 minutes. Start again.")


@contextmanager
def _explained(server: str) -> Iterator[None]:
    try:
        yield
    except LoginError as error:
        raise LoginFailed(f"{server}: {error}", server=server) from None
