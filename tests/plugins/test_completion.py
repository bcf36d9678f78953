import subprocess

import pytest


@pytest.mark.parametrize(
    ("typed", "offered"),
    [("plugbox mark", "marketplaces"), ("plugbox plugins conf", "configure"), ("plugbox call --work", "--workspace")],
)
def test_bash_completes_commands_and_flags(cli, typed, offered):
    ask = f'COMP_WORDS=({typed}); COMP_CWORD={typed.count(" ")}; _shtab_plugbox; echo "${{COMPREPLY[@]}}"'
    script = f"{cli('completion', 'bash').stdout}\n{ask}"
    assert subprocess.run(["bash"], input=script, capture_output=True, text=True).stdout.split() == [offered]
