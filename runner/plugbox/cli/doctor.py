"""`plugbox doctor`: say what works on this machine, and how to fix what does not."""

import argparse

from plugbox.cli.opening import add_sandbox_flags, run_async, settings_for
from plugbox.cli.output import print_json
from plugbox.sandbox.checkup import check_up
from plugbox.text import printable


def configure(parser: argparse.ArgumentParser) -> None:
    add_sandbox_flags(parser)


def run(options: argparse.Namespace) -> int:
    return run_async(_doctor(options))


async def _doctor(options: argparse.Namespace) -> int:
    checks = await check_up(settings_for(options))
    ok = all(check.ok for check in checks)
    if options.json:
        print_json({"ok": ok, "checks": checks})
    else:
        width = max(len(check.name) for check in checks)
        for check in checks:
            verdict = "FAIL" if not check.ok else "note" if check.fix else "ok"
            print(printable(f"{verdict:4}  {check.name:{width}}  {check.detail}"))
            if check.fix:
                print(printable(f"      {'':{width}}  {check.fix}"))
    return 0 if ok else 1
