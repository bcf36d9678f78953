import json
import tracemalloc
from itertools import pairwise

from hypothesis import given, settings
from hypothesis import strategies as st

from plugbox_bridge.lines import LineSplitter, Oversized

quick = settings(max_examples=150)
tricky = st.text(alphabet='"\\{}[],:id é', max_size=12)
values = st.recursive(
    st.integers() | tricky,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.just("id") | tricky, inner, max_size=3),
    max_leaves=6,
)


def split(limit, data, cuts=()):
    splitter = LineSplitter(limit)
    bounds = [0, *sorted(cuts), len(data)]
    return [line for a, b in pairwise(bounds) for line in splitter.feed(data[a:b])] + splitter.finish()


@quick
@given(st.lists(st.sampled_from([b"a", b"bcd", b"\n", b"\r\n"])), st.lists(st.integers(0, 40)), st.integers(1, 8))
def test_lines_do_not_depend_on_how_the_stream_is_cut(parts, cuts, limit):
    data = b"".join(parts)
    found = [None if isinstance(line, Oversized) else line for line in split(limit, data, cuts)]
    assert found == [line if len(line) <= limit else None for line in data.splitlines() if line]


@quick
@given(st.integers() | tricky, values, tricky, st.permutations(["jsonrpc", "id", "method", "params"]))
def test_an_oversized_line_keeps_its_own_id_and_not_a_nested_one(key, decoy, filler, order):
    params = {"id": decoy, "big": (filler + "x") * 9000, "last": {"id": decoy}}
    members = {"jsonrpc": "2.0", "id": key, "method": "m", "params": params}
    line = json.dumps({name: members[name] for name in order}).encode()
    big, after = split(5000, line + b"\n{}\n", [100, 7000])
    assert (big.id, big.method, big.size, after) == (key, "m", len(line), b"{}")


def test_an_oversized_line_without_an_id_of_its_own_has_none():
    (big,) = split(100, json.dumps({"result": {"id": 1, "text": "x" * 10_000, "more": {"id": 2}}}).encode())
    assert (big.id, big.method) == (None, None)


def test_an_endless_line_takes_bounded_memory():
    splitter, piece = LineSplitter(1 << 20), b"x" * 65536
    tracemalloc.start()
    try:
        assert not any(splitter.feed(piece) for _ in range(2000))
        assert tracemalloc.get_traced_memory()[1] < 3 << 20
    finally:
        tracemalloc.stop()
