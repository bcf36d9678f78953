"""`plugbox tokens`: gives the worker's tenants their tokens, limits and model keys."""

import argparse
import asyncio
import os
import sys
from datetime import datetime
from typing import Any

from msgspec.structs import asdict

from plugbox.agents.model import PROVIDERS
from plugbox.cli.output import add_json_flag, print_json
from plugbox.errors import InvalidInput
from plugbox.settings import Settings
from plugbox.worker.principals import Principal, Principals
from plugbox.worker.store.database import Database
from plugbox.worker.store.opening import open_database
from plugbox.worker.usage import read_usage, this_month

_LIMITS = {
    "max_sessions": "sessions that it may keep",
    "max_running_turns": "turns that it may run at once",
    "requests_per_minute": "HTTP requests",
    "tokens_per_month": "model tokens, cached ones included",
}
_KEY_VARIABLES = sorted({provider.key_variable for provider in PROVIDERS.values()})


def configure(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(required=True, metavar="ACTION")
    creating = actions.add_parser("create", help="print a new token for a principal, which is made if it is new")
    creating.add_argument("--rotate", action="store_true", help="revoke the principal's other tokens in the same step")
    setting = actions.add_parser("set", help="change a principal's limits or model keys")
    listing = actions.add_parser("list", help="list the principals, with their tokens, limits and usage")
    revoking = actions.add_parser("revoke", help="revoke one token, or all of a principal; its data stays")
    revoking.add_argument("which", metavar="ID|PRINCIPAL")
    for action in creating, setting:
        action.add_argument("name", metavar="PRINCIPAL")
        for name, meaning in _LIMITS.items():
            flag = f"--{name.replace('_', '-')}"
            action.add_argument(flag, type=_limit, default=argparse.SUPPRESS, metavar="N|none", help=meaning)
        action.add_argument(
            "--model-key",
            action="append",
            choices=[*_KEY_VARIABLES, "none"],
            metavar="VARIABLE|none",
            help=f"store this variable's value as its own key, in place of all earlier: {', '.join(_KEY_VARIABLES)}",
        )
    for action, act in (creating, _create), (setting, _set), (listing, _list), (revoking, _revoke):
        action.set_defaults(action=act)
        add_json_flag(action)


def _limit(text: str) -> int | None:
    if text != "none" and not (text.isdecimal() and 0 < int(text) < 1 << 62):
        raise argparse.ArgumentTypeError("give a whole number above 0, or `none`")
    return None if text == "none" else int(text)


def run(options: argparse.Namespace) -> int:
    async def act() -> None:
        async with open_database(Settings.load()) as database:
            await options.action(database, options)

    asyncio.run(act())
    return 0


def _changes(options: argparse.Namespace) -> dict[str, Any]:
    changes = {name: getattr(options, name) for name in _LIMITS if name in options}
    if options.model_key:
        changes["model_keys"] = {name: os.environ.get(name, "").strip() for name in options.model_key if name != "none"}
        for name in (name for name, key in changes["model_keys"].items() if not key):
            raise InvalidInput(f"{name} is not set; put the principal's key in it, for this command.")
    return changes


def _described(principal: Principal) -> dict[str, Any]:
    return asdict(principal) | {"model_keys": sorted(principal.model_keys)}


async def _create(database: Database, options: argparse.Namespace) -> None:
    token, secret = await Principals(database).create_token(options.name, _changes(options), rotate=options.rotate)
    if options.json:
        print_json(asdict(token) | {"token": secret})
    else:
        print(secret)
        print(f"That is token {token.id} of {token.principal}. It cannot be shown again.", file=sys.stderr)


async def _set(database: Database, options: argparse.Namespace) -> None:
    if not (changes := _changes(options)):
        raise InvalidInput("Give a limit or a model key to change.")
    principal = await Principals(database).change(options.name, changes)
    if options.json:
        print_json(_described(principal))


async def _list(database: Database, options: argparse.Namespace) -> None:
    tokens, entries = await Principals(database).tokens(), []
    for principal in await Principals(database).all():
        own, usage = [it for it in tokens if it.principal == principal.name], await read_usage(database, principal.name)
        entries.append(_described(principal) | {"tokens": own, "usage": usage})
        if not options.json:
            month = [it for it in usage if it.month == this_month()]
            turns, used = sum(it.turns for it in month), sum(it.tokens for it in month)
            print(f"{principal.name}: {turns} turns and {used} model tokens this month")
            for name in (name for name in _LIMITS if getattr(principal, name)):
                print(f"  {name.replace('_', ' ')}: {getattr(principal, name)}")
            for variable in principal.model_keys:
                print(f"  its own {variable}")
            for token in own:
                print(f"  {token.id}  created {datetime.fromtimestamp(token.created):%Y-%m-%d %H:%M}")
    if options.json:
        print_json({"principals": entries})


async def _revoke(database: Database, options: argparse.Namespace) -> None:
    count = await Principals(database).revoke(options.which)
    if options.json:
        print_json({"revoked": count})
