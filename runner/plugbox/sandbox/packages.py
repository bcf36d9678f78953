"""Writes packages into a sandbox."""

import asyncio
from collections.abc import Iterator, Mapping, Sequence

from plugbox.plugins.packages.package import Package
from plugbox.sandbox import bundle
from plugbox.sandbox.channel import Channel
from plugbox.sandbox.guest import packages
from plugbox.sandbox.process import job_deadline
from plugbox.sandbox.sandbox import Sandbox

_BATCH_BYTES = 1 << 20
_STALL_SECONDS = 120


async def write_packages(sandbox: Sandbox, wanted: Mapping[str, Package], folders: Sequence[str] = ()) -> list[str]:
    """Make `folders`, and write each package to its root unless it is there.

    Returns the roots that may have outdated another: those that were written, and those that are not alone.
    """
    roots = list(wanted)
    async with job_deadline(_STALL_SECONDS, "The sandbox took no part of a package for {}.") as deadline:
        with await sandbox.job(packages.write, roots, list(folders)) as job:
            flags = b""
            while len(flags) < len(roots) and (data := await job.stdio.read()):
                flags += data
            states = dict(zip(roots, flags, strict=False))
            if missing := [wanted[root] for root, state in states.items() if state == packages.MISSING]:
                await _send(job.stdio, _batches(missing), deadline)
            await job.succeeded()
    return [root for root, state in states.items() if state != packages.ALONE]


async def _send(channel: Channel, batches: Iterator[tuple[bytes, bool]], deadline: asyncio.Timeout) -> None:
    more = True
    try:
        while more:
            # The next batch is read while the guest writes the last.
            batch, more = await asyncio.to_thread(next, batches)
            await channel.drain()
            channel.write(batch)
            deadline.reschedule(asyncio.get_running_loop().time() + _STALL_SECONDS)
    except BrokenPipeError:
        return  # The job has failed, and says why.


def _batches(missing: Sequence[Package]) -> Iterator[tuple[bytes, bool]]:
    """The bytes that `guest.packages.write` reads, each batch with whether another follows."""
    batch: list[bytes] = []
    size = 0
    for package in missing:
        batch.append(bundle.counted(bundle.dumps([(f.path, f.size, f.executable, f.link) for f in package.files])))
        for file in package.files:
            for piece in () if file.link else package.read(file):
                # A full batch goes only when more follows, so the guest never has the last byte of a package
                # before `read` has vouched for all of it.
                if size >= _BATCH_BYTES:
                    yield b"".join(batch), True
                    batch, size = [], 0
                batch.append(piece)
                size += len(piece) + 1024
    yield b"".join(batch), False
