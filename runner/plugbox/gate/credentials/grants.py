"""Matches the operator's grants to a configuration's servers."""

import hashlib
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from plugbox.errors import InvalidInput
from plugbox.gate.credentials.authority import own_authority
from plugbox.gate.credentials.held_keys import HeldKey, placeholder_for
from plugbox.gate.credentials.store import SecretStore
from plugbox.gate.policy.hosts import origin_of, parse_entry
from plugbox.plugins.configuration.composition import Composition, EffectiveServer
from plugbox.plugins.formats.server_rules import is_header_name
from plugbox.plugins.model import Finding, RemoteServer
from plugbox.plugins.packages.sources import canonical_source
from plugbox.settings import Grants, Settings
from plugbox.settings.network import EnvGrant, Grant, HeaderGrant
from plugbox.state import private_folder
from plugbox_bridge.urls import Origin

_DIGEST = "sha256:"
_SANDBOX = "the sandbox"


class Granted(NamedTuple):
    """What the grants give to one configuration."""

    #: Variables and headers, by the name of the server.
    env: dict[str, dict[str, str]]
    headers: dict[str, dict[str, str]]
    #: Those that stay at the gate, while their servers hold placeholders.
    keys: list[HeldKey]
    #: Each value that has been read, to be kept out of logs.
    secrets: list[str]
    #: What could not be given, and why.
    warnings: list[Finding]


def match_grants(grants: Grants, settings: Settings, environ: Mapping[str, str], composition: Composition) -> Granted:
    """Decide which secrets these servers get. This blocks."""
    sources = {grant: _source(grant, settings.home) for grant in grants.env}
    origins = {grant: str(_origin(grant)) for grant in grants.headers}
    store = SecretStore(settings)
    values: dict[Grant, str] = {grant: store.look_up(grant.read_from or grant.variable, environ) for grant in sources}
    values |= {grant: _header_value(grant, store.look_up(grant.variable, environ)) for grant in origins}
    servers = composition.servers
    for plugin in composition.plugins:
        for it in plugin.preferences.secrets:
            source = plugin.source or plugin.digest_source
            grant = EnvGrant(source=source, server=it.server, variable=it.variable, read_from=it.secret, hosts=it.hosts)
            # They come first, so that a setting or a flag for the same variable wins.
            sources, values[grant] = {grant: source} | sources, store.get(it.secret) or ""
    granted = Granted({}, {}, [], list(values.values()), [])
    used: list[Grant] = []
    for server in servers:
        name, place = server.spec.name, _place(server)
        # Of two grants of one header the later wins, so a flag overrides the settings file.
        used += (headers := [grant for grant, origin in origins.items() if origin == place])
        last = {grant.name.lower(): grant for grant in headers}
        granted.headers[name] = {grant.name: values[grant] for grant in last.values() if values[grant]}
        granted.env[name] = {}
        own = (server.plugin.source, server.plugin.digest_source) if server.plugin else ()
        for grant, source in sources.items():
            # A flag names the server as the user sees it. A setting may use its plugin's own name for it.
            if source in own and grant.server in (name, name if grant.expected else server.declared_name):
                used.append(grant)
                if objection := _pin(settings.home / "grants" / "v1", grant, source, place):
                    granted.warnings.append(objection)
                elif values[grant] and grant.hosts and place == _SANDBOX:
                    key = _held_key(grant, source, values[grant], settings.home)
                    granted.keys.append(key._replace(plugin=server.plugin.name if server.plugin else None))
                    granted.env[name][grant.variable] = key.placeholder
                    granted.secrets.append(key.placeholder)  # Whoever learns it can use the key.
                elif grant.hosts and place != _SANDBOX and not _lists(grant, place):
                    reason = f"{grant.variable} is withheld from server {name}: it is not granted for {place}."
                    granted.warnings.append(Finding("grants", reason, rule="grant-moved", fix="Check its hosts."))
                elif values[grant]:
                    granted.env[name][grant.variable] = values[grant]
    unset = [_unset(grant) for grant in used if not values[grant]]
    warnings = dict.fromkeys([*granted.warnings, *unset, *_unused(grants, used, servers)])
    return granted._replace(warnings=list(warnings))


