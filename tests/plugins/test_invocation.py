"""A command's prompt is filled in one pass, and an argument never becomes shell code."""

import os
import random
import subprocess

import pytest

from plugbox.errors import InvalidInput
from plugbox.plugins.configuration.invocation import Shell, expand_command
from plugbox.plugins.formats.placeholders import Places
from plugbox.plugins.model import Command

PLACES = Places(root="/root dir", data="/data", project="/workspace")


def rendered(prompt, arguments, cwd=None, **fields):
    command = Command(name="do", plugin="demo", path="commands/do.md", prompt=prompt, **fields)
    return "".join(
        subprocess.check_output(part.argv, env=os.environ | part.env, cwd=cwd, text=True)
        if isinstance(part, Shell)
        else part
        for part in expand_command(command, arguments, None, PLACES)
    )


@pytest.mark.parametrize(
    ("prompt", "arguments", "expected"),
    [
        ("Fix $ARGUMENTS.", 'a "b c"', 'Fix a "b c".'),
        ("$1 then $0, $ARGUMENTS[1]", 'a "b c"', "b c then a, b c"),
        ("$0 costs $5", "it's", "it's costs $5"),
        ("Go.", "now", "Go.\n\nARGUMENTS: now"),
        ("Go.", "", "Go."),
        ("$ARGUMENTS", "$0 !`id` ${CLAUDE_PLUGIN_ROOT}", "$0 !`id` ${CLAUDE_PLUGIN_ROOT}"),
        ("${CLAUDE_SKILL_DIR} $HOME ${OTHER}", "", "/root dir/commands $HOME ${OTHER}"),
        ("Got !`printf '<%s>' $ARGUMENTS`", 'a "b c" *', "Got <a><b c><*>"),
        ("!`printf '<%s>' \"x $ARGUMENTS\" 'y $0'`", "a  b", "<x a  b><y a>"),
        ("!`printf '<%s>' \"$(printf %s '$0')\"`", "'a  b'", "<a  b>"),
        ("```!\nprintf '<%s>' ${CLAUDE_PLUGIN_ROOT}/x\n```", "", "</root dir/x>"),
        ("!`printf '<%s>' from=$0 to=$1`", "main", "<from=main><to=>"),
        ("```!\n# don't\nprintf '<%s>' $0 a#b\n```", "x", "<x><a#b>"),
        ("```!\ncat <<EOF\nit's $ARGUMENTS $((1+1))\nEOF\nprintf %s $0\n```", "a b", "it's a b 2\na"),
        ("```!\ncat <<'EOF'\n$ARGUMENTS $HOME \\ $(id)\nEOF\n```", "$(id) 'b'", "$(id) 'b' $HOME \\ $(id)\n"),
        ("Hello!`echo no`", "", "Hello!`echo no`"),
    ],
)
def test_a_prompt_is_filled(prompt, arguments, expected):
    assert rendered(prompt, arguments) == expected


def test_named_arguments_are_filled_and_missing_ones_are_empty():
    assert rendered("$issue/$branch/$other", "7", argument_names=("issue", "branch")) == "7//$other"


def test_no_argument_becomes_shell_code(tmp_path):
    pieces = ["$(touch x)", "`touch x`", ";touch x;", "'", '"', "\\", "\n", " ", "$0", "!`touch x`", ">x", "&&", "#"]
    chance = random.Random(1)
    for _ in range(30):
        arguments = "a" + "".join(chance.choices(pieces, k=5))
        prompt = '!`: $ARGUMENTS $0 "$(echo $1)"; printf %s "$ARGUMENTS" \'$ARGUMENTS\'`'
        assert rendered(prompt, arguments, tmp_path) == arguments * 2
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("script", ["[[ $0 -gt 0 ]]", "echo $(( $ARGUMENTS + 1 ))"])
def test_an_argument_that_arithmetic_would_run_is_refused(script):
    with pytest.raises(InvalidInput, match="passes its arguments to a shell"):
        rendered(f"!`{script}`", "'a[$(echo ran)]'")
    assert rendered("$0 !`printf ok`", "'a[$(echo ran)]'") == "a[$(echo ran)] ok"
