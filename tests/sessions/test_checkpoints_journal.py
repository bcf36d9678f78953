"""The swap's own code, on plain folders, killed before each step that changes the disk."""

import itertools
import os
import signal
import subprocess
import sys

from plugbox.sandbox.guest import journal

KILLED_COMMIT = """
import os, sys
from plugbox.sandbox.guest import journal
steps = int(sys.argv[1])
def count(event, arguments):
    global steps
    if event in ("os.rename", "os.mkdir", "os.rmdir", "os.remove") and (steps := steps - 1) < 0:
        os.kill(os.getpid(), 9)
sys.addaudithook(count)
journal.commit(None, None, *sys.argv[2:])
"""


def fill(state, workspace, age):
    for path in (f"{state}/home/{age}", f"{state}/data/p/same", f"{workspace}/{age}", f"{workspace}/folder/same"):
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(path, "w") as file:
            file.write(age)


def tree(root):
    return {
        str(it.relative_to(root)): it.is_file() and it.read_text() for it in root.rglob("*") if it.suffix != ".lock"
    }


def start(root, workspace):
    """What a sandbox's start does."""
    for folder in ("home", "data"):
        (root / "state" / folder).mkdir(exist_ok=True)
    journal._settle(str(root / "state/restore"), workspace and str(workspace))


def test_a_kill_at_any_step_leaves_the_session_wholly_old_or_wholly_new(tmp_path):
    wanted = {}
    for age in ("old", "new"):
        fill(tmp_path / age / "state", tmp_path / age / "workspace", age)
        (tmp_path / age / "state/plugins").mkdir()
        wanted[age] = tree(tmp_path / age)
    seen = []
    for steps in itertools.count():
        state, workspace = (root := tmp_path / str(steps)) / "state", root / "workspace"
        fill(state, workspace, "old")
        (state / "plugins").mkdir()
        fill(*journal.begin(f"{state}/restore", str(workspace)), "new")
        status = subprocess.call([sys.executable, "-c", KILLED_COMMIT, str(steps), state / "restore", workspace])
        if steps % 2:  # First a start with the user's own folder as its workspace.
            untouched = tree(workspace)
            start(root, None)
            assert tree(workspace) == untouched
        start(root, workspace)
        seen.append(next((age for age in wanted if wanted[age] == tree(root)), tree(root)))
        if status != -signal.SIGKILL:
            break
    assert status == 0 and steps > 15
    assert seen == ["old"] + ["new"] * steps
