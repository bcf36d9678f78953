"""Checking, finding, installing, serving, locking and importing plugins, with 5 and with 50 of them.

The peer is Claude Code's own command, on the same folders, in a namespace with no network.
A command's time includes its start.
"""

import asyncio
import json
import os
import subprocess
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from time import time

import msgspec

from benchmarks.growth import Trial, compare, kit, rows, timed
from benchmarks.harness import Result, put_clients_on_path
from benchmarks.relay import OPENING
from plugbox import Network, Settings, load
from plugbox.sessions.activity import Use
from tests.agents.conftest import server
from tests.support.packages import committed, write
from tests.support.sessions import Cli
from tests.support.worker import SESSIONS, RunningWorker, inline, ok

SIZES = (5, 50)
PEER, FLOOR = "Claude Code", "a command that does next to nothing"
#: For each installed plugin: the entries of its marketplace, and the sessions that have used it.
ENTRIES, USERS = 60, 4


def measure(rounds: int) -> list[Result]:
    put_clients_on_path("more-agents")
    with TemporaryDirectory() as folder:
        worker = RunningWorker(Settings(home=Path(folder, "worker"), network=Network(policy="none")))
        try:
            users = {size: User(Path(folder, str(size)), size, worker) for size in SIZES}
            return asyncio.run(_measure(min(rounds, 3), users))
        finally:
            worker.stop()


async def _measure(rounds: int, users: dict[int, "User"]) -> list[Result]:
    results = []
    for case, usual, ways, beside in (
        ("Check a plugin with {} skills, commands and agents", 15, User.check, PEER),
        ("Add a marketplace of {:,}", 5 * ENTRIES, User.add_marketplace, PEER),
        ("Search a marketplace of {:,}", 5 * ENTRIES, User.search, PEER),
        ("Install a plugin beside {}", 5, User.install, PEER),
        ("List {} plugins", 5, User.listing, PEER),
        ("Update {} plugins of a git marketplace", 5, User.update, FLOOR),
        ("One endpoint, a new session's list of {} skills", 15, User.endpoint, FLOOR),
        ("Lock {} plugins with a server each", 2, User.lock, FLOOR),
        ("One endpoint, tool list of {} servers", 2, User.locked, "not locked"),
        ("Import {} servers from Claude Code", 5, User.connect, FLOOR),
        ("Activity of {} sessions", 5 * USERS, User.activity, FLOOR),
    ):
        small, large = users.values()
        trials = {usual: ways(small) | (small.floor if beside == FLOOR else {}), 10 * usual: ways(large)}
        results += rows(case, await compare(rounds, trials), beside, 2 if beside == PEER else None)
    return results


