from hypothesis import given
from hypothesis import strategies as st

from kvatlas.worker.text import TextStream

PIECE = st.text("ab é€", min_size=1, max_size=3)


@given(text=st.text("ab é€"), stops=st.lists(PIECE, max_size=3), cuts=st.data())
def test_the_pieces_add_up_to_the_text_before_the_stop_that_ends_first(text, stops, cuts):
    data, vocabulary = text.encode(), [b"prompt"]
    while data:
        size = cuts.draw(st.integers(1, 4))
        vocabulary, data = [*vocabulary, data[:size]], data[size:]

    def decode(tokens):
        return b"".join(vocabulary[token] for token in tokens).decode(errors="replace")

    stream, sent = TextStream(decode, [0], stops), ""
    for token in range(1, len(vocabulary)):
        sent += stream.add(token)
        if stream.stopped_by:
            break
    else:
        sent += stream.finish()
    found = [(text.index(stop) + len(stop), text.index(stop)) for stop in stops if stop in text]
    assert sent == text[: min(found, key=lambda place: place[0])[1] if found else None]


def test_a_first_token_keeps_the_space_that_it_would_lose_on_its_own():
    words = [" a", " b"]
    stream = TextStream(lambda tokens: "".join(words[t] for t in tokens).lstrip(), [0])
    assert [stream.add(1), stream.add(0)] == [" b", " a"]
