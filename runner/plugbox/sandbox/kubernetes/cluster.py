"""The way to the API server. Objects are plain JSON, and each method is named for the verb that a Role must allow."""

import asyncio
import os
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from typing import Any, TypeVar

import aiohttp
import msgspec
from kubernetes_asyncio import config
from kubernetes_asyncio.client import Configuration
from kubernetes_asyncio.client.rest import RESTClientObject

from plugbox.errors import ClusterRefused, SandboxError
from plugbox.settings import Kubernetes

T = TypeVar("T")
Object = dict[str, Any]
Socket = aiohttp.ClientWebSocketResponse

PODS, CLAIMS, LEASES, EVENTS = "pods", "persistentvolumeclaims", "leases", "events"
_ANSWER_SECONDS = 30
_WATCH_SECONDS = 300
#: Load balancers in front of an API server cut connections that are silent for a few minutes.
_PING_SECONDS = 60


@contextmanager
def tolerating(*statuses: int) -> Iterator[None]:
    try:
        yield
    except ClusterRefused as error:
        if error.http_status not in statuses:
            raise


class Cluster:
    """One namespace of a cluster."""

    def __init__(self, settings: Kubernetes) -> None:
        self.namespace, self._kubeconfig = settings.namespace, settings.kubeconfig
        self.host = ""
        self._configuration = Configuration()
        self._client: Any = None
        self._loading = asyncio.Lock()
        self._clock_offset = 0.0

    def now(self) -> float:
        """Unix seconds by the API server's clock, up to a second behind. The workers' own clocks need not agree."""
        return time.monotonic() + self._clock_offset

    async def get(self, kind: str, name: str) -> Object | None:
        with tolerating(404):
            return await self._call("GET", kind, name)
        return None

    async def list(self, kind: str, **query: str) -> Sequence[Object]:
        items: Sequence[Object] = (await self._call("GET", kind, params=query))["items"]
        return items

    async def create(self, kind: str, body: Object) -> Object:
        return await self._call("POST", kind, body=body)

    async def patch(self, kind: str, name: str, changes: Object) -> Object:
        """A JSON merge patch. With a `resourceVersion` in it, an object that has changed is refused with 409."""
        return await self._call("PATCH", kind, name, body=changes)

    async def delete(self, kind: str, name: str, **preconditions: str) -> bool:
        """False if there is no such object, or it fails a precondition. A pod stays until its node has ended it."""
        with tolerating(404, 409):
            await self._call("DELETE", kind, name, body={"preconditions": preconditions})
            return True
        return False

    async def watch(self, kind: str, **query: str) -> AsyncGenerator[tuple[str, Object]]:
        """`ADDED` for what there is, and then each change, for a few minutes."""
        query |= {"watch": "1", "timeoutSeconds": str(_WATCH_SECONDS)}
        timeout = aiohttp.ClientTimeout(_WATCH_SECONDS + _ANSWER_SECONDS, connect=_ANSWER_SECONDS)
        with self._reaching():
            async with await self._request("GET", self._path(kind), params=query, timeout=timeout) as response:
                async for line in response.content:
                    event = msgspec.json.decode(line)
                    if event["type"] == "ERROR":
                        return
                    yield event["type"], event["object"]

    async def execute(self, pod: str, container: str, command: Sequence[str]) -> Socket:
        """Start a command. The first byte of each message is its stream: stdin, stdout, stderr, or the outcome."""
        query = [(stream, "1") for stream in ("stdin", "stdout", "stderr")]
        query += [("container", container), *(("command", word) for word in command)]

        async def connect(session: aiohttp.ClientSession, **options: Any) -> Socket:
            url = f"{self.host}{self._path(PODS, pod)}/exec"
            try:
                socket: Socket = await session.ws_connect(
                    url, params=query, protocols=["v4.channel.k8s.io"], heartbeat=_PING_SECONDS, **options
                )
            except aiohttp.WSServerHandshakeError as error:
                raise ClusterRefused(error.status, f"it answered {error.status} to an exec in pod {pod}") from None
            return socket

        with self._reaching():
            async with asyncio.timeout(_ANSWER_SECONDS):
                return await self._signed(connect)

    async def output(self, pod: str, container: str, command: Sequence[str]) -> bytes:
        """What a short command of Plugbox's own writes to stdout."""
        with self._reaching():
            async with asyncio.timeout(_ANSWER_SECONDS), await self.execute(pod, container, command) as socket:
                binary = aiohttp.WSMsgType.BINARY
                return b"".join([it.data[1:] async for it in socket if it.type is binary and it.data[:1] == b"\1"])

    async def aclose(self) -> None:
        if self._client:
            await self._client.close()
        self._client = None

    def _path(self, kind: str, name: str = "") -> str:
        group = "apis/coordination.k8s.io" if kind == LEASES else "api"
        return f"/{group}/v1/namespaces/{self.namespace}/{kind}/{name}".rstrip("/")

    async def _call(self, method: str, kind: str, name: str = "", body: Object | None = None, **options: Any) -> Object:
        options["data"] = msgspec.json.encode(body) if body else None
        with self._reaching():
            async with asyncio.timeout(_ANSWER_SECONDS):
                async with await self._request(method, self._path(kind, name), **options) as response:
                    return msgspec.json.decode(await response.read(), type=Object)

    async def _request(self, method: str, path: str, **given: Any) -> aiohttp.ClientResponse:
        async def send(session: aiohttp.ClientSession, headers: dict[str, str], **options: Any) -> Any:
            headers["Content-Type"] = "application/merge-patch+json" if method == "PATCH" else "application/json"
            while True:
                response = await session.request(method, self.host + path, headers=headers, **options, **given)
                if date := response.headers.get("Date"):
                    self._clock_offset = parsedate_to_datetime(date).timestamp() - time.monotonic()
                if response.ok:
                    return response
                reason = await response.text(errors="replace")
                if response.status != 429:
                    with suppress(msgspec.DecodeError, KeyError):
                        reason = msgspec.json.decode(reason, type=Object)["message"]
                    raise ClusterRefused(response.status, reason[:1000])
                await asyncio.sleep(1)  # API Priority and Fairness has shed it, unserved.

        async with asyncio.timeout(_ANSWER_SECONDS):
            answer: aiohttp.ClientResponse = await self._signed(send)
        return answer

    async def _signed(self, send: Callable[..., Awaitable[T]]) -> T:
        async def attempt() -> T:
            headers = {it["key"]: it["value"] for it in (await self._configuration.auth_settings()).values()}
            client = self._client
            return await send(
                client.pool_manager, headers=headers, proxy=client.proxy, server_hostname=client.server_hostname
            )

        async with self._loading:
            if not self._client:
                await self._load()
        with tolerating(401):
            return await attempt()
        async with self._loading:
            await self._load()  # A token from a credential plugin lasts for minutes.
        return await attempt()

    async def _load(self) -> None:
        configuration = self._configuration
        try:
            if not self._kubeconfig and "KUBERNETES_SERVICE_HOST" in os.environ:
                config.load_incluster_config(configuration)
            else:
                file = self._kubeconfig or os.environ.get("KUBECONFIG")
                await config.load_kube_config(file, client_configuration=configuration, persist_config=False)
            # Each sandbox holds a connection, and the worker's own HTTPS_PROXY is for plugins' traffic.
            configuration.connection_pool_maxsize, configuration.trust_env = 0, False
            configuration.disable_strict_ssl_verification = True  # As `kubectl`: older clusters' CAs lack extensions.
            self._client = self._client or RESTClientObject(configuration)
        except Exception as error:  # The loader lets the errors of YAML, TLS and credential plugins through.
            raise SandboxError(
                f"No Kubernetes cluster is configured: {str(error).rstrip('.')}. "
                "Set KUBECONFIG, or the setting kubernetes.kubeconfig."
            ) from None
        self.host = str(configuration.host).rstrip("/")

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except (aiohttp.ClientError, OSError, msgspec.DecodeError) as error:
            cause = str(error) or f"no answer for {_ANSWER_SECONDS} s"
            raise SandboxError(f"The Kubernetes API server at {self.host} cannot be reached: {cause}.") from None
