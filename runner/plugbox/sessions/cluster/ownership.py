"""Which runner owns a session. The session's Lease names it, and holds for as long as that runner is alive."""

import asyncio
import os
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import cached_property
from hashlib import sha256
from weakref import WeakValueDictionary

from plugbox.errors import SessionBusy
from plugbox.sandbox.kubernetes.backend import KubernetesBackend
from plugbox.sandbox.kubernetes.cluster import LEASES, Object, tolerating
from plugbox.sandbox.kubernetes.heartbeat import Peer
from plugbox.sandbox.kubernetes.objects import ROLE
from plugbox.state import private_folder

#: The state folder that has the session's configuration and transcripts.
_HOME = "plugbox/home"


def key_of(session_id: str) -> str:
    """An id may be longer than a label, and has characters that a name may not."""
    return sha256(session_id.encode()).hexdigest()[:40]


class Ownership:
    """Takes, holds and gives up this runner's Leases on sessions."""

    def __init__(self, backend: KubernetesBackend) -> None:
        self._cluster, self._heartbeat, self._home = backend.cluster, backend.heartbeat, backend.settings.home
        #: The version of each Lease that this runner holds.
        self._held: dict[str, str] = {}
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._heartbeat.on_lapse.append(self._forget_all)

    def holds(self, session_id: str) -> bool:
        """As far as this runner knows."""
        return session_id in self._held

    @property
    def held(self) -> list[str]:
        return list(self._held)

    async def take(self, session_id: str, on_arrival: Callable[[str], Awaitable[None]] | None = None) -> Peer | None:
        """Own the session, or else return the live runner that does.

        `on_arrival` comes first, if the last owner had another state folder: all that is known here is then outdated.
        """
        await self._heartbeat.ensure()
        while session_id not in self._held:
            lock = self._locks.setdefault(session_id, asyncio.Lock())
            if lock.locked() and not on_arrival:  # An arrival stops the session, and so may be waiting for this caller.
                raise SessionBusy(f"Session `{session_id}` is changing its owner; try again.")
            async with lock:
                if session_id not in (held := self._held):
                    lease = await self._cluster.get(LEASES, _name(session_id))
                    holder = lease and lease["spec"]["holderIdentity"]
                    if holder and holder != self._heartbeat.id and (peer := await self._heartbeat.find(holder)):
                        return peer
                    if on_arrival and not (lease and lease["metadata"]["annotations"][_HOME] == self._home_id):
                        await on_arrival(session_id)
                    with tolerating(404, 409):  # Another runner was faster.
                        held[session_id] = (await self._write(session_id, lease))["metadata"]["resourceVersion"]
            await self._heartbeat.ensure()
        return None

    async def take_new(self, session_id: str) -> None:
        """Own a session that has no Lease, in one request where `take` needs two. If it has one, this does nothing."""
        await self._heartbeat.ensure()
        if not (lock := self._locks.setdefault(session_id, asyncio.Lock())).locked():
            async with lock:
                held = self._held
                with tolerating(409):
                    held[session_id] = (await self._write(session_id, None))["metadata"]["resourceVersion"]

    async def release(self, session_id: str) -> None:
        """Give up a session that is stopped, or does not exist."""
        async with self._locks.setdefault(session_id, asyncio.Lock()):
            if version := self._held.pop(session_id, None):
                await self._cluster.delete(LEASES, _name(session_id), resourceVersion=version)

    async def _write(self, session_id: str, found: Object | None) -> Object:
        """Even a Lease that names this runner changes, so that one who has taken it for dead must look again."""
        metadata = {"name": _name(session_id), "labels": {ROLE: "session"}, "annotations": {_HOME: self._home_id}}
        spec: Object = {"holderIdentity": self._heartbeat.id, "leaseTransitions": 0}
        if not found:
            return await self._cluster.create(LEASES, {"metadata": metadata, "spec": spec})
        metadata["resourceVersion"] = found["metadata"]["resourceVersion"]
        spec["leaseTransitions"] = found["spec"].get("leaseTransitions", 0) + 1
        return await self._cluster.patch(LEASES, _name(session_id), {"metadata": metadata, "spec": spec})

    def _forget_all(self) -> None:
        self._held = {}  # A new one, so that a write which was under way does not count.

    @cached_property
    def _home_id(self) -> str:
        link = private_folder(self._home) / "identity"
        with suppress(FileExistsError):
            link.symlink_to(os.urandom(8).hex())  # A link is made whole, and only once.
        return os.readlink(link)


def _name(session_id: str) -> str:
    return f"plugbox-session-{key_of(session_id)}"
