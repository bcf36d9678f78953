"""UHP's harness object (UHP Harnesses §2), and the rules for writing one."""

import os
import time
from collections.abc import Sequence
from typing import Annotated, Any
from urllib.parse import unquote, urlsplit

from msgspec import Meta, Struct
from msgspec.structs import replace

from plugbox.agents import catalogue
from plugbox.errors import InvalidInput, UnsupportedBase
from plugbox.plugins.configuration.composition import compose
from plugbox.plugins.configuration.objects import plugin_object, server_object, skill_object
from plugbox.plugins.configuration.parsing import converted, parse_configuration
from plugbox.plugins.model import RemoteServer
from plugbox.plugins.packages.store import Store
from plugbox.settings import Limits
from plugbox.worker.stored import Stored, json_values

#: What the value of a header, or of a field in a URL's query, reads as. Written back, it keeps the value.
WITHHELD = "[withheld]"
_SNAKE_CASE = {
    "base_label": "baseLabel",
    "default_model": "defaultModel",
    "system_prompt": "systemPrompt",
    "max_step": "maxStep",
    "timeout_seconds": "timeoutSeconds",
}
_Budget = Annotated[int, Meta(gt=0, lt=1 << 31)]


class Profile(Struct, frozen=True, kw_only=True, rename="camel"):
    """What a harness has besides its configuration."""

    name: str = ""
    #: The agent that takes its turns.
    base: str = ""
    base_label: str = ""
    default_model: str = ""
    system_prompt: str = ""
    max_step: _Budget | None = None
    timeout_seconds: _Budget | None = None


class Harness(Struct, frozen=True):
    """A harness as it is stored, credentials included."""

    id: str
    #: Unix milliseconds.
    created: int
    profile: Profile
    configuration: Stored
    #: The plugin and skill objects, as derived at the last write.
    derived: dict[str, Any]

    def as_object(self) -> dict[str, Any]:
        """As callers read it, without credentials."""
        configuration = self.configuration
        servers = [
            replace(it, url=_withheld(it.url), headers=dict.fromkeys(it.headers, WITHHELD))
            for it in configuration.mcp_servers
        ]
        return {
            "id": self.id,
            "object": "harness",
            **json_values(self.profile),
            **self.derived,
            "mcpServers": [server_object(server) for server in servers],
            "disabledTools": configuration.disabled_tools,
            **({"network": configuration.network} if configuration.network else {}),
            "createdAt": self.created,
        }


def written(
    value: dict[str, Any], earlier: Harness | None, limits: Limits, store: Store, identity: str | None = None
) -> Harness:
    """The harness that a write makes, or makes of `earlier`. This blocks."""
    fields = {name: value.get(name) for name in Profile.__struct_encode_fields__}
    fields |= {camel: value[snake] for snake, camel in _SNAKE_CASE.items() if snake in value}
    profile = _checked(converted(fields, Profile), earlier)
    configuration = parse_configuration(value, limits=limits, store=store)
    compose(configuration)
    before = earlier.configuration.mcp_servers if earlier else ()
    servers = [_with_credentials(server, before) for server in configuration.mcp_servers]
    identity = earlier.id if earlier else identity or f"chrn_{os.urandom(16).hex()}"
    return Harness(
        identity,
        earlier.created if earlier else time.time_ns() // 1_000_000,
        profile,
        Stored.of(replace(configuration, mcp_servers=servers), identity),
        {
            "plugins": [plugin_object(plugin, blob=True) for plugin in configuration.plugins],
            "skills": [skill_object(skill, blob=True) for skill in configuration.skills],
        },
    )


def _checked(profile: Profile, earlier: Harness | None) -> Profile:
    if earlier:
        if profile.base not in ("", earlier.profile.base):
            raise InvalidInput("A harness's base never changes; create another harness.", param="base")
        return replace(profile, base=earlier.profile.base, name=profile.name or earlier.profile.name)
    if not profile.base:
        raise InvalidInput(f"A harness needs a base: one of {', '.join(catalogue.names())}.", param="base")
    try:
        catalogue.find(profile.base)
    except UnsupportedBase as error:
        error.param = "base"
        raise
    return replace(profile, name=profile.name or profile.base)


def _with_credentials(server: RemoteServer, before: Sequence[RemoteServer]) -> RemoteServer:
    """What a read withholds is kept, but never for another origin. An empty `auth` removes the token."""
    alike = [it for it in before if urlsplit(it.url)[:2] == urlsplit(server.url)[:2]]
    same_name = [it for it in alike if it.name == server.name]
    # Entries that are disabled may share a name.
    old = max(
        same_name,
        key=lambda it: (server.url in (it.url, _withheld(it.url)), it.enabled == server.enabled),
        default=None,
    )
    url = urlsplit(server.url)
    old_headers, old_query = (old.headers, _query(old.url)) if old else ({}, [])

    def kept(values: Sequence[str], what: str) -> str:
        if not values:
            message = f"The server `{server.name}` is new, renamed or moved, so give the value of its {what} again."
            raise InvalidInput(message, param="mcpServers")
        return values[0]

    def header(name: str) -> str:
        return kept([old_headers[name]] if name in old_headers else [], f"header {name}")

    def field(name: str) -> str:
        value = kept([value for key, value in old_query if key == name], "URL's query")
        old_query.remove((name, value))
        return value

    query = [name + (field(name) if unquote(value) == WITHHELD else value) for name, value in _query(server.url)]
    return replace(
        server,
        url=url._replace(query="&".join(query)).geturl() if url.query else server.url,
        headers={name: header(name) if value == WITHHELD else value for name, value in server.headers.items()},
        auth=old.auth if old and server.auth is None else server.auth or None,
    )


def _query(url: str) -> list[tuple[str, str]]:
    """A URL's query as it is written: each name with its `=`, and its value. A lone word is a value."""
    fields = (field.partition("=") for field in urlsplit(url).query.split("&") if field)
    return [(name + "=", value) if value.strip("=") else ("", name + sign + value) for name, sign, value in fields]


def _withheld(url: str) -> str:
    query = "&".join(name + WITHHELD for name, _ in _query(url))
    return urlsplit(url)._replace(query=query).geturl() if query else url
