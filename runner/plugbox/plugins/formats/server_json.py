"""Turns an entry of the MCP registry (`server.json`) into a manifest with one server and its options."""

import re
from typing import Any

import msgspec
from msgspec import Struct

from plugbox.plugins.findings import Violation, quoted
from plugbox.plugins.formats.documents import Document
from plugbox.plugins.formats.manifest import derived_name
from plugbox.plugins.layouts import REGISTRY_FILE
from plugbox.plugins.model import Finding
from plugbox.settings.limits import Limits

#: What runs each kind of package, best first.
_RUNNERS = {"npm": ("npx", "-y"), "pypi": ("uvx",)}
_GENERIC_NAME = r"(mcp|server|remote|-)*"


class _Input(Struct, frozen=True, rename="camel", omit_defaults=True):
    """An argument, a variable or a header. It has a fixed value, or the user gives one."""

    type: str = "positional"
    name: str = ""
    format: str = "string"
    value_hint: str = ""
    description: str = ""
    value: str | None = None
    default: str | None = None
    is_required: bool = False
    is_secret: bool = False
    variables: "dict[str, _Input]" = {}


class _Endpoint(Struct, frozen=True, omit_defaults=True):
    """A remote server, or the transport of a package."""

    type: str = "stdio"
    url: str = ""
    headers: tuple[_Input, ...] = ()
    variables: dict[str, _Input] = {}


class RegistryPackage(Struct, frozen=True, rename="camel", omit_defaults=True):
    """One way to run the server locally."""

    registry_type: str
    identifier: str
    version: str = ""
    file_sha256: str | None = None
    transport: _Endpoint = _Endpoint()
    runtime_arguments: tuple[_Input, ...] = ()
    package_arguments: tuple[_Input, ...] = ()
    environment_variables: tuple[_Input, ...] = ()


class RegistryServer(Struct, frozen=True, omit_defaults=True):
    """The whole entry."""

    name: str
    description: str = ""
    version: str = ""
    packages: tuple[RegistryPackage, ...] = ()
    remotes: tuple[_Endpoint, ...] = ()

    @property
    def plugin_name(self) -> str:
        """`weather` for `io.github.ada/weather`, and `acme` for `com.acme/mcp`."""
        namespace, _, name = self.name.lower().rpartition("/")
        return derived_name(namespace.rpartition(".")[2] if re.fullmatch(_GENERIC_NAME, name[:64]) else name)

    def choice(self) -> RegistryPackage | _Endpoint:
        """What to run: a package that a sandbox can start, else a remote server, else a bundle."""
        local = {it.registry_type: it for it in reversed(self.packages) if it.transport.type == "stdio"}
        remotes = sorted(self.remotes, key=lambda remote: remote.type == "sse")
        if found := next(filter(None, (*map(local.get, _RUNNERS), *remotes, local.get("mcpb"))), None):
            return found
        kinds = ", ".join(f"{quoted(it.registry_type)} over {quoted(it.transport.type)}" for it in self.packages[:10])
        reason = f"It offers {kinds or 'nothing'}; Plugbox runs npm, PyPI and MCPB packages over stdio, and remotes."
        raise _refusal(reason, "Start the server yourself, and add its URL with `plugbox plugins add`.")


def is_registry_entry(value: object) -> bool:
    """Whether JSON is a `server.json`, or a registry's answer that wraps one."""
    value = value.get("server", value) if isinstance(value, dict) else None
    return isinstance(value, dict) and "name" in value and ("packages" in value or "remotes" in value)


def registry_server(value: Any) -> RegistryServer:
    try:
        return msgspec.convert(value.get("server", value) if isinstance(value, dict) else value, RegistryServer)
    except msgspec.ValidationError as error:
        raise _refusal(f"{error}.", "Correct the entry.") from None


def registry_manifest(document: Document, limits: Limits) -> Document:
    server, inputs = registry_server(document.value), _Inputs()
    chosen = server.choice()
    if isinstance(chosen, _Endpoint):
        url = inputs.fill(chosen.url, chosen.variables)
        entry: dict[str, object] = {"type": chosen.type, "url": url, "headers": inputs.named(chosen.headers)}
    elif chosen.registry_type in _RUNNERS:
        command, *flags = _RUNNERS[chosen.registry_type]
        package = "@".join(filter(None, (chosen.identifier, chosen.version)))
        runtime = [word for word in inputs.words(chosen.runtime_arguments) if word not in flags]
        args = [*flags, *runtime, package, *inputs.words(chosen.package_arguments)]
        entry = {"command": command, "args": args, "env": inputs.named(chosen.environment_variables)}
    else:
        raise _refusal("Its server is a bundle to download.", f"Name the {REGISTRY_FILE} itself, not its folder.")
    name = server.plugin_name or "server"
    manifest = {"name": name, "version": server.version, "description": server.description}
    parts = {"userConfig": inputs.options, "mcpServers": {"mcpServers": {name: entry}}}
    return Document(document.path, msgspec.json.encode(manifest | parts), limits)


class _Inputs:
    """Writes inputs as text, and collects an option for each that the user can or must give."""

    def __init__(self) -> None:
        self.options: dict[str, dict[str, object]] = {}

    def named(self, inputs: tuple[_Input, ...]) -> dict[str, str]:
        return {it.name: text for it in inputs if (text := self._text(it.name, it)) is not None}

    def words(self, arguments: tuple[_Input, ...]) -> list[str]:
        words = []
        for index, argument in enumerate(arguments):
            key = argument.name.lstrip("-") or argument.value_hint or f"argument{index + 1}"
            if (text := self._text(key, argument)) is not None:
                words += [argument.name] * (argument.type == "named") + [text] * bool(text)
        return words

    def fill(self, text: str, variables: dict[str, _Input]) -> str:
        def value(found: re.Match[str]) -> str:
            return self._option(found[1], variables[found[1]]) if found[1] in variables else found[0]

        return re.sub(r"\{([^{}]++)\}", value, text)

    def _text(self, key: str, given: _Input) -> str | None:
        """None for what is optional and has no value, which is left out."""
        if given.value is not None:
            return self.fill(given.value, given.variables)
        return self._option(key, given) if given.is_required or given.default is not None else None

    def _option(self, key: str, given: _Input) -> str:
        key = re.sub(r"[^\w.-]", "_", key)
        default = given.default if given.value is None else given.value
        secret = given.is_secret and default is None
        self.options[key] = {
            "type": "file" if given.format == "filepath" else "string",
            "description": given.description,
            "sensitive": secret,
            "required": default is None,
            "default": default,
        }
        return f"${{user_config.{key}}}"


def _refusal(reason: str, fix: str) -> Violation:
    return Violation(Finding(REGISTRY_FILE, reason, rule="MCP registry", fix=fix))
