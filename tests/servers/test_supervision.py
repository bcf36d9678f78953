"""Launching servers, and keeping them running."""

import asyncio
import json
import os

import pytest

from plugbox.errors import ServerFailed, ServerNotFound
from plugbox.servers import logs, supervisor
from plugbox.servers.logs import read_log
from plugbox.settings.network import EnvGrant, Grants
from tests.servers.conftest import MOCK, mock, shell
from tests.support.logs import Recorded
from tests.support.sandboxes import eventually, host_processes, python, run
from tests.support.sessions import text_of

MOCK_COMMAND = "python3 -IS mock.py 2025-11-25"


async def about(bench, server="mock"):
    return json.loads(text_of(await bench.servers.call(server, "about", {})))


async def test_placeholders_are_expanded_in_args_env_and_cwd_and_nothing_else_is(bench):
    entry = mock("2025-11-25", "${PLUGIN_DATA}/db", "$HOME ${OTHER}", AT="${PLUGIN_ROOT}/x")
    await bench.run(entry | {"cwd": "${PLUGIN_DATA}/new"})
    facts = await about(bench)
    root, data = facts["env"]["PLUGIN_ROOT"], facts["env"]["PLUGIN_DATA"]
    assert facts["argv"] == [f"{data}/db", "$HOME ${OTHER}"]
    assert (facts["env"]["AT"], facts["cwd"]) == (f"{root}/x", f"{data}/new")


async def test_a_cwd_that_a_symlink_leads_out_of_its_folder_is_refused(bench):
    await run(bench.sandbox, "sh", "-c", "mkdir -p /plugbox/data/kit && ln -s /tmp /plugbox/data/kit/out")
    status = await bench.run(mock() | {"cwd": "${PLUGIN_DATA}/out"})
    assert (status.state, "outside" in status.error) == ("failed", True)


async def test_a_bundled_server_without_its_execute_bit_runs_in_the_plugin_root(bench):
    entry = {"command": "./bin/server", "args": ["2025-11-25"]}
    assert (await bench.run(entry, {"bin/server": "#!/usr/bin/env python3\n" + MOCK})).state == "ready"
    facts = await about(bench)
    assert facts["cwd"] == facts["env"]["PLUGIN_ROOT"]


async def test_a_granted_key_goes_to_one_server_and_into_no_log_or_report(open_bench, tmp_path, monkeypatch):
    monkeypatch.setenv("API_KEY", secret := "sk-0123456789abcdef")
    grants = Grants(env=(EnvGrant(source=str(tmp_path / "kit"), server="mock", variable="API_KEY"),))
    bench = await open_bench(grants=grants)
    await bench.apply(bench.plugin({"mock": mock(), "other": mock()}))
    assert (await about(bench))["env"]["API_KEY"] == "[redacted]"
    assert "API_KEY" not in (await about(bench, "other"))["env"]
    status = await bench.run(shell('printf "key %.5s" $API_KEY >&2; sleep 0.1; echo ${API_KEY#?????} >&2; exit 1'))
    assert "key " in status.error
    assert secret[5:] not in status.error + read_log(bench.logs, "mock") + repr(bench.log.lines)


@pytest.mark.parametrize(
    "banner",
    ["Welcome!\n", "Loading...", '{"level":30,"method":"GET"}\n', "[INFO] up {now}\r\n", "\x1b[32mup\x1b[0m\n"],
)
async def test_a_banner_on_stdout_goes_to_the_log_and_the_server_works(bench, banner):
    assert (await bench.run(mock(BANNER=banner))).state == "ready"
    await bench.servers.aclose()
    assert read_log(bench.logs, "mock") == logs.printable(banner).strip() + "\n"


async def test_a_server_that_prints_its_traffic_on_stdout_works(bench):
    traffic = {"jsonrpc": "2.0", "id": 1, "method": "initialize"}
    await bench.run(mock(BANNER=f"Got: {json.dumps(traffic)}\n{json.dumps({'level': 'debug', 'got': traffic})}\n"))
    history = json.loads(text_of(await bench.servers.call("mock", "history", {})))
    assert all("method" in message for message in history)


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        (shell("seq 5000 >&2; printf 'no module x' >&2; exit 7"), ["exited with status 7", "5000\nno module x"]),
        (shell("kill -SEGV $$"), ["SIGSEGV"]),
        (shell("echo Usage: server FILE"), ["exited with status 0", "Usage: server FILE"]),
        (shell("sleep 600 & exit 2"), ["exited with status 2"]),
        (shell("exec >&-; sleep 600"), ["closed its stdout"]),
        ({"command": "no-such-program"}, ["no-such-program"]),
    ],
)
async def test_a_failed_start_is_reported_with_its_cause_and_spares_the_others(bench, entry, words):
    await bench.apply(bench.plugin({"bad": entry, "good": mock()}))
    waiting = bench.stranger(server="bad")
    hello = waiting.begin_handshake()
    await bench.servers.settled()
    bad, good = bench.servers.statuses()
    assert (bad.state, bad.tools, good.state, good.plugin) == ("failed", [], "ready", "kit")
    refusal = (await waiting.answer(hello))["error"]["message"]
    assert all(word in bad.error and word in refusal and word in read_log(bench.logs, "bad") for word in words)
    assert len(bad.error) < 3000


