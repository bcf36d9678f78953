"""The docs' examples run, their links lead somewhere, and they name every setting and command."""

import os
import re
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest

from plugbox import Settings
from plugbox.cli.main import COMMANDS
from tests.support.needs import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def blocks(page, language):
    found = re.findall(rf"(?ms)^```{language}\n(.*?)^```", (ROOT / page).read_text())
    assert found
    return found


def run(cli, *command):
    env = cli.env | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "PYTHONUNBUFFERED": "1"}
    return subprocess.run(command, cwd=ROOT, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def test_the_quick_start_prints_what_it_shows(cli):
    for block in blocks("docs/quickstart.md", "console"):
        for command, shown in re.findall(r"(?m)^\$ (.*)\n((?:(?!\$ ).*\n)*)", block):
            done = run(cli, "sh", "-c", command)
            assert (done.returncode, done.stdout) == (0, shown), command


def test_the_demo_keeps_a_note_in_one_session_and_sees_no_file_of_the_host(cli):
    done = run(cli, "scripts/demo")
    answers = [shown.splitlines()[1] for shown in done.stdout.split("$ plugbox ")[1:]]
    assert (done.returncode, answers[1:4]) == (0, ["Saved note 1.", "Plugins run in a sandbox.", "No notes yet."])
    assert answers[4] == "cat: /etc/shadow: No such file or directory"


@pytest.mark.parametrize("page", ["README.md", "docs/library.md"])
def test_the_library_examples_run(cli, page):
    for block in blocks(page, "python"):
        done = run(cli, sys.executable, "-c", block)
        assert done.returncode == 0, done.stdout


def test_the_settings_example_loads(home):
    (home / "settings.toml").write_text(blocks("docs/settings.md", "toml")[0])
    assert Settings.load({"PLUGBOX_HOME": str(home)}).limits.memory_bytes == 4 << 30


def test_every_setting_and_command_is_in_the_docs():
    def keys(section):
        for name, value in msgspec.structs.asdict(section).items():
            yield from keys(value) if isinstance(value, msgspec.Struct) else [name]

    manual = "\n".join(page.read_text() for page in PAGES)
    unnamed = [key for key in keys(Settings()) if not re.search(rf"(?m)[`.]{key}[`\]]|^{key} = ", manual)]
    assert set(unnamed) <= {"home"}
    assert [name for name in COMMANDS if f"`plugbox {name}" not in (ROOT / "docs/cli.md").read_text()] == []


def test_links_lead_to_pages_and_headings():
    def anchors(page):
        headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []
