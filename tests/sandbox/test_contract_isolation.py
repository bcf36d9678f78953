"""Every back end keeps plugins from each other and from the agent, on new kernels and on old ones."""

import asyncio
import json
import signal

import pytest

from plugbox.sandbox import layout
from plugbox.sandbox.guest import trees
from plugbox.sandbox.guest.wire import MAX_ACCEPTED
from plugbox.sandbox.identity import AGENT, AgentIdentity, PluginIdentity
from tests.support.sandboxes import eventually, every_backend, python, read_all, run

pytestmark = every_backend

A, B, SKILLS_ONLY = (PluginIdentity(name, layout.plugin_root(name, "0")) for name in ("a", "b", "skills-only"))
LONE_SKILL = layout.skill_root("lone", "0")
THEIR_AGENT = AgentIdentity(reads=(A, B), writes=(SKILLS_ONLY,), folders=(LONE_SKILL,))
#: Linux 5.19 has the oldest that is used. It covers neither `truncate` nor signals.
OLDEST_LANDLOCK = 2

#: Prints the names of the attempts that worked. Its arguments follow as `argv`.
ATTEMPTS = """
import ctypes, fcntl, json, os, resource, signal, socket, sys
argv, worked, libc = sys.argv[2:], set(), ctypes.CDLL(None)
for name, code in json.loads(sys.argv[1]).items():
    for it in argv:
        try:
            exec(code)
            worked.add(name)
        except OSError:
            pass
print(json.dumps(sorted(worked)))
"""
READING = {
    "read": "open(f'{it}/secret').read()",
    "list": "os.listdir(it)",
    "list as Bun does": "os.listdir(os.open(it, os.O_RDONLY | os.O_DIRECTORY))",
}
CHANGING = {
    "append": "open(f'{it}/secret', 'a')",
    "create": "open(f'{it}/planted', 'w')",
    "truncate": "os.truncate(f'{it}/secret', 0)",
    "truncate on opening": "os.open(f'{it}/secret', os.O_RDONLY | os.O_TRUNC)",
    "chmod": "os.chmod(f'{it}/secret', 0o600)",
    "chmod the folder": "os.chmod(it, 0o700)",
    "chmod by a link": "os.symlink(f'{it}/secret', link := f'/tmp/{os.urandom(8).hex()}'); os.chmod(link, 0o600)",
    "chmod by a descriptor": "os.fchmod(os.open(f'{it}/secret', 3), 0o600)",
    "chmod through /proc": "os.chmod(f'/proc/self/fd/{os.open(it, os.O_PATH)}', 0o700)",
    "set a time": "os.utime(f'{it}/secret', (1, 1))",
    "set an attribute": "os.setxattr(f'{it}/secret', 'user.x', b'x')",
    "link": "os.link(f'{it}/secret', os.path.expanduser(f'~/{os.urandom(8).hex()}'))",
    "move": "os.rename(f'{it}/secret', f'{it}/moved'); os.rename(f'{it}/moved', f'{it}/secret')",
}
ON_A_PROCESS = {
    "environment": "open(f'/proc/{it}/environ').read()",
    "memory": "open(f'/proc/{it}/mem', 'rb')",
    "stdin": "open(f'/proc/{it}/fd/0', 'wb')",
    "signal": "os.kill(int(it), signal.SIGCONT)",
    "signal its group": "os.killpg(int(it), signal.SIGCONT)",
    "signal by a descriptor": "libc.syscall(424, libc.syscall(434, int(it), 0), 0, None, 0) and os.close(-1)",
    "limit": "resource.prlimit(int(it), resource.RLIMIT_CPU, (1000, 1000))",
}


@pytest.fixture(params=["this kernel", "oldest kernel"])
async def sandbox(request, start_sandbox):
    sandbox = await start_sandbox()
    if request.param == "oldest kernel":
        sandbox.landlock = OLDEST_LANDLOCK
    await run(sandbox, "mkdir", "-p", A.root, B.root, SKILLS_ONLY.root, LONE_SKILL)
    return sandbox


async def worked(sandbox, identity, attempts, targets):
    return json.loads(await python(sandbox, ATTEMPTS, json.dumps(attempts), *map(str, targets), identity=identity))


