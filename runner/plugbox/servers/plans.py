"""All that decides how a server is started. A server whose plan is unchanged is left running."""

from msgspec import Struct

from plugbox.gate.gate import Permissions
from plugbox.plugins.configuration.composition import EffectiveServer, NetworkRequest
from plugbox.plugins.formats.placeholders import RESERVED, Places, fill_remote, launch_server
from plugbox.plugins.model import RemoteServer, StdioServer
from plugbox.sandbox import layout
from plugbox.sandbox.identity import PluginIdentity, root_of


class Launch(Struct, frozen=True):
    """How to start a stdio server in the sandbox."""

    argv: tuple[str, ...]
    env: dict[str, str]
    cwd: str
    #: The folder that `cwd` must resolve inside (Agent Plugins §7.2.1).
    within: str
    identity: PluginIdentity
    #: The names in `env` whose values hold a granted secret.
    secrets: frozenset[str]


class Dial(Struct, frozen=True):
    """How to reach a remote server from the worker."""

    server: RemoteServer
    headers: dict[str, str]
    #: The gate cannot cut the worker's own connections, so another policy needs a new one.
    network: NetworkRequest | None
    #: Whose stored logins it may use. The first match wins.
    owners: tuple[str, ...]
    #: The plugin that brought it, and the hosts that are open to that plugin alone.
    plugin: str | None = None
    hosts: tuple[str, ...] = ()


def plan(
    server: EffectiveServer, permissions: Permissions, login_owners: tuple[str, ...] = (), shares_project: bool = False
) -> Launch | Dial:
    """Return how to start a server, with its placeholders filled and its grants added.

    `shares_project` says that the workspace is a folder of the user's.
    """
    spec, plugin, granted = server.spec, server.plugin, permissions.env.get(server.spec.name, {})
    if isinstance(spec, StdioServer):
        assert plugin
        root, data, home = root_of(plugin), layout.plugin_data(plugin.name), layout.plugin_home(plugin.name)
        places = Places(root=root, data=data, project=layout.WORKSPACE, home=home)
        ready, within = launch_server(spec, plugin, places, granted, shares_project=shares_project)
        env = ready.env | {name: value for name, value in granted.items() if name not in RESERVED}
        secrets = frozenset(name for name, value in env.items() if any(it in value for it in granted.values()))
        return Launch((ready.command, *ready.args), env, ready.cwd or root, within, PluginIdentity.of(plugin), secrets)
    spec = fill_remote(spec, plugin, granted)
    bearer = {"Authorization": f"Bearer {spec.auth}"} if spec.auth else {}
    layers = spec.headers, bearer, permissions.headers.get(spec.name, {})
    by_name = {name.lower(): (name, value) for layer in layers for name, value in layer.items()}
    name = plugin.name if plugin else None
    return Dial(
        spec, dict(by_name.values()), permissions.network, login_owners, name, permissions.hosts.get(name or "", ())
    )
