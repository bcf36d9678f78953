"""Finds out what works on this machine, by starting a real sandbox."""

import os
import time
from contextlib import suppress

from plugbox.errors import Refused, SandboxError, SpawnFailed
from plugbox.sandbox.backend import Backend, Check, new_storage, open_backend
from plugbox.sandbox.isolation_check import check_isolation
from plugbox.sandbox.layout import RESOLVER
from plugbox.sandbox.sandbox import Sandbox
from plugbox.settings import Settings
from plugbox.state import private_folder

_TOOLCHAINS = ("python3", "node", "npx", "uv", "uvx", "git")


async def check_up(settings: Settings) -> list[Check]:
    backend = open_backend(settings)
    try:
        checks = [_state_folder(settings), *await backend.diagnose()]
        if all(check.ok for check in checks):
            checks += await _try_sandbox(backend)
        return checks
    finally:
        await backend.aclose()


def _state_folder(settings: Settings) -> Check:
    fix = "Set PLUGBOX_HOME to a folder of your own, on a disk with room."
    try:
        status = os.statvfs(private_folder(settings.home))
    except OSError as error:
        return Check("state folder", False, str(error), fix)
    free = status.f_bavail * status.f_frsize
    if not os.access(settings.home, os.W_OK):
        return Check("state folder", False, f"{settings.home} is not writable", fix)
    roomy = free > settings.limits.disk_reserve_bytes
    return Check("state folder", roomy, f"{settings.home}, {free / (1 << 30):.1f} GiB free", None if roomy else fix)


async def _try_sandbox(backend: Backend) -> list[Check]:
    storage, began = new_storage(), time.monotonic()
    limits = backend.settings.limits
    checks = [Check("disk limit", True, f"{limits.disk_bytes >> 20} MiB, held by the watchdog")]
    try:
        sandbox = await Sandbox.start(backend, storage)
        try:
            checks.append(Check("sandbox", True, f"started in {(time.monotonic() - began) * 1000:.0f} ms"))
            checks += [await _low_ports(sandbox), await check_isolation(sandbox)]
            checks += [await _toolchain(sandbox, name) for name in _TOOLCHAINS]
        finally:
            await sandbox.aclose()
    except SandboxError as error:
        checks.append(Check("sandbox", False, error.message.removesuffix(" Run `plugbox doctor`.")))
    with suppress(SandboxError):
        await backend.remove(storage)
    return checks


async def _low_ports(sandbox: Sandbox) -> Check:
    async def ignore(_: bytes) -> None:
        return None

    try:
        await sandbox.listen_datagrams((RESOLVER, 53), ignore)
    except Refused as refusal:
        return Check("gate", False, f"it cannot listen on port 53 in the sandbox: {refusal}")
    return Check("gate", True, "it can answer name lookups in the sandbox")


async def _toolchain(sandbox: Sandbox, name: str) -> Check:
    """One that is absent is no fault; one that is there must run."""
    try:
        process = await sandbox.spawn([name, "--version"])
    except SpawnFailed:
        return Check(name, True, "not in the sandbox", "Install it if a plugin's server is started with it.")
    with process:
        said = await process.stdio.read() or await process.stderr.read()
        line = said.decode(errors="replace").strip().partition("\n")[0][:200]
        if await process.wait():
            return Check(name, False, line, "Add the folder that it needs to the `toolchains` setting.")
    return Check(name, True, line)
