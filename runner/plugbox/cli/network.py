"""The flags that open the network and grant secrets."""

import os
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from typing import get_args

from msgspec.structs import replace

from plugbox.errors import InvalidInput
from plugbox.settings import Grants, Settings
from plugbox.settings.network import EnvGrant, HeaderGrant, PolicyName


def add_flags(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("network and secrets")
    group.add_argument("--network", choices=get_args(PolicyName), help="the egress policy (default: public)")
    group.add_argument(
        "--allow-host",
        action="append",
        default=[],
        type=_host,
        metavar="HOST[:PORT]",
        help="open one host, even a private one (repeatable)",
    )
    group.add_argument(
        "--grant-env",
        action="append",
        default=[],
        type=_server_and_variable,
        metavar="SERVER:VAR",
        help="give your environment's VAR to that server (repeatable)",
    )
    group.add_argument(
        "--grant-header",
        action="append",
        default=[],
        nargs=3,
        metavar=("ORIGIN", "NAME", "VAR"),
        help="send your environment's VAR as header NAME to remote servers at ORIGIN (repeatable)",
    )


def apply_flags(options: Namespace, settings: Settings, sources: list[str]) -> Settings:
    """`sources` are those that a `--grant-env` may reach: canonical sources, or `sha256:` and a digest."""
    for receiver, *_, variable in [*options.grant_env, *options.grant_header]:
        if not os.environ.get(variable):
            # Not quoted, since a common slip is to give the secret itself.
            raise InvalidInput(
                f"The VAR granted to {receiver} is not set in your environment. Give its name, without $."
            )
    if options.grant_env and not sources:
        raise InvalidInput("--grant-env needs a plugin to grant to: name one with -p, or install one.")
    env = [
        EnvGrant(source=source, server=server, variable=variable, expected=True)
        for server, variable in options.grant_env
        for source in sources
    ]
    headers = [
        HeaderGrant(origin=origin, name=name, variable=variable, expected=True)
        for origin, name, variable in options.grant_header
    ]
    network = replace(
        settings.network,
        policy=options.network or settings.network.policy,
        allow_hosts=(*settings.network.allow_hosts, *options.allow_host),
    )
    grants = Grants(env=(*settings.grants.env, *env), headers=(*settings.grants.headers, *headers))
    return replace(settings, network=network, grants=grants)


def _host(text: str) -> str:
    from plugbox.gate.policy.hosts import parse_entry

    try:
        parse_entry(text)
    except InvalidInput as error:
        raise ArgumentTypeError(error.message) from None
    return text


def _server_and_variable(text: str) -> tuple[str, str]:
    server, _, variable = text.rpartition(":")
    if not server or not variable.isidentifier():
        raise ArgumentTypeError("give a server's name, a colon and a variable's name, such as github:GITHUB_TOKEN")
    return server, variable
