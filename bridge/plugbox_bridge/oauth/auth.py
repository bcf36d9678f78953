"""Sends a stored login's token with each request."""

import time
from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING

from plugbox_bridge.oauth.login import AccessToken, Login, LoginNeeded
from plugbox_bridge.remote import Rejection

if TYPE_CHECKING:
    from plugbox_bridge.oauth.client import OAuthClient

#: How often a link without a login looks whether one has been stored.
_LOOK_S = 1.0


async def client_for(login: Login) -> "OAuthClient":
    """The SDK is imported on a thread, so that the event loop goes on meanwhile."""
    import asyncio

    def load() -> "OAuthClient":
        from plugbox_bridge.oauth.client import OAuthClient

        return OAuthClient(login)

    return await asyncio.to_thread(load)


class LoginAuth:
    """An `Auth` that uses the first of `logins` that is stored, and follows what other processes do to them.

    `on_needed` is awaited when only a new login will do. It brings one about, or raises the request's error.
    `on_token` is told each token before it is sent.
    """

    def __init__(
        self,
        logins: Sequence[Login],
        on_needed: Callable[[LoginNeeded, Rejection | None], Awaitable[None]],
        on_token: Callable[[str], object] = len,
    ) -> None:
        self._logins, self._on_needed, self._on_token = logins, on_needed, on_token
        self._clients: dict[Login, OAuthClient] = {}
        #: The token that was last read, with the logins' stamps from before that.
        self._cached: tuple[list[object], AccessToken | None] = [], None
        self._next_look = 0.0

    def token(self) -> str | None:
        if time.monotonic() < self._next_look:
            return ""
        stamps, (cached_stamps, token) = self._stamps(), self._cached
        if not (login := self._first(stamps)):
            self._next_look = time.monotonic() + _LOOK_S
            return ""
        if stamps != cached_stamps:
            try:
                token = self._keep(stamps, login.stored_token(ask_keyring=False))
            except OSError:
                return None  # `renew` reports it
        return token.value if token and time.time() < token.due else None

    def rejects(self, status: int, challenge: str) -> bool:
        return status == 401 or (status == 403 and "insufficient_scope" in challenge)

    async def renew(self, rejection: Rejection | None) -> str:
        import asyncio

        stamps = self._stamps()
        try:
            return await self._renew(rejection)
        except LoginNeeded as needed:
            needed.login_changed = lambda: self._stamps() != stamps
            for login in self._logins if rejection else ():
                await asyncio.to_thread(login.keep_challenge, rejection)
            await self._on_needed(needed, rejection)
        return await self._renew(None)

    def _stamps(self) -> list[object]:
        return [login.stamp() for login in self._logins]

    def _first(self, stamps: list[object]) -> Login | None:
        for login, stamp in zip(self._logins, stamps, strict=True):
            if stamp or login.options.client_credentials:
                return login
        return None

    def _keep(self, stamps: list[object], token: AccessToken | None) -> AccessToken | None:
        if token:
            self._on_token(token.value)
        self._cached = stamps, token
        return token

    async def _renew(self, rejection: Rejection | None) -> str:
        import asyncio

        for each in () if self._first(self._stamps()) else self._logins:
            await asyncio.to_thread(each.stored_token)  # A store that others share may not have looked yet.
        if not (login := self._first(stamps := self._stamps())):
            raise LoginNeeded
        self._next_look = 0
        stored = self._keep(stamps, await asyncio.to_thread(login.stored_token))
        if stored and time.time() < stored.due and not (rejection and rejection.token == stored.value):
            return stored.value
        if login not in self._clients:
            self._clients.setdefault(login, await client_for(login))
        token = await self._clients[login].access_token(rejection)
        self._on_token(token)
        return token
