import subprocess
import sys
import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from plugbox.plugins.formats.frontmatter import plain_fields, yaml_fields
from tests.support.packages import Link, names, paths, skill, whole, write

ALIAS_BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(50))
BROKEN = {
    "no frontmatter": ("bad", "Only text.", 1),
    "unclosed": ("bad", "---\nname: bad\ndescription: x\n", 1),
    "empty": ("bad", "---\n---\n", 1),
    "not yaml": ("bad", skill("bad", "Use when: asked"), 3),
    "a list": ("bad", "---\n- bad\n---\n", 2),
    "no name": ("bad", "---\ndescription: x\n---\n", 1),
    "empty name": ("bad", skill('""'), 2),
    "other name": ("bad", skill("other"), 2),
    **{name[:9]: (name, skill(name), 2) for name in ("a" * 65, "Bad", "-bad", "bad-", "b--d", "b_d")},
    "no description": ("bad", "---\nname: bad\n---\n", 1),
    "empty description": ("bad", skill("bad", ""), 3),
    "long description": ("bad", skill("bad", "x" * 1025), 3),
    "listed description": ("bad", skill("bad", "[a]"), 3),
    "long compatibility": ("bad", skill("bad", more=f"compatibility: {'x' * 501}\n"), 4),
    "repeated key": ("bad", skill("bad", more="name: bad\n"), 4),
    "alias bomb": ("bad", skill("bad", more=ALIAS_BOMB), 5),
    "deep": ("bad", skill("bad", more="metadata: " + "[" * 500_000 + "\n"), 4),
    "oversized": ("bad", skill("bad", more="# filler\n" * 120_000), 1),
    "not utf-8": ("bad", skill("bad", "é").encode("latin-1"), 3),
    "control character": ("bad", skill("bad", "\x01"), 3),
    "no-break space": ("bad", "---\nname: bad\ndescription:\xa0x\n---\n", 3),
}


@pytest.mark.parametrize(("folder", "text", "line"), BROKEN.values(), ids=BROKEN)
def test_a_broken_skill_is_skipped_alone(loaded, folder, text, line):
    plugin = loaded(whole({f"skills/{folder}/SKILL.md": text}))
    [found] = plugin.skipped
    assert (found.path, found.file, found.line) == (f"skills/{folder}", f"skills/{folder}/SKILL.md", line)
    assert found.rule and found.fix
    assert (names(plugin.skills), names(plugin.mcp_servers)) == (["good"], ["good"])


@pytest.mark.parametrize(
    "path",
    [
        "skills/SKILL.md",
        "skills/other/notes.md",
        "skills/other/SKILL.md/inner",
        "skills/other/skill.md",
        "skills/group/other/SKILL.md",
        "skills/good/other/SKILL.md",
        "commands/other/SKILL.md",
        "com.example.client/skills/other/SKILL.md",
        "hooks/hooks.json",
        "agents/other.md",
    ],
)
def test_what_is_not_a_skill_is_neither_loaded_nor_skipped(loaded, path):
    plugin = loaded(whole({path: skill("other")}), strict=path.endswith(".json"))
    assert (names(plugin.skills), plugin.skipped) == (["good"], ())


@pytest.mark.parametrize(
    ("name", "text", "description"),
    [
        ("2024", skill("2024", "no"), "no"),
        ("a" * 64, skill("a" * 64, "é" * 1024), "é" * 1024),
        ("folded", skill("folded", ">\n  One\n  two."), "One two."),
        ("dashes", skill("'dashes'", '"a --- b: c"', "metadata:\n  v: 1\n"), "a --- b: c"),
        ("заметки", skill("заметки"), "Does one thing."),
        (unicodedata.normalize("NFD", "café"), skill("café"), "Does one thing."),
        ("binary", skill("binary").encode() + b"\xff" * (2 << 20), "Does one thing."),
    ],
    ids=lambda value: repr(value[:8]),
)
def test_a_conforming_skill_loads(loaded, name, text, description):
    plugin = loaded(whole({"skills/good/SKILL.md": None, f"skills/{name}/SKILL.md": text}))
    assert [(it.name, it.description, it.folder) for it in plugin.skills] == [(name, description, f"skills/{name}")]
    assert plugin.warnings == ()


def test_an_unknown_key_loads_with_a_warning(loaded):
    plugin = loaded(whole({"skills/hint/SKILL.md": skill("hint", more="argument-hint: [file]\n")}))
    [found] = plugin.warnings
    assert (names(plugin.skills), found.path, found.line) == (["good", "hint"], "skills/hint", 4)
    assert "argument-hint" in found.reason


@pytest.mark.parametrize("content", ["a file", Link("../outside")])
def test_skills_that_is_no_folder_of_the_package_costs_only_the_skills(loaded, tmp_path, content):
    write(tmp_path, {"outside/other/SKILL.md": skill("other")})
    plugin = loaded(whole({"skills/good/SKILL.md": None, "skills": content}))
    assert (plugin.skills, paths(plugin.skipped), names(plugin.mcp_servers)) == ((), ["skills"], ["good"])


@pytest.mark.parametrize("tail", ["", "/SKILL.md"])
def test_a_skill_outside_the_root_is_skipped(loaded, tmp_path, tail):
    write(tmp_path, {"other/SKILL.md": skill("other")})
    plugin = loaded(whole({f"skills/other{tail}": Link(f"{tmp_path}/other{tail}")}))
    assert (names(plugin.skills), paths(plugin.skipped), plugin.warnings) == (["good"], ["skills/other"], ())


def test_a_linked_skill_inside_the_root_loads(loaded):
    plugin = loaded(whole({"skills/other": Link("../shared"), "shared/SKILL.md": skill("other")}))
    assert names(plugin.skills) == ["good", "other"]


VALUES = st.text(st.sampled_from("ab1 :#-'\"[]{},&*!|>%@`?\t\u00a0\u0085\u2028\ufeffé_~.\\"), max_size=6)


FORMS = st.sampled_from(["{}: a{}", "{}: <{}", "{}: '{}'", '{}: "{}"', "{}: [a{}]", "{}: [a, '{}']", "{}: {}"])
LINES = st.builds(str.format, FORMS, st.sampled_from(["name", "b-C", "null"]), VALUES)


BELOW = st.builds(
    str.format, st.sampled_from(["  {}", "  a{}", "  - a{}", "  - '{}'", " a{}", "   a{}", "{}", ""]), VALUES
)
BLOCKS = st.builds(
    lambda sign, below: [f"key:{sign}", *below],
    st.sampled_from(["", " >", " >-", " |", " |-"]),
    st.lists(BELOW, max_size=4),
)


@settings(max_examples=1000)
@given(st.lists(LINES | VALUES, max_size=2) | BLOCKS)
def test_the_quick_reading_of_frontmatter_agrees_with_yaml(lines):
    lines = [*lines, ""]  # The closing line's break.
    if (fields := plain_fields(lines)) is not None:
        assert fields == yaml_fields("SKILL.md", "\n".join(lines), 64)


def test_loading_a_plain_folder_imports_nothing_heavy(tmp_path, home):
    code = (
        "import sys; before = set(sys.modules); from plugbox.plugins.loading import load; "
        "assert load(sys.argv[1]).skills; print(*set(sys.modules) - before)"
    )
    command = [sys.executable, "-c", code, write(tmp_path, whole())]
    modules = subprocess.check_output(command, text=True, env={"PLUGBOX_HOME": str(home)}).split()
    assert not {"yaml", "tarfile", "zipfile", "tempfile", "shutil", "structlog", "subprocess"} & set(modules)
