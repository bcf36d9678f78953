"""The system calls that the guest makes for a confined program do what the kernel's own would."""

import json
import platform
import subprocess
import sys

import pytest

from plugbox.sandbox import layout
from plugbox.sandbox.identity import PluginIdentity
from tests.support.sandboxes import python

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="it makes calls by their numbers on x86-64")

PLUGIN = PluginIdentity("a", layout.plugin_root("a", "0"))
PRELUDE = """
import ctypes, json, os, random, struct, tempfile
libc = ctypes.CDLL(None, use_errno=True)
def call(number, *arguments):
    wide = [ctypes.c_long(it) if type(it) is int else it for it in arguments]
    return ctypes.get_errno() if libc.syscall(number, *wide) else 0
os.chdir(tempfile.mkdtemp(dir="/workspace")); os.mkdir("d"); open("d/f", "w").write("12345"); os.symlink("d/f", "link")
here, folder, file = -100, os.open("d", os.O_RDONLY), os.open("d/f", os.O_RDONLY)
"""
EACH_CALL = """
times = lambda *fields: struct.pack(f"{len(fields)}q", *fields)
omit, seen = (1 << 30) - 2, []
os.utime("d/f", (1, 1)); os.utime("link", (1, 1), follow_symlinks=False)
for arguments in [
    (90, b"link", 0o600), (90, b"missing", 0o600), (90, b"", 0o600), (90, b"d/f/", 0o600), (90, 8, 0o600),
    (90, b"/dev/fd/%d" % file, 0o601), (90, b"/usr", 0o700), (91, file, 0o640), (268, folder, b"f", 0o644),
    (268, folder, b"../d/f", 0o604), (452, here, b"link", 0o600, 0x100), (452, file, b"", 0o660, 0x1000),
    (132, b"link", times(5, 6)), (235, b"d/f", times(7, 1, 8, 2)), (235, b"d/f", times(7, 1, 8, 10**6)),
    (261, folder, b"f", times(9, 0, 10, 3)), (261, file, None, times(9, 0, 11, 3)), (280, here, b"d/f", 8, 0),
    (280, here, b"link", times(1, omit, 12, 4), 0x100), (280, folder, b"f", times(1, omit, 13, 5), 0),
    (76, b"d/f", -1), (76, b"d", 0),
]:
    seen.append([call(*arguments), os.stat("d/f").st_mode, os.stat("d/f").st_mtime_ns, os.lstat("link").st_mtime_ns])
print(json.dumps([seen, call(76, b"link", 2), open("d/f").read()]))
"""
ANY_ARGUMENTS = """
chance = random.Random(5)
values = [0, 1, -1, 8, here, folder, file, 1 << 31, 1 << 47, (1 << 63) - 1, -(1 << 63), os.O_DIRECTORY, 0x100]
values += [b"", b"link", b"\\xff/..", b"d/" * 3000, b"/dev/fd/", b"\\x80" * 32, b"\\x7f" * 32]
for _ in range(3000):
    call(chance.choice([76, 90, 91, 132, 235, 257, 261, 268, 280, 452]), *chance.choices(values, k=4))
print("survived")
"""
#: A process can have one listener, and here the host has taken it.
LISTENER_TAKEN = """
import os, sys
from plugbox.sandbox import confinement, seccomp
from plugbox.sandbox.guest.mediation import install_filter, libc
from plugbox.sandbox.identity import AGENT
number, rules, _ = confinement.describe(AGENT, 6, "")["filters"]["x86_64"]
libc.prctl(38, 1, 0, 0, 0)
assert install_filter(number, seccomp.assemble("x86_64", [])) and install_filter(number, rules) is None
os.chmod(sys.argv[1], 0o750)
print(libc.setrlimit(10, bytes(16)))
"""


@pytest.fixture
async def sandbox(start_sandbox):
    sandbox = await start_sandbox()
    sandbox.landlock = 2  # The version that leaves the most to the guest.
    return sandbox


async def test_each_call_has_the_kernels_own_result(sandbox):
    confined, free = [json.loads(await python(sandbox, PRELUDE + EACH_CALL, identity=it)) for it in (PLUGIN, None)]
    assert confined[0] == free[0]
    assert confined[1:] == free[1:] == [0, "12"]


async def test_no_arguments_end_the_guest(sandbox):
    assert await python(sandbox, PRELUDE + ANY_ARGUMENTS, identity=PLUGIN) == "survived"


def test_where_the_guest_cannot_be_asked_programs_still_run_under_the_other_rules(tmp_path):
    assert subprocess.check_output([sys.executable, "-c", LISTENER_TAKEN, tmp_path], timeout=60) == b"-1\n"
    assert tmp_path.stat().st_mode & 0o777 == 0o750
