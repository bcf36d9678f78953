"""The flags that open the network and grant secrets."""

import os
import re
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
        type=_env_grant,
        metavar="SERVER:VAR[@HOST,...]",
        help="give the variable or stored secret VAR to that server; with hosts, only a "
        "placeholder that works there (repeatable)",
    )
    group.add_argument(
        "--grant-header",
        action="append",
        default=[],
        nargs=3,
        metavar=("ORIGIN", "NAME", "VAR"),
        help="send the variable or stored secret VAR as header NAME to remote servers at ORIGIN (repeatable)",
    )


def apply_flags(options: Namespace, settings: Settings, sources: list[str]) -> Settings:
    """`sources` are those that a `--grant-env` may reach: canonical sources, or `sha256:` and a digest."""
    for receiver, *_, variable in [*options.grant_env, *options.grant_header]:
        from plugbox.gate.credentials.store import SecretStore

        if not os.environ.get(variable) and variable not in SecretStore(settings).names():
            # Not quoted, since a common slip is to give the secret itself.
            raise InvalidInput(
                f"The VAR granted to {receiver} is not set in your environment, nor stored by `plugbox secrets set`. "
                "Give its name, without $."
            )
    if options.grant_env and not sources:
        raise InvalidInput("--grant-env needs a plugin to grant to: name one with -p, or install one.")
    env = [
        EnvGrant(source=source, server=server, variable=variable, hosts=hosts, expected=True)
        for server, hosts, variable in options.grant_env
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


def _env_grant(text: str) -> tuple[str, tuple[str, ...], str]:
    """Return the server, the hosts and the variable. A server's name and a host may both hold a colon."""
    if not (found := re.fullmatch(r"(.+?):([^\W\d]\w*)(?:@(.*))?", text)):
        raise ArgumentTypeError(
            "give a server's name, a colon and a variable's name, such as github:GITHUB_TOKEN@api.github.com"
        )
    return found[1], () if found[3] is None else tuple(map(_host, found[3].split(","))), found[2]
