"""Follows a recipe in a clean sandbox: installs, finds the entry point, and fills the caches of compiled code."""

import asyncio
import signal
import time
from collections.abc import Awaitable, Sequence

import msgspec
from msgspec import Struct

from plugbox.errors import InstallFailed
from plugbox.relay import revisions
from plugbox.sandbox import installs, layout
from plugbox.sandbox.channel import Channel
from plugbox.sandbox.identity import PluginIdentity
from plugbox.sandbox.packages import write_packages
from plugbox.sandbox.sandbox import Job
from plugbox.servers.installs import jobs
from plugbox.servers.installs.clean import CleanSandbox
from plugbox.servers.installs.installers import ROOT_IN_PINS, Steps, install_steps, installer_environment, resolve_steps
from plugbox.servers.installs.jobs import DOWNLOADS, PROJECT
from plugbox.servers.installs.request import InstallRequest
from plugbox.servers.installs.store import InstallRecord
from plugbox.tasks import task_group, within
from plugbox.text import printable
from plugbox_bridge import jsonrpc

_OUTPUT_BYTES, _PINS_BYTES = 2000, 8 << 20
#: A trial run is given up when it has all but rested for the first, or has taken the second.
_RESTING_SECONDS, _TRIAL_SECONDS = 3, 90
_HELLO = {"protocolVersion": revisions.HANDSHAKE_REVISIONS[-1], "capabilities": {}, "clientInfo": revisions.IDENTITY}
_TRIAL = (
    jsonrpc.Message("2.0", 1, "initialize", jsonrpc.raw(_HELLO)),
    jsonrpc.notification("notifications/initialized"),
    jsonrpc.Message("2.0", "trial-ends", "tools/list"),
)
#: Node writes its compile cache only at an orderly exit. Before 22.8 it has none, and the trial is pointless.
_PRELOAD = b"""if (!require("module").getCompileCacheDir) process.exit();
process.on("SIGTERM", () => process.exit());"""


class _NotShareable(Exception):
    """The server works only from its own launcher. The message says why."""


class _Outcome(Struct):
    """The answer of `jobs.finish`."""

    stray: str | None
    fingerprint: str
    commands: list[str]
    #: For Node: the first package's name, and its `bin`.
    package: str = ""
    own_commands: dict[str, str] = {}


