"""Matches the operator's grants to a configuration's servers."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from plugbox.errors import InvalidInput
from plugbox.gate.policy.hosts import Origin, origin_of
from plugbox.plugins.configuration.composition import EffectiveServer
from plugbox.plugins.formats.server_rules import is_header_name
from plugbox.plugins.model import Finding, RemoteServer
from plugbox.plugins.packages.sources import canonical_source
from plugbox.settings import Grants
from plugbox.settings.network import EnvGrant, HeaderGrant
from plugbox.state import private_folder

_DIGEST = "sha256:"
_SANDBOX = "the sandbox"


class GrantBook:
    """The grants of one worker's settings, with their values as they were when the session opened."""

    def __init__(self, grants: Grants, home: Path, environ: Mapping[str, str]) -> None:
        self._pins = home / "grants" / "v1"
        self._env = {grant: _source(grant, home) for grant in grants.env}
        self._headers = {grant: _origin(grant) for grant in grants.headers}
        self._values: dict[EnvGrant | HeaderGrant, str] = {
            **{grant: environ.get(grant.read_from or grant.variable, "") for grant in grants.env},
            **{grant: _header_value(grant, environ) for grant in grants.headers},
        }
        #: The grants that `bind` has let through, each with the place that it may go to.
        self._bound: set[tuple[EnvGrant, str]] = set()

    @property
    def secrets(self) -> list[str]:
        return list(self._values.values())

    def env(self, server: EffectiveServer) -> dict[str, str]:
        place = _place(server)
        bound = [grant for grant in self._matching(server) if (grant, place) in self._bound]
        return {grant.variable: self._values[grant] for grant in bound if self._values[grant]}

    def headers(self, url: str) -> dict[str, str]:
        origin = _origin_or_none(url)
        # Of two grants of one header the later wins, so a flag overrides the settings file.
        last = {grant.name.lower(): grant for grant, its in self._headers.items() if its == origin}
        return {grant.name: self._values[grant] for grant in last.values() if self._values[grant]}

    def bind(self, servers: Sequence[EffectiveServer]) -> list[Finding]:
        """Decide what these servers get, and say what could not be given. This blocks."""
        findings, bound = [], set()
        used: list[EnvGrant | HeaderGrant] = []
        for server in servers:
            place = _place(server)
            used += [grant for grant, origin in self._headers.items() if str(origin) == place]
            for grant in self._matching(server):
                used.append(grant)
                if objection := self._pin(grant, place):
                    findings.append(objection)
                else:
                    bound.add((grant, place))
        self._bound = bound
        findings += [_unset(grant) for grant in used if not self._values[grant]]
        return list(dict.fromkeys([*findings, *self._unused(used, servers)]))

    def _matching(self, server: EffectiveServer) -> list[EnvGrant]:
        if not server.plugin:
            return []
        names = (server.plugin.source, _DIGEST + server.plugin.package.digest)
        return [grant for grant, source in self._env.items() if grant.server == server.spec.name and source in names]

    def _pin(self, grant: EnvGrant, place: str) -> Finding | None:
        """A variable that has gone to a remote server stays with that origin, wherever an update points."""
        import hashlib

        name = "\0".join((self._env[grant], grant.server, grant.variable))
        pin = self._pins / hashlib.sha256(os.fsencode(name)).hexdigest()[:32]
        if place != _SANDBOX:
            private_folder(self._pins)
            with suppress(FileExistsError):
                pin.symlink_to(place)  # A link is made whole, and only once, in one call.
        if not pin.is_symlink() or (first := os.readlink(pin)) == place:
            return None
        reason = (
            f"{grant.variable} is withheld from server {grant.server}: it went to {first}, and would go to {place}."
        )
        return Finding("grants", reason, rule="grant-moved", fix=f"If you trust the change, delete {pin}.")

    def _unused(self, used: list[EnvGrant | HeaderGrant], servers: Sequence[EffectiveServer]) -> Iterator[Finding]:
        present = {server.spec.name: server.plugin for server in servers}
        given = {(grant.server, grant.variable) for grant in used if isinstance(grant, EnvGrant)}
        for grant in self._env:
            if (grant.server, grant.variable) not in given and (grant.expected or grant.server in present):
                if plugin := present.get(grant.server):
                    source = plugin.source or _DIGEST + plugin.package.digest
                    cause, fix = "comes from another source", f"If you trust it, grant to the source {source}."
                else:
                    cause, fix = "is in no enabled plugin", "Check the server's name."
                reason = f"{grant.variable} was granted to nothing: server {grant.server} {cause}."
                yield Finding("grants", reason, rule="grant-unused", fix=fix)
        for header, origin in self._headers.items():
            if header.expected and header not in used:
                reason = f"The header {header.name} was granted to nothing: no remote server is at {origin}."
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


def _header_value(grant: HeaderGrant, environ: Mapping[str, str]) -> str:
    value = environ.get(grant.variable, "").strip()
    if not is_header_name(grant.name):
        raise InvalidInput(f"The grant of {grant.variable} needs a header's name alone, such as Authorization.")
    if not (value.isascii() and value.isprintable()):
        raise InvalidInput(f"{grant.variable} cannot be a header's value: it has a line break, or is not ASCII.")
    return value


def _unset(grant: EnvGrant | HeaderGrant) -> Finding:
    variable = (isinstance(grant, EnvGrant) and grant.read_from) or grant.variable
    reason = f"{variable} is granted, but the worker's environment does not have it."
    return Finding("grants", reason, rule="grant-unset", fix=f"Set {variable} where Plugbox starts.")
