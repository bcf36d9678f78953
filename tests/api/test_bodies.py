"""The bound on a JSON body's number of values."""

import json

from hypothesis import given, settings
from hypothesis import strategies as st

from plugbox.plugins.formats.documents import has_more_values

TEXTS = st.text('\\",[{é')
VALUES = st.recursive(
    TEXTS | st.integers(), lambda inner: st.lists(inner) | st.dictionaries(TEXTS, inner), max_leaves=12
)


def marks(value):
    if isinstance(value, dict | list):
        return max(len(value), 1) + sum(map(marks, value.values() if isinstance(value, dict) else value))
    return 0


@settings(max_examples=200)
@given(VALUES, st.integers(1, 9))
def test_only_what_lies_outside_strings_counts_wherever_the_text_is_cut(value, step):
    text = json.dumps(value).encode()
    assert has_more_values(text, marks(value) - 1, step) and not has_more_values(text, marks(value), step)
