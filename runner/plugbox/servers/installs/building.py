"""Follows a recipe in a clean sandbox: installs, finds the entry point, and fills the caches of compiled code."""

import asyncio
import signal
import time
from collections.abc import Sequence
from typing import ClassVar

import msgspec
from msgspec import Struct

from plugbox.errors import PlugboxError
from plugbox.plugins.configuration.composition import Composition
from plugbox.relay import revisions, wire
from plugbox.sandbox import installs, layout
from plugbox.sandbox.channel import Channel
from plugbox.sandbox.identity import PluginIdentity
from plugbox.sandbox.packages import write_packages
from plugbox.sandbox.sandbox import Job
from plugbox.servers.installs import jobs
from plugbox.servers.installs.clean import NO_NETWORK, CleanSandbox
from plugbox.servers.installs.jobs import DOWNLOADS, PROJECT, VENV
from plugbox.servers.installs.request import InstallRequest
from plugbox.servers.installs.store import InstallRecord
from plugbox.tasks import within
from plugbox.text import printable

_OUTPUT_BYTES = 2000
_TRIAL_SECONDS, _EXIT_SECONDS = 10, 2
_HELLO = {"protocolVersion": revisions.HANDSHAKE_REVISIONS[-1], "capabilities": {}, "clientInfo": revisions.IDENTITY}
_TRIAL = (
    wire.Message("2.0", 1, "initialize", wire.raw(_HELLO)),
    wire.notification("notifications/initialized"),
    wire.Message("2.0", "trial-ends", "tools/list"),
)
#: Node writes its compile cache only at an orderly exit. Before 22.8 it has none, and the trial is pointless.
_PRELOAD = b"""if (!require("module").getCompileCacheDir) process.exit();
process.on("SIGTERM", () => process.exit());"""


class InstallFailed(PlugboxError):
    """An install did not succeed. `refused` in `detail` says that the network policy stood in its way."""

    code: ClassVar[str] = "plugbox_install_failed"
    status: ClassVar[int] = 502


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
            await self._gate.configure(Composition(network=NO_NETWORK))
            await self._try_out(program)
        await self._ask(jobs.tidy, self._root)
        return InstallRecord(id=self.install.id, program=program, fingerprint=outcome.fingerprint, checked=time.time())

    async def _install(self) -> tuple[_Outcome, tuple[str, ...]]:
        request, recipe, root = self._request, self._recipe, self._root
        is_node_project, is_node = recipe.kind == "node-project", recipe.kind in ("npx", "bunx")
        await installs.begin(self._sandbox, self.install)
        # What an install leaves in any of these would be missing in a session.
        watched = [layout.plugin_home(request.plugin.name), layout.plugin_cache(request.plugin.name)]
        if recipe.project:
            await write_packages(self._sandbox, {request.plugin_root: request.plugin.package})
            watched.append(f"{root}/{PROJECT}" if is_node_project else request.plugin_root)
        await self._ask(jobs.begin, root, watched, request.plugin_root if is_node_project else None)

        path = self._sandbox.environment["PATH"]
        tools = (await self._ask(jobs.find_commands, ["node", "bun", "uv"], path)).decode().split()
        if not (is_node or is_node_project or "uv" in tools):
            raise _NotShareable("the sandbox has no `uv`")
        modules = request.project_in(root) if is_node_project else root if is_node else None
        output = await self._run(self._installer(tools), modules or root)
        made = output.rstrip().rpartition("\n")[2] if recipe.kind == "uvx" else None
        if made is not None and not made.startswith(f"{root}/{DOWNLOADS}/"):
            raise _NotShareable("uv made no environment for it")

        try:
            outcome = msgspec.json.decode(await self._ask(jobs.finish, root, watched, made, modules), type=_Outcome)
        except msgspec.DecodeError as error:
            raise _NotShareable(f"its package.json is unusual ({error})") from None
        if outcome.stray:
            raise _NotShareable(f"its install also writes {outcome.stray}")
        return outcome, self._program(outcome, tools)

    def _installer(self, tools: Sequence[str]) -> list[str]:
        recipe = self._recipe
        packages, options = recipe.packages, [each for each in recipe.options if each != "--bun"]
        match recipe.kind:
            case "bunx" if "bun" in tools:
                return ["bun", "add", *options, *packages]
            case "npx" | "bunx":
                return ["npm", "install", "--prefix", self._root, "--no-audit", "--no-fund", *options, *packages]
            case "node-project":
                return options
            case "uv-project":
                return ["uv", "sync", f"--project={recipe.project}", "--compile-bytecode", *options]
            case "uv-script":
                return ["uv", "sync", f"--script={recipe.project}", "--active", "--compile-bytecode", *options]
        # A trial run compiles only what the server imports, which is quicker. It needs a program.
        options += [] if recipe.program else ["--compile-bytecode"]
        return [
            "uv",
            "tool",
            "run",
            f"--from={packages[0]}",
            *options,
            "python",
            "-I",
            "-c",
            "import sys;print(sys.prefix)",
        ]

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

    async def _run(self, argv: list[str], cwd: str) -> str:
        """Run the installer, and return the end of its stdout."""
        downloads, venv = f"{self._root}/{DOWNLOADS}", f"{self._root}/{VENV}"
        # Caches lie on the install's own mount, so that hard links reach it. A Python that uv fetches stays.
        env = self._recipe.env | {
            **dict.fromkeys(("npm_config_cache", "npm_config_devdir"), f"{downloads}/npm"),
            "npm_config_fetch_retry_mintimeout": "300",  # By default npm takes 70 s to give up.
            "BUN_INSTALL_CACHE_DIR": f"{downloads}/bun",
            "BUN_RUNTIME_TRANSPILER_CACHE_PATH": "0",
            "UV_CACHE_DIR": f"{downloads}/uv",
            "UV_TOOL_DIR": f"{downloads}/tools",
            "UV_PYTHON_INSTALL_DIR": f"{self._root}/python",
            "UV_PROJECT_ENVIRONMENT": venv,
            **({"VIRTUAL_ENV": venv} if self._recipe.kind == "uv-script" else {}),
        }
        with await self._sandbox.spawn(argv, env=env, cwd=cwd, identity=self._identity) as process:
            process.stdio.write_eof()
            async with asyncio.TaskGroup() as group:
                stdout, stderr = group.create_task(_tail(process.stdio)), group.create_task(_tail(process.stderr))
                await process.wait()
                status = await process.finish()
        if status:
            refusals = "".join(f" {each.reason} {each.fix or ''}".rstrip() for each in self._gate.findings()[:3])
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
            process.stdio.write(b"".join(wire.encode(message) + b"\n" for message in _TRIAL))
            process.stdio.write_eof()
            async with asyncio.TaskGroup() as group:
                group.create_task(_tail(process.stderr))
                await within(_TRIAL_SECONDS, _tail(process.stdio, until="trial-ends"))
                group.create_task(_tail(process.stdio))
                if self._recipe.kind != "uvx":
                    process.signal(signal.SIGTERM)
                    await within(_EXIT_SECONDS, process.wait())
                await process.finish()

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
