"""Follows all the pods of one runner, over one connection."""

import asyncio
from collections.abc import Callable
from contextlib import aclosing, suppress

from plugbox.errors import SandboxError
from plugbox.sandbox.kubernetes import reasons
from plugbox.sandbox.kubernetes.cluster import PODS, Cluster, Object
from plugbox.sandbox.kubernetes.objects import RUNNER
from plugbox.tasks import Tasks


class WatchedPod:
    """What is known of one pod."""

    def __init__(self, pod: Object) -> None:
        self.pod = pod
        self.name: str = pod["metadata"]["name"]
        self.uid: str = pod["metadata"]["uid"]
        #: The first reason that was seen for its end.
        self.ending: str | None = None
        self.on_ending: Callable[[], object] = lambda: None
        self._changed = asyncio.Event()

    def update(self, pod: Object) -> None:
        self.pod = pod
        if reason := reasons.ending(pod):
            self.end(reason)
        self._changed.set()

    def end(self, reason: str) -> None:
        if not self.ending:
            self.ending = reason
            self._changed.set()
            self.on_ending()

    async def until(self, condition: Callable[[Object], bool], seconds: float) -> bool:
        """False if the pod ends first, or the time does."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not self.ending:
                    if condition(self.pod):
                        return True
                    self._changed.clear()
                    await self._changed.wait()
        return False


class PodWatch:
    """Keeps the state of each of a runner's pods current."""

    def __init__(self, cluster: Cluster, runner: str) -> None:
        self._cluster, self._selector = cluster, f"{RUNNER}={runner}"
        self.followed: dict[str, WatchedPod] = {}
        #: A pod's events may come before the answer to its creation.
        self._latest: dict[str, Object] = {}
        self._tasks = Tasks()
        self._running = False

    def follow(self, pod: Object) -> WatchedPod:
        followed = WatchedPod(pod)
        self.followed[followed.uid] = followed
        followed.update(self._latest.get(followed.uid, pod))
        if not self._running:
            self._running = True
            self._tasks.start(self._run())
        return followed

    def end_all(self, reason: str) -> None:
        for followed in self.followed.values():
            followed.end(reason)

    async def aclose(self) -> None:
        await self._tasks.aclose()
        self._running = False

    async def _run(self) -> None:
        while True:
            with suppress(SandboxError):
                await self._watch()
            await asyncio.sleep(1)
            with suppress(SandboxError):
                await self._notice_gaps()

    async def _watch(self) -> None:
        self._latest.clear()
        async with aclosing(self._cluster.watch(PODS, labelSelector=self._selector)) as events:
            async for change, pod in events:
                uid = pod["metadata"]["uid"]
                self._latest[uid] = pod
                if followed := self.followed.get(uid):
                    followed.update(pod)
                if change == "DELETED":
                    self._gone(uid)

    async def _notice_gaps(self) -> None:
        """A new watch does not tell of pods that went before it began."""
        expected = set(self.followed)
        pods = await self._cluster.list(PODS, labelSelector=self._selector)
        for uid in expected - {pod["metadata"]["uid"] for pod in pods}:
            self._gone(uid)

    def _gone(self, uid: str) -> None:
        self._latest.pop(uid, None)
        if followed := self.followed.get(uid):
            followed.end("its pod was deleted")
