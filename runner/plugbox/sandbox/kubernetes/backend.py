"""Starts and removes pods and their claims."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import aclosing, suppress

from plugbox.errors import InvalidInput, SandboxError, SessionBusy
from plugbox.log import log
from plugbox.sandbox import bundle, seccomp
from plugbox.sandbox.backend import Backend, Check, Instance, Mounts
from plugbox.sandbox.kubernetes import objects, reasons
from plugbox.sandbox.kubernetes.cluster import CLAIMS, EVENTS, PODS, Cluster, Object, tolerating
from plugbox.sandbox.kubernetes.heartbeat import Heartbeat
from plugbox.sandbox.kubernetes.instance import Pod
from plugbox.sandbox.kubernetes.isolation import Isolation
from plugbox.sandbox.kubernetes.objects import DOOR, PREPARED, RUNNER
from plugbox.sandbox.kubernetes.watch import PodWatch, WatchedPod
from plugbox.settings import Settings
from plugbox.tasks import uninterrupted

#: What the image or the kubelet sets that is not for programs.
_WITHHELD = ("HOME", "USER", "LOGNAME", "HOSTNAME", "LC_CTYPE")
_NO_IMAGE = "Set kubernetes.image (PLUGBOX_KUBERNETES__IMAGE) to an image that the nodes can pull."


class KubernetesBackend(Backend):
    """Runs each sandbox in a pod, with its storage on a claim."""

    clustered = True
    mounts_installs = False

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.cluster = Cluster(settings.kubernetes)
        self.heartbeat = Heartbeat(self.cluster, settings.kubernetes.lease_seconds, settings.home)
        self._pods = PodWatch(self.cluster, self.heartbeat.id)
        self._isolation = Isolation(self.cluster)
        self.heartbeat.on_lapse.append(lambda: self._pods.end_all("its worker was silent, and was taken for dead"))

    async def start(self, storage: str, mounts: Mounts) -> Instance:
        if mounts.workspace:
            raise InvalidInput("A pod cannot see a folder of this machine; leave out --workspace.", param="workspace")
        if folders := mounts.folders:
            plugin, path = folders[0].plugin, folders[0].path
            raise InvalidInput(f"A pod cannot see {path}, a folder of plugin `{plugin}`; use another --sandbox.")
        if not self.settings.kubernetes.image:
            raise SandboxError(f"The sandbox did not start: no image is named. {_NO_IMAGE}")
        await self.heartbeat.ensure()
        prepared = PREPARED in (await self._claim(storage))["metadata"].get("annotations", {})
        followed = await self._create(objects.pod(self.settings, storage, self.heartbeat.id, prepared=prepared))
        pod = None
        try:
            if not await followed.until(reasons.is_running, self.settings.kubernetes.start_seconds):
                raise SandboxError(f"The sandbox did not start: {followed.ending or await self._delay(followed)}.")
            socket = await self.cluster.execute(followed.name, DOOR, objects.command("hand_over", 60))
            pod = Pod(self.cluster, followed, socket, self._discard)
            await self._set_up(pod)
            if not prepared:
                await self.cluster.patch(CLAIMS, followed.name, {"metadata": {"annotations": {PREPARED: "1"}}})
        except BaseException:
            await uninterrupted(pod.stop() if pod else self._discard(followed))
            raise
        return pod

    async def toolchain(self) -> str:
        own = self.settings.kubernetes
        return f"{own.image} {sorted(own.node_selector.items())}"

    async def remove(self, storage: str) -> None:
        await self.cluster.delete(CLAIMS, objects.name_of(storage))
        await self.cluster.delete(PODS, objects.name_of(storage))  # An orphan would hold the claim.

    async def collect(self) -> None:
        async for pod in self.orphans(PODS):
            await self.cluster.delete(PODS, pod["metadata"]["name"], uid=pod["metadata"]["uid"])

    async def orphans(self, kind: str) -> AsyncIterator[Object]:
        """The objects that are labelled with a runner which is dead."""
        alive = ",".join(await self.heartbeat.alive()) or "none"
        for found in await self.cluster.list(kind, labelSelector=f"{RUNNER},{RUNNER} notin ({alive})"):
            # Its runner may have started since the first list.
            metadata = found["metadata"]
            if "deletionTimestamp" not in metadata and not await self.heartbeat.find(metadata["labels"][RUNNER]):
                yield found

    async def diagnose(self) -> list[Check]:
        own = self.settings.kubernetes
        try:
            witnesses = await self._isolation.witnesses()
        except SandboxError as error:
            cause, _, fix = error.message.partition(". ")
            return [Check("cluster", False, cause, fix or None)]
        checks = [
            Check("cluster", True, f"{self.cluster.host}, namespace {own.namespace}"),
            Check("image", bool(own.image), own.image or "none is named", None if own.image else _NO_IMAGE),
        ]
        if own.check_isolation:
            advice = None if witnesses else "Apply deploy/sessions."
            checks.append(Check("witness", bool(witnesses), f"{len(witnesses)} running, for the network check", advice))
        return checks

    async def aclose(self) -> None:
        await self._pods.aclose()
        await self.heartbeat.aclose()
        await self.cluster.aclose()

    async def _claim(self, storage: str) -> Object:
        found = await self.cluster.get(CLAIMS, objects.name_of(storage))
        wanted = objects.claim(self.settings, storage, {RUNNER: self.heartbeat.id})
        return found or await uninterrupted(self.cluster.create(CLAIMS, wanted))

    async def _create(self, wanted: Object) -> WatchedPod:
        created: list[WatchedPod] = []

        async def create() -> None:
            with tolerating(409):
                created.append(self._pods.follow(await self.cluster.create(PODS, wanted)))

        name, seconds = wanted["metadata"]["name"], self.settings.kubernetes.start_seconds
        try:
            async with asyncio.timeout(seconds):
                while not created:
                    await uninterrupted(create())
                    if not created:
                        await self._delete_previous(name)
        except BaseException as error:
            if created:
                await uninterrupted(self._discard(created[0]))
            if isinstance(error, TimeoutError):
                raise SandboxError(
                    f"The sandbox did not start: its last pod, {name}, has not ended within {seconds:g} s. "
                    "If that pod's node is down for good, delete the node."
                ) from None
            raise
        return created[0]

    async def _delete_previous(self, name: str) -> None:
        """Delete the pod that has the name, unless a live runner uses it, and wait until its node has ended it."""
        if not (old := await self.cluster.get(PODS, name)):
            return
        uid, runner = old["metadata"]["uid"], old["metadata"]["labels"][RUNNER]
        if not reasons.is_over(old) and (
            uid in self._pods.followed if runner == self.heartbeat.id else await self.heartbeat.find(runner)
        ):
            raise SessionBusy("The session's pod is in use by another command or worker; try again when that ends.")
        await self.cluster.delete(PODS, name, uid=uid)
        query = {"fieldSelector": f"metadata.name={name}", "resourceVersion": old["metadata"]["resourceVersion"]}
        # A watch does not tell of every loss, such as one from before the API server's memory.
        with suppress(TimeoutError):
            async with asyncio.timeout(5), aclosing(self.cluster.watch(PODS, **query)) as events:
                async for change, _ in events:
                    if change == "DELETED":
                        return
                await asyncio.sleep(0.5)

    async def _set_up(self, pod: Pod) -> None:
        machine, pod.python, variables = await pod.ask("describe()", tuple[str, str, dict[str, str]])
        pod.environment = {
            name: value
            for name, value in variables.items()
            if name not in _WITHHELD and not name.startswith("KUBERNETES_")
        }
        pod.rlimits = {"RLIMIT_NPROC": self.settings.limits.processes}
        if self.settings.kubernetes.check_isolation:
            await self._isolation.check(pod)
        pod.write(bundle.entry(seccomp.program(machine, shares_files=False, pins_cpus=False)))

    async def _delay(self, followed: WatchedPod) -> str:
        """Trouble with a volume or the network shows only in events, of the pod or of its claim."""
        said = [reasons.delay(followed.pod)]
        with suppress(SandboxError):
            events = await self.cluster.list(EVENTS, fieldSelector=f"involvedObject.name={followed.name}")
            latest = {it["involvedObject"]["kind"]: it for it in events if it.get("reason") != "FailedScheduling"}
            said += [reasons.quoted(event) for event in latest.values()]
        seconds = self.settings.kubernetes.start_seconds
        return f"its pod was not running after {seconds:g} s ({'; '.join(filter(None, said)) or 'Pending'})"

    async def _discard(self, followed: WatchedPod) -> None:
        self._pods.followed.pop(followed.uid, None)
        try:
            await self.cluster.delete(PODS, followed.name, uid=followed.uid)
        except SandboxError as error:
            log.warning("pod_left", pod=followed.name, cause=error.message)
