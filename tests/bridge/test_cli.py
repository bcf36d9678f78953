import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from subprocess import PIPE

import pytest

from tests.bridge.host import COMMAND, HELLO, text
from tests.support.messages import tool_call

OPENING = [{"id": 0, "method": "initialize", "params": HELLO}, {"method": "notifications/initialized"}]


def lines(*messages):
    return b"".join(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n" for message in messages)


def run(*arguments, env=None, **options):
    options = {"stdout": PIPE, "stderr": PIPE, "timeout": 60} | options
    return subprocess.run([COMMAND, *arguments], env=os.environ | (env or {}), **options)


@contextmanager
def running(server, transport="http"):
    with subprocess.Popen([COMMAND, "--transport", transport, server.url(transport)], stdin=PIPE, stdout=PIPE) as child:
        try:
            child.stdin.write(lines(*OPENING, tool_call("wait", 1)))
            child.stdin.flush()
            server.wait_until(lambda: server.received("tools/call"))
            yield child
        finally:
            child.kill()


def test_piped_requests_are_answered_with_url_and_headers_from_the_environment(server, transport):
    env = {"PLUGBOX_BRIDGE_URL": server.url(transport), "PLUGBOX_BRIDGE_HEADERS": '{"X-Key": "k"}'}
    done = run("--transport", transport, env=env, input=lines(*OPENING, tool_call("blob", 1, size=5_000_000)))
    assert (done.returncode, done.stderr) == (0, b"")
    assert text(json.loads(done.stdout.splitlines()[1])) == "x" * 5_000_000
    assert {request.headers["X-Key"] for request in server.requests} == {"k"}


def test_files_serve_as_stdin_and_stdout_with_a_bom_crlf_and_no_last_newline(server, tmp_path):
    saved = b"\xef\xbb\xbf" + lines(*OPENING, tool_call("echo", 1, text="hi")).replace(b"\n", b"\r\n\r\n").rstrip()
    (tmp_path / "in").write_bytes(saved)
    with (tmp_path / "in").open() as source, (tmp_path / "out").open("w") as sink:
        assert run(server.url(), stdin=source, stdout=sink).returncode == 0
    assert text(json.loads((tmp_path / "out").read_bytes().splitlines()[1])) == "hi"


def test_a_client_may_write_much_before_it_reads(server, transport):
    with running(server, transport) as child:
        child.stdin.write(lines(*(tool_call("echo", n, text="x" * 2_000_000) for n in range(2, 8))))
        child.stdin.flush()
        assert {json.loads(child.stdout.readline())["id"] for _ in range(7)} == {0, *range(2, 8)}


def test_it_ends_when_stdin_closes_and_fails_the_call_in_flight(server, transport):
    with running(server, transport) as child:
        output, _ = child.communicate(timeout=30)
    assert child.returncode == 0
    assert "closed" in json.loads(output.splitlines()[-1])["error"]["message"]


def test_it_ends_when_stdin_closes_behind_messages_that_have_no_room(server):
    with running(server) as child:
        server.intercept = lambda request, exchange: request.verb == "POST" and exchange.wait_for_hangup()
        child.stdin.write(lines({"method": "stuck"}, {"method": "queued", "params": ["x" * 2_000_000]}))
        child.stdin.close()
        assert child.wait(20) == 0


def test_output_that_nobody_reads_does_not_keep_it_alive_and_is_a_failure(server):
    with running(server) as child:
        child.stdin.write(lines(tool_call("blob", 2, size=5_000_000)))
        child.stdin.flush()
        child.stdout.read(10_000)
        child.stdin.close()
        assert child.wait(30) == 1


@pytest.mark.parametrize("end", [lambda child: child.send_signal(signal.SIGTERM), lambda child: child.stdout.close()])
def test_a_signal_or_a_vanished_reader_ends_it_and_the_session(server, end):
    with running(server) as child:
        end(child)
        assert child.wait(30) == 0
    server.wait_until(lambda: not server.sessions)


@pytest.mark.parametrize(
    ("arguments", "headers", "cause"),
    [
        ([], "", "PLUGBOX_BRIDGE_URL"),
        (["localhost/mcp?s3cret"], "", "http://"),
        (["http://localhost/"], "Authorization: s3cret", "JSON object"),
        (["http://localhost/"], '{"A": "s3cret\\n"}', "control characters"),
        (["http://localhost/", "--header", "A: s3cret"], "", "PLUGBOX_BRIDGE_HEADERS"),
        (["http://localhost/", "--ca-bundle", "missing.pem"], "", "not a file"),
    ],
)
def test_wrong_usage_is_explained_without_quoting_a_secret(arguments, headers, cause):
    done = run(*arguments, env={"PLUGBOX_BRIDGE_HEADERS": headers}, input=b"")
    assert (done.returncode, done.stdout) == (2, b"")
    assert cause.encode() in done.stderr and b"s3cret" not in done.stderr


@pytest.mark.parametrize(("module", "heavy"), [("lines", "pycurl"), ("remote", "pycurl"), ("stdio", "asyncio")])
def test_a_module_loads_only_what_it_needs(module, heavy):
    subprocess.run(
        [sys.executable, "-c", f"import sys, plugbox_bridge.{module}; sys.exit({heavy!r} in sys.modules)"], check=True
    )
