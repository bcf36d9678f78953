"""Deletes what a worker no longer needs: packages that nothing uses and, if the operator says so, old data."""

import asyncio
import re
import time
from collections import defaultdict

from sqlalchemy import Connection, select

from plugbox.errors import PlugboxError
from plugbox.log import log
from plugbox.worker.packages import Packages
from plugbox.worker.store import blobs
from plugbox.worker.store.tables import harnesses, sessions, uploads
from plugbox.worker.tasks.responses import note_expiry
from plugbox.worker.worker import Worker

_PERIOD_SECONDS, _GRACE_SECONDS = 3600, 24 * 3600
#: The documents are searched, not decoded, so that a damaged one still keeps the packages that it names.
_DIGEST = re.compile(rb"\b[0-9a-f]{64}\b")


async def keep_sweeping(worker: Worker) -> None:
    """Sweep now, and then every hour, or more often for a short retention."""
    seconds = worker.settings.worker.retention_seconds
    while True:
        try:
            if seconds:
                await _expire(worker, time.time() - seconds)
            await worker.rows.delete_orphans()
            await _collect_files(worker)
        except (PlugboxError, OSError) as error:
            log.warning("sweep_failed", cause=str(error))
        await asyncio.sleep(min(_PERIOD_SECONDS, (seconds or _PERIOD_SECONDS * 4) / 4))


async def _expire(worker: Worker, before: float) -> None:
    runner, old = worker.runner, uploads.c.created < before
    for upload in await worker.database.rows(select(uploads.c.id).where(old)):
        await worker.database.change(uploads.delete().filter_by(id=upload.id))
        await blobs.delete(worker.database, upload.id)
    for session_id in [record.id for record in await runner.sessions() if record.used < before]:
        session = runner.session(session_id)
        record = await runner.registry.find(session_id)  # It may have been used since it was listed.
        if record and record.used < before and not (session.running or session.claimed):
            try:
                await note_expiry(worker.database, session_id)
                await worker.remove(session_id)
                session.log.info("session_expired")
            except PlugboxError as error:
                session.log.warning("session_not_expired", cause=error.message)


async def _collect_files(worker: Worker) -> None:
    def in_use(connection: Connection) -> dict[str, set[str]]:
        digests = defaultdict[str, set[str]](set)
        for documents in sessions.c.configuration, harnesses.c.document:
            for principal, document in connection.execute(select(documents.table.c.principal, documents)):
                digests[principal].update(map(bytes.decode, _DIGEST.findall(document or b"")))
        return digests

    digests = await worker.database.read(in_use)
    kept = {row.id for row in await worker.database.rows(select(uploads.c.id))}
    for name in "", *(principal.name for principal in await worker.principals.all()):
        packages = Packages(worker.settings, worker.database, name)
        kept.update(map(packages.name_of, digests[name]))
        if removed := await asyncio.to_thread(packages.collect, digests[name]):
            log.info("packages_collected", count=removed, principal=name or None)
    await blobs.delete_unused(worker.database, kept, time.time() - _GRACE_SECONDS)
