"""The user's OAuth settings for one server."""

from typing import Annotated, Any

from msgspec import Meta, Struct


class OAuthOptions(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """How to log in to one server. Most servers need none of this; docs/oauth.md says which need what."""

    account: str | None = None
    scopes: tuple[str, ...] | None = None
    client_id: str | None = None
    #: The environment variable that holds the client's secret.
    client_secret_variable: str | None = None
    private_key_file: str | None = None
    private_key_algorithm: str = "RS256"
    token_endpoint_auth_method: str | None = None
    #: Get tokens as the client itself, with no user and no browser.
    client_credentials: bool = False
    client_metadata_url: str | None = None
    callback_port: Annotated[int, Meta(ge=1, le=65535)] | None = None
    redirect_uri: str | None = None
    issuer: str | None = None
    check_issuer: bool = True
    resource: str | None = None
    send_resource: bool = True
    assume_pkce: bool = False
    allow_http: bool = False
    authorization_params: dict[str, str] = {}
    token_params: dict[str, str] = {}
    registration_params: dict[str, Any] = {}
