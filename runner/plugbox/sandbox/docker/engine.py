"""The way to the engine: the SDK on a few threads for calls, and asyncio sockets for the streams that last."""

import asyncio
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, TypeVar
from urllib.parse import urlencode, urlsplit

from plugbox.errors import EngineRefused, EngineUnreachable, SandboxError
from plugbox.sandbox.guest.wire import WINDOW

if TYPE_CHECKING:
    from docker import APIClient

T = TypeVar("T")
StreamPair = tuple[asyncio.StreamReader, asyncio.StreamWriter]

ANSWER_SECONDS = 60
#: Calls in flight. More would only queue inside the engine.
CALLS = 8
#: Docker 20.10.
_OLDEST_API = (1, 41)


class Engine:
    """The engine that the `docker` command would use: that of `DOCKER_HOST`, or of the current context."""

    def __init__(self) -> None:
        self.host = "unix:///var/run/docker.sock"
        self._target: dict[str, Any] = {}
        self._client: APIClient | None = None
        self._threads: ThreadPoolExecutor | None = None
        self._connecting = asyncio.Lock()

    @property
    def socket(self) -> str | None:
        """The path of the engine's socket, if it has one here. Known once `client` has returned."""
        return self._target.get("path")

    async def client(self) -> "APIClient":
        """The SDK's client. Its methods block, so use `call`."""
        async with self._connecting:
            if not self._client:
                options = await self._run(self._locate)
                version = await self.ping()
                if tuple(map(int, version.split("."))) < _OLDEST_API:
                    raise SandboxError(f"The Docker engine at {self.host} is too old; Plugbox needs 20.10 or later.")
                from docker import APIClient

                options |= {"version": version, "timeout": ANSWER_SECONDS, "max_pool_size": CALLS}
                self._client = await self._run(lambda: APIClient(**options))
                self._client.trust_env = False  # The streams take no proxy, so the calls take none.
                if context := self._target.get("ssl"):
                    adapter: Any = self._client.get_adapter("https://")
                    adapter.init_poolmanager(1, CALLS, ssl_context=context)
            return self._client

    async def call(self, work: Callable[[Any], T]) -> T:
        """`work` gets the client. That is `Any`, since the SDK's stubs leave much of it untyped."""
        client = await self.client()
        return await self._run(lambda: work(client))

    def blocking(self, work: Callable[[], T]) -> T:
        """Do work with the SDK on this thread, and turn its errors into Plugbox's."""
        from docker.errors import APIError, DockerException

        try:
            return work()
        except APIError as error:
            raise EngineRefused(error.status_code or 500, str(error.explanation)) from None
        except DockerException as error:
            raise SandboxError(f"Docker's client settings cannot be used: {error}.") from None
        except OSError as error:
            raise self._unreachable(error) from None

    async def ping(self) -> str:
        """The engine's API version."""
        (_, writer), headers = await self._request("GET /_ping HTTP/1.0")
        writer.transport.abort()
        if not (version := headers.get("api-version", "")).replace(".", "", 1).isdecimal():
            raise EngineUnreachable(f"What answers at {self.host} is no Docker engine; check DOCKER_HOST.")
        return version

    async def attach(self, container: str) -> StreamPair:
        """A container's stdin, and its stdout and stderr in frames."""
        path = await self._path(f"containers/{container}/attach", {"stream": 1, "stdin": 1, "stdout": 1, "stderr": 1})
        return (await self._request(f"POST {path} HTTP/1.1\r\nConnection: Upgrade\r\nUpgrade: tcp"))[0]

    async def follow(self, route: str, query: Mapping[str, object]) -> StreamPair:
        """The body of an answer that does not end. With HTTP/1.0 it comes without chunks."""
        return (await self._request(f"GET {await self._path(route, query)} HTTP/1.0"))[0]

    def close(self) -> None:
        if self._threads:
            self._threads.shutdown(wait=False)
        if self._client:
            self._client.close()
        self._threads = self._client = None

    async def _run(self, work: Callable[[], T]) -> T:
        self._threads = self._threads or ThreadPoolExecutor(CALLS, "plugbox-docker")
        return await asyncio.get_running_loop().run_in_executor(self._threads, self.blocking, work)

    async def _path(self, route: str, query: Mapping[str, object]) -> str:
        return f"/v{(await self.client()).api_version}/{route}?{urlencode(query)}"

    async def _request(self, head: str) -> tuple[StreamPair, dict[str, str]]:
        connect = asyncio.open_unix_connection if self.socket else asyncio.open_connection
        try:
            async with asyncio.timeout(ANSWER_SECONDS):
                reader, writer = await connect(**self._target, limit=WINDOW)
                try:
                    writer.write(f"{head}\r\nHost: docker\r\nContent-Length: 0\r\n\r\n".encode())
                    first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode("latin-1").splitlines()
                    if (status := first.partition(" ")[2])[:3] not in ("101", "200"):
                        raise EngineRefused(500, f"it answered {status} to {head.split()[1].partition('?')[0]}")
                except BaseException:
                    writer.transport.abort()
                    raise
        except (OSError, EOFError, asyncio.LimitOverrunError) as error:
            raise self._unreachable(error) from None
        fields = (line.partition(":") for line in lines)
        return (reader, writer), {name.lower(): value.strip() for name, _, value in fields}

    def _locate(self) -> dict[str, Any]:
        """Find the engine as the SDK does, and return the client's options."""
        from docker import ContextAPI
        from docker.utils import kwargs_from_env, parse_host

        options: dict[str, Any] = dict(kwargs_from_env())
        if "base_url" not in options:
            options = {**ContextAPI.kwargs_from_context(), **options}
        self.host = str(options.get("base_url", self.host)).removeprefix("http+")
        url = urlsplit(parse_host(self.host, tls=bool(options.get("tls"))))
        if url.scheme == "http+unix":
            self._target = {"path": url.netloc + url.path}
        elif url.scheme in ("http", "https"):
            self._target = {"host": url.hostname, "port": url.port, "ssl": _tls_context(options.get("tls"))}
        else:
            raise EngineUnreachable(
                f"Plugbox reaches a Docker engine by unix:// or tcp://, not at {self.host}. Forward its socket, as "
                "with `ssh -L`, and name that in DOCKER_HOST."
            )
        return options

    def _unreachable(self, error: BaseException) -> EngineUnreachable:
        # The SDK wraps the system's error several times.
        while not getattr(error, "errno", None) and not isinstance(error, TimeoutError) and error.__context__:
            error = error.__context__
        if isinstance(error, PermissionError):
            return EngineUnreachable(
                f"The Docker engine at {self.host} denies access. Join the group that owns its socket "
                "(`sudo usermod -aG docker $USER`, then log in again)."
            )
        if isinstance(error, FileNotFoundError | ConnectionRefusedError):
            return EngineUnreachable(f"No Docker engine runs at {self.host}. Start it, or set DOCKER_HOST.")
        if isinstance(error, TimeoutError):
            return EngineUnreachable(f"The Docker engine at {self.host} did not answer for {ANSWER_SECONDS} s.")
        return EngineUnreachable(f"The connection to the Docker engine at {self.host} failed: {error}.")


def _tls_context(tls: Any) -> Any:
    """The SDK's TLS settings, as asyncio takes them."""
    if not tls:
        return None
    import ssl

    context = ssl.create_default_context(cafile=tls.ca_cert if tls.verify else None)
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # The `docker` command accepts a CA with no key usage.
    if not tls.verify:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    if tls.cert:
        context.load_cert_chain(*tls.cert)
    return context
