"""The pure rules of hooks and of an agent's tool limits."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from plugbox.agents import catalogue
from plugbox.agents.tool_rules import Rule, ToolLimits, listed_names, mcp_names
from plugbox.agents.verdicts import Verdict, combine, read_verdict

KEYS = "hookSpecificOutput permissionDecision decision reason continue updatedInput additionalContext systemMessage"
JSON = st.recursive(
    st.none() | st.booleans() | st.sampled_from(["deny", "block", "allow", ""]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYS.split()), inner, max_size=3),
)


def decides(decision):
    return json.dumps({"hookSpecificOutput": {"permissionDecision": decision, "permissionDecisionReason": "Why."}})


@pytest.mark.parametrize(
    ("event", "status", "stdout", "verdict"),
    [
        ("PreToolUse", 0, "chatter", Verdict()),
        ("SessionStart", 0, "{plain text\n", Verdict(context="{plain text")),
        ("PreToolUse", 2, decides("allow"), Verdict(blocked="stderr")),
        ("PreToolUse", 1, decides("deny"), Verdict(blocked="Why.")),
        ("PreToolUse", 0, decides("allow"), Verdict()),
        ("Stop", 0, '{"decision": "block", "reason": "More."}', Verdict(blocked="More.")),
        ("SessionStart", 2, "", Verdict(message="It failed, which stops nothing. stderr")),
        ("PreToolUse", 1, decides("allow"), Verdict(message="It failed, which stops nothing. stderr")),
        (
            "PreToolUse",
            0,
            decides("deny")[:-1],
            Verdict(message="Its output is not one JSON object, so it stops nothing."),
        ),
        ("PreToolUse", 0, '\ufeff{"decision": "block", "reason": "No \\ud83d"}', Verdict(blocked="No ?")),
        ("PostToolUse", 0, '{"continue": false, "stopReason": "Done."}', Verdict(halted="Done.")),
        ("UserPromptSubmit", 0, "x" * 20_000, Verdict(context="x" * 10_000)),
    ],
    ids=range(12),
)
def test_a_hooks_status_and_output_are_read_as_claude_code_reads_them(event, status, stdout, verdict):
    assert read_verdict(event, status, stdout, "stderr\n") == verdict


def test_a_hook_that_asks_for_approval_blocks():
    assert "nobody is there" in read_verdict("PreToolUse", 0, decides("ask"), "").blocked


@given(st.lists(JSON, max_size=3), st.integers(0, 3))
def test_no_output_of_other_hooks_undoes_a_refusal(outputs, place):
    verdicts = [read_verdict("PreToolUse", 0, json.dumps(output), "") for output in outputs]
    verdicts.insert(place, read_verdict("PreToolUse", 2, "", "No."))
    assert "No." in combine(verdicts).blocked


@pytest.mark.parametrize(
    ("matcher", "names"),
    [("", set()), ("*", set()), ("Edit|Write", {"Edit", "Write"}), ("a-b, c", {"a-b", "c"}), ("^Bash$", None)],
)
def test_a_matcher_is_a_list_of_names_or_else_a_regular_expression(matcher, names):
    assert listed_names(matcher) == names


@pytest.mark.parametrize(
    ("command", "permitted", "touched"),
    [
        ("git diff", True, True),
        ("git diff HEAD 2>&1 | git diff --stat >/dev/null", True, True),
        ("git difftool", False, False),
        ("cd x && git diff", False, True),
        ("git diff\nrm x", False, True),
        ("git diff & rm x", False, True),
        ("git diff > x", False, True),
        ("echo $(git diff)", False, True),
        ("git diff `rm x`", False, True),
        ("", False, False),
    ],
)
def test_a_rule_permits_a_script_only_if_it_covers_all_its_commands(command, permitted, touched):
    for rule in "Bash(git diff:*)", "Bash(git diff *)":
        assert ToolLimits([rule]).permits(["Bash"], {"command": command}) == permitted
        assert Rule.parse(rule).touches(["Bash"], {"command": command}) == touched


@pytest.mark.parametrize(
    ("path", "permitted"),
    [("docs/a.md", True), ("/workspace/docs/x/a.md", True), ("docs/../a.md", False), ("/docs/a.md", False)],
)
def test_a_rule_about_files_is_relative_to_the_workspace(path, permitted):
    assert ToolLimits(["Edit(./docs/**/*.md)"]).permits(["Edit"], {"file_path": path}) == permitted


@pytest.mark.parametrize(
    ("tool", "arguments", "within", "outside"),
    [
        ("Grep", {"path": "docs"}, True, False),
        ("Grep", {"path": "src", "file_path": "docs/x"}, False, True),
        ("Grep", {"file_path": "docs/x"}, False, False),
        ("Glob", {"path": "docs", "pattern": "**/*.md"}, True, False),
        ("Glob", {"path": "docs", "pattern": "**/../*"}, False, False),
        ("Glob", {"path": "src", "pattern": "/workspace/docs/*"}, True, False),
        ("Read", {"path": "docs/x", "file_path": "src/x"}, False, True),
    ],
)
def test_a_call_is_judged_by_the_place_that_its_tool_uses(tool, arguments, within, outside):
    rules = [f"{tool}(docs/**)"]
    assert ToolLimits(rules).permits([tool], arguments) == within
    assert ToolLimits(None, rules).permits([tool], arguments) == outside


def test_an_mcp_tool_goes_by_either_name_and_a_denial_wins():
    ping, drop, other = (mcp_names("kit", [name], tool) for name, tool in (("s", "ping"), ("s", "drop"), ("s2", "t")))
    for allowed in "mcp__s", "mcp__s__*", "mcp__plugin_kit_s":
        limits = ToolLimits([allowed], ["mcp__s__drop"])
        assert [limits.access(names) for names in (ping, drop, other, ["Bash"])] == ["all", "none", "none", "none"]
    assert (ToolLimits([]).access(["Read"]), ToolLimits(None, ["Bash(rm:*)"]).access(["Bash"])) == ("none", "some")


def test_a_patch_is_a_call_for_each_file_that_it_touches():
    patch = (
        "*** Begin Patch\n*** Delete File: a\n*** Update File: b\n*** Move to: x/../c\n@@\n k\n-o\n+n\n*** End Patch"
    )
    calls = catalogue.find("codex").standard_calls("Bash", {"command": f"apply_patch <<EOF\n{patch}\nEOF"})
    assert [(tool, given.get("file_path")) for tool, given in calls] == [
        ("Bash", None),
        *(("Edit", f"/workspace/{name}") for name in "abc"),
    ]
    assert (calls[-1][1]["old_string"], calls[-1][1]["new_string"]) == ("k\no", "k\nn")
