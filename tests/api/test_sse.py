import itertools

from hypothesis import given
from hypothesis import strategies as st

from kvatlas.api.sse import EventBuffer, event_data, split_events

EVENTS = [b'data: {"a":1}\n\n', b": ping\r\n\r\n", b"event: x\r\ndata:1\r\ndata:2\r\n\r\n"] * 2
STREAM = b"".join(EVENTS) + b"data: unfinished"


@given(st.sets(st.integers(1, len(STREAM) - 1)))
def test_events_come_out_whole_and_at_once_wherever_the_stream_is_cut(cuts):
    buffer, out = EventBuffer(), []
    ends = list(itertools.accumulate(map(len, EVENTS)))
    for start, end in itertools.pairwise([0, *sorted(cuts), len(STREAM)]):
        out += split_events(buffer.complete(STREAM[start:end]))
        assert out == EVENTS[: sum(one <= end for one in ends)]
    assert buffer.rest() == b"data: unfinished"


def test_data_lines_are_joined():
    assert [event_data(event) for event in EVENTS[:3]] == [b' {"a":1}', b"", b"1\n2"]