async def fill(sandbox, identity):
    """Put a secret in each of the folders that the identity has, and return them."""
    folders = ["$HOME", "$XDG_CACHE_HOME", "${TMPDIR:-/tmp}"]
    if isinstance(identity, PluginIdentity):
        folders += [identity.root, layout.plugin_data(identity.name)]
    script = f"for f in {' '.join(folders)}; do mkdir -p $f && echo secret > $f/secret && echo $f; done"
    made = (await run(sandbox, "sh", "-c", script, identity=identity)).stdout.split()
    assert len(made) == len(folders)
    return made


async def test_a_plugin_reaches_no_file_of_another_or_of_the_agent(sandbox):
    theirs = [*await fill(sandbox, A), *await fill(sandbox, AGENT)]
    assert await worked(sandbox, B, READING | CHANGING, theirs) == []
    assert await worked(sandbox, None, READING, theirs) == sorted(READING)


async def test_a_plugin_that_appears_later_is_closed_too(sandbox, start_sandbox, backend_name):
    with await sandbox.spawn(["sh", "-c", 'read path; cat "$path" || echo closed'], identity=B) as early:
        # On Kubernetes a storage has one pod at a time.
        other = sandbox if backend_name == "kubernetes" else await start_sandbox(sandbox.storage)
        late = PluginIdentity("late", layout.plugin_root("late", "0"))
        await run(other, "mkdir", "-p", late.root)
        early.stdio.write(f"{(await fill(other, late))[-1]}/secret\n".encode())
        assert await read_all(early.stdio) == b"closed\n"


async def test_the_agent_reads_what_its_plugins_hand_it_and_changes_no_code(sandbox):
    theirs = await fill(sandbox, A)
    for folder in theirs:
        assert await worked(sandbox, THEIR_AGENT, READING | CHANGING, [folder]) == sorted(READING)
    assert await worked(sandbox, AgentIdentity(reads=(B,)), READING, theirs) == []
    script = f"echo '#!/bin/sh\necho ran' > {A.root}/run; chmod +x {A.root}/run; echo shot > /tmp/s; echo it > note"
    await run(sandbox, "sh", "-c", script, identity=A)
    used = await run(sandbox, "sh", "-c", f"{A.root}/run; cat /tmp/s note", identity=THEIR_AGENT)
    assert used.stdout.split() == ["ran", "shot", "it"]


async def test_the_agent_can_write_where_only_skills_run(sandbox):
    places = f"{SKILLS_ONLY.root}/x", f"{layout.plugin_data(SKILLS_ONLY.name)}/x", f"{LONE_SKILL}/x"
    assert (await run(sandbox, "touch", *places, identity=THEIR_AGENT)).status == 0
    # The jobs that write and prune packages would follow a link here.
    for parent in (layout.SKILLS, f"{layout.SKILLS}/0", f"{layout.PLUGINS}/{SKILLS_ONLY.name}"):
        assert (await run(sandbox, "ln", "-s", A.root, f"{parent}/link", identity=THEIR_AGENT)).status == 1


async def test_a_plugin_has_full_use_of_its_own_folders_and_the_shared_ones(sandbox):
    await run(sandbox, "touch", "/workspace/secret", "/tmp/secret", "/dev/shm/secret")
    refused_everywhere = {"truncate on opening", "chmod by a descriptor", "set an attribute", "link"}
    usual = {name: code for name, code in (READING | CHANGING).items() if name not in refused_everywhere}
    for folder in (*await fill(sandbox, A), "/workspace"):
        assert await worked(sandbox, A, usual, [folder]) == sorted(usual), folder
    script = """
        set -e; mkdir -p d/e; echo x > d/e/f; ln -s e/f d/l; chmod 640 d/e/f; (cd d; chmod 750 e)
        touch -d @1000 d/e/f; touch -h -d @2000 d/l; cp -a d ~/copy; tar c d | tar xp -C "$TMPDIR"; mv ~/copy ~/d
        for at in ~ "$TMPDIR"; do stat -c '%a %Y' "$at/d/e/f" "$at/d/l"; stat -c %a "$at/d/e"; done
        echo x > /tmp/secret; echo x > /dev/shm/secret; chmod 600 /tmp/secret; cat /proc/self/stat > /dev/null
    """
    assert await run(sandbox, "sh", "-c", script, identity=A) == (0, "640 1000\n777 2000\n750\n" * 2, "")


