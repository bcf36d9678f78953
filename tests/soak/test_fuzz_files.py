"""Damaged files and flags of the user's own: editors' configs, the lock file, grants, and a workspace's git config."""

import argparse
import datetime
import io
import json
import os
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec
import pytest
import tomli_w
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from ruamel.yaml import YAML

from plugbox import Configuration, compose
from plugbox.cli import network
from plugbox.editors import jsonc
from plugbox.editors.clients import CLIENTS
from plugbox.editors.connection import Connection
from plugbox.errors import PlugboxError
from plugbox.gate.credentials.grants import match_grants
from plugbox.lockfile.differences import lock_differences
from plugbox.lockfile.model import Lock, read_lock
from plugbox.plugins.config_file import read_configuration
from plugbox.sandbox import git
from plugbox.settings import Grants, Settings
from tests.soak.damage import ODD, PIECES, damaged, damaged_json, damaged_text, taken_or_refused
from tests.soak.test_fuzz_packages import CLAUDE, tree_of, use

seeded = settings(max_examples=60)
ARGS = ["-y", "memo", "--api-key=0123456789abcdef0", "redis://localhost:6379", "${MODE:-fast}"]
REMOTE = {"url": "https://mcp.test/sse?key=a", "headers": {"Authorization": "Bearer ${KEY}"}, "oauth": {"scopes": []}}
NEAR = {"command": "npx", "args": ["mcp-remote", "https://mcp.test/", "--header", "A: b"]}
DATES = (datetime.date(2001, 1, 1), float("inf"), float("nan"))
PINS = json.dumps({"packages": {"": {"dependencies": {"a": "1"}}, "node_modules/a": {"version": "1.0.0"}}}, indent=1)
LOCK = {
    "format": 1,
    "network": {"policy": "allowlist", "allowHosts": ["a.test"]},
    "plugins": {
        "p": {
            "source": "./p",
            "files": "0",
            "hooks": ["Stop command: true"],
            "servers": {
                "node": {"target": "npx a", "dependencies": PINS.split("\n"), "tools": {"run": {"description": "A"}}},
                "python": {"target": "uvx b", "dependencies": ["b==1 ; os_name == 'nt' \\", "  --hash=sha256:0"]},
            },
        }
    },
}
GRANTS = {
    "env": [{"source": "/demo", "server": "local", "variable": "KEY", "read_from": "A", "hosts": ["*.api.test:443"]}],
    "headers": [{"origin": "https://mcp.test:8443", "name": "X-Key", "variable": "A", "expected": True}],
}
GIT_CONFIG = """[core]
\trepositoryformatversion = 0
\tbare = false
\tfsmonitor = evil
[remote "origin"]
\turl = https://git.test/a
\tuploadpack = evil
[user]
\tname = Ada
[include] path = evil
"""


@contextmanager
def scratch():
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


def editors_file(client):
    local = {client.command: "npx", "args": ARGS, client.env: {"TOKEN": "a", "MAX": 5}, "timeout": 5}
    own = {client.command: "plugbox", "args": ["mcp"], client.env: {"PATH": "/bin"}}
    return {"theme": "dark", client.key: {"local": local, "remote": REMOTE, "near": NEAR, "plugbox": own}}


def as_yaml(value):
    YAML().dump(value, text := io.StringIO())
    return text.getvalue()


def as_toml(value):
    with suppress(TypeError, AttributeError):  # TOML has no null, and is a table.
        return tomli_w.dumps(value)
    return assume(False)


def damaged_file(client):
    sound = editors_file(client)
    if client.syntax == "json":
        return damaged_json(sound)
    write, odd = (as_toml, DATES) if client.syntax == "toml" else (as_yaml, (*DATES, b"\xff", {1: 2, "a": 3}, {1}))
    return damaged(sound, ODD + odd).map(write) | damaged_text(f"# Mine\n{write(sound)}")


