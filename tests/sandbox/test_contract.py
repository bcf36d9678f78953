"""What every back end promises."""

import hashlib
import json
import os
import random
import signal
import socket

import pytest

from plugbox.errors import JobFailed, PluginInvalid, Refused, SandboxError, SpawnFailed
from plugbox.plugins.packages.package import File, Package
from plugbox.sandbox import layout
from plugbox.sandbox.guest import trees
from plugbox.sandbox.guest.wire import MAX_ACCEPTED, WINDOW
from plugbox.sandbox.packages import write_packages
from tests.support.sandboxes import eventually, every_backend, python, read_all, run

pytestmark = every_backend

COMMAND_LINES = "import glob; print([open(f, 'rb').read() for f in glob.glob('/proc/[0-9]*/cmdline')])"


class Given(Package):
    def __init__(self, contents, links=None, fails_after=None):
        self.contents, self.fails_after = contents, fails_after
        self.files = [
            File(path, len(data), data.lstrip(b"\xef\xbb\xbf")[:2] == b"#!") for path, data in contents.items()
        ]
        self.files += [File(path, len(contents[target]), link=target) for path, target in (links or {}).items()]

    def read(self, file):
        yield self.contents[file.path]
        if file.path == self.fails_after:
            raise PluginInvalid("It changed while it was read.")


async def test_a_program_gets_its_arguments_and_environment_as_given(sandbox):
    arguments = ["", "two words", "$HOME", "é;`x`"]
    code = "import json, os, sys; print(json.dumps([sys.argv[1:], os.environ['A'], os.getcwd()]))"
    seen = json.loads(await python(sandbox, code, *arguments, env={"A": "ü $B"}))
    assert seen == [arguments, "ü $B", "/workspace"]
    assert await run(sandbox, "sh", "-c", "echo out; echo err >&2; exit 7") == (7, "out\n", "err\n")
    killed = await run(sandbox, "sh", "-c", "kill -SEGV $$")
    assert await sandbox.explain_exit(killed.status) == "was killed by SIGSEGV"
    launched = await run(sandbox, "sh", "-c", "sh -c 'kill -SEGV $$'; exit")
    assert (await sandbox.explain_exit(launched.status)).endswith("when its program is killed by SIGSEGV")


async def test_a_program_that_cannot_start_names_the_cause(sandbox):
    await run(sandbox, "sh", "-c", "echo '#!/no/such' > x; chmod +x x; ln -s /tmp out")
    for argv, options, cause in [
        (["no-such-program"], {}, "no such program"),
        (["./x"], {}, "interpreter /no/such"),
        (["true"], {"cwd": "/missing"}, "/missing"),
        (["true"], {"cwd": "/workspace/out/x", "within": "/workspace"}, "leads outside"),
        (["true", "a\0b"], {}, "null"),
    ]:
        with pytest.raises(SpawnFailed, match=cause):
            await sandbox.spawn(argv, **options)
    assert (await run(sandbox, "pwd", cwd="/workspace/a/b", within="/workspace")).stdout == "/workspace/a/b\n"


async def test_large_streams_pass_whole_while_an_unread_one_waits(sandbox):
    data = random.Random(1).randbytes(20_000_000)
    with await sandbox.spawn(["yes"]) as flood, await sandbox.spawn(["cat"]) as cat:
        cat.stdio.write(data)
        cat.stdio.write_eof()
        assert hashlib.sha256(await read_all(cat.stdio)).digest() == hashlib.sha256(data).digest()
        assert 0 < len(await flood.stdio.read()) <= WINDOW


async def test_writing_to_a_program_that_has_ended_is_reported(sandbox):
    with await sandbox.spawn(["true"]) as process:
        await process.wait()
        process.stdio.write(bytes(2 * WINDOW))
        with pytest.raises(BrokenPipeError):
            await process.stdio.drain()


async def test_kill_ends_a_whole_tree_and_no_other(sandbox):
    daemon = "(env -i setsid sleep 7771 &); echo started; sleep 7772"
    with await sandbox.spawn(["sleep", "7773"]), await sandbox.spawn(["sh", "-c", daemon]) as tree:
        await tree.stdio.read()
        tree.kill()
        assert await tree.wait() == -signal.SIGKILL
        assert await read_all(tree.stdio) == b""
        left = await python(sandbox, COMMAND_LINES)
        assert "7773" in left and "7771" not in left and "7772" not in left


