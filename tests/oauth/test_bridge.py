"""The logins of `plugbox-bridge`."""

import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from tests.bridge.host import COMMAND, HELLO, text
from tests.bridge.test_interop import node
from tests.oauth.mock import approve


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("PLUGBOX_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("BROWSER", "false")
    for name in "DISPLAY", "WAYLAND_DISPLAY":
        monkeypatch.delenv(name, raising=False)
    return tmp_path / "home"


class Process:
    def __init__(self, child):
        self.child = child

    def send(self, method, params=None, **rest):
        print(json.dumps({"jsonrpc": "2.0", "method": method, "params": params or {}} | rest), file=self.child.stdin)
        self.child.stdin.flush()

    def answer(self):
        return json.loads(self.child.stdout.readline())

    def greet(self):
        self.send("initialize", HELLO, id=0)
        if "result" in (answer := self.answer()):
            self.send("notifications/initialized")
        return answer

    def call(self, tool):
        self.send("tools/call", {"name": tool}, id=1)
        return self.answer()


@contextmanager
def bridge(*arguments, **options):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([COMMAND, *arguments], **pipes, **options) as child:
        yield Process(child)
    assert child.returncode == 0


def command(*arguments):
    return subprocess.run([COMMAND, *arguments], capture_output=True, text=True, stdin=subprocess.DEVNULL)


def test_the_first_request_opens_the_browser_and_waits_and_later_starts_load_no_sdk(provider, browser, transport):
    arguments = "--transport", transport, provider.mcp.url(transport)
    with bridge(*arguments) as first:
        assert "result" in first.greet() and text(first.call("echo")) == "done"
    with bridge(*arguments, stderr=subprocess.PIPE, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}) as second:
        assert "result" in second.greet() and text(second.call("echo")) == "done"
        second.child.stdin.close()
        imported = {line.rpartition("|")[2].strip() for line in second.child.stderr}
    assert "pycurl" in imported and not imported & {"mcp", "asyncio"}
    assert len(provider.asked) == 1


def test_with_no_browser_a_request_fails_at_once_and_works_after_a_pasted_login(provider, home):
    url = provider.mcp.url()
    with bridge(url) as waiting:
        error = waiting.greet()["error"]
        assert "plugbox-bridge --login" in error["message"] and error["data"]["status"] == 401
        with bridge("--login", "--no-browser", url, stderr=subprocess.PIPE) as login:
            shown = ""
            while not (line := login.child.stderr.readline()).startswith("http"):
                assert line, shown
                shown += line
            assert all(it in shown for it in (f"127.0.0.1:{provider.mcp.port}", provider.issuer, "read"))
            assert "Logged in" in login.child.communicate(f" {approve(line.strip())}\r\n")[0]
        assert "result" in waiting.greet() and text(waiting.call("whoami")) == "1"
        assert {path.stat().st_mode & 0o77 for path in [home, *home.rglob("*")]} == {0}
        assert "Logged out" in command("--logout", url).stdout and provider.access == {}
        assert "needs a login" in waiting.call("whoami")["error"]["message"]
    assert "no login" in command("--logout", url).stdout


def test_bridges_that_start_together_open_one_tab(provider, browser):
    with ExitStack() as stack:
        bridges = [stack.enter_context(bridge(provider.mcp.url())) for _ in range(3)]
        for each in bridges:
            each.send("initialize", HELLO, id=0)
        assert all("result" in each.answer() for each in bridges)
    assert len(provider.asked) == 1


@pytest.mark.timeout(300)
def test_twenty_processes_that_race_over_a_rotating_token_cause_one_refresh(provider, browser):
    assert command("--login", provider.mcp.url()).returncode == 0
    with ExitStack() as stack:
        bridges = [stack.enter_context(bridge("--no-browser", provider.mcp.url())) for _ in range(20)]
        assert all("result" in each.greet() for each in bridges)
        provider.mcp.wait_until(lambda: len(provider.mcp.streams) == 20)
        provider.access.clear()
        provider.refresh_delay = 2
        for each in bridges:
            each.send("tools/call", {"name": "whoami"}, id=1)
        assert [text(each.answer()) for each in bridges] == ["1"] * 20
    assert len(provider.refreshes) == 1 and len(provider.mcp.received("initialize")) == 20


def test_a_bridge_that_is_ended_during_a_refresh_keeps_the_rotated_token(provider, browser):
    assert command("--login", provider.mcp.url()).returncode == 0
    provider.access.clear()
    provider.refresh_delay, before = 1.5, len(provider.auth.requests)
    with bridge(provider.mcp.url()) as ended:
        ended.send("initialize", HELLO, id=0)
        provider.auth.wait_until(lambda: len(provider.auth.requests) > before)
        ended.child.terminate()
    began = time.monotonic()
    with bridge("--no-browser", provider.mcp.url()) as later:
        assert "result" in later.greet()
    assert len(provider.refreshes) == 1 and time.monotonic() - began < 60


def test_a_configured_key_turns_logins_off(provider, browser):
    keyed = os.environ | {"PLUGBOX_BRIDGE_HEADERS": '{"Authorization": "Bearer wrong"}'}
    with bridge(provider.mcp.url(), env=keyed) as process:
        assert process.greet()["error"]["data"]["status"] == 401
    assert provider.auth.requests == []


AUTH_SUITE = [
    *(f"metadata-{it}" for it in ("default", "var1", "var2", "var3")),
    *(f"scope-{it}" for it in ("from-www-authenticate", "from-scopes-supported", "omitted-when-undefined")),
    *(f"token-endpoint-auth-{it}" for it in ("basic", "post", "none")),
    *("scope-step-up", "scope-retry-limit", "basic-cimd", "pre-registration"),
]
BACKCOMPAT_SUITE = ["2025-03-26-oauth-metadata-backcompat", "2025-03-26-oauth-endpoint-fallback"]
OTHERS = ["resource-mismatch", "client-credentials-basic", "client-credentials-jwt"]


@pytest.mark.parametrize("scenario", [*AUTH_SUITE, *BACKCOMPAT_SUITE, *OTHERS])
def test_a_conformance_scenario_passes(scenario, browser, tmp_path):
    host = f"{sys.executable} {Path(__file__).with_name('conformance_host.py')}"
    arguments = "client", "--command", host, "--scenario", f"auth/{scenario}", "--timeout", "120000"
    done = subprocess.run([*node("conformance"), *arguments], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0 and "OVERALL: PASSED" in done.stdout + done.stderr, done.stdout + done.stderr
