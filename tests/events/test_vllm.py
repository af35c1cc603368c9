import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvatlas import Index, Media
from kvatlas.events.model import MalformedError
from kvatlas.events.vllm import VllmDecoder
from kvatlas.keys import SaltScheme
from tests.support.wire import CLEARED, PLAIN, FedWorker, message, removed, scope, stored, tokens

IMAGE = "c839c35b" * 8
TOKENS = tokens(2)


def as_array(event, fields):
    """Return the event as the array that a version of vLLM with this many fields sends."""
    return [*event.values(), None, 0, "full_attention", None][: fields + 1]


@pytest.mark.parametrize(
    ("store", "remove"),
    [
        pytest.param(
            ["BlockStored", [-1, -2], None, TOKENS, 4, None], ["BlockRemoved", [-2]], id="0.10.1"
        ),
        pytest.param(
            as_array(stored([1, 2], TOKENS), 6), ["BlockRemoved", [2], "GPU"], id="0.10.2"
        ),
        pytest.param(as_array(stored([1, 2], TOKENS), 7), ["BlockRemoved", [2], "GPU"], id="0.14"),
        pytest.param(
            as_array(stored([1, 2], TOKENS), 9), ["BlockRemoved", [2], "GPU", 0], id="0.20"
        ),
        pytest.param(
            [*as_array(stored([1, 2], TOKENS), 11), {"new": 1}],
            ["BlockRemoved", [2], "GPU", 0, [1]],
            id="0.23 with unknown fields",
        ),
        pytest.param(stored([1, 2], TOKENS), removed(2), id="0.24"),
        pytest.param(
            stored(
                [1, 2], TOKENS, locality="LOCAL", session_id="s", lookahead_token_ids=None, new=[{}]
            ),
            removed(2, group_idx=0, locality="LOCAL", ownership=None, new=1),
            id="0.33 with unknown fields",
        ),
        pytest.param(
            dict(reversed(stored([1, 2], TOKENS).items())),
            dict(reversed(removed(2).items())),
            id="type last",
        ),
        pytest.param(stored([1, 2**64 - 2], TOKENS), removed(-2), id="signed and unsigned"),
        pytest.param(stored([b"a" * 32, b"b" * 32], TOKENS), removed(b"b" * 32), id="digests"),
        pytest.param(
            stored([1, 2], TOKENS), ["BlockRemoved", [2]], id="both encodings in one stream"
        ),
    ],
)
def test_every_encoding_stores_and_removes(store, remove):
    worker = FedWorker()
    assert worker.send(store) is None
    assert worker.matched(TOKENS) == 8
    assert worker.send(remove) is None
    assert worker.matched(TOKENS) == 4


@pytest.mark.parametrize("label", [7, -7, 2**64 - 7, bytes(range(32))])
def test_a_parent_is_found_by_any_kind_of_hash(label):
    worker = FedWorker()
    worker.send(stored([label], TOKENS[:4]), stored([8], TOKENS[4:], parent=label))
    assert worker.matched(TOKENS) == 8


@pytest.mark.parametrize("cleared", [CLEARED, ["AllBlocksCleared"]])
def test_a_clear_takes_effect_at_its_place_in_the_batch(cleared):
    worker = FedWorker()
    worker.send(stored([1, 2], TOKENS), cleared, stored([1], TOKENS[:4]))
    assert worker.matched(TOKENS) == 4


@pytest.mark.parametrize("scheme", SaltScheme)
@pytest.mark.parametrize(
    ("fields", "owner", "media"),
    [
        ({"extra_keys": [["s"], None]}, scope(salt="s"), []),
        ({"extra_keys": [[["cache_salt", "s"]], None]}, scope(salt="s"), []),
        ({"cache_salt": "s"}, scope(salt="s"), []),
        ({"lora_name": "a"}, scope(adapter="a"), []),
        ({"lora_name": "a", "extra_keys": [["a"], ["a"]]}, scope(adapter="a"), []),
        ({"lora_name": "a", "extra_keys": [["a", "a"], ["a"]]}, scope(adapter="a", salt="a"), []),
        ({"extra_keys": [["a"], None]}, scope(salt="a"), []),
        ({"extra_keys": [[["lora", "a", "/a"]]] * 2, "lora_id": 1}, scope(adapter="a"), []),
        ({"extra_keys": [[[IMAGE, 3]], [[IMAGE, -1]]]}, PLAIN, [Media(IMAGE, 3, 2)]),
        ({"extra_keys": [None, [["mm", "uuid", 0]]]}, PLAIN, [Media("uuid", 4, 2)]),
        ({"extra_keys": [None, [IMAGE]]}, PLAIN, [Media(IMAGE, 4, 2)]),
        ({"extra_keys": [[IMAGE, "s"], None]}, scope(salt="s"), [Media(IMAGE, 0, 2)]),
        ({"extra_keys": [[["cache_salt", 1]], None]}, PLAIN, [Media("cache_salt", 1, 2)]),
        ({"extra_keys": [[b"e" * 32], None]}, PLAIN, [Media(b"e" * 32, 0, 4)]),
        ({"extra_keys": [[["prompt_embeds", b"e" * 32]], None]}, PLAIN, [Media(b"e" * 32, 0, 4)]),
        (
            {"lora_name": "a", "extra_keys": [["a", [IMAGE, 1], "s", b"e" * 32], ["a"]]},
            scope(adapter="a", salt="s"),
            [Media(IMAGE, 1, 1), Media(b"e" * 32, 0, 4)],
        ),
        (
            {
                "lora_name": "a",
                "extra_keys": [
                    [["lora", "a", "/a"], ["mm", IMAGE, 1], ["cache_salt", "s"]],
                    [["lora", "a", "/a"]],
                ],
            },
            scope(adapter="a", salt="s"),
            [Media(IMAGE, 1, 1)],
        ),
    ],
)
def test_extra_keys_give_a_hit_to_their_owner_alone(fields, owner, media, scheme):
    worker = FedWorker(Index(salt_scheme=scheme))
    worker.send(stored([1, 2], TOKENS, **fields))
    assert worker.matched(TOKENS, owner, media) == 8
    strangers = [PLAIN, scope(salt="s"), scope(salt="a"), scope(adapter="a"), scope(adapter="s")]
    for stranger in strangers:
        if (stranger, []) != (owner, media):
            assert worker.matched(TOKENS, stranger) < 8
    assert worker.matched(TOKENS, owner, [Media("another", 4, 1)]) < 8


