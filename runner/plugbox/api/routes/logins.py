"""The routes that log a session or a harness in to its remote servers, with OAuth."""

from typing import Literal

from fastapi import Request
from fastapi.responses import PlainTextResponse
from pydantic import BaseModel, Field

from plugbox.api import routing
from plugbox.api.http.access import CALLBACKS
from plugbox.api.schemas import Body, Library
from plugbox.api.service import service_of, tenant_of
from plugbox.errors import LoginFailed
from plugbox.plugins.configuration.composition import Composition
from plugbox.plugins.packages.sources import is_loopback
from plugbox.servers.logins import LoggedIn, Logins
from plugbox.worker.logins import Owner

router = routing.router("Logins", "/runner/v1/{kind}/{id}/logins")
public = routing.router("Logins", CALLBACKS, public=True)
Kind = Literal["sessions", "harnesses"]


class LoginRequest(Body, extra="forbid"):
    """Names the remote server to log in to."""

    server: str
    redirect_uri: str | None = Field(default=None, description="The caller's own, in place of the worker's.")


class LoginStarted(BaseModel):
    """A login that waits for 30 minutes. Show the user the origin, issuer and scopes, and send them to `url`."""

    url: str
    origin: str
    issuer: str
    scopes: list[str]
    redirect_uri: str


class Callback(Body, extra="forbid"):
    """The end of a login, as the caller received it."""

    url: str = Field(description="The whole URL that the browser was sent to.", repr=False)


class LoggedOut(BaseModel):
    """Whether there was a login, and whether its tokens were revoked too."""

    deleted: bool
    revoked: bool


async def _owned(request: Request, kind: Kind, id: str) -> tuple[Logins, Composition]:
    tenant = tenant_of(request)
    if kind == "harnesses":
        effective = await tenant.configurations.load((await tenant.harnesses.get(id)).configuration)
        return Owner("harness", tenant.name, id).logins(tenant.settings), effective.composition
    await tenant.configurations.enforce(session := await tenant.session(id))
    return Owner.of_session(session.id).logins(tenant.settings), session.composition


def _own_origin(request: Request) -> str | None:
    """Where a browser reaches a worker that knows the login, if that is known."""
    service = service_of(request)
    if not service.serves_uhp:
        return None
    return service.settings.worker.public_url or (
        str(request.base_url) if is_loopback(request.url.hostname or "") else None
    )


@router.post("")
async def start_login(request: Request, kind: Kind, id: str, asked: LoginRequest) -> LoginStarted:
    """Begin a login. Whoever approves it gives their account to this session or harness."""
    logins, composition = await _owned(request, kind, id)
    own = (origin := _own_origin(request)) and f"{origin.rstrip('/')}{CALLBACKS}/{{issuer_hash}}/callback"
    it = await logins.start(composition, asked.server, redirect_uri=asked.redirect_uri or own)
    return LoginStarted(
        url=it.url, origin=it.origin, issuer=it.issuer, scopes=[*it.scopes], redirect_uri=it.redirect_uri
    )


@router.post("/callback")
async def finish_login(request: Request, kind: Kind, id: str, asked: Callback) -> Library[LoggedIn]:
    """End a login whose callback went to the caller, or was pasted by the user."""
    logins, _ = await _owned(request, kind, id)
    return await logins.finish(asked.url)


@router.delete("/{server:path}")
async def log_out(request: Request, kind: Kind, id: str, server: str) -> LoggedOut:
    """Delete a login, and revoke its tokens where the server offers that."""
    logins, composition = await _owned(request, kind, id)
    revoked = await logins.logout(composition, server)
    return LoggedOut(deleted=revoked is not None, revoked=bool(revoked))


@public.get("/{issuer_hash}/callback", response_class=PlainTextResponse)
async def take_callback(request: Request, issuer_hash: str) -> PlainTextResponse:
    """Where the user's browser is sent. It needs no token, since its `state` is the secret of one login."""
    worker = service_of(request).worker
    url = f"{(_own_origin(request) or '').rstrip('/')}{request.url.path}?{request.url.query}"
    headers = {"Cache-Control": "no-store", "Referrer-Policy": "no-referrer"}
    try:
        logins = await Logins.of_callback(worker.settings, url)
        if not ((owner := Owner.of_logins(logins)) and await worker.has(owner)):
            raise LoginFailed("The session or harness of this login has been deleted.")
        done = await logins.finish(url)
    except LoginFailed as error:
        return PlainTextResponse(f"The login failed. {error.message}\n", error.status, headers)
    return PlainTextResponse(f"You are logged in to {done.origin}. You can close this page.\n", headers=headers)
