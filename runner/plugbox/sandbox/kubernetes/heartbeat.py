"""Which runners are alive. Each renews one Lease, however many sessions it has.

A runner is dead once its Lease is gone. Whoever finds one expired deletes it, on the condition that it has not just
been renewed, so a runner that was only paused learns of its death at its next renewal.
"""

import asyncio
import os
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from plugbox.errors import SandboxError
from plugbox.locks import FileLock
from plugbox.log import log
from plugbox.sandbox.kubernetes.cluster import LEASES, Cluster, Object, tolerating
from plugbox.sandbox.kubernetes.objects import ROLE
from plugbox.state import private_folder
from plugbox.tasks import Tasks

_URL = "plugbox/url"


class Peer(NamedTuple):
    """Another runner that is alive."""

    id: str
    #: Where it takes forwarded requests, if it does.
    url: str | None


def expiry(lease: Object) -> float:
    """By the time that the API server stamped on the last write, since `renewTime` is the writer's own."""
    stamps = [it["time"] for it in lease["metadata"].get("managedFields", ())] or [lease["spec"]["renewTime"]]
    # A stamp is cut to whole seconds.
    return datetime.fromisoformat(max(stamps)).timestamp() + 1 + int(lease["spec"]["leaseDurationSeconds"])


class Heartbeat:
    """Renews this runner's Lease, and tells which other runners are alive."""

    def __init__(self, cluster: Cluster, seconds: int, home: Path) -> None:
        self.id = os.urandom(8).hex()
        self.url: str | None = None
        #: Called when this runner finds that others have taken it for dead.
        self.on_lapse: list[Callable[[], None]] = []
        self.seconds = seconds
        self._cluster, self._marks = cluster, home / "runners"
        self._mark: FileLock | None = None
        self._renewing = asyncio.Lock()
        self._joined = False
        self._valid_until = self._lenient_until = 0.0
        self._tasks = Tasks()

    async def ensure(self) -> None:
        """Return only while no other runner can take this one for dead."""
        while time.monotonic() >= self._valid_until:
            async with self._renewing:
                if time.monotonic() >= self._valid_until:
                    await self._renew()

    async def announce(self) -> None:
        """Renew now, so that others see `url`."""
        async with self._renewing:
            await self._renew()

    async def find(self, runner: str) -> Peer | None:
        """The runner, if it is alive."""
        while lease := await self._cluster.get(LEASES, _name(runner)):
            if not await self._delete_if_expired(lease):
                return Peer(runner, lease["metadata"]["annotations"][_URL] or None)
        return None

    async def alive(self) -> list[str]:
        leases = await self._cluster.list(LEASES, labelSelector=f"{ROLE}=runner")
        return [lease["spec"]["holderIdentity"] for lease in leases if not await self._delete_if_expired(lease)]

    async def aclose(self) -> None:
        await self._tasks.aclose()
        if self._joined:
            with suppress(SandboxError, TimeoutError):
                async with asyncio.timeout(5):
                    await self._cluster.delete(LEASES, _name(self.id))
        if self._mark:
            (self._marks / self.id).unlink(missing_ok=True)
            self._mark.release()
        self._joined, self._valid_until, self._mark = False, 0, None

    async def _join(self) -> None:
        """Each runner locks a file, so that the next one on its state folder need not wait for its Lease to expire."""
        try:
            for mark in list(private_folder(self._marks).iterdir()):
                if lock := FileLock.take(mark, create=False):
                    with lock:
                        await self._cluster.delete(LEASES, _name(mark.name))
                        mark.unlink()
            self._mark = FileLock.take(self._marks / self.id)
        except OSError as error:
            raise SandboxError(f"The state folder cannot be used: {error}.") from None
        self._joined = True
        self._tasks.start(self._keep())

    async def _delete_if_expired(self, lease: Object) -> bool:
        """Whether the Lease had expired, and is now deleted."""
        if self._joined:
            await self.ensure()
        if self._cluster.now() <= expiry(lease) or time.monotonic() < self._lenient_until:
            return False
        metadata = lease["metadata"]
        return await self._cluster.delete(LEASES, metadata["name"], resourceVersion=metadata["resourceVersion"])

    async def _renew(self) -> None:
        began = time.monotonic()
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        lease = {
            "metadata": {"name": _name(self.id), "labels": {ROLE: "runner"}, "annotations": {_URL: self.url or ""}},
            "spec": {"holderIdentity": self.id, "leaseDurationSeconds": self.seconds, "renewTime": now},
        }
        renewed = None
        if self._joined:
            with tolerating(404):
                renewed = await self._cluster.patch(LEASES, _name(self.id), lease)
            if time.monotonic() > self._valid_until:
                # The API server may have been away for all, so the others get time to renew too.
                self._lenient_until = time.monotonic() + self.seconds / 2
            if not renewed:
                log.warning("lease_lost", runner=self.id)
                for callback in self.on_lapse:
                    callback()
        else:
            await self._join()
        if not renewed:
            await self._cluster.create(LEASES, lease)
        self._valid_until = began + self.seconds

    async def _keep(self) -> None:
        while True:
            await asyncio.sleep(self.seconds / 4)
            try:
                async with self._renewing, asyncio.timeout(self.seconds / 2):
                    await self._renew()
            except (SandboxError, TimeoutError) as error:
                log.warning("lease_not_renewed", reason=str(error) or "no answer")


def _name(runner: str) -> str:
    return f"plugbox-runner-{runner}"
