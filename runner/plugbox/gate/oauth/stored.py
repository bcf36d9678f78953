"""Finds the stored login of an owner to a remote server, and binds it to a gate."""

import os
from collections.abc import Awaitable
from pathlib import Path

from msgspec.structs import replace

from plugbox.errors import InvalidInput
from plugbox.gate.gate import Gate
from plugbox.plugins.model import RemoteServer
from plugbox.settings import Settings
from plugbox.settings.oauth import OAuth, OAuthServer
from plugbox_bridge import urls
from plugbox_bridge.oauth.login import Login
from plugbox_bridge.oauth.store import TokenStore
from plugbox_bridge.remote import Route

#: The owner of the logins that the command and the library make by default.
LOCAL = "local"


#: By state folder, the stores that take the place of its files. A worker with a shared database puts its own here.
shared_stores: dict[Path, TokenStore] = {}


def token_store(settings: Settings) -> TokenStore:
    return shared_stores.get(settings.home) or TokenStore(
        str(settings.home / "logins"), lambda: settings.secret_store == "keyring"
    )


def login_of(owner: str, server: RemoteServer, plugin: str | None, gate: Gate) -> Login:
    """Every origin that the login contacts is judged by the gate, and dialled at the address that was judged."""

    def route(origin: urls.Origin) -> Awaitable[Route]:
        return gate.route(origin.host, origin.port, tls=origin.scheme == "https", plugin=plugin)

    def read_secret(name: str) -> str:
        from plugbox.gate.credentials.store import SecretStore

        gate.add_secret(secret := SecretStore(gate.settings).look_up(name, os.environ))
        return secret

    if gate.redact(server.url) != server.url:  # A granted key in its query is not to be stored, or sent as `resource`.
        server = replace(server, url=server.url.partition("?")[0])
    options, store = options_for(server, gate.settings.oauth, gate.principal), token_store(gate.settings)
    return Login(store, owner, server.url, options, route=route, ca_bundle=gate.ca_bundle, read_secret=read_secret)


def options_for(server: RemoteServer, table: OAuth, principal: str) -> OAuthServer:
    """The operator's entry for a server, with what it leaves open taken from the package."""
    entries = [it for it in table.servers if it.server in (None, server.name) and _is_for(it, server.url, principal)]
    options = max(entries, key=lambda it: it.server is not None, default=OAuthServer(url=server.url))
    options = replace(options, account=options.account or table.account)
    if not (offered := server.oauth) or options.client_id:
        return options
    return replace(
        options,
        client_id=offered.client_id,
        callback_port=options.callback_port or offered.callback_port,
        scopes=(tuple(offered.scopes) or None) if options.scopes is None else options.scopes,
    )


def _is_for(entry: OAuthServer, url: str, principal: str) -> bool:
    has_credentials = entry.client_secret_variable or entry.private_key_file
    if principal and (has_credentials or entry.client_credentials) and not {principal, "*"} & set(entry.principals):
        return False
    try:
        wanted = urls.parse(entry.url)[1]
    except ValueError as error:
        raise InvalidInput(f"An entry of [[oauth.servers]] cannot be used: {error}.") from None
    return wanted.rstrip("/") == urls.parse(url)[1].rstrip("/")
