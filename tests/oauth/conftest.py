import sys

import pytest

from tests.bridge.conftest import plain_environment, transport
from tests.oauth.mock import running_provider

__all__ = ["plain_environment", "transport"]


@pytest.fixture
def provider():
    with running_provider() as provider:
        yield provider


@pytest.fixture
def browser(tmp_path, monkeypatch):
    """A browser that follows every redirect, and like real ones talks on stdout."""
    program = tmp_path / "browser"
    program.write_text(
        f"#!{sys.executable}\nimport sys, urllib.request\n"
        "print('Opening in existing browser session.')\nurllib.request.urlopen(sys.argv[1])\n"
    )
    program.chmod(0o755)
    monkeypatch.setenv("BROWSER", str(program))
    return program