def _held_key(grant: EnvGrant, source: str, value: str, home: Path) -> HeldKey:
    if not (value := value.strip()).isprintable():
        raise InvalidInput(f"{grant.variable} cannot be sent in a header or a URL, since it has a line break.")
    seed = "\0".join((source, grant.server, grant.variable))
    return HeldKey(placeholder_for(value, seed, own_authority(home).key), value, tuple(map(parse_entry, grant.hosts)))


def _lists(grant: EnvGrant, place: str) -> bool:
    origin = _origin_or_none(place)
    return any(origin and it.covers(origin.host, origin.port) for it in map(parse_entry, grant.hosts))


def _pin(pins: Path, grant: EnvGrant, source: str, place: str) -> Finding | None:
    """Keep a variable that has gone to a remote server with that origin, wherever an update points the server."""
    name = "\0".join((source, grant.server, grant.variable))
    pin = pins / hashlib.sha256(os.fsencode(name)).hexdigest()[:32]
    if place != _SANDBOX:
        private_folder(pins)
        with suppress(FileExistsError):
            pin.symlink_to(place)  # A link is made whole, and only once, in one call.
    if not pin.is_symlink() or (first := os.readlink(pin)) == place:
        return None
    reason = f"{grant.variable} is withheld from server {grant.server}: it went to {first}, and would go to {place}."
    return Finding("grants", reason, rule="grant-moved", fix=f"If you trust the change, delete {pin}.")


def _unused(grants: Grants, used: list[Grant], servers: Sequence[EffectiveServer]) -> Iterator[Finding]:
    present = {server.spec.name: server.plugin for server in servers}
    given = {(grant.server, grant.variable) for grant in used if isinstance(grant, EnvGrant)}
    for grant in grants.env:
        if (grant.server, grant.variable) not in given and (grant.expected or grant.server in present):
            if plugin := present.get(grant.server):
                source = plugin.source or plugin.digest_source
                cause, fix = "comes from another source", f"If you trust it, grant to the source {source}."
            else:
                cause, fix = "is in no enabled plugin", "Check the server's name."
            reason = f"{grant.variable} was granted to nothing: server {grant.server} {cause}."
            yield Finding("grants", reason, rule="grant-unused", fix=fix)
    for header in grants.headers:
        if header.expected and header not in used:
            reason = f"The header {header.name} was granted to nothing: no remote server is at {_origin(header)}."
            yield Finding("grants", reason, rule="grant-unused", fix="Check the origin's scheme, host and port.")


def _place(server: EffectiveServer) -> str:
    return str(_origin_or_none(server.spec.url)) if isinstance(server.spec, RemoteServer) else _SANDBOX


def _origin_or_none(url: str) -> Origin | None:
    with suppress(ValueError):
        return origin_of(url)
    return None


def _source(grant: EnvGrant, home: Path) -> str:
    if grant.source.startswith(_DIGEST):
        return grant.source.lower()
    if ":" not in grant.source and not grant.source.startswith(("/", "~")):
        # It would name another folder whenever the command runs elsewhere.
        raise InvalidInput(
            f"The grant of {grant.variable} in {home / 'settings.toml'} has the source {grant.source!r}. "
            f"Give an absolute path, a git URL, or {_DIGEST}DIGEST."
        )
    return canonical_source(grant.source)


def _origin(grant: HeaderGrant) -> Origin:
    origin = _origin_or_none(grant.origin)
    if origin is None:
        raise InvalidInput(f"The grant of header {grant.name} needs an origin, such as https://mcp.example.com.")
    return origin


def _header_value(grant: HeaderGrant, value: str) -> str:
    value = value.strip()
    if not is_header_name(grant.name):
        raise InvalidInput(f"The grant of {grant.variable} needs a header's name alone, such as Authorization.")
    if not (value.isascii() and value.isprintable()):
        raise InvalidInput(f"{grant.variable} cannot be a header's value: it has a line break, or is not ASCII.")
    return value


def _unset(grant: Grant) -> Finding:
    variable = (isinstance(grant, EnvGrant) and grant.read_from) or grant.variable
    reason = f"{variable} is granted, but it is neither in the worker's environment nor a stored secret."
    return Finding("grants", reason, rule="grant-unset", fix=f"Run `plugbox secrets set {variable}`.")
