from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pyllama.common.generation.text_stream import TextStream


def streamed(pieces, stops=()):
    stream = TextStream(stops)
    return "".join(stream.push(piece) for piece in pieces) + stream.push(b"", last=True)


def divided(data, cuts):
    edges = [0, *sorted(cuts), len(data)]
    return [data[start:stop] for start, stop in pairwise(edges)]


@given(st.integers(0, 9), st.lists(st.integers(0, 9)))
def test_chunks_join_to_the_unstreamed_text_wherever_it_is_cut(length, cuts):
    data = "🦙歪é".encode()[:length]
    assert streamed(divided(data, cuts)) == data.decode(errors="replace")


@pytest.mark.parametrize(
    ("stops", "expected"),
    [
        (["o th"], "one tw"),
        (["three!"], "one two three"),
        (["tw"], "one "),
        (["e two t", "tw"], "one "),
        ([""], "one two three"),
    ],
)
@given(cuts=st.lists(st.integers(0, 13)))
def test_stop_strings(stops, expected, cuts):
    assert streamed(divided(b"one two three", cuts), stops) == expected


def test_only_what_may_start_a_stop_string_is_held_back():
    stream = TextStream(["three!"])
    assert [stream.push(piece) for piece in (b"one t", b"wo th", b"ree", b"?")] == ["one ", "two ", "", "three?"]
