"""Makes sure of the image that a sandbox starts from."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from plugbox.errors import EngineRefused, SandboxError
from plugbox.log import log
from plugbox.sandbox.docker import recipes
from plugbox.sandbox.docker.container import User
from plugbox.sandbox.docker.engine import Engine
from plugbox.sandbox.docker.recipes import ImageRecipe
from plugbox.settings import Docker

if TYPE_CHECKING:
    from docker import APIClient

Details = dict[str, Any]
_MACHINES = {"amd64": "x86_64", "arm64": "aarch64"}
#: What an image sets for a user other than the sandbox's.
_PERSONAL = ("HOME", "USER", "LOGNAME")


class Image(Struct, frozen=True):
    """An image that is ready for sandboxes."""

    id: str
    #: As `uname -m` spells it.
    machine: str
    environment: dict[str, str]


class Images:
    """Pulls or builds the configured image, and adapts it to each user."""

    def __init__(self, engine: Engine, settings: Docker) -> None:
        self._engine = engine
        self._source = settings.image or (recipes.agents() if settings.agents else recipes.sandbox())
        self._runtimes = settings.image or recipes.sandbox()
        self.name = _name(self._source)
        self._making = asyncio.Lock()

    async def prepare(self, user: User, links: Mapping[str, str] | None = None) -> Image:
        base = await self._ensure(self._source)
        try:
            details = await self._ensure(recipes.fitted(base["Id"], user, links))
        except _Failed as error:
            raise SandboxError(
                f"The image {self.name} cannot hold a sandbox, which needs `python3`, 3.9 or later: {error.cause}."
            ) from None
        pairs = (entry.partition("=") for entry in details["Config"]["Env"])
        environment = {name: value for name, _, value in pairs if name not in _PERSONAL}
        architecture: str = details["Architecture"]
        return Image(details["Id"], _MACHINES.get(architecture, architecture), environment)

    async def runtimes(self) -> str:
        """The id of the image that brings Python and Node. Plugbox's image with the agents only adds to that one."""
        return str((await self._ensure(self._runtimes))["Id"])

    async def inspect(self, name: str) -> Details | None:
        try:
            return await self._details(name)
        except EngineRefused as error:
            if error.http_status == 404:
                return None
            raise

    async def _ensure(self, source: str | ImageRecipe) -> Details:
        name = _name(source)
        if details := await self.inspect(name):
            return details
        if isinstance(source, ImageRecipe) and source.base:
            await self._ensure(source.base)
        async with self._making:
            if not await self.inspect(name):
                await (self._pull(source) if isinstance(source, str) else self._build(source))
        return await self._details(name)

    async def _details(self, name: str) -> Details:
        return dict(await self._engine.call(lambda client: client.inspect_image(name)))

    async def _pull(self, name: str) -> None:
        await self._follow("pull", name, lambda client: client.pull(name, stream=True, decode=True), quiet=False)

    async def _build(self, recipe: ImageRecipe) -> None:
        fitting = recipe.owner is not None

        def build(client: "APIClient") -> Iterable[Any]:
            return client.build(
                fileobj=recipe.context(),
                custom_context=True,
                tag=recipe.tag,
                buildargs={"BASE": recipe.base.tag} if recipe.base else {},
                network_mode="none" if fitting else None,
                forcerm=True,
                decode=True,
            )

        await self._follow("build", recipe.tag, build, quiet=fitting)

    async def _follow(
        self, verb: str, name: str, begin: Callable[["APIClient"], Iterable[Any]], *, quiet: bool
    ) -> None:
        """Log the progress of work that may take minutes. Its thread holds up neither other calls nor an exit."""
        client = await self._engine.client()
        tell = log.bind(image=name).debug if quiet else log.bind(image=name).warning
        done: Future[None] = Future()
        done.set_running_or_notify_cancel()
        abandoned = threading.Event()

        def follow() -> None:
            output: deque[str] = deque(maxlen=3)
            for message in begin(client):
                if abandoned.is_set():
                    return
                if "error" in message:
                    raise _Failed(verb, name, "; ".join([*output, message["error"]]))
                if step := _step(message):
                    output.clear()
                    tell(f"image_{verb}", step=step)
                elif (text := message.get("stream", "").strip()) and not text.startswith(("--->", "Removing inter")):
                    output.append(text[-300:])

        def run() -> None:
            try:
                done.set_result(self._engine.blocking(follow))
            except EngineRefused as error:
                done.set_exception(_Failed(verb, name, error.reason))
            except Exception as error:
                done.set_exception(error)

        tell(f"image_{verb}", step="The image is missing. This happens once, and may take minutes.")
        threading.Thread(target=run, name="plugbox-image", daemon=True).start()
        try:
            await asyncio.wrap_future(done)
        finally:
            abandoned.set()


class _Failed(SandboxError):
    """A pull or a build failed."""

    def __init__(self, verb: str, name: str, cause: str) -> None:
        # The engine quotes a step that failed in full.
        head, quoted, rest = cause.partition("The command '")
        if quoted:
            cause = f"{head}a step {rest.rpartition(chr(39))[2].strip()}"
        self.cause = " ".join(cause.replace("\x1b[91m", "").replace("\x1b[0m", "").split()).rstrip(".")
        super().__init__(f"The Docker engine could not {verb} the image {name}: {self.cause}.")


def _name(source: str | ImageRecipe) -> str:
    return source if isinstance(source, str) else source.tag


def _step(message: dict[str, Any]) -> str | None:
    """What is worth a line: a build's steps, and each layer's start and end."""
    if message.get("stream", "").startswith("Step "):
        return " ".join(message["stream"].split())[:100]
    if message.get("status") in ("Pulling fs layer", "Pull complete"):
        return f"{message['id']}: {message['status']}"
    return None
