import re
import tracemalloc
from itertools import pairwise

from hypothesis import given, settings
from hypothesis import strategies as st

from plugbox_bridge.sse import EventParser

BOM = b"\xef\xbb\xbf"
PARTS = [b"data", b"data:", b"data: ", b"event: e", b"id:", b"retry:", b":", b" ", b"7", b"\0", BOM, "é".encode()]
streams = st.lists(st.sampled_from([*PARTS, b"\n", b"\r", b"\r\n", b"\n\n", b"\ndata:"]), max_size=40).map(b"".join)


def by_the_standard(stream):
    """The algorithm of the HTML standard, on the whole stream at once."""
    events, data, kind, key, last_id, retry = [], [], b"", None, None, None
    for line in re.split(rb"\r\n|\r|\n", stream.removeprefix(BOM))[:-1]:
        name, value = re.fullmatch(rb"([^:]*)(?:: ?(.*))?", line).groups(b"")
        if not line:
            events += [(kind or b"message", b"\n".join(data))] if data else []
            data, kind, last_id = [], b"", key
        elif name == b"data":
            data.append(value)
        elif name == b"event":
            kind = value
        elif name == b"id" and b"\0" not in value:
            key = value
        elif name == b"retry" and value.isdigit():
            retry = int(value)
    return events, last_id, retry


@settings(max_examples=500)
@given(streams, st.lists(st.integers(0, 150)) | st.just(range(300)))
def test_a_stream_is_read_as_the_standard_says_however_it_is_cut(stream, cuts):
    parser = EventParser(1000)
    events = [event for a, b in pairwise([0, *sorted(cuts), 999]) for event in parser.feed(stream[a:b])]
    assert (events, parser.last_id, parser.retry_ms) == by_the_standard(stream)


def test_an_oversized_event_keeps_its_id_and_the_next_is_read():
    (_, big), small = EventParser(100).feed(b'data: {"result":"%b",\ndata: "id":4}\n\ndata: {}\n\n' % (b"x" * 50_000))
    assert (big.id, small) == (4, (b"message", b"{}"))


def test_endless_fields_take_bounded_memory():
    parser, piece = EventParser(1 << 20), b"x" * 65536
    tracemalloc.start()
    try:
        for start in b"data: ", b"\n: ", b"\nid: ":
            assert not any(parser.feed(chunk) for chunk in [start, *[piece] * 500])
        assert tracemalloc.get_traced_memory()[1] < 3 << 20
    finally:
        tracemalloc.stop()
