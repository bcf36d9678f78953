"""One owner's login to one server: where it is stored, and what can be read of it without the MCP SDK."""

import os
from collections.abc import Awaitable, Callable
from functools import cached_property
from typing import NamedTuple

from msgspec import Struct

from plugbox_bridge import jsonrpc, urls
from plugbox_bridge.oauth.options import OAuthOptions
from plugbox_bridge.oauth.store import TokenStore, digest
from plugbox_bridge.remote import Rejection, Route

#: As in the SDK, a token is renewed this long before it expires, or halfway through a shorter life.
_MARGIN_S = 30
_CHALLENGE_S = 24 * 3600


class LoginError(Exception):
    """A login, refresh or logout that failed. Its text names the cause, and holds no secret."""


class LoginNeeded(LoginError):
    """Only the user can go on, by logging in. Its text is a clause about the server: "needs a login"."""

    def __init__(self, text: str = "needs a login", *, for_scopes: bool = False) -> None:
        super().__init__(text)
        #: Whether the present login works, and only lacks scopes for one request.
        self.for_scopes = for_scopes
        #: Whether a stored login has changed since, so that another try may work.
        self.login_changed: Callable[[], bool] = bool


class Approval(Struct, frozen=True):
    """What a user is asked to approve, and where."""

    url: str
    #: The MCP server that will get the tokens, and the authorization server that issues them.
    origin: str
    issuer: str
    scopes: tuple[str, ...]
    #: Where the browser is sent afterwards, with `state` in the query.
    redirect_uri: str
    state: str


class AccessToken(NamedTuple):
    """A token, and the Unix time from which it is to be renewed."""

    value: str
    due: float


class _Tokens(Struct):
    """The members of the SDK's `Tokens` that a request needs."""

    access_token: str
    issued_at: float
    expires_at: float | None = None


class _StoredTokens(Struct):
    """The SDK's `StoredTokens`."""

    tokens: _Tokens


class Login:
    """The login of `owner` to the server at `url`, whether or not there is one yet.

    `route` judges each origin that the login contacts. `read_secret` gives the value of a variable, and may block.
    """

    def __init__(
        self,
        store: TokenStore,
        owner: str,
        url: str,
        options: OAuthOptions,
        *,
        route: Callable[[urls.Origin], Awaitable[Route]] | None = None,
        ca_bundle: str | os.PathLike[str] | None = None,
        read_secret: Callable[[str], str | None] = os.environ.get,
    ) -> None:
        self.store, self.owner, self.options = store, owner, options
        self.origin, self.url = urls.parse(url)
        self.route, self.ca_bundle, self.read_secret = route, ca_bundle, read_secret

    @cached_property
    def folder(self) -> str:
        """The name below which the store has all of this login."""
        return f"{digest(self.owner)}/{digest(self.url, self.options.account)}"

    @cached_property
    def tokens_name(self) -> str:
        """Tokens are stored under all that decides what they are good for, so other settings never find them."""
        it = self.options
        client = (it.client_id, it.scopes) if it.client_credentials else None
        return f"{self.folder}/tokens-{digest(it.issuer, it.resource, it.token_params, client)}"

    def stamp(self) -> object:
        """Something that changes with the stored tokens. None if there are none."""
        # This spares those who never log in the import of hashlib.
        return None if self.store.is_empty else self.store.stamp(self.tokens_name)

    def stored_token(self, *, ask_keyring: bool = True) -> AccessToken | None:
        text = self.store.get(self.tokens_name, ask_keyring=ask_keyring)
        if not (text and (stored := jsonrpc.read(text.encode(), _StoredTokens))):
            return None
        token, issued, expires = stored.tokens.access_token, stored.tokens.issued_at, stored.tokens.expires_at
        due = float("inf") if expires is None else expires - min(_MARGIN_S, max(expires - issued, 0) / 2)
        return AccessToken(token, due)

    def challenge(self) -> Rejection | None:
        """What the server last asked for, so that a login in any process can ask for it."""
        return jsonrpc.read((self.store.get(f"{self.folder}/challenge") or "").encode(), Rejection)

    def keep_challenge(self, rejection: Rejection | None) -> None:
        challenge = rejection and Rejection(rejection.status, rejection.challenge)
        if challenge != self.challenge():
            text = jsonrpc.encode(challenge).decode() if challenge else None
            self.store.put(f"{self.folder}/challenge", text, _CHALLENGE_S)
