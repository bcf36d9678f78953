"""A registry on loopback, with one small server for Node and one for Python."""

import os
import sys
from pathlib import Path

import pytest
import tomli_w
from msgspec.structs import replace

from plugbox import Network
from plugbox.servers.installs import installs
from tests.gate.servers import Web
from tests.installs.registry import Registry
from tests.support.needs import tool


@pytest.fixture
def registry(monkeypatch):
    monkeypatch.setenv("PATH", os.pathsep.join([str(tool("node/bin")), str(Path(sys.executable).parent), os.defpath]))
    monkeypatch.setattr(installs, "BACKGROUND_SECONDS", 0)
    with Web() as web:
        yield Registry(web)


@pytest.fixture
def settings(settings, registry):
    return replace(settings, network=Network(policy="allowlist", **registry.indexes))


@pytest.fixture
def cli(cli, registry, home):
    cli.env["PATH"] = os.environ["PATH"]
    (home / "settings.toml").write_text(tomli_w.dumps({"network": {"policy": "allowlist", **registry.indexes}}))
    return cli
