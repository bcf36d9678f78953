"""Edits of a client's file keep all else in it."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from plugbox.editors import files, jsonc
from plugbox.editors.clients import CLIENTS
from plugbox.errors import InvalidInput

PATH, NEW = Path("config"), {"plugbox": {"command": '/ü "q"/plugbox', "args": ["mcp"], "env": {"A": "b"}}}
SAMPLES = {
    "vscode": """// first comment
{
\t"inputs": [{"id": "k", "description": "a // b /* c */",},], // second comment
\t"servers": {
\t\t/* third comment */
\t\t"old": {"command": "a", "args": ["}", "\\""]},
\t\t// fourth comment
\t\t"kept": {"url": "https://example.com/é"}
\t}
}
""",
    "codex": """# first comment
model = "m"  # second comment

[mcp_servers.old]
command = "a"

[mcp_servers.old.env]
A = "b"

# third comment
[projects."/home/é"]
trust_level = "trusted"

# fourth comment
[mcp_servers.kept]
url = "https://example.com/"
""",
    "goose": """# first comment
GOOSE_MODEL: "m"  # second comment
extensions:
  kept:
    type: builtin
    description: null
  old:
    cmd: a
    args:
    - é

# third comment
# fourth comment
GOOSE_MODE: 'on'
""",
}


@pytest.mark.parametrize("name", SAMPLES)
@pytest.mark.parametrize(("mark", "newline"), [("", "\n"), ("\ufeff", "\r\n")])
def test_an_edit_keeps_comments_other_settings_and_the_way_the_file_was_saved(name, mark, newline):
    text = mark + SAMPLES[name].replace("\n", newline)
    new = files.edited(text, CLIENTS[name], PATH, NEW, ["old"])
    assert files.servers_in(new, CLIENTS[name], PATH).keys() == {"kept", "plugbox"}
    assert all(f"{which} comment" in new for which in ("first", "second", "third", "fourth"))
    assert new.startswith(text[:8]) and new.count("\n") == new.count(newline)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        *(("cursor", it) for it in ("", "// only this", "{}", '{"a":1}', '{"mcpServers":{}}', '{"mcpServers":null}')),
        *(("codex", it) for it in ("", "a = 1", "[mcp_servers]", 'mcp_servers = {x = {command = "a"}}')),
        ("codex", 'mcp_servers.x.command = "a"'),
        ("codex", '[mcp_servers]\nx = {command = "a"}\nplugbox = {command = "b"}\n[other]\nb = 1'),
        *(("goose", it) for it in ("", "# only this", "a: 1", "extensions:", "extensions: {}")),
    ],
)
def test_the_entry_goes_into_a_file_of_any_shape(name, text):
    new = files.edited(text, CLIENTS[name], PATH, NEW, ["x"])
    assert files.servers_in(new, CLIENTS[name], PATH) == NEW and ("only this" in new) == ("only this" in text)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("cursor", '{"key": "s3cret" "b": 1}'),
        ("cursor", "[1]"),
        ("cursor", "[]"),
        ("cursor", '{"mcpServers": [1]}'),
        ("cursor", "[" * 100_000),
        ("codex", "key = s3cret"),
        ("goose", "key: s3cret: ["),
    ],
)
def test_a_broken_file_is_refused_and_not_quoted(name, text):
    with pytest.raises(InvalidInput, match="config") as refusal:
        files.edited(text, CLIENTS[name], PATH, NEW)
    assert "s3cret" not in refusal.value.message


names = st.text('ab"\\/,{é', max_size=2)
values = st.recursive(
    st.none() | st.integers() | st.sampled_from(["//", "/*", ",}", '"']),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(names, inner, max_size=2),
    max_leaves=4,
)
gaps = st.sampled_from(["", " ", "\n  ", '/* " , } */', ' // { " \n'])


@given(st.dictionaries(names, values, max_size=4), st.data())
def test_any_members_can_be_removed_and_put_wherever_comments_and_commas_stand(servers, data):
    def gap():
        return data.draw(gaps)

    members = [f"{gap()}{json.dumps(name)}{gap()}:{json.dumps(value)}{gap()}" for name, value in servers.items()]
    comma = "," if members and data.draw(st.booleans()) else ""
    text = f'{gap()}{{"a": [{{"k": 1}}],{gap()}"k":{gap()}{{{",".join(members)}{comma}{gap()}}}}}'
    remove = [name for name in servers if data.draw(st.booleans())]
    put = data.draw(st.dictionaries(names, values, max_size=2))
    new = jsonc.edited(text, "k", put, remove)
    wanted = {"a": [{"k": 1}], "k": {name: it for name, it in servers.items() if name not in remove} | put}
    assert jsonc.loads(new) == wanted
    if not comma and " // " not in text and "/* " not in text:
        assert json.loads(new) == wanted


def test_a_long_string_that_never_closes_is_refused():
    with pytest.raises(ValueError, match="Unterminated string"):
        jsonc.loads('{"a": "' + '\\"' * 500_000)
