"""Plugbox works from its wheel, away from the checkout."""

import os
import subprocess
import sys
import sysconfig
import zipfile

from tests.support.needs import ROOT
from tests.support.sessions import NOTES


def test_the_wheel_holds_all_that_runs_a_plugin(cli, tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    [wheel] = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "site")
        [scripts] = (archive.read(name).decode() for name in archive.namelist() if name.endswith("entry_points.txt"))
    assert "plugbox = " in scripts and "plugbox-bridge = " in scripts

    # -S leaves out the link to the checkout; the dependencies are still found.
    env = cli.env | {"PYTHONPATH": os.pathsep.join([str(tmp_path / "site"), sysconfig.get_path("purelib")])}

    def python(*arguments):
        return subprocess.check_output([sys.executable, "-S", *arguments], cwd=tmp_path, env=env, text=True)

    assert python("-m", "plugbox", "call", "-p", NOTES, "notes", "list") == "No notes yet.\n"
    code = "from plugbox.sandbox.docker import recipes; print(recipes.__file__, recipes.agents().tag)"
    assert python("-c", code).startswith(str(tmp_path / "site"))