class Build:
    """One install in the making."""

    def __init__(self, clean: CleanSandbox, request: InstallRequest) -> None:
        self._sandbox, self._gate, self._request, self._recipe = clean.sandbox, clean.gate, request, request.recipe
        self._go_offline = clean.go_offline
        self.install = request.install(clean.sandbox.storage)
        self._root = self.install.root
        self._identity = PluginIdentity.of(request.plugin)
        #: Whether the gate refused the installer anything. It may then have left out an optional part.
        self.was_refused = False

    async def run(self) -> InstallRecord:
        """Fill the install's root. Raises `InstallFailed`."""
        try:
            outcome, program = await self._install()
        except _NotShareable as reason:
            return InstallRecord(reason=printable(str(reason))[:300], checked=time.time())
        finally:
            self.was_refused = bool(self._gate.findings())
        if program:
            await self._go_offline()
            await self._try_out(program)
        await self._ask(jobs.tidy, self._root)
        return InstallRecord(id=self.install.id, program=program, fingerprint=outcome.fingerprint, checked=time.time())

    async def resolve(self) -> str:
        """Return the pins of what `run` would install now. Raises `InstallFailed`."""
        steps, file = resolve_steps(self._request, self._root)
        await self._begin()
        await self._follow(steps)
        pins = await self._sandbox.ask(jobs.read, file, identity=self._identity, max_bytes=_PINS_BYTES)
        return pins.decode(errors="replace").strip().replace(self._request.plugin_root, ROOT_IN_PINS)

    async def _begin(self) -> list[str]:
        """Return the folders in which anything that the installer leaves would be missing in a session."""
        request, is_copied = self._request, self._recipe.kind == "node-project"
        await installs.begin(self._sandbox, self.install)
        watched = [layout.plugin_home(request.plugin.name), layout.plugin_cache(request.plugin.name)]
        if self._recipe.project:
            await write_packages(self._sandbox, {request.plugin_root: request.plugin.package})
            watched.append(f"{self._root}/{PROJECT}" if is_copied else request.plugin_root)
        await self._ask(jobs.begin, self._root, watched, request.plugin_root if is_copied else None)
        return watched

    async def _install(self) -> tuple[_Outcome, tuple[str, ...]]:
        root, watched, path = self._root, await self._begin(), self._sandbox.environment["PATH"]
        tools = (await self._ask(jobs.find_commands, ["node", "bun", "uv"], path)).decode().split()
        if not (self._recipe.is_node or "uv" in tools):
            raise _NotShareable("the sandbox has no `uv`")
        output = await self._follow(steps := install_steps(self._request, root, tools))
        made = output.rstrip().rpartition("\n")[2] if steps.prints_environment else None
        if made is not None and not made.startswith(f"{root}/{DOWNLOADS}/"):
            raise _NotShareable("uv made no environment for it")
        found = await self._ask(jobs.finish, root, watched, made, steps.cwd if self._recipe.is_node else None)
        try:
            outcome = msgspec.json.decode(found, type=_Outcome)
        except msgspec.DecodeError as error:
            raise _NotShareable(f"its package.json is unusual ({error})") from None
        if outcome.stray:
            raise _NotShareable(f"its install also writes {outcome.stray}")
        return outcome, self._program(outcome, tools)

    def _program(self, outcome: _Outcome, tools: Sequence[str]) -> tuple[str, ...]:
        program, own = self._recipe.program, outcome.own_commands
        if self._recipe.kind in ("npx", "bunx") and not program:
            # npm's rule: the only one, or else the one named for the package.
            program = (next(iter(own)) if len(set(own.values())) == 1 else outcome.package.rpartition("/")[2],)
            if program[0] not in own:
                raise _NotShareable("its package names no one command")
        if program and program[0] not in outcome.commands:
            raise _NotShareable(f"its packages have no command `{program[0]}`")
        if self._recipe.kind == "bunx" and ("--bun" in self._recipe.options or "node" not in tools):
            return "bun", "--bun", f"{self._root}/node_modules/.bin/{program[0]}"
        return program

    async def _follow(self, steps: Steps) -> str:
        """Return the end of the last command's stdout."""
        if steps.files:
            await self._ask(jobs.write, steps.files)
        return [await self._run(command, steps.cwd) for command in steps.commands][-1]

    async def _run(self, argv: list[str], cwd: str) -> str:
        env = installer_environment(self._request, self._root)
        with await self._sandbox.spawn(argv, env=env, cwd=cwd, identity=self._identity) as process:
            process.stdio.write_eof()
            async with task_group() as group:
                stdout, stderr = group.create_task(_tail(process.stdio)), group.create_task(_tail(process.stderr))
                await process.wait()
                status = await process.finish()
        if status:
            refusals = "".join(f" {each.advice}" for each in self._gate.findings()[:3])
            said = self._gate.redact(printable(stderr.result() or stdout.result())).strip()
            ended = await self._sandbox.explain_exit(status)
            raise InstallFailed(
                f"`{' '.join(argv[:2])}` {ended}.{refusals} Its last output:\n{said}", refused=bool(refusals)
            )
        return stdout.result()

    async def _try_out(self, program: tuple[str, ...]) -> None:
        """Run the server through a handshake, so that it compiles its code. It may well fail, for lack of arguments.

        It gets none of the plugin's arguments or variables: they are not in the key, and could alter the install.
        """
        await self._sandbox.put({(preload := f"{layout.RUN}/trial.cjs"): _PRELOAD})
        env = self._request.environment(self._root, self._sandbox.environment["PATH"])
        env["NODE_OPTIONS"] = f"{self._sandbox.environment.get('NODE_OPTIONS', '')} --require {preload}"
        with await self._sandbox.spawn(program, env=env, identity=self._identity) as process:
            process.stdio.write(b"".join(jsonrpc.encode(message) + b"\n" for message in _TRIAL))
            # Node would leave at the end of its input, and the signal would then kill it while it writes its cache.
            if not self._recipe.is_node:
                process.stdio.write_eof()
            async with task_group() as group:

                async def answer_and_exit() -> None:
                    await self._while_working(_tail(process.stdio, until="trial-ends"))
                    group.create_task(_tail(process.stdio))
                    if self._recipe.is_node:
                        process.signal(signal.SIGTERM)
                        await self._while_working(process.wait())

                group.create_task(_tail(process.stderr))
                await within(_TRIAL_SECONDS, answer_and_exit())
                await process.finish()

    async def _while_working(self, work: Awaitable[object]) -> None:
        """A fixed wait would cut the run short on a busy machine, and each session would then compile the rest."""
        waited, last = asyncio.ensure_future(work), await self._sandbox.pulse()
        try:
            while not await within(_RESTING_SECONDS, asyncio.shield(waited)):
                before, last = last, await self._sandbox.pulse()
                if abs(last - before) / 1e9 < _RESTING_SECONDS / 100:
                    return
        finally:
            waited.cancel()
            await asyncio.wait([waited])

    async def _ask(self, job: Job, *arguments: object) -> bytes:
        return await self._sandbox.ask(job, *arguments, identity=self._identity)


async def _tail(channel: Channel, until: str | None = None) -> str:
    """The end of what a channel carries, once it has ended or has said `until`."""
    tail = b""
    async for data in channel:
        if until and until.encode() in tail + data:
            break
        tail = (tail + data)[-_OUTPUT_BYTES:]
    return tail.decode(errors="replace")
