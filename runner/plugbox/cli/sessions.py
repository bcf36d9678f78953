"""`plugbox sessions`: list or remove sessions, or clear their caches."""

import argparse
from contextlib import suppress
from datetime import UTC, datetime

from plugbox.cli.opening import add_sandbox_flags, run_async, settings_for
from plugbox.cli.output import add_json_flag, print_json
from plugbox.errors import DamagedRecord
from plugbox.sessions.runner import Runner


def configure(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(required=True, metavar="ACTION")
    listing = actions.add_parser("list", help="list the sessions")
    listing.set_defaults(action=_list)
    removal = actions.add_parser("rm", help="delete sessions, with all their data")
    removal.add_argument("ids", nargs="+", metavar="ID")
    removal.set_defaults(action=_remove)
    clearing = actions.add_parser("clear-cache", help="empty a session's download caches, and keep PLUGIN_DATA")
    clearing.add_argument("id", nargs="?", default="default", metavar="ID")
    clearing.set_defaults(action=_clear_cache)
    for action in (listing, removal, clearing):
        add_json_flag(action)
        add_sandbox_flags(action)


def run(options: argparse.Namespace) -> int:
    async def act() -> int:
        async with Runner(settings_for(options)) as runner:
            await options.action(runner, options)
        return 0

    return run_async(act())


async def _list(runner: Runner, options: argparse.Namespace) -> None:
    records = await runner.sessions()
    if options.json:
        rows = [
            {"id": r.id, "sandboxes": r.backends, "created": _iso(r.created), "used": _iso(r.used)} for r in records
        ]
        return print_json({"sessions": rows})
    width = max((len(record.id) for record in records), default=0)
    for record in records:
        used = datetime.fromtimestamp(record.used)
        print(f"{record.id:{width}}  last used {used:%Y-%m-%d %H:%M}  {', '.join(record.backends)}")
    return None


def _iso(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="seconds")


async def _remove(runner: Runner, options: argparse.Namespace) -> None:
    ids = list(dict.fromkeys(options.ids))
    for session_id in ids:  # A misspelt id stops the command before anything is deleted.
        with suppress(DamagedRecord):
            await runner.get(session_id)
    for session_id in ids:
        await runner.remove(session_id)
    if runner.settings.worker.database_url or (runner.settings.home / "worker.sqlite").exists():
        from plugbox.worker.session_rows import delete_sessions

        await delete_sessions(runner.settings, ids)
    if options.json:
        print_json({"removed": ids})


async def _clear_cache(runner: Runner, options: argparse.Namespace) -> None:
    await (await runner.get(options.id)).clear_cache()
    if options.json:
        print_json({"cleared": options.id})