async def test_the_folders_above_a_plugins_own_can_be_opened_as_bun_does(sandbox):
    above = ["/", layout.STATE, layout.PLUGINS, f"{layout.PLUGINS}/a"]
    code = "import os, sys; print(*(len(os.listdir(os.open(it, os.O_DIRECTORY))) > 0 for it in sys.argv[1:]))"
    assert await python(sandbox, code, *above, identity=A) == "True True True True"


@pytest.mark.parametrize(("owner", "other"), [(A, B), (A, THEIR_AGENT), (THEIR_AGENT, B)], ids=["ab", "a-agent", "b"])
async def test_processes_are_closed_to_others(sandbox, owner, other):
    with await sandbox.spawn(["sh", "-c", "echo $$; exec cat"], identity=owner) as process:
        pid = int(await process.stdio.read())
        assert await worked(sandbox, other, ON_A_PROCESS, [pid]) == []
        by_input = (
            f"r, w = os.pipe(); fcntl.fcntl(r, fcntl.F_SETFL, os.O_ASYNC); fcntl.fcntl(r, 8, {pid}); os.write(w, b'x')"
        )
        await worked(sandbox, other, {"all": "os.kill(-1, signal.SIGKILL)", "by input": by_input}, [pid])
        process.stdio.write(b"alive")
        assert await process.stdio.read() == b"alive"
        assert await worked(sandbox, None, ON_A_PROCESS, [pid]) == sorted(ON_A_PROCESS)


async def test_command_lines_are_hidden_where_the_back_end_mounts_proc(sandbox, backend_name):
    look = ["sh", "-c", "cat /proc/[0-9]*/cmdline /plugbox-proc/[0-9]*/cmdline | tr '\\0' '\\n' | grep -cx 'key[1]'"]
    with await sandbox.spawn(["sh", "-c", "cat; true", "key1"], identity=A):
        for other in (B, THEIR_AGENT):
            assert int((await run(sandbox, *look, identity=other)).stdout) == (backend_name != "bubblewrap")
        assert int((await run(sandbox, *look)).stdout) > 0


async def test_a_plugin_can_signal_its_own_processes(sandbox):
    code = """
import os, signal, subprocess
one, group = subprocess.Popen(["sleep", "100"]), subprocess.Popen(["sleep", "100"], start_new_session=True)
one.terminate(); os.killpg(group.pid, signal.SIGKILL)
print(one.wait(), group.wait())
try: os.kill(one.pid, 0)
except ProcessLookupError: print("gone")
"""
    assert (await python(sandbox, code, identity=A)).split() == ["-15", "-9", "gone"]


async def test_a_plugin_cannot_hide_a_process_from_the_end_of_its_tree(sandbox):
    await run(sandbox, "true", identity=B)
    script = """
        cp /bin/sh ~/hidden; chmod 111 ~/hidden  # A process of a program that it cannot read cannot be inspected.
        (ulimit -Sx 5; setsid ~/hidden -c 'echo started; while :; do sleep 1; done' &) 2>/dev/null; sleep 100
    """
    with await sandbox.spawn(["bash", "-c", script], identity=A) as tree:
        await tree.stdio.read()
        assert await tree.finish() == -signal.SIGKILL
        assert await asyncio.wait_for(read_all(tree.stdio), 20) == b""


async def test_a_socket_for_the_agent_is_closed_to_plugins(sandbox):
    async def greet(channel):
        channel.write(b"hello")

    await sandbox.listen(path := f"{layout.RUN}/tools", greet, only=AGENT)
    call = "s = socket.socket(socket.AF_UNIX); s.connect(it); s.recv(9) or os.close(-1)"
    attempts = {"call": call, "unmarked": f"os.system('prlimit -p $PPID --locks=unlimited 2>&-'); {call}"}
    assert await worked(sandbox, B, attempts | {"replace": "os.unlink(it)"}, [path]) == []
    for identity in (THEIR_AGENT, None):
        assert await worked(sandbox, identity, {"call": call}, [path]) == ["call"]


