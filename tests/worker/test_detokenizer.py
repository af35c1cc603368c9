"""Tests of incremental detokenization and stop strings."""

from hypothesis import given
from hypothesis import strategies as st

from kvatlas.worker.detokenizer import IncrementalDetokenizer

PIECE = st.text("ab é€", min_size=1, max_size=3)


@given(text=st.text("ab é€"), stops=st.lists(PIECE, max_size=3), cuts=st.data())
def test_the_pieces_add_up_to_the_text_before_the_stop_that_ends_first(text, stops, cuts):
    data = text.encode()
    vocabulary = [b"prompt"]
    while data:
        size = cuts.draw(st.integers(1, 4))
        vocabulary.append(data[:size])
        data = data[size:]

    def decode(tokens):
        return b"".join(vocabulary[token] for token in tokens).decode(errors="replace")

    detokenizer = IncrementalDetokenizer(decode, [0], stops)
    sent = ""
    for token in range(1, len(vocabulary)):
        sent += detokenizer.add(token)
        if detokenizer.stopped_by:
            break
    else:
        sent += detokenizer.finish()
    found = [(text.index(stop) + len(stop), text.index(stop)) for stop in stops if stop in text]
    assert sent == text[: min(found, key=lambda place: place[0])[1] if found else None]


def test_a_first_token_keeps_the_space_that_it_would_lose_on_its_own():
    words = [" a", " b"]
    detokenizer = IncrementalDetokenizer(
        lambda tokens: "".join(words[t] for t in tokens).lstrip(), [0]
    )
    assert [detokenizer.add(1), detokenizer.add(0)] == [" b", " a"]
