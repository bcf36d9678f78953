"""Real clients, as the editor, use a tool and a skill through the one entry."""

import json
import os
import subprocess
import sys

import pytest

from tests.editors.test_connect import KEY, local_server, user, write
from tests.support.agents import client_path
from tests.support.needs import ROOT

__all__ = ["user"]

SKILL = {"skills/tidy/SKILL.md": "---\nname: tidy\ndescription: Tidies notes.\n---\nSort them by colour.\n"}
PROVIDER = 'model_providers.mock={name="mock", base_url="MODEL_URL", wire_api="responses", env_key="ANTHROPIC_API_KEY"}'
CODEX = ["codex", "exec", "--skip-git-repo-check", "-m", "mock", "-c", "model_provider=mock", "-c", PROVIDER]
CODEX += ["-c", 'mcp_servers.plugbox.default_tools_approval_mode="approve"']
CODEX += ["-c", "mcp_optional_startup_grace_ms=0"]  # Else on a busy machine its first request goes without any server.
CLAUDE = ["claude", "--model=mock", "--allowedTools=mcp__plugbox", "--print"]


@pytest.mark.parametrize(
    ("name", "command", "tools"),
    [("codex", CODEX, "agents"), pytest.param("claude-code", CLAUDE, "more-agents", marks=pytest.mark.more_agents)],
)
def test_an_imported_tool_and_a_skill_work_through_the_one_entry(cli, user, make_plugin, name, command, tools):
    write(cli, name, {"own": local_server(user)})
    cli("connect", name, "--import", "--yes")
    cli("plugins", "install", make_plugin("tidy", files=SKILL))
    cli("prepare")
    namespace = ["unshare", "--net", *(["--map-current-user", "--keep-caps"] if os.geteuid() else [])]
    done = subprocess.run(
        [*namespace, sys.executable, ROOT / "tests/editors/offline_editor.py", *command, "Go on."],
        env=cli.env | {"PATH": client_path(tools), "PYTHONPATH": str(ROOT)},
        cwd=user,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    first, *_, last = json.loads(done.stdout)
    assert "Tidies notes." in first and "Sort them by colour." in last
    assert repr([KEY, "eu", f"{KEY}-2", ["a.txt"], False])[::-1] in last
