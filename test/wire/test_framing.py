from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stdiobox.wire import sse
from stdiobox.wire.lines import LineFramer, Overlong

PIECES = [
    b"\n",
    b"\r",
    b"\r\n",
    b"\xef\xbb\xbf",
    b" ",
    b"a",
    "é\u2028".encode(),
    b"data:",
    b"id: 1",
    b"xxxxxxx",
]
STREAMS = st.lists(st.sampled_from(PIECES), max_size=60).map(b"".join)
CUTS = st.lists(st.integers(0, 200), max_size=20)


def cut(data, places):
    return [data[start:end] for start, end in pairwise([0, *sorted(places), None])]


@given(STREAMS, CUTS, st.integers(1, 30))
def test_any_cutting_gives_the_same_lines(data, places, limit):
    expected = []
    for line in data.split(b"\n"):
        text = line.removeprefix(b"\xef\xbb\xbf").removesuffix(b"\r")
        if len(line) > limit or text.strip():
            expected.append(Overlong(line[:limit]) if len(line) > limit else text)
    framer = LineFramer(limit)
    assert [line for piece in cut(data, places) for line in framer.feed(piece)] + framer.finish() == expected


def test_a_line_that_never_ends_is_reported_once_and_not_held():
    framer = LineFramer(10)
    assert [line for _ in range(1000) for line in framer.feed(b"x" * 7)] == [Overlong(b"x" * 10)]
    assert framer.feed(b"\nnext\n") == [b"next"]


@given(STREAMS, CUTS)
def test_any_cutting_gives_the_same_events(data, places):
    parser = sse.EventParser(10_000)
    in_pieces = [event for piece in cut(data, places) for event in parser.feed(piece)]
    assert in_pieces == sse.EventParser(10_000).feed(data)


def test_an_encoded_event_reads_back_whatever_line_ends_it_holds():
    assert sse.EventParser(100).feed(sse.encode(b"{\r\n1\r2\n}")) == [sse.Event(b"{\n1\n2\n}")]


def test_an_event_over_the_limit_is_refused_and_many_small_ones_are_not():
    parser = sse.EventParser(20)
    assert len(parser.feed(b"data: 1234567890\n\n" * 50)) == 50
    with pytest.raises(sse.EventTooLarge):
        parser.feed(b"data: 1234567890\n" * 2)
