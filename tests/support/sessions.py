"""Fixtures for sessions, through the library and through the `plugbox` command."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from plugbox import Runner
from tests.support.needs import ROOT
from tests.support.packages import manifest, mcp, write

NOTES = ROOT / "examples" / "notes"
PLUGBOX = str(Path(sys.executable).parent / "plugbox")


def text_of(result):
    return "".join(part["text"] for part in result["content"])


@pytest.fixture
async def runner(settings):
    async with Runner(settings) as runner:
        yield runner
        for record in await runner.sessions():
            await runner.remove(record.id)


@pytest.fixture
def make_plugin(tmp_path):
    """Writes a package, and returns its folder. `servers` is `mcp.json`'s; an entry's type defaults to stdio."""

    def make(name, servers=None, files=None, folder=None):
        documents = {"plugin.json": manifest(name=name)}
        if servers:
            documents["mcp.json"] = mcp(**{server: {"type": "stdio"} | entry for server, entry in servers.items()})
        return write(tmp_path / (folder or name), documents | (files or {}))

    return make


class Cli:
    """Runs the installed `plugbox` command on one state folder."""

    def __init__(self, home):
        self.env = {name: value for name, value in os.environ.items() if not name.startswith("PLUGBOX_")}
        self.env["PLUGBOX_HOME"] = str(home)

    def __call__(self, *arguments, status=0, input="", env=None, **options):
        done = subprocess.run(
            [PLUGBOX, *map(str, arguments)],
            env=self.env | (env or {}),
            input=input,
            capture_output=True,
            text=True,
            timeout=150,
            **options,
        )
        assert done.returncode == status, done.stdout + done.stderr
        assert "Traceback" not in done.stderr or arguments[0] == "exec", done.stderr
        return done

    def json(self, command, *arguments, **options):
        return json.loads(self(command, "--json", *arguments, **options).stdout)

    def start(self, *arguments, env=None, **options):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True} | options
        return subprocess.Popen([PLUGBOX, *map(str, arguments)], env=self.env | (env or {}), **pipes)


@pytest.fixture
def cli(home):
    return Cli(home)