async def test_a_server_that_never_answers_fails_at_the_start_limit(open_bench):
    bench = await open_bench(server_start_seconds=1)
    status = await bench.run(shell("sleep 600.123"))
    assert (status.state, "not ready within 1 s" in status.error) == ("failed", True)
    await eventually(lambda: not host_processes("600.123"))


async def test_ready_servers_are_usable_while_a_slow_one_starts(bench):
    slow = shell(f"until [ -e /tmp/go ]; do sleep 0.02; done; exec {MOCK_COMMAND}")
    await bench.apply(bench.plugin({"slow": slow, "mock": mock()}))
    early = asyncio.create_task(bench.servers.call("slow", "echo", {"value": "late"}))
    await about(bench)
    assert [status.state for status in bench.servers.statuses()] == ["starting", "ready"]
    assert bench.servers.busy
    await run(bench.sandbox, "touch", "/tmp/go")
    assert text_of(await early) == "late"


async def test_a_crash_fails_the_calls_in_flight_and_the_client_goes_on_with_a_new_process(bench):
    await bench.run()
    host = await bench.host()
    for request in host.begin_call("wait"), host.begin_call("die"):
        message = (await host.answer(request))["error"]["message"]
        assert "exited with status 3" in message and "last words" in message
    assert (await host.facts("about"))["starts"] == 2
    assert [it["name"] for it in await host.sent("tools/call")] == ["about", "history"]


async def test_restarts_are_bounded_and_the_next_configuration_tries_again(bench, monkeypatch):
    monkeypatch.setattr(supervisor, "BACKOFF_SECONDS", (0, 0.01))
    plugin = bench.plugin({"mock": mock()})
    await bench.apply(plugin)
    for _ in range(3):
        with pytest.raises(ServerFailed, match="status 3"):
            await bench.servers.call("mock", "die", {})
    with pytest.raises(ServerFailed, match="after 2 restarts"):
        await about(bench)
    await bench.apply(plugin)
    assert (await about(bench))["starts"] == 4


async def test_a_server_that_closes_its_stdin_does_not_leave_a_call_hanging(bench):
    deaf = MOCK.replace("def main():", "tools['deaf'] = lambda _: os.close(0) or text('')\ndef main():")
    await bench.run(
        shell(f"exec {MOCK_COMMAND}"), {"mock.py": deaf.replace("\nmain()", "\ntry: main()\nfinally: released.wait()")}
    )
    await bench.servers.call("mock", "deaf", {})
    with pytest.raises(ServerFailed, match="closed its stdin"):
        await asyncio.wait_for(bench.servers.call("mock", "echo", {}), 30)


async def test_only_a_changed_plugins_servers_restart_and_their_clients_stay(bench):
    steady = bench.plugin({"steady": mock()}, name="steady")
    await bench.apply(steady, bench.plugin({"mock": mock(VERSION="1")}))
    host, pid = await bench.host(), (await about(bench, "steady"))["pid"]
    await bench.apply(steady, bench.plugin({"mock": mock(VERSION="2")}))
    assert (await host.facts("about"))["env"]["VERSION"] == "2"
    await host.heard("notifications/tools/list_changed")
    waiting = host.begin_call("wait")
    await bench.apply(steady)
    assert "stopped" in (await host.answer(waiting))["error"]["message"]
    assert await host.client.receive() is None
    assert (await about(bench, "steady"))["pid"] == pid


async def test_a_stop_closes_stdin_then_terminates_then_kills_the_whole_tree(bench, monkeypatch):
    for grace in ("STDIN_SECONDS", "SIGTERM_SECONDS"):
        monkeypatch.setattr(f"plugbox.servers.stdio.{grace}", 2)
    begin = "trap 'echo term >&2' TERM; setsid sleep 600.456 & echo up >&2"
    stubborn = f"{begin}; while read x; do :; done; echo eof >&2; while :; do wait; done"
    await bench.apply(bench.plugin({"mock": shell(stubborn)}))
    await eventually(lambda: list(bench.logs.glob("*")) and read_log(bench.logs, "mock"))
    await bench.servers.aclose()
    await eventually(lambda: not host_processes("600.456"))
    written = read_log(bench.logs, "mock").splitlines()
    assert [line for line in written if "[plugbox]" not in line] == ["up", "eof", "term"]
    assert "SIGKILL" in written[-1] and "server_killed" in [line["event"] for line in bench.log.lines]


