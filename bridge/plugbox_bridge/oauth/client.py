"""Logs in, refreshes and logs out, through the MCP SDK's OAuth client."""

import asyncio
import os
import time
import weakref
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

import httpx2
from mcp.client import oauth

from plugbox_bridge import jsonrpc
from plugbox_bridge.oauth.curl import CurlTransport, dials_to
from plugbox_bridge.oauth.login import Approval, Login, LoginError, LoginNeeded
from plugbox_bridge.remote import Rejection

T = TypeVar("T")

#: For a callback that is pasted. Nothing listens there, and a constant port lets a registration be used again.
_PASTE_PORT = 47863
_ADVICE = {
    "issuer_mismatch": "If the vendor documents this, set `check_issuer` to false",
    "issuer_not_listed": "If the vendor documents another authorization server, set `issuer`",
    "resource_mismatch": "If the vendor documents another resource, set `resource`",
    "pkce_not_advertised": "If it supports S256 all the same, set `assume_pkce`",
    "insecure_server_url": "Use an https URL, or on a network that you trust set `allow_http`",
    "port_unavailable": "Free that port, or use --no-browser",
}


class _Store:
    """The SDK's `OAuthStore`, on the part of a `TokenStore` that belongs to one login.

    During a refresh the SDK keeps a `lock` in the value, and others wait up to 75 s for that. So the process that
    writes one also holds the login's folder, and a lock that nobody holds is known to be that of a dead process.
    """

    def __init__(self, login: Login) -> None:
        self._login, self._store = login, login.store
        #: Ends the hold for the lock that was last written.
        self._hold = ExitStack()

    async def get(self, key: oauth.StoreKey, /) -> str | None:
        return await _in_store(self._get, self._name(key))

    async def compare_and_set(
        self, key: oauth.StoreKey, expected: str | None, value: str | None, ttl: int | None, /
    ) -> bool:
        return await _in_store(self._swap, self._name(key), expected, value, ttl)

    def _get(self, name: str) -> str | None:
        value = self._store.get(name)
        if value and self._is_locked(value) and not self._store.is_held(self._login.folder):
            unlocked = jsonrpc.object_of(value.encode()) | {"lock": None}
            self._store.swap(name, value, jsonrpc.encode(unlocked).decode(), None)
            return self._store.get(name)
        return value

    def _swap(self, name: str, expected: str | None, value: str | None, ttl: int | None) -> bool:
        with ExitStack() as hold:
            if self._is_locked(value):
                hold.callback(weakref.finalize(self, os.close, self._store.hold(self._login.folder)))
            if swapped := self._store.swap(name, expected, value, ttl):
                self._hold.close()
                self._hold = hold.pop_all()
        return swapped

    def _is_locked(self, value: str | None) -> bool:
        return self._store.is_local and bool(value and jsonrpc.object_of(value.encode()).get("lock"))

    def _name(self, key: oauth.StoreKey) -> str:
        if key.kind == ("grant_tokens" if self._login.options.client_credentials else "tokens"):
            return self._login.tokens_name
        return f"{self._login.folder}/{key.kind}-{key.id}"


class _Steps(oauth.OAuthSteps):
    """Judges the authorization URL like every other that a server names, and notes what it asks for."""

    approval: Approval

    def __init__(self, login: Login) -> None:
        self._login = login

    async def discover(self, ctx: oauth.StepContext, /) -> oauth.Discovery:
        """A server of 2025-03-26 has its issuer's metadata at its own root, even if the issuer has a path."""
        try:
            return await super().discover(ctx)
        except oauth.OAuthError as error:
            if error.reason != "issuer_mismatch" or not ctx.http_client_factory:
                raise
            origin = str(self._login.origin)
            async with ctx.http_client_factory() as http:
                document = (await http.get(f"{origin}/.well-known/oauth-authorization-server")).content
            if not (issuer := str(jsonrpc.object_of(document).get("issuer"))).startswith(f"{origin}/"):
                raise
            lenient = replace(ctx, settings=replace(ctx.settings, skip_issuer_metadata_validation=True))
            found = await super().discover(lenient)
            if found.authorization_server.issuer != origin:
                raise
            server = found.authorization_server.model_copy(update={"issuer": issuer})
            return found.model_copy(update={"authorization_server": server})

    async def start_authorization(
        self,
        ctx: oauth.StepContext,
        discovery: oauth.Discovery,
        client: oauth.RegisteredClient,
        scopes: Sequence[str],
        /,
        **params: str | None,
    ) -> oauth.PendingAuthorization:
        it = await super().start_authorization(ctx, discovery, client, scopes, **params)
        await dials_to(self._login, it.url)
        issuer = discovery.authorization_server.issuer
        self.approval = Approval(it.url, str(self._login.origin), issuer, it.scopes, it.redirect_uri, it.state)
        return it


