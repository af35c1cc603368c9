"""These tests compare the array readers with the standard parsers, on valid and damaged input."""

import json
from array import array

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvatlas._native import hashes_from_json, json_end, json_shape, pack_batch, tokens_from_json
from tests.support.wire import removed, stored

TOKEN = st.one_of(*(st.integers(0, top) for top in (9, 300, 200_000, 10**8, 2**32 - 1)))
HASH = st.integers(-(2**63), 2**64 - 1)
SEPARATOR = st.sampled_from([",", ", ", " ,\r\n\t"])
ANYTHING = st.recursive(
    st.none() | st.booleans() | HASH | st.floats(allow_nan=False) | st.text() | st.binary()
    | st.builds(msgspec.msgpack.Ext, st.just(1), st.binary(max_size=20)),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=20,
)  # fmt: skip


def json_text(values, separator):
    return f"[{separator.join(map(str, values))}]".encode()


def damaged(data, text):
    text = bytearray(text)
    for _ in range(data.draw(st.integers(1, 3))):
        at = data.draw(st.integers(0, len(text)))
        odd = st.sampled_from([b"0", b",", b" ", b"-", b"]", b".", b"e", b":", b"/", b"\xff"])
        text[at : at + data.draw(st.integers(0, 2))] = data.draw(odd | st.binary(max_size=2))
    return bytes(text)


@given(st.lists(TOKEN, max_size=40), st.integers(1, 40), SEPARATOR)
def test_json_tokens_are_read_and_what_follows_is_left(values, times, separator):
    text = json_text(values * times, separator)
    tokens, length = tokens_from_json(text + b',"next":[1,2,3' + b",4" * 80)
    assert (array("I", tokens).tolist(), length) == (values * times, len(text))


@given(st.lists(HASH), SEPARATOR)
def test_json_hashes_may_be_signed(values, separator):
    hashes, _ = hashes_from_json(json_text(values, separator))
    assert array("Q", hashes).tolist() == [value % 2**64 for value in values]


@settings(max_examples=1500)
@given(st.data(), st.lists(st.integers(0, 200_000), min_size=1, max_size=8), SEPARATOR)
def test_damaged_json_is_refused_or_read_as_the_standard_parser_reads_it(data, values, separator):
    text = damaged(data, json_text(values * 30, separator))
    try:
        expected, _ = json.JSONDecoder().raw_decode(text.decode("latin-1").lstrip(" \t\r\n"))
        valid = isinstance(expected, list) and b"-" not in text.partition(b"]")[0]
        valid = valid and all(type(v) is int and v < 2**32 for v in expected)
    except ValueError:
        valid = False
    if valid:
        assert array("I", tokens_from_json(text)[0]).tolist() == expected
    else:
        with pytest.raises(ValueError, match="integer"):
            tokens_from_json(text)


@pytest.mark.parametrize("odd", ["", " ", "01", " 00", "1 2", "  ", "1e3", "12345678x", "," * 500])
def test_a_bad_token_is_named_wherever_it_lies_among_short_ones(odd):
    for position in range(70):
        text = json_text([7] * position + [odd] + [123456] * 30, ",")
        with pytest.raises(ValueError, match=f"element {position} "):
            tokens_from_json(text)


@pytest.mark.parametrize("bad", [2**64, -(2**63) - 1, "1.5", '"1"', "01", "-"])
def test_a_json_hash_out_of_range_is_named(bad):
    with pytest.raises(ValueError, match="element 1 "):
        hashes_from_json(f"[1,{bad}]".encode())


def packed(*events):
    return msgspec.msgpack.decode(pack_batch(msgspec.msgpack.encode([1.5, events, 3, "more"])))


@given(st.lists(HASH | st.binary(max_size=40)), st.lists(TOKEN), ANYTHING)
def test_packing_changes_only_hashes_and_tokens(hashes, tokens, other):
    labels = [h % 2**64 if isinstance(h, int) else int.from_bytes(h[-8:]) for h in hashes]
    labels = array("Q", labels).tobytes()
    packed_tokens = array("I", tokens).tobytes()
    assert packed(
        {"first": other, **stored(hashes, tokens)}, ["BlockStored", hashes, other, tokens, other]
    ) == [
        1.5,
        [
            {"first": other, **stored(labels, packed_tokens)},
            ["BlockStored", labels, other, packed_tokens, other],
        ],
        3,
        "more",
    ]


@pytest.mark.parametrize(
    ("keys", "expected"), [([None] * 20, None), ([None, ["salt"]], [None, ["salt"]]), (7, 7)]
)
def test_extra_keys_become_nil_only_if_no_block_has_any(keys, expected):
    as_array = ["BlockStored", [], None, [], 16, None, "GPU", None, keys, 3]
    one, other = packed({**stored([], []), "extra_keys": keys, "last": 3}, as_array)[1]
    assert [one["extra_keys"], one["last"]] == other[8:] == [expected, 3]


def test_only_neighbouring_removals_that_agree_are_merged():
    cpu = {"medium": "CPU"}
    store = stored([], [])
    events = [removed(1), removed(2, 3), removed(4, **cpu), removed(5, **cpu), store, store]
    merged = packed(*events, removed(6), removed("seven"), removed(8))[1]
    assert [e["block_hashes"] and array("Q", e["block_hashes"]).tolist() for e in merged] == [
        [1, 2, 3], [4, 5], b"", b"", [6], None, [8],
    ]  # fmt: skip


@pytest.mark.parametrize(
    "tokens", [[-1], [2**32], [1.0], [None], b"\0" * 16, "text", [[1, 2], [3, 4]], [[1, 2], 3]]
)
def test_anything_but_token_ids_becomes_nil(tokens):
    assert packed(stored([1], tokens))[1][0]["token_ids"] is None


@pytest.mark.parametrize(
    "payload", [b"", b"\x92\x01\xdd\xff\xff\xff\xff", b"\x92" + b"\x91" * 10**6], ids=len
)
def test_a_payload_that_claims_more_than_it_has_is_refused(payload):
    with pytest.raises(ValueError, match="cut short"):
        pack_batch(payload)


TEXT = st.text('\\"[]{}, aé')
JSON = st.recursive(
    st.none() | TOKEN | TEXT, lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner)
)


def shape(value):
    """Return the depth, the number of strings and containers, and the number of commas."""
    if not isinstance(value, list | dict):
        return 0, int(isinstance(value, str)), 0
    inner = [*map(shape, [*value, *value.values()] if isinstance(value, dict) else value)]
    depths, nodes, commas = zip((0, 1, max(len(value) - 1, 0)), *inner, strict=True)
    return 1 + max(depths), sum(nodes), sum(commas)


@given(JSON)
def test_brackets_and_quotes_in_strings_are_only_text(value):
    text = json.dumps(value).encode()
    assert (json_shape(text), json_end(text + b",1]", 0)) == (shape(value), len(text))