class User:
    """Has `size` plugins installed, in Plugbox and in Claude Code. Each method gives the ways to do one thing."""

    def __init__(self, root: Path, size: int, worker: RunningWorker) -> None:
        self._root, self._size, self._http = root, size, worker.http
        self._names = [f"p{number}" for number in range(size)]
        self._folders = [kit(root / "shop" / name) for name in self._names]
        kit(root / "shop" / "extra")
        self._url = committed(root / "shop", self._catalogue("shop"))
        self._cli = self._new_cli("home")
        self._cli("marketplaces", "add", root / "shop")
        self._cli("plugins", "install", *(f"{name}@shop" for name in self._names))
        self._claude("marketplace", "add", root / "shop")
        for name in self._names:
            self._claude("install", f"{name}@shop")
        self.floor = {FLOOR: timed(lambda: self._cli("secrets", "list").stdout, "")}

    def _catalogue(self, name: str) -> dict[str, object]:
        names = ["extra", *(f"p{number}" for number in range(1, self._size * ENTRIES - 1)), "p0"]
        entries = [{"name": it, "source": f"./{it}", "description": "Reviews code. " * 15} for it in names]
        return {".claude-plugin/marketplace.json": {"name": name, "owner": {"name": "shop"}, "plugins": entries}}

    def _new_cli(self, home: str) -> Cli:
        (cli := Cli(self._root / home)).env |= {"PLUGBOX_NETWORK__POLICY": "none"}
        return cli

    def _claude(self, *words: object) -> str:
        offline = ["unshare", "--net", *(["--map-current-user"] if os.geteuid() else [])]
        env = {"PATH": os.environ["PATH"], "HOME": str(self._root), "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1"}
        command = [*offline, "claude", "plugin", *map(str, words)]
        return subprocess.check_output(command, env=env, cwd=self._root, stdin=subprocess.DEVNULL, text=True)

    def _both(
        self, ours: list[object], theirs: list[object], word: str, undo: tuple[list, ...] = ()
    ) -> dict[str, Trial]:
        """Both must print `word`. `undo` has a command for each."""
        own, peer = (partial(self._cli, *undo[0]), partial(self._claude, *undo[1])) if undo else (lambda: None,) * 2
        return {
            "command": timed(lambda: word in self._cli(*ours).stdout, undo=own),
            PEER: timed(lambda: word in self._claude(*theirs), undo=peer),
        }

    def check(self) -> dict[str, Trial]:
        folder, settings = kit(self._root / "large", self._size), Settings(home=self._root / "home")
        library = timed(lambda: len(load(folder, settings=settings).agents), self._size)
        return self._both(["check", folder], ["validate", folder], "large") | {"library": library}

    def add_marketplace(self) -> dict[str, Trial]:
        folder = write(self._root / "other", self._catalogue("other"))
        undo = ["marketplaces", "remove", "other"], ["marketplace", "remove", "other"]
        return self._both(["marketplaces", "add", folder], ["marketplace", "add", folder], "other", undo)

    def search(self) -> dict[str, Trial]:
        """Claude Code's command has no search, and prints the whole catalogue. So this search finds all of it."""
        return self._both(["plugins", "search", "reviews", "--json"], ["list", "--available", "--json"], '"extra')

    def install(self) -> dict[str, Trial]:
        undo = ["plugins", "uninstall", "extra"], ["uninstall", "extra@shop"]
        return self._both(["plugins", "install", "extra@shop"], ["install", "extra@shop"], "nstalled", undo)

    def listing(self) -> dict[str, Trial]:
        return self._both(["plugins", "list"], ["list"], self._names[-1])

    def update(self) -> dict[str, Trial]:
        (cli := self._new_cli("git"))("marketplaces", "add", self._url)
        cli("plugins", "install", *(f"{name}@shop" for name in self._names))
        return {"command": timed(lambda: cli("plugins", "update").stdout.count("up to date"), self._size)}

    def _tools(self, *flags: object) -> list[dict]:
        lines = "".join(f"{json.dumps(message)}\n" for message in OPENING)
        return json.loads(self._cli("mcp", *flags, input=lines).stdout.splitlines()[-1])["result"]["tools"]

    def endpoint(self) -> dict[str, Trial]:
        """Over HTTP the worker has the packages from the first round, and is given them as files again."""
        body, url = json.dumps({"plugins": list(map(inline, self._folders))}), f"{SESSIONS}/new"

        def by_http() -> list[dict]:
            ok(self._http.put(url, content=body))
            return ok(self._http.post(f"{url}/mcp", json=OPENING[-1]))["result"]["tools"]

        def trial(tools: Callable[[], list[dict]], undo: Callable[[], object]) -> Trial:
            return timed(lambda: len(tools()[0]["inputSchema"]["properties"]["name"]["enum"]), 3 * self._size, undo)

        return {
            "command": trial(partial(self._tools, "--session=new"), partial(self._cli, "sessions", "rm", "new")),
            "HTTP": trial(by_http, partial(self._http.delete, url)),
        }

    def _with_servers(self) -> list[str]:
        """The flags for two plugins in five, each with a server."""
        names = self._names[: self._size * 2 // 5]
        return [f"--plugin={kit(self._root / 'servers' / name, 1, server(name, 'ping'))}" for name in names]

    def lock(self) -> dict[str, Trial]:
        words = ["lock", "--lockfile", file := self._root / "new.lock", *self._with_servers()]
        return {"command": timed(lambda: "Wrote" in self._cli(*words).stdout, undo=file.unlink)}

    def locked(self) -> dict[str, Trial]:
        """The session has listed its servers before. The skills bring two more tools."""
        plugins, lockfile = self._with_servers(), f"--lockfile={self._root}/plugbox.lock"
        self._cli("lock", lockfile, *plugins)
        ways = {"`--locked`": [*plugins, "--locked", lockfile, "--session=locked"], "not locked": plugins}
        for flags in ways.values():
            self._cli("tools", *flags)
        return {way: timed(lambda it=it: len(self._tools(*it)), len(plugins) + 2) for way, it in ways.items()}

    def connect(self) -> dict[str, Trial]:
        """Each server has a key to store. The file also has 70 kB of projects' history for each."""
        entry = {"command": "npx", "args": ["-y", "package"], "env": {"API_KEY": os.urandom(16).hex()}}
        history = {"history": [{"display": "Some words. " * 8, "pastedContents": {}}] * 400}
        config = {"projects": dict.fromkeys(self._names, history), "mcpServers": dict.fromkeys(self._names, entry)}
        user = write(self._root / "editor", {".claude.json": config})

        def imported() -> list[str]:
            cli = self._new_cli(os.urandom(6).hex())
            cli("connect", "claude-code", "--import", "--yes", env={"CLAUDE_CONFIG_DIR": str(user)})
            return list(msgspec.json.decode((user / ".claude.json").read_bytes())["mcpServers"])

        return {"command": timed(imported, ["plugbox"], partial(write, user, {".claude.json": config}))}

    def activity(self) -> dict[str, Trial]:
        """Each session has called 20 tools of each of five plugins."""
        uses = [Use(f"p{n % 5}", "tool", f"server/tool{n}", "ok", 1, time()) for n in range(100)]
        record, count = msgspec.json.encode({"format": 1, "uses": uses}), self._size * USERS
        write(self._root / "used", {f"sessions/{number}/activity.json": record for number in range(count)})
        cli = self._new_cli("used")
        return {"command": timed(lambda: cli.json("activity")["activity"][0]["count"], count)}
