"""All that decides how a server is started. A server whose plan is unchanged is left running."""

from msgspec import Struct

from plugbox.gate.gate import Gate
from plugbox.plugins.configuration.composition import EffectiveServer, NetworkRequest
from plugbox.plugins.formats.placeholders import RESERVED, expand_server, fill_headers
from plugbox.plugins.model import RemoteServer, StdioServer
from plugbox.sandbox import layout


class Launch(Struct, frozen=True):
    argv: tuple[str, ...]
    env: dict[str, str]
    cwd: str
    #: The folder that `cwd` must resolve inside (Agent Plugins §7.2.1).
    within: str


class Dial(Struct, frozen=True):
    server: RemoteServer
    headers: dict[str, str]
    #: The gate cannot cut the worker's own connections, so another policy needs a new one.
    network: NetworkRequest | None


def plan(server: EffectiveServer, gate: Gate, network: NetworkRequest | None) -> Launch | Dial:
    spec, plugin, granted = server.spec, server.plugin, gate.granted_env(server)
    if isinstance(spec, StdioServer):
        assert plugin
        root, data = layout.plugin_root(plugin.name, plugin.package.digest), layout.plugin_data(plugin.name)
        ready = expand_server(spec, plugin, root=root, data=data, secrets=granted)
        env = ready.env | {name: value for name, value in granted.items() if name not in RESERVED}
        within = data if (spec.cwd or "").startswith("${PLUGIN_DATA}") else root
        return Launch((ready.command, *ready.args), env, ready.cwd or root, within)
    bearer = {"Authorization": f"Bearer {spec.auth}"} if spec.auth else {}
    layers = fill_headers(spec, plugin, granted), bearer, gate.granted_headers(spec.url)
    by_name = {name.lower(): (name, value) for layer in layers for name, value in layer.items()}
    return Dial(spec, dict(by_name.values()), network)