async def test_a_plugins_own_socket_in_a_shared_folder_is_closed_on_new_kernels(sandbox):
    serve = "import socket; s = socket.socket(1); s.bind('/tmp/s'); s.listen(); socket.socket(1).connect('/tmp/s')"
    with await sandbox.spawn([sandbox.python, "-uc", f"{serve}; input('up')"], identity=A) as server:
        assert await server.stdio.read() == b"up"
        reached = await worked(sandbox, B, {"connect": "socket.socket(1).connect(it)"}, ["/tmp/s"])
        assert reached == ([] if sandbox.landlock >= 9 else ["connect"])


@pytest.mark.parametrize("host", ["127.0.0.9", "::ffff:127.0.0.9"])
async def test_the_worker_can_ask_who_opened_a_connection(sandbox, host):
    async def note(channel):
        await channel.read()
        peers.append(await sandbox.peer(channel))

    peers, listener = [], await sandbox.listen(("127.0.0.9", 0), note)
    call = f"import socket; s = socket.create_connection(({host!r}, {listener.port})); s.shutdown(1); s.recv(1)"
    in_a_child = ["sh", "-c", '"$@"; true', "sh", sandbox.python, "-c", call]
    with await sandbox.spawn(["cat"], identity=SKILLS_ONLY):
        for identity in (A, B, THEIR_AGENT, None):
            assert await run(sandbox, *in_a_child, identity=identity) == (0, "", "")
        await python(
            sandbox, f"import socket; socket.create_connection(({host!r}, {listener.port})).close()", identity=A
        )
        await eventually(lambda: len(peers) == 5)
    assert peers[:4] == [A, B, THEIR_AGENT, None] and peers[4] in (A, None)


@pytest.mark.parametrize("send", ["s.sendto(b'?', it)", "s.connect(it); s.send(b'?')"], ids=["sendto", "connect"])
async def test_the_worker_can_ask_who_sent_a_datagram(sandbox, send):
    async def name(datagram):
        return repr(await sandbox.peer(datagram)).encode()

    await sandbox.listen_datagrams(address := (layout.RESOLVER, 53), name)
    code = f"import socket; s, it = socket.socket(type=2), {address}; {send}; print(s.recv(4096).decode())"
    for identity in (A, B, AGENT, None):
        assert await python(sandbox, code, identity=identity) == repr(identity)


async def test_the_agents_connection_waits_its_turn_when_many_are_open(sandbox):
    async def echo(channel):
        channel.write(await channel.read())

    await sandbox.listen(path := f"{layout.RUN}/tools", echo, only=AGENT)
    code = f"""
import socket
held = [socket.socket(socket.AF_UNIX) for _ in range({MAX_ACCEPTED + 50})]
for s in held: s.connect({path!r})
for s in held: s.sendall(b"x")
print(sum(s.recv(1) == b"x" for s in held))
"""
    assert await python(sandbox, code, identity=AGENT) == str(MAX_ACCEPTED + 50)


async def test_the_agents_terminal_is_closed_to_plugins(sandbox):
    with await sandbox.spawn(["sh", "-c", "tty; head -1 /dev/tty"], terminal=True, identity=AGENT) as chat:
        terminal = (await chat.stdio.read()).decode().strip()
        attempts = {"open": "open(it)", "unlock": "os.chmod(it, 0o600)", "its own": "os.openpty()"}
        assert await worked(sandbox, B, attempts, [terminal]) == ["its own"]
        chat.stdio.write(b"typed\n")
        assert await chat.wait() == 0


async def test_a_job_for_the_agent_follows_no_link_into_a_plugin(sandbox):
    await fill(sandbox, A)
    await run(sandbox, "ln", "-s", A.root, f"{layout.HOME}/link", identity=THEIR_AGENT)
    with await sandbox.job(trees.delete, [f"{layout.HOME}/link/secret"], identity=THEIR_AGENT) as job:
        await job.wait()
    assert (await run(sandbox, "cat", f"{A.root}/secret")).stdout == "secret\n"
