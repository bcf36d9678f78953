"""Keeps each session's record on its claim, so that the data and the knowledge of whose it is cannot part."""

import asyncio
import shutil
import time
from collections.abc import Collection
from contextlib import suppress

import msgspec

from plugbox.errors import PlugboxError, SandboxError, SessionBusy
from plugbox.sandbox.kubernetes import objects, reasons
from plugbox.sandbox.kubernetes.backend import KubernetesBackend
from plugbox.sandbox.kubernetes.cluster import CLAIMS, PODS, Object, tolerating
from plugbox.sandbox.kubernetes.objects import RUNNER
from plugbox.sessions.cluster.ownership import Ownership, key_of
from plugbox.sessions.records import FORMAT, Record, Registry, check_id

SESSION = "plugbox/session"
_RECORD, _USED = "plugbox/record", "plugbox/used"


class ClusterRegistry(Registry):
    """A claim is labelled with its session or else, as in the warm pool, with the runner that made it."""

    def __init__(self, backend: KubernetesBackend) -> None:
        super().__init__(backend.settings.home)
        self.backend, self._cluster = backend, backend.cluster
        self.ownership = Ownership(backend)

    async def find(self, session_id: str) -> Record | None:
        return next(iter(await self._records(f"{SESSION}={key_of(check_id(session_id))}")), None)

    async def all(self) -> list[Record]:
        return sorted(await self._records(SESSION), key=lambda record: record.id)

    async def running_elsewhere(self) -> Collection[str]:
        others = ",".join(set(await self.backend.heartbeat.alive()) - {self.backend.heartbeat.id})
        pods = await self._cluster.list(PODS, labelSelector=f"{RUNNER} in ({others})") if others else ()
        return {objects.storage_of(pod["metadata"]["name"]) for pod in pods if not reasons.is_over(pod)}

    async def save(self, record: Record) -> None:
        if not self.ownership.holds(record.id):
            await self.ownership.take_new(record.id)
            await self._own(record.id)
            if (found := await self.find(record.id)) and found.storage != record.storage:
                raise SessionBusy(f"Session `{record.id}` has just been made by another command or worker; try again.")
        labels = {SESSION: key_of(record.id)}
        annotations = {_RECORD: msgspec.json.encode(record).decode(), _USED: str(record.used)}
        with tolerating(404):
            changes = {"metadata": {"labels": labels | {RUNNER: None}, "annotations": annotations}}
            spare = await self._cluster.patch(CLAIMS, objects.name_of(record.storage), changes)
            if "deletionTimestamp" in spare["metadata"]:
                raise SandboxError("The warm sandbox's claim has been deleted; try again.")
            return
        claim = objects.claim(self.backend.settings, record.storage, labels)
        claim["metadata"]["annotations"] = annotations
        await self._cluster.create(CLAIMS, claim)

    async def touch(self, session_id: str) -> None:
        with suppress(SandboxError):  # A stop must not fail for this.
            if self.notes_use and (record := await self.find(session_id)):
                changes = {"metadata": {"annotations": {_USED: str(time.time())}}}
                await self._cluster.patch(CLAIMS, objects.name_of(record.storage), changes)

    async def condemn(self, record: Record) -> None:
        """Kubernetes finishes a removal that has begun, so none is ever cut off."""
        await self._own(record.id)
        await self._cluster.delete(CLAIMS, objects.name_of(record.storage))

    async def collect(self) -> None:
        """Delete the spare claims of dead runners."""
        async for claim in self.backend.orphans(CLAIMS):
            # With its version, since a session may have got it meanwhile.
            metadata = claim["metadata"]
            await self._cluster.delete(CLAIMS, metadata["name"], resourceVersion=metadata["resourceVersion"])

    async def forget(self, record: Record) -> None:
        await self.clear_folder(record.id)
        await self.ownership.release(record.id)

    async def clear_folder(self, session_id: str) -> None:
        """Delete what this machine has of the session, unless it is also that of a session on another back end."""
        if not await super().find(session_id):
            await asyncio.to_thread(shutil.rmtree, self.folder(session_id), ignore_errors=True)

    async def _own(self, session_id: str) -> None:
        if await self.ownership.take(session_id):
            raise SessionBusy(f"Session `{session_id}` belongs to another command or worker; ask that one, or end it.")

    async def _records(self, selector: str) -> list[Record]:
        claims = await self._cluster.list(CLAIMS, labelSelector=selector)
        return [_read(claim["metadata"]) for claim in claims if "deletionTimestamp" not in claim["metadata"]]


def _read(metadata: Object) -> Record:
    try:
        fields = msgspec.json.decode(metadata["annotations"][_RECORD], type=dict)
        if fields["format"] > FORMAT:
            raise PlugboxError(f"The claim {metadata['name']} was made by a later Plugbox; upgrade to open it.")
        return msgspec.convert(fields | {"used": float(metadata["annotations"][_USED])}, Record)
    except (KeyError, TypeError, ValueError, msgspec.DecodeError) as error:
        raise PlugboxError(f"The session's record on the claim {metadata['name']} is damaged: {error}.") from None
