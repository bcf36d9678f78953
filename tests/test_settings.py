"""The operator's settings."""

import pytest

from plugbox.errors import InvalidInput
from plugbox.settings import Settings


def load(home, text=None, **variables):
    if text is not None:
        (home / "settings.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return Settings.load({"PLUGBOX_HOME": str(home), **variables})


def test_variables_win_over_the_file_which_wins_over_defaults(home):
    text = "max_sessions = 7\n[limits]\nprocesses = 9\ncpus = 1\n"
    settings = load(home, text, PLUGBOX_LIMITS__PROCESSES="64", PLUGBOX_TOOLCHAINS='["go"]', PLUGBOX_TOKEN="t")
    assert (settings.max_sessions, settings.limits.cpus, settings.limits.processes) == (7, 1, 64)
    assert (settings.toolchains, settings.limits.package_files, settings.home) == (("go",), 20_000, home)


def test_the_state_folder_defaults_to_the_xdg_data_folder(tmp_path):
    assert Settings.load({"XDG_DATA_HOME": str(tmp_path)}).home == tmp_path / "plugbox"


def test_a_file_saved_on_windows_reads_the_same(home):
    text = 'toolchains = ["/opt/ツール"]\n[limits]\nprocesses = 9\n'
    assert load(home, "\ufeff" + text.replace("\n", "\r\n")) == load(home, text)


@pytest.mark.parametrize(
    ("text", "variables", "cause"),
    [
        ('home = "/srv/plugbox"', {}, "home cannot be set there. Set PLUGBOX_HOME"),
        ("[limits]\nmemory = 1", {}, "settings.toml: limits: .*unknown field `memory`.*memory_bytes"),
        ("[limits]\nmemory_bytes = 2048", {}, "limits.memory_bytes.*>= 33554432"),
        ("[limits]\nprocesses = 0", {}, "limits.processes"),
        ("\n\nsandbox = docker", {}, "line 3"),
        ("a = 1".encode("utf-16"), {}, "Save it as UTF-8"),
        ('[limits]\nmemory_bytes = "4GiB"', {}, "limits.memory_bytes.*plain number"),
        ("[[grants.env]]\nsource = 'x'", {}, "keys there are .*source, server"),
        ("", {"PLUGBOX_NETWORK_POLICY": "none"}, "write PLUGBOX_NETWORK__POLICY"),
        ("", {"PLUGBOX_LIMIT__PROCESSES": "4"}, "PLUGBOX_LIMIT__PROCESSES.*unknown field `limit`"),
        ("", {"PLUGBOX_SANDBOX": "none"}, "PLUGBOX_SANDBOX.*one of bubblewrap, docker"),
        ("", {"PLUGBOX_TOOLCHAINS": "[go]"}, "PLUGBOX_TOOLCHAINS"),
        ("", {"PLUGBOX_LIMITS__PROCESS": "1"}, "unknown field `process`"),
    ],
)
def test_a_bad_setting_is_named(home, text, variables, cause):
    with pytest.raises(InvalidInput, match=cause):
        load(home, text, **variables)
