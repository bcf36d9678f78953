"""Shows that a new pod is cut off, since many clusters accept a NetworkPolicy and do not enforce it.

The pod tries to connect to a witness: a pod that listens, and that every pod may reach but for its own policy. A rule
that drops looks like a pod that is gone, and one that rejects looks like a closed port. So a failure counts only if
the witness is found listening afterwards.
"""

import asyncio
import time
from contextlib import suppress
from typing import NamedTuple

from plugbox.errors import SandboxError
from plugbox.sandbox.kubernetes import objects, reasons
from plugbox.sandbox.kubernetes.cluster import PODS, Cluster
from plugbox.sandbox.kubernetes.instance import Pod

PORT = 8080
_SILENCE_SECONDS = 0.45
#: Some network plugins apply a policy a moment after the pod has started.
_GRACE_SECONDS = 10


class Witness(NamedTuple):
    """A pod that listens, and that a sandbox must fail to reach."""

    name: str
    address: str


class Isolation:
    """Checks each new pod against a witness."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._asking = asyncio.Lock()
        #: The witness that last listened, and when it was asked.
        self._confirmed: tuple[Witness | None, float] = None, 0

    async def witnesses(self) -> list[Witness]:
        pods = await self._cluster.list(PODS, labelSelector=f"{objects.ROLE}=witness")
        return [
            Witness(pod["metadata"]["name"], pod["status"]["podIP"])
            for pod in pods
            if reasons.is_running(pod) and not reasons.is_over(pod)
        ]

    async def check(self, pod: Pod) -> None:
        deadline = time.monotonic() + _GRACE_SECONDS
        for witness in await self.witnesses():
            while await pod.ask(f"reach({witness.address!r}, {PORT}, {_SILENCE_SECONDS})", bool):
                if time.monotonic() > deadline:
                    raise SandboxError(
                        "Plugbox runs no plugins here, since a new pod is not cut off from the network: it reached "
                        f"pod {witness.name}. The cluster needs a network plugin that enforces NetworkPolicy, and "
                        f"the namespace {self._cluster.namespace} needs the policies in deploy/sessions."
                    )
                await asyncio.sleep(0.25)
            if await self._listens(witness):
                return
        raise SandboxError(
            "Plugbox cannot tell whether a new pod is cut off from the network, since no witness listens in the "
            f"namespace {self._cluster.namespace}. Apply deploy/sessions, and see that plugbox-witness runs."
        )

    async def _listens(self, witness: Witness) -> bool:
        """Pods that start together share one question."""
        since = time.monotonic()
        async with self._asking:
            if self._confirmed[0] == witness and self._confirmed[1] >= since:
                return True
            asked = time.monotonic()
            with suppress(SandboxError):
                question = objects.command("confirm", witness.address, PORT)
                if await self._cluster.output(witness.name, "witness", question) == b"true\n":
                    self._confirmed = witness, asked
                    return True
        return False
