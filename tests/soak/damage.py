"""Strategies that damage a sound document in a few places, so that most of a parser still runs."""

import json
import re
from contextlib import contextmanager
from copy import deepcopy

from hypothesis import strategies as st

from plugbox.errors import PlugboxError

PIECES = (
    *("", " ", "\t", "\n", "\r\n", "\0", "\x1b[2J", "\u2028", "\ufeff", "é", "İ", "ß", "²", "٣", "😀", "a", "x" * 300),
    *("/", "\\", ".", "..", "../", "./", "~", "~nobody-here/", "*", "**/", "?", "#", "%", "%zz", "@", ":", "::", "://"),
    *("[", "]", "{", "}", "(", ")", "'", '"', "`", "=", "==", ",", ";", "&&", "|", "!", "-", "--", "---\n", "- ", ": "),
    *("$", "${", "${A}", "${A:-", "${PLUGIN_ROOT}", "${user_config.dir}", "${input:key}", "$0", "$(", "<<E\n", "!`"),
    *("0", "-1", ":99999", "9" * 5000, "&a ", "*a", "<<: ", "!!set ", "!!binary ", "!!int ", "? ", "2001-13-01"),
)
ODD = (None, True, False, 0, -1, 1.5, 1e308, 1 << 70, "", "a", [], [[]], [None], ["a"], [1], [{}], {}, {"": None})
_CHANGES = ("insert", "insert", "insert", "text", "odd", "odd", "delete", "rename", "list", "graft")
#: Hypothesis's own choices favour the first of each list, and here every place and piece is worth the same.
_chances = st.randoms(use_true_random=True)


def _spliced(chance, text):
    """A third of all pieces go first and a third last, where parsers look most."""
    at = chance.choice([0, len(text), chance.randint(0, len(text))])
    return text[:at] + chance.choice(PIECES) + text[at:]


def _slots(holder):
    for key, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
        yield holder, key
        if isinstance(value, dict | list):
            yield from _slots(value)


@st.composite
def damaged(draw, sound, odd=ODD):
    """A JSON value with up to three members changed, renamed, moved or deleted."""
    chance, top = draw(_chances), [deepcopy(sound)]
    for change in chance.choices(_CHANGES, k=chance.randint(1, 3)):
        (holder, key), (source, name) = chance.choices(list(_slots(top)), k=2)
        match change:
            case "insert" if isinstance(holder[key], str):
                holder[key] = _spliced(chance, holder[key])
            case "delete" if holder is not top:
                del holder[key]
            case "rename" if isinstance(key, str):
                holder[_spliced(chance, chance.choice([key, key, ""]))] = holder.pop(key)
            case "list":
                holder[key] = [holder[key]]
            case "graft":
                holder[key] = deepcopy(source[name])
            case _:
                holder[key] = deepcopy(chance.choice(PIECES if change == "text" else odd))
    return top[0]


@st.composite
def damaged_text(draw, text, pieces=PIECES):
    """Text with up to three stretches replaced."""
    chance = draw(_chances)
    for piece in chance.choices(pieces, k=chance.randint(1, 3)):
        words = [found.start() for found in re.finditer(r"(?m)(?<= )\S|^|$", text)]
        at = chance.choice([chance.choice(words), chance.randint(0, len(text))])
        text = text[:at] + piece + text[at + chance.choice([0, 0, 0, 1, 3, 12]) :]
    return text


@st.composite
def damaged_json(draw, sound):
    """The text of a JSON file, damaged in its values or, less often, in its syntax."""
    if draw(_chances).random() < 0.8:
        return json.dumps(draw(damaged(sound)))
    return draw(damaged_text(json.dumps(sound, indent=1), PIECES + ("\\ud83d", "\\u0000", "NaN", "1e999", "/*") * 8))


@contextmanager
def taken_or_refused():
    """Any other error than Plugbox's own fails the test, as does one that blames Plugbox or cannot be sent."""
    try:
        yield
    except PlugboxError as error:
        assert error.status != 500 and len(error.message.split()) > 2, error.message
        error.message.encode()
