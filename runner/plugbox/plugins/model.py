"""A loaded plugin and its components, in the words of UHP's plugin object."""

from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from plugbox.plugins.findings import Finding as Finding
from plugbox.plugins.layouts import Layout
from plugbox.plugins.packages.package import Package


class StdioServer(Struct, frozen=True, kw_only=True):
    """A server that runs in the sandbox. Placeholders stand as the package wrote them."""

    name: str
    transport: Literal["stdio"] = "stdio"
    command: str
    args: tuple[str, ...] = ()
    env: dict[str, str] = {}
    cwd: str | None = None


class OAuthClient(Struct, frozen=True, kw_only=True, rename="camel", omit_defaults=True):
    """How to log in to a remote server, where its own metadata does not say enough."""

    #: A client that is registered in advance, for a vendor without dynamic registration.
    client_id: str | None = None
    #: The loopback port of that client's redirect URI.
    callback_port: int | None = None
    scopes: tuple[str, ...] = ()


class RemoteServer(Struct, frozen=True, kw_only=True):
    """A server that the worker dials."""

    name: str
    transport: Literal["http", "sse"] = "http"
    url: str
    headers: dict[str, str] = {}
    auth: str | None = None
    oauth: OAuthClient | None = None
    enabled: bool = True


class Skill(Struct, frozen=True, kw_only=True):
    """A skill: the folder `folder` of `package`. A skill outside any plugin is a whole package."""

    name: str
    description: str
    package: Package
    folder: str = ""
    enabled: bool = True
    #: Only for a skill outside any plugin. Those of a plugin's skills are on the plugin.
    warnings: tuple[Finding, ...] = ()
    #: The name of the plugin that brought it.
    plugin: str | None = None
    #: The model is not told of such a skill. Only the user starts it, as `/name`.
    disable_model_invocation: bool = False
    #: Other names that `/name` finds it by: that of its frontmatter, and the one that it had before a name clash.
    aliases: tuple[str, ...] = ()


class Command(Struct, frozen=True, kw_only=True):
    """A prompt that the user starts as `/name arguments` or `/plugin:name arguments`."""

    name: str
    #: None only for a skill outside any plugin, run as a command.
    plugin: str | None
    #: Its file in the package.
    path: str
    description: str = ""
    #: The text after the frontmatter, with its placeholders as written.
    prompt: str
    argument_hint: str = ""
    #: Names for the first arguments, which the prompt uses as `$name`.
    argument_names: tuple[str, ...] = ()


class Agent(Struct, frozen=True, kw_only=True):
    """A system prompt with tool limits, to which the model can hand a task."""

    name: str
    plugin: str
    path: str
    description: str = ""
    prompt: str
    #: The only tools that it may use, or None for all. The names are Claude Code's, whatever the layout:
    #: `Read`, `Bash(git:*)`, `mcp__SERVER__TOOL`, or `mcp__SERVER` for all tools of a server.
    tools: tuple[str, ...] | None = None
    disallowed_tools: tuple[str, ...] = ()
    max_turns: int | None = None
    #: The skills that it starts with.
    skills: tuple[str, ...] = ()
    #: The model is not told of such an agent. A turn can still run as it.
    disable_model_invocation: bool = False


class Hook(Struct, frozen=True, kw_only=True):
    """One handler of one event, with Claude Code's contract."""

    plugin: str
    #: Its file in the package, with a JSON Pointer to its event.
    path: str
    #: As Claude Code spells it, such as `PreToolUse`.
    event: str
    matcher: str = ""
    type: Literal["command", "http", "mcp_tool", "prompt", "agent"] = "command"
    #: A shell script, or with `args` a program.
    command: str = ""
    args: tuple[str, ...] | None = None
    #: In seconds. None stands for the event's default.
    timeout: float | None = None
    #: Its `async`: nothing waits for it.
    background: bool = False
    #: Its `if`: a permission rule, such as `Bash(git commit:*)`, that the tool call must match.
    condition: str = ""
    #: The handler as the package wrote it, for the fields of the other types.
    fields: dict[str, Any] = {}

    @property
    def script(self) -> str:
        """What it runs, as a line of shell."""
        import shlex

        return self.command if self.args is None else shlex.join([self.command, *self.args])


class Option(Struct, frozen=True, kw_only=True):
    """A value that a plugin asks its user for, and uses as `${user_config.KEY}`."""

    type: str = "string"
    title: str = ""
    description: str = ""
    sensitive: bool = False
    required: bool = False
    multiple: bool = False


class StoredGrant(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A secret of the operator's store, for one server of one installed plugin."""

    #: The name that the plugin declares.
    server: str
    variable: str
    #: The name of the value in the store.
    secret: str
    #: With these, the server holds a placeholder that works at these hosts alone.
    hosts: tuple[str, ...] = ()


class SharedFolder(Struct, frozen=True, kw_only=True, rename="camel"):
    """A folder of the host that one plugin sees."""

    #: Absolute, with no link in it when it was configured.
    path: str
    read_only: bool


class Preferences(Struct, frozen=True, kw_only=True, rename="camel", omit_defaults=True):
    """What the user has configured for an installed plugin. No package or request can set it. It holds no secret."""

    options: dict[str, tuple[str, ...]] = {}
    #: Variables for its stdio servers and hooks. In a client's layout they also fill `${VAR}`.
    env: dict[str, str] = {}
    #: Further arguments, by the name of the server.
    args: dict[str, tuple[str, ...]] = {}
    #: Whether a granted secret may fill `${VAR}` in a server's arguments.
    secrets_in_args: bool = False
    secrets: tuple[StoredGrant, ...] = ()
    #: Each is `HOST[:PORT]`, as in `network.allow_hosts`.
    allow_hosts: tuple[str, ...] = ()
    folders: tuple[SharedFolder, ...] = ()


class Plugin(Struct, frozen=True, kw_only=True):
    """A package and the components that the loader found in it."""

    name: str
    package: Package
    manifest: dict[str, Any] = {}
    mcp_servers: tuple[StdioServer | RemoteServer, ...] = ()
    skills: tuple[Skill, ...] = ()
    commands: tuple[Command, ...] = ()
    agents: tuple[Agent, ...] = ()
    hooks: tuple[Hook, ...] = ()
    #: The folder of the package that joins the agent's PATH.
    bin: str | None = None
    options: dict[str, Option] = {}
    #: Each option's configured or default value. That of a sensitive option is granted, and is never here.
    option_values: dict[str, tuple[str, ...]] = {}
    preferences: Preferences = Preferences()
    skipped: tuple[Finding, ...] = ()
    warnings: tuple[Finding, ...] = ()
    enabled: bool = True
    layout: Layout = "agent-plugins"
    #: Where the operator had it loaded from, in canonical form; None for a package that arrived as data.
    #: Grants follow this, never the name, which the package picks itself.
    source: str | None = None

    def with_package(self, package: Package) -> "Plugin":
        return replace(self, package=package, skills=tuple(replace(it, package=package) for it in self.skills))

    @property
    def digest_source(self) -> str:
        """The source by which a grant names exactly this package."""
        return f"sha256:{self.package.digest}"

    @property
    def is_usable(self) -> bool:
        """Whether anything of it can run here."""
        servers = [server for server in self.mcp_servers if not needs_container_engine(server)]
        return bool(servers or self.skills or self.commands or self.agents or self.hooks or self.bin)


def needs_container_engine(server: StdioServer | RemoteServer) -> bool:
    return isinstance(server, StdioServer) and server.command.rpartition("/")[2] in ("docker", "podman", "nerdctl")