class OAuthClient:
    """The steps of one `Login` that need the SDK. Each raises `LoginError`."""

    def __init__(self, login: Login) -> None:
        self._login, self._options, self._steps = login, login.options, _Steps(login)
        self._secret: str | None = None
        self._renewer: oauth.UserAuth | None = None

    async def access_token(self, rejection: Rejection | None = None) -> str:
        """A token to send, renewed if it is due or was rejected. All processes together renew it once."""
        with self._explained(rejection):
            auth = self._renewer = self._renewer or await self._auth(self._options.issuer)
            if (tokens := await auth.get_tokens()) and tokens.refresh_token:
                # Judged first, or the SDK would store one session's refusal, and make all others wait it out.
                try:
                    await dials_to(self._login, tokens.authorization_server.token_endpoint)
                except oauth.OAuthError:
                    if tokens.expired or rejection:
                        raise
                    return tokens.access_token
            rejected = rejection.token if rejection else None
            return await auth.get_access_token(rejected_token=rejected, challenge=self._challenge(rejection))

    async def start(self, redirect_uri: str | None = None) -> Approval:
        """Begin a login that `finish` ends, in any process, within 30 minutes."""
        with self._explained():
            auth, challenge = await self._prepare(self._redirect_uri(redirect_uri, _PASTE_PORT))
            await auth.start_authorization(challenge, session_id=self._login.owner)
            return self._steps.approval

    async def finish(self, callback_url: str, issuer: str) -> tuple[str, ...]:
        """Redeem the URL that the browser was sent to, and return the granted scopes. `issuer` is the approval's."""
        with self._explained():
            auth = await self._auth(issuer)
            await auth.finish_authorization(callback_url, session_id=self._login.owner)
            return await self._granted(auth)

    async def in_browser(self, show: Callable[[Approval, str], Awaitable[None]]) -> tuple[str, ...]:
        """A whole login, with the callback taken on loopback.

        `show` also gets a loopback URL that leads to the approval's, and is safe to put on a command line.
        """
        with self._explained():
            auth, challenge = await self._prepare(self._redirect_uri(None, 0))
            await oauth.authorize_in_browser(auth, challenge, open_url=lambda url: show(self._steps.approval, url))
            return await self._granted(auth)

    async def as_client(self) -> tuple[str, ...]:
        """A login by client credentials."""
        with self._explained():
            return (await (await self._auth(self._options.issuer)).refresh()).scopes

    async def logout(self) -> bool | None:
        """Delete the login. True if the authorization server has also revoked it, and None if there was none."""
        with self._explained():
            try:
                return await (await self._auth(self._options.issuer)).delete_tokens() if self._login.stamp() else None
            except LoginError:  # The client's secret is gone, which must not keep the tokens from going too.
                return False
            finally:
                await _in_store(self._login.store.remove, self._login.folder)

    async def _prepare(self, redirect_uri: str) -> tuple[oauth.UserAuth, oauth.Challenge | None]:
        if self._options.client_credentials:
            raise LoginError("With `client_credentials` there is nothing for a user to approve.")
        await _in_store(partial(self._login.store.remove, only_expired=True), self._login.folder)
        challenge, issuer = self._challenge(await _in_store(self._login.challenge)), self._options.issuer
        if self._options.client_id and not issuer:
            issuer = await self._discovered_issuer(challenge)
        return await self._auth(issuer, redirect_uri), challenge

    async def _granted(self, auth: oauth.UserAuth) -> tuple[str, ...]:
        await _in_store(self._login.keep_challenge, None)
        return (await auth.status()).scopes

    def _challenge(self, rejection: Rejection | None) -> oauth.Challenge | None:
        if rejection is None:
            return None
        response = httpx2.Response(rejection.status, headers={b"WWW-Authenticate": rejection.challenge.encode()})
        return oauth.Challenge.from_response(response, self._login.url)

    def _redirect_uri(self, offered: str | None, port: int) -> str:
        """A registered client's redirect URI is fixed. Any other has a path for each issuer, against mix-ups."""
        it = self._options
        if it.redirect_uri:
            return it.redirect_uri
        if it.client_id and (it.callback_port or not offered):
            return f"http://localhost:{it.callback_port or port}/callback"
        return offered or f"http://127.0.0.1:{it.callback_port or port}/{{issuer_hash}}/callback"

    async def _discovered_issuer(self, challenge: oauth.Challenge | None) -> str:
        context = oauth.StepContext(
            server_url=self._login.url, settings=self._settings(), http_client_factory=self._http, challenge=challenge
        )
        return (await self._steps.discover(context)).authorization_server.issuer

    async def _auth(self, issuer: str | None, redirect_uri: str | None = None) -> oauth.UserAuth:
        login, it = self._login, self._options
        if not it.issuer and (it.client_secret_variable or it.private_key_file):
            raise LoginError(
                "A client's credentials go only to the authorization server that you name. If you registered the "
                f"client there, set `issuer` to {await self._discovered_issuer(None)!r}."
            )
        client = await asyncio.to_thread(self._registered_client, issuer) if issuer else None
        app = oauth.OAuthApp(
            "Plugbox",
            store=_Store(login),
            client_metadata_url=it.client_metadata_url,
            server_settings={login.url: self._settings(client, redirect_uri, it.client_credentials)},
            steps=self._steps,
            http_client_factory=self._http,
        )
        return app.auth(login.url, user_id=login.owner, account=it.account or None)

    def _http(self) -> httpx2.AsyncClient:
        transport = CurlTransport(self._login)
        return httpx2.AsyncClient(transport=transport, trust_env=False, headers={"User-Agent": "plugbox"})

    def _settings(
        self, client: oauth.RegisteredClient | None = None, redirect_uri: str | None = None, as_client: bool = False
    ) -> oauth.ServerSettings:
        it = self._options
        removed: dict[str, str | None] = {} if it.send_resource else {"resource": None}
        return oauth.ServerSettings(
            client=client,
            issuer=it.issuer,
            resource=it.resource,
            grant=oauth.client_credentials if as_client else None,
            scopes=(it.scopes or ()) if as_client else it.scopes,
            redirect_uri=redirect_uri,
            allow_fixed_redirect_uri=bool(redirect_uri and "{issuer_hash}" not in redirect_uri),
            authorization_params=it.authorization_params | removed,
            token_params=it.token_params | removed,
            registration_params=it.registration_params,
            assume_pkce_support=it.assume_pkce,
            skip_issuer_metadata_validation=not it.check_issuer,
            allow_insecure_http=it.allow_http,
        )

    def _registered_client(self, issuer: str) -> oauth.RegisteredClient | None:
        it = self._options
        if not it.client_id:
            return None
        if it.client_secret_variable:
            self._secret = (self._login.read_secret(it.client_secret_variable) or "").strip()
            if not self._secret:
                raise LoginError(f"The variable {it.client_secret_variable}, for the client's secret, is not set.")
        return oauth.RegisteredClient(
            issuer=issuer,
            client_id=it.client_id,
            client_secret=self._secret,
            assertion_provider=self._assertion if it.private_key_file else None,
            token_endpoint_auth_method=it.token_endpoint_auth_method,
        )

    async def _assertion(self, audience: str) -> str:
        """A signed JWT that proves who the client is (RFC 7523)."""
        import jwt

        it, now = self._options, int(time.time())
        claims = {"iss": it.client_id, "sub": it.client_id, "aud": audience, "iat": now, "exp": now + 300}
        try:
            key = Path(it.private_key_file or "").expanduser().read_text("utf-8-sig")
            return jwt.encode(claims | {"jti": os.urandom(16).hex()}, key, it.private_key_algorithm)
        except (OSError, ValueError, TypeError, NotImplementedError, jwt.PyJWTError) as error:
            cause = error.strerror if isinstance(error, OSError) else f"it is no PEM key for {it.private_key_algorithm}"
            raise oauth.OAuthError(f"The key {it.private_key_file} cannot be used: {cause}") from None

    @contextmanager
    def _explained(self, rejection: Rejection | None = None) -> Iterator[None]:
        """Turn the SDK's errors into ours. Its advice names its own arguments, so ours takes the place of that."""
        try:
            yield
        except oauth.AuthorizationRequiredError as error:
            challenge = self._challenge(rejection)
            if challenge and challenge.insufficient_scope:
                scopes = f"the scopes {' '.join(challenge.scopes)!a:.300}" if challenge.scopes else "more scopes"
                raise LoginNeeded(f"needs a login with {scopes}", for_scopes=True) from None
            raise LoginNeeded("needs a new login, since the last has expired or was revoked") from error
        except oauth.PreRegistrationRequiredError as error:
            raise LoginError(
                f"{error.issuer} lets no new client register. Register one with its vendor, with a redirect URI such "
                "as http://localhost:8765/callback, and set `client_id` and `callback_port`."
            ) from None
        except oauth.OAuthError as error:
            sentences = [it for it in str(error).rstrip(".").split(". ") if "ServerSettings" not in it]
            if isinstance(error, oauth.AuthorizationFailedError) and (said := error.description):
                sentences.append(f"It said {said.replace(self._secret, '[hidden]') if self._secret else said!a:.300}")
            sentences += [_ADVICE[error.reason]] if error.reason in _ADVICE else []
            raise LoginError(". ".join(sentences) + ".") from error
        except ValueError as error:
            raise LoginError(f"The OAuth settings for {self._login.origin} cannot work: {error}.") from None


async def _in_store(work: Callable[..., T], *arguments: object) -> T:
    try:
        return await asyncio.to_thread(work, *arguments)
    except Exception as error:  # the disk's, or those of any keyring back end
        raise oauth.OAuthUnavailableError(f"The store of logins failed: {error}", reason="store_failed") from error
