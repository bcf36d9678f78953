"""The command's answer to a bad command line, bad settings, closed streams and Ctrl-C."""

import json
import os
import signal
import subprocess
import sys
import time

import pytest

from plugbox.text import as_json
from tests.support.sessions import NOTES, PLUGBOX


@pytest.mark.parametrize("flag", ["--workspace", "--config", "--session"])
def test_a_second_value_of_a_flag_is_refused(cli, flag):
    assert f"{flag}: it takes one value" in cli("exec", flag, "a", flag, "b", "true", status=2).stderr


@pytest.mark.parametrize("closed", ["<&-", ">&-", "2>&-", "<&- >&- 2>&-"])
def test_a_closed_stream_is_an_empty_one(cli, closed):
    script = f'"$0" call -p "$1" notes add \'{{"text": "kept"}}\' {closed} && "$0" exec cat {closed} </dev/null'
    done = subprocess.run(["sh", "-c", script, PLUGBOX, NOTES], env=cli.env, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")
    assert cli("call", "-p", NOTES, "notes", "list").stdout == "kept\n"


@pytest.mark.parametrize(
    ("name", "value"), [("CPUS", "inf"), ("CPUS", "nan"), ("IDLE_SECONDS", "1e300"), ("DISK_BYTES", "9" * 19)]
)
def test_a_limit_out_of_range_is_named(cli, name, value):
    assert name.lower() in cli("exec", "true", env={f"PLUGBOX_LIMITS__{name}": value}, status=1).stderr


def test_ctrl_c_during_the_imports_prints_nothing():
    script = """if True:
        import os, sys
        from plugbox.__main__ import main
        sys.addaudithook(lambda event, about: event == "import" and about[0] == "msgspec" and os.kill(os.getpid(), 2))
        main()
    """
    done = subprocess.run([sys.executable, "-c", script, "doctor"], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (-signal.SIGINT, "")


@pytest.mark.parametrize("pause", [0, 0.002, 0.02])
def test_ctrl_c_twice_prints_nothing(cli, pause):
    with cli.start("exec", "--", "sh", "-c", "echo up; sleep 60", stderr=subprocess.PIPE) as process:
        assert process.stdout.readline() == "up\n"
        for _ in range(2):
            process.send_signal(signal.SIGINT)
            time.sleep(pause)
        assert process.communicate(timeout=60)[1] == ""
    assert process.returncode in (130, -signal.SIGINT)


def test_json_escapes_what_could_steer_a_terminal():
    text = "é\u009b\u202e\u2066\u2028\x1b日本"
    assert as_json(text).decode() == '"é\\u009b\\u202e\\u2066\\u2028\\u001b日本"'


def test_logging_goes_on_when_nobody_reads_stderr_and_counts_what_it_drops():
    script = """if True:
        import sys
        from plugbox import log
        log.configure("info", json=True)
        for number in range(5000):
            log.log.info("line", number=number, padding="x" * 500)
        print(log.dropped_lines(), flush=True)
        sys.stdin.read()
    """
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", script], env=os.environ, **pipes) as process:
        dropped, numbers = int(process.stdout.readline()), []
        while (line := json.loads(process.stderr.readline()))["event"] == "line":
            numbers.append(line["number"])
    assert dropped > 0
    assert (numbers, len(numbers), line["count"]) == (sorted(numbers), 5000 - dropped, dropped)


def test_a_package_does_not_get_the_data_of_its_namesake(cli, make_plugin):
    mine, theirs = make_plugin("tools"), make_plugin("tools", folder="other")
    cli("exec", "-p", mine, "--", "touch", "/plugbox/data/tools/secret")
    refusal = cli("exec", "-p", theirs, "--", "ls", "/plugbox/data/tools", status=1)
    assert refusal.stdout == ""
    assert f"plugbox plugins link {mine} {theirs}" in refusal.stderr
    assert cli("exec", "-p", theirs, "--session", "own", "--", "ls", "/plugbox/data/tools").stdout == ""
    cli("plugins", "link", mine, theirs)
    assert cli("exec", "-p", theirs, "--", "ls", "/plugbox/data/tools").stdout == "secret\n"
