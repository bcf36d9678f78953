"""Shares what one clean sandbox installed with many sessions, each of which gets a copy-on-write view of it.

An install is the storage of the sandbox that built it, which no program uses again. A view is an overlay with the
install below and the session's own `Install.changes` on top. Where the back end cannot mount one, the install is
copied into that same folder, from an archive in the state folder. Either way the session's changes are plain files in
its storage, so they move between the two ways, between versions of the install, and between back ends.
"""

import asyncio
from contextlib import aclosing, suppress
from pathlib import Path

from plugbox.errors import FileTooLarge
from plugbox.sandbox import layout
from plugbox.sandbox.backend import Backend, Install
from plugbox.sandbox.guest import installs
from plugbox.sandbox.process import job_deadline
from plugbox.sandbox.sandbox import Sandbox
from plugbox.state import private_folder, replacing, using_state

_SECONDS, _TOO_SLOW = 900, "An install was not copied within {}."
_PIECE_BYTES = 1 << 20


async def begin(sandbox: Sandbox, install: Install) -> None:
    """Make `install.root`, empty and writable, in a sandbox on the new storage `install.id`."""
    await sandbox.ask(installs.make_room, install.changes)
    if not await sandbox.instance.mount_for_building(install):
        await sandbox.ask(installs.link, install.changes, install.root)


async def keep(backend: Backend, sandbox: Sandbox, install: Install) -> None:
    """Turn the storage of the sandbox that filled `install.root` into the install. This closes the sandbox."""
    async with aclosing(sandbox):
        await sandbox.ask(installs.seal, install.changes, [layout.STATE, layout.WORKSPACE], seconds=_SECONDS)
        if not backend.mounts_installs:
            await _write_archive(backend, sandbox, install)
    if not backend.mounts_installs:
        await backend.remove(install.id)


async def show(backend: Backend, sandbox: Sandbox, install: Install) -> bool:
    """Make the install appear at `install.root`, under the session's changes. False if the install is gone.

    Raises `SessionBusy` if another version is mounted there that cannot be replaced now.
    """
    instance = sandbox.instance
    async with instance.view_locks[install.root]:
        if instance.views.get(install.root) == install.id:
            return True
        copied = (await sandbox.ask(installs.make_room, install.changes)).decode(errors="replace")
        if await instance.mount(install):
            if copied:  # It would hide the install below it, and it takes disk space.
                await sandbox.ask(installs.drop_copy, install.changes, seconds=_SECONDS)
        else:
            if copied != install.id and not await _copy(backend, sandbox, install):
                return False
            await sandbox.ask(installs.link, install.changes, install.root)
        instance.views[install.root] = install.id
        return True


async def remove(backend: Backend, install_id: str) -> None:
    """Delete an install, whole or half made, that no sandbox shows. One that does not exist is no error."""
    with using_state():
        _archive(backend, install_id).unlink(missing_ok=True)
    await backend.remove(install_id)


def _archive(backend: Backend, install_id: str) -> Path:
    return backend.settings.home / "install-archives-v1" / f"{install_id}.tar"


async def _write_archive(backend: Backend, sandbox: Sandbox, install: Install) -> None:
    archive, limit = _archive(backend, install.id), backend.settings.limits.disk_bytes
    async with job_deadline(_SECONDS, _TOO_SLOW):
        with using_state():
            private_folder(archive.parent)
            with replacing(archive) as file, await sandbox.job(installs.pack, install.changes) as job:
                async for data in job.stdio:
                    await asyncio.to_thread(file.write, data)
                    if file.tell() > limit:
                        raise FileTooLarge(
                            f"The install of {install.name} passes limits.disk_bytes ({limit >> 20} MiB).",
                            max_bytes=limit,
                        )
                await job.succeeded()


async def _copy(backend: Backend, sandbox: Sandbox, install: Install) -> bool:
    archive = _archive(backend, install.id)
    if not archive.exists():
        if not await backend.has_install(install):
            return False
        async with aclosing(await Sandbox.start(backend, install.id)) as reader:
            await _write_archive(backend, reader, install)
    async with job_deadline(_SECONDS, _TOO_SLOW):
        job = await sandbox.job(installs.copy, install.changes, install.id)
        with job, using_state(), archive.open("rb") as file:
            with suppress(BrokenPipeError):  # The job has ended, and says why.
                while data := await asyncio.to_thread(file.read, _PIECE_BYTES):
                    await job.stdio.drain()
                    job.stdio.write(data)
                job.stdio.write_eof()
            await job.succeeded()
    return True