async def test_programs_have_no_privilege(sandbox):
    status = dict(line.split(":\t", 1) for line in (await run(sandbox, "cat", "/proc/self/status")).stdout.splitlines())
    assert {status[name] for name in ("CapPrm", "CapEff", "CapBnd", "CapAmb")} == {"0" * 16}
    assert (status["NoNewPrivs"], status["Seccomp"]) == ("1", "2")
    assert status["Uid"].split()[0] != "0"
    for path in ("/usr/x", "/etc/x", "/x"):
        assert (await run(sandbox, "touch", path)).status == 1
    assert (await run(sandbox, "unshare", "--user", "true")).status == 1


async def test_nothing_of_the_host_or_of_another_sandbox_is_seen(start_sandbox, tmp_path, monkeypatch):
    monkeypatch.setenv("PLANTED", "planted-value")
    (tmp_path / "planted").write_text("x")
    sandbox, other = await start_sandbox(), await start_sandbox()
    await run(other, "touch", f"{layout.DATA}/theirs", "/workspace/theirs", "/tmp/theirs")
    assert (await run(sandbox, "cat", str(tmp_path / "planted"))).status == 1
    assert "planted-value" not in (await run(sandbox, "sh", "-c", "env; cat /proc/*/environ")).stdout
    assert (await run(sandbox, "find", "/workspace", "/tmp", layout.STATE, "-name", "theirs")).stdout == ""
    assert await python(sandbox, "import os; print(len([p for p in os.listdir('/proc') if p.isdigit()]))") == "2"


async def test_the_loopback_is_the_sandboxes_own(sandbox):
    with socket.create_server(("127.0.0.1", 0)) as server:
        code = "import socket, sys; print(socket.socket().connect_ex(('127.0.0.1', int(sys.argv[1]))))"
        assert await python(sandbox, code, str(server.getsockname()[1])) == "111"
    assert f"nameserver {layout.RESOLVER}" in (await run(sandbox, "cat", "/etc/resolv.conf")).stdout


async def test_programs_cannot_harm_the_guest(sandbox):
    await run(sandbox, "sh", "-c", "for s in KILL STOP TERM INT HUP SEGV; do kill -$s 1; done")
    assert (await run(sandbox, "sh", "-c", "head -c1 /proc/1/environ || ls -L /proc/1/fd/1")).status != 0
    assert (await run(sandbox, "ls", "/proc/self/fd")).stdout.split() == ["0", "1", "2", "3"]


async def test_storage_outlasts_a_sandbox_and_tmp_does_not(start_sandbox):
    first = await start_sandbox()
    assert (await run(first, "sh", "-c", f"touch /workspace/a ~/b {layout.DATA}/c /tmp/d")).status == 0
    await first.aclose()
    second = await start_sandbox(first.storage)
    listed = await run(second, "ls", "/workspace/a", f"{layout.HOME}/b", f"{layout.DATA}/c", "/tmp/d")
    assert sorted(path[-1] for path in listed.stdout.split()) == ["a", "b", "c"]


async def test_stopping_ends_all_that_waits(sandbox):
    process = await sandbox.spawn(["sleep", "1000"])
    await sandbox.aclose()
    assert (await process.wait(), await process.stdio.read()) == (-signal.SIGKILL, b"")
    with pytest.raises(SandboxError, match="was stopped"):
        await sandbox.spawn(["true"])


@pytest.mark.parametrize("address", [f"{layout.RUN}/a/b.sock", ("127.0.0.9", 443)])
async def test_connections_reach_the_worker_and_half_close(sandbox, address):
    async def shout(channel):
        channel.write((await read_all(channel)).upper())

    listener = await sandbox.listen(address, shout)
    code = f"""
import socket
for _ in range({MAX_ACCEPTED + 10}):
    with socket.socket({"socket.AF_UNIX" if isinstance(address, str) else ""}) as s:
        s.connect({address!r}); s.sendall(b"hi"); s.shutdown(1)
        assert s.makefile().read() == "HI"
"""
    await python(sandbox, code)
    listener.close()
    assert "ConnectionRefused" in (await run(sandbox, sandbox.python, "-c", code)).stderr