@pytest.mark.parametrize("name", ["gemini", "codex", "goose"])
@settings(max_examples=25)
@given(st.data())
def test_a_damaged_editors_file_is_left_alone_or_connected_and_comes_back_whole(name, data):
    before = data.draw(damaged_file(CLIENTS[name])).encode()
    with scratch() as folder:
        environ = dict.fromkeys(("GEMINI_CLI_HOME", "CODEX_HOME", "XDG_CONFIG_HOME"), str(folder)) | {"KEY": "k"}
        connection = Connection(name, Settings(home=folder / "home"), environ)
        connection.path.parent.mkdir(exist_ok=True)
        connection.path.write_bytes(before)
        try:
            connection.apply(connection.plan(import_servers=True))
        except PlugboxError as error:
            assert str(connection.path) in error.message
        else:
            connection.undo(connection.plan_undo())
        assert connection.path.read_bytes() == before


@seeded
@given(damaged_json(editors_file(CLIENTS["cursor"]) | {"network": {"policy": "none"}}))
def test_a_damaged_editors_file_is_a_configuration_or_refused(text):
    with scratch() as folder, taken_or_refused():
        (folder / "mcp.json").write_text(text)
        compose(read_configuration(folder / "mcp.json", Settings(home=folder / "home")))


@seeded
@given(damaged_json(LOCK))
def test_a_damaged_lock_file_is_refused_or_can_be_compared(text):
    sound = msgspec.convert(LOCK, Lock)
    with scratch() as folder, taken_or_refused():
        (folder / "plugbox.lock").write_text(text)
        lock = read_lock(folder / "plugbox.lock")
        assert bool(lock_differences(lock, sound)) == bool(lock_differences(sound, lock))
        assert not lock_differences(lock, lock)


@seeded
@given(damaged(GRANTS), damaged_text("local:KEY@api.test,[::1]:80"), damaged_text("a-secret-value"))
def test_a_damaged_grant_is_refused_or_matched_and_no_message_shows_its_value(table, flag, value):
    plugin = msgspec.structs.replace(use(tree_of(CLAUDE))[0], source="/demo")
    with suppress(argparse.ArgumentTypeError):
        assert flag.startswith(network._env_grant(flag)[0])
    with scratch() as home, suppress(msgspec.ValidationError), taken_or_refused():
        grants, composition = msgspec.convert(table, Grants), compose(Configuration(plugins=[plugin]))
        granted = match_grants(grants, Settings(home=home), {"A": value}, composition)
        assert not any(value in warning.reason for warning in granted.warnings if len(value) > 12)
        assert all(it.isprintable() for headers in granted.headers.values() for it in headers.values())


@seeded
@given(damaged_text(GIT_CONFIG, PIECES + ("\r", "\\\n", "[core]", "\x0b", "\x0c", "pager = evil\n") * 8))
def test_git_reads_only_harmless_settings_from_a_config_that_was_disarmed(text):
    with scratch() as root:
        for name in "objects", "refs":
            (root / ".git" / name).mkdir(parents=True)
        (root / ".git/HEAD").write_text("ref: refs/heads/main\n")
        (root / ".git/config").write_text(text)
        git.identity(root)
        git.trusted_paths(root, git.find(root, root / "home"))
        git.disarm(root, git.Protected(set(), []), root / "home")
        listing = ["git", "config", "--file", root / ".git/config", "--name-only", "--list", "-z"]
        names = subprocess.run(listing, cwd=os.sep, capture_output=True).stdout.split(b"\0")[:-1]
    assert {name.rpartition(b".")[2] for name in names} <= {b"repositoryformatversion", b"bare", b"url", b"name"}


def test_a_string_that_never_ends_is_refused_and_does_not_hang():
    with pytest.raises(ValueError, match="Unterminated string"):
        jsonc.loads('"\\' * 500_000)


def test_a_git_config_of_blank_lines_does_not_hang(tmp_path):
    (tmp_path / "repository").mkdir()
    (tmp_path / ".git").write_text("gitdir: repository")
    (tmp_path / "repository/config").write_text("\n" * 1_000_000 + "[core]\n\tworktree = ..\n")
    assert git.linked_repository(tmp_path) == tmp_path / "repository"