@pytest.mark.parametrize("key", [7, 1.5, ["new", 1, 2], {"new": 1}, ["cache_salt", "s"], "s"])
def test_an_unexpected_key_still_separates_its_block(key):
    worker = FedWorker()
    worker.send(stored([1], TOKENS[:4]), stored([2], TOKENS[4:], parent=1, extra_keys=[[key]]))
    assert worker.matched(TOKENS) == 4
    assert worker.status.blocks == 2


@pytest.mark.parametrize("unknown", [{"type": "New", "block_hashes": "x"}, ["New", 1, 2, {}]])
def test_the_rest_of_a_batch_with_an_unknown_event_is_applied(unknown):
    worker = FedWorker()
    worker.send(stored([1], TOKENS[:4]), unknown, stored([2], TOKENS[4:], parent=1))
    assert worker.matched(TOKENS) == 8
    assert (worker.status.view, worker.status.counts.unknown_events) == ("exact", 1)


def with_payload(payload):
    return [b"", (1).to_bytes(8), msgspec.msgpack.encode(payload)]


@pytest.mark.parametrize(
    ("frames", "says"),
    [
        ([], "expected 3 frames"),
        (message(1)[1:], "expected 3 frames"),
        ([b"", b"\1", message(1)[2]], "8 bytes"),
        ([*message(1)[:2], b"\xc1garbage"], "not a batch"),
        ([*message(1)[:2], message(1, removed(2))[2][:-9]], "cut short"),
        ([*message(1)[:2], message(1)[2] + b"\0"], "trailing"),
        (with_payload([1.0, None]), "no array of events"),
        (with_payload([1.0, [7]]), "neither a map nor an array"),
        (with_payload([1.0, [{"block_hashes": [2]}]]), "`type`"),
        (with_payload([1.0, [], -1]), ">= 0"),
        (message(1, removed("two")), "an array of hashes"),
        (message(1, {"type": "BlockRemoved"}), "`block_hashes`"),
        (message(1, stored([3], [1, 2, 3, -4])), "token ids"),
        (message(1, stored([3], TOKENS[:4], extra_keys=["secret"])), "extra_keys"),
    ],
)
def test_a_malformed_message_is_counted_and_treated_as_lost(frames, says):
    worker = FedWorker()
    worker.send(stored([1, 2], TOKENS))
    warning = worker.index.feed("w", frames)
    assert says in warning
    assert "secret" not in warning
    assert worker.matched(TOKENS) == 0
    worker.seq = 2
    worker.send(stored([1], TOKENS[:4]))
    assert worker.matched(TOKENS) == 4
    status = worker.status
    assert (status.view, status.counts.malformed_messages, status.counts.gaps) == ("partial", 1, 0)


@settings(max_examples=2000)
@given(
    st.lists(st.tuples(st.integers(0, 400), st.integers(0, 2), st.binary(max_size=2)), max_size=3)
)
def test_a_damaged_payload_raises_only_malformed_error(edits):
    events = [removed(9), removed(8), stored([1, 2], TOKENS, extra_keys=[["s", [IMAGE, 0]], None])]
    payload = bytearray(msgspec.msgpack.encode([1.0, events, 0]))
    for at, length, replacement in edits:
        payload[at : at + length] = replacement
    frames = [b"", bytes(8), bytes(payload)]
    try:
        VllmDecoder("m").decode(frames)
    except MalformedError:
        malformed = 1
    else:
        malformed = 0
    worker = FedWorker()
    worker.index.feed("w", frames)
    assert worker.status.counts.malformed_messages == malformed