async def test_connections_past_the_limit_wait_their_turn(sandbox):
    async def echo(channel):
        channel.write(await channel.read())

    listener = await sandbox.listen(("127.0.0.1", 0), echo)
    with pytest.raises(Refused, match="in use"):
        await sandbox.listen(("127.0.0.1", listener.port), echo)
    code = f"""
import socket
held = [socket.create_connection(("127.0.0.1", {listener.port})) for _ in range({MAX_ACCEPTED + 50})]
for s in held: s.sendall(b"x")
print(sum(s.recv(1) == b"x" for s in held))
"""
    assert await python(sandbox, code) == str(MAX_ACCEPTED + 50)


async def test_datagrams_are_answered(sandbox):
    async def reverse(datagram):
        return datagram[::-1]

    await sandbox.listen_datagrams((layout.RESOLVER, 53), reverse)
    code = f"import socket; s = socket.socket(type=2); s.sendto(b'abc', ('{layout.RESOLVER}', 53)); print(s.recv(9))"
    assert await python(sandbox, code) == "b'cba'"


async def test_a_program_can_have_a_terminal(sandbox):
    with await sandbox.spawn(["sh", "-c", "read line; stty size </dev/tty"], terminal=True) as process:
        process.resize(31, 97)
        process.stdio.write(b"\n")
        assert b"31 97" in await read_all(process.stdio)


async def test_a_package_is_written_whole_and_once(sandbox):
    big = random.Random(2).randbytes(3_000_000)
    script = b"\xef\xbb\xbf#!/usr/bin/env python3\r\nprint('ran')\r\n"
    package = Given({"a/é b": big, "empty": b"", "lib/run": script}, links={"bin/run": "lib/run"})
    root = f"{layout.PLUGINS}/p/1"
    assert await write_packages(sandbox, {root: package}, [f"{layout.DATA}/p"]) == [root]
    assert (await run(sandbox, "sha256sum", f"{root}/a/é b")).stdout.startswith(hashlib.sha256(big).hexdigest())
    assert (await run(sandbox, f"{root}/bin/run")).stdout == "ran\n"
    assert (await run(sandbox, "readlink", f"{root}/bin/run")).stdout == "../lib/run\n"
    assert await write_packages(sandbox, {root: package, f"{root}b": Given({"x": b""})}) == [f"{root}b"]


async def test_a_package_that_fails_at_its_last_byte_is_not_there(sandbox):
    package = Given({"first": bytes(3_000_000), "last": bytes(3_000_000)}, fails_after="last")
    with pytest.raises(PluginInvalid):
        await write_packages(sandbox, {"/workspace/p": package})
    assert (await run(sandbox, "test", "-e", "/workspace/p")).status == 1


async def test_jobs_cope_with_deep_and_locked_trees(sandbox):
    code = """
import os
os.mkdir("t"); os.chdir("t"); os.symlink("/usr", "link")
for _ in range(1500): os.mkdir("dddd"); os.chdir("dddd")
open("f", "wb").write(b"x" * 10_000_000); os.chmod(".", 0)
"""
    await python(sandbox, code)
    assert 10_000_000 < int(await sandbox.ask(trees.usage, ["/workspace"])) < 20_000_000
    await run(sandbox, "chmod", "111", "t")
    await sandbox.ask(trees.usage, ["/workspace"])
    assert (await run(sandbox, "stat", "-c%a", "t")).stdout == "111\n"
    await sandbox.ask(trees.delete, ["/workspace/t"])
    assert (await run(sandbox, "ls")).stdout == ""
    with pytest.raises(JobFailed, match="No such file") as failure:
        await sandbox.ask(trees.usage, ["/missing"])
    assert os.strerror(failure.value.errno) == "No such file or directory"


async def test_all_programs_can_be_frozen_and_thawed(sandbox):
    async def state():
        return (await run(sandbox, "cut", "-d ", "-f3", f"/proc/{pid}/stat")).stdout.strip()

    with await sandbox.spawn(["sh", "-c", "echo $$; exec sleep 1000"]) as process:
        pid = int(await process.stdio.read())
        for number, expected in ((signal.SIGSTOP, "T"), (signal.SIGCONT, "S")):
            sandbox.signal_all(number)

            async def reached(expected=expected):
                return await state() == expected

            assert await eventually(reached)
