"""The `[oauth]` table."""

from plugbox.settings.section import Section
from plugbox_bridge.oauth.options import OAuthOptions


class OAuthServer(OAuthOptions, frozen=True, kw_only=True):
    """How to log in to the remote server at one URL."""

    url: str
    #: Only for the server of this name, so that two entries for one URL can have an account each.
    server: str | None = None
    #: The worker's tenants who may use the client's secret or key; `*` is all of them.
    principals: tuple[str, ...] = ()


class OAuth(Section, frozen=True, kw_only=True):
    """Logins to remote servers."""

    #: Which of a user's accounts to use, at each server whose entry names none.
    account: str | None = None
    servers: tuple[OAuthServer, ...] = ()