async def test_servers_fail_with_the_cause_when_their_sandbox_ends(bench):
    await bench.run()
    host = await bench.host()
    waiting = host.begin_call("wait")
    bench.sandbox.abort("it ran out of disk")
    assert "ran out of disk" in (await host.answer(waiting))["error"]["message"]
    await bench.servers.settled()
    assert "restarts" not in bench.servers.status("mock").error


async def test_starting_and_stopping_leaves_no_descriptor_task_or_process(bench):
    plugin = bench.plugin({"mock": mock()})

    async def cycle():
        await bench.apply(plugin)
        await bench.servers.expose("mock")
        await about(bench)
        await bench.apply()
        inside = await python(bench.sandbox, "import os; print(sum(map(str.isdigit, os.listdir('/proc'))))")
        return len(os.listdir("/proc/self/fd")), len(asyncio.all_tasks()), int(inside)

    first = await cycle()
    later = [await cycle() for _ in range(10)]
    assert all(min(counts) <= start for start, counts in zip(first, zip(*later[-3:], strict=True), strict=True))


async def test_a_log_keeps_its_end_within_a_bounded_size(bench):
    await bench.run()
    await bench.servers.call("mock", "stderr", {"line": "x" * 99, "times": 60_000})
    await bench.servers.call("mock", "stderr", {"line": "y" * 3_000_000})
    await bench.servers.call("mock", "stderr", {"line": "\x1b]0;title\x07the end"})
    text = await eventually(lambda: (text := read_log(bench.logs, "mock")).endswith("the end\n") and text)
    assert len(text) <= 2 * logs.KEPT_BYTES
    assert "Left out a line" in text and "\x1b" not in text


async def test_any_server_name_has_a_log_and_a_socket_of_its_own(bench):
    names = ["../../escape", "a/b", "a_b", "Ω" * 100, "$x!~"]
    await bench.apply(bench.plugin({name: mock(BANNER=f"{index}\n") for index, name in enumerate(names)}))
    await bench.servers.settled()
    commands = [await bench.servers.expose(name) for name in names]
    await bench.servers.aclose()
    assert [read_log(bench.logs, name) for name in names] == [f"{index}\n" for index in range(len(names))]
    assert len(list(bench.logs.iterdir())) == len({command[-1] for command in commands}) == len(names)
    assert not set("$!~\n") & set("".join(word for command in commands for word in command))
    with pytest.raises(ServerNotFound):
        read_log(bench.logs, "never")


@pytest.mark.parametrize(
    "flood",
    ["yes", "yes ''", "yes >&2", """yes '{"jsonrpc":"2.0","id":1,"method":"ping"}'""", "cat /dev/zero"],
)
async def test_a_flooding_server_holds_up_neither_the_others_nor_its_own_stop(bench, flood):
    await bench.apply(bench.plugin({"mock": mock(), "loud": shell(f"echo up >&2; {flood}")}))
    await eventually(lambda: any(file.stat().st_size for file in bench.logs.glob("loud*")))
    for _ in range(5):
        assert text_of(await bench.servers.call("mock", "echo", {"value": "on"})) == "on"
    await bench.servers.aclose()
    assert len(read_log(bench.logs, "loud")) <= 2 * logs.KEPT_BYTES


async def test_a_server_has_time_to_save_after_its_stdin_closes(bench):
    await bench.run(shell(f"{MOCK_COMMAND}; sleep 1.2; echo saved >&2"))
    await bench.servers.aclose()
    assert read_log(bench.logs, "mock") == "saved\n"


async def test_a_server_behind_a_launcher_has_time_to_save_after_sigterm(bench, monkeypatch):
    monkeypatch.setattr("plugbox.servers.stdio.STDIN_SECONDS", 0.1)
    server = "trap 'sleep 0.5; echo saved >&2; exit' TERM; echo up >&2; sleep 600 & wait"
    await bench.apply(bench.plugin({"mock": shell(f'sh -c "{server}"; true')}))
    await eventually(lambda: list(bench.logs.glob("*")) and read_log(bench.logs, "mock"))
    await bench.servers.aclose()
    assert "saved" in read_log(bench.logs, "mock")


async def test_a_log_with_no_folder_yet_is_written_once_it_has_one(tmp_path):
    log = logs.ServerLog(None, "spare", str, Recorded([]))
    await log.write(b"early\n")
    await log.flush()
    log.keep_in(tmp_path)
    await log.flush()
    assert read_log(tmp_path, "spare") == "early\n"
