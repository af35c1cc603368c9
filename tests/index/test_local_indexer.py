"""These tests cover `LocalIndexer`, and the answers that it gives for `/kv_recover`."""

import json
import threading

import numpy as np
import pytest

import kv_local_indexer
from kvatlas import LocalIndexer, Media, Prompt, cache_salt_extra_hash
from kvatlas.keys import block_hashes
from tests.support.wire import scope, tokens


def ask(journal, *arguments):
    [(variant, body)] = json.loads(journal.get_events_json(*arguments)).items()
    return variant, body


def summary(journal, *arguments):
    variant, body = ask(journal, *arguments)
    return variant, [event["event"]["event_id"] for event in body["events"]], body["last_event_id"]


def blocks(body):
    runs = (event["event"]["data"]["stored"] for event in body["events"])
    return {block["block_hash"]: block for run in runs for block in run["blocks"]}


@pytest.fixture
def journal():
    """Return a journal with room for three events, fed like Dynamo's recorded local indexer."""
    journal = LocalIndexer(7, 4, 3)
    journal.apply_stored(1, tokens(2), [101, 102])
    journal.apply_stored(2, tokens(2, 9), [103, -104], 102, 0, None, block_extras=[[5], None])
    journal.apply_removed(3, [-104])
    journal.apply_stored(4, tokens(1), [101], storage_tier="CPU")
    return journal


def test_it_can_be_imported_under_the_name_of_deepinfras_wheel():
    assert kv_local_indexer.LocalIndexer is LocalIndexer
    assert kv_local_indexer.cache_salt_extra_hash("0123456789abcdef" * 4) == 0x0123456789ABCDEF


def test_a_replay_has_dynamos_hashes_and_shape(journal):
    variant, body = ask(journal, 2, 2)
    assert (variant, body["last_event_id"]) == ("Events", 4)
    stored, removed, offloaded = body["events"]
    first, second = stored["event"]["data"]["stored"]["blocks"]
    assert (first["tokens_hash"], first["mm_extra_info"]["mm_objects"][0]["mm_hash"]) == (
        18130565116808574505,
        5,
    )
    assert second == {
        "block_hash": 2**64 - 104,
        "tokens_hash": 135165725823939817,
        "mm_extra_info": None,
    }
    assert removed == {
        "worker_id": 7,
        "storage_tier": "device",
        "residency_domain": "worker",
        "event": {
            "event_id": 3,
            "data": {"removed": {"block_hashes": [2**64 - 104]}},
            "dp_rank": 0,
        },
    }
    assert offloaded["storage_tier"] == "host_pinned"


def test_the_requested_range_decides_the_kind_of_answer(journal):
    assert summary(LocalIndexer(0, 4), 5) == summary(LocalIndexer(0, 4)) == ("TreeDump", [], 0)
    assert summary(journal) == summary(journal, 1) == ("TreeDump", [0, 1], 4)
    assert ask(journal, 3, 1) == ("InvalidRange", {"start_id": 3, "end_id": 1})
    newest = {"requested_start": 50, "newest_available": 4}
    assert ask(journal, 50, 60) == ("TooNew", {**newest, "requested_end": 60})
    assert ask(journal, 50) == ("TooNew", {**newest, "requested_end": 4})
    journal.apply_cleared(5)
    assert ask(journal, 5)[1]["events"][0]["event"]["data"] == "cleared"
    assert summary(journal) == ("TreeDump", [], 5)


def test_a_hole_forces_a_dump_and_one_message_may_hold_several_events(journal):
    journal.apply_removed(6, [103])
    journal.apply_removed(6, [102])
    assert summary(journal, 4)[0] == "TreeDump"
    assert summary(journal, 6) == ("Events", [6, 6], 6)


def test_a_salt_an_image_and_an_adapter_are_hashed_as_a_query_hashes_them():
    journal = LocalIndexer(0, 4)
    extras = [[cache_salt_extra_hash("a")], [cache_salt_extra_hash("cat")]]
    journal.apply_stored(0, np.array(tokens(2)), np.array([1, 2]), None, 0, "sql", None, extras)
    prompt = Prompt(tokens(2), scope(adapter="sql", salt="a"), [Media("cat", 4, 4)])
    for start in (None, 0):
        found = blocks(ask(journal, start)[1]).values()
        assert [block["tokens_hash"] for block in found] == block_hashes(prompt, 4)


def test_an_eagle_block_covers_one_more_token():
    journal = LocalIndexer(0, 4)
    journal.apply_stored(0, range(9), [1, 2], is_eagle=True)
    hashes = [block["tokens_hash"] for block in blocks(ask(journal)[1]).values()]
    assert hashes == block_hashes(Prompt(range(9), scope()), 4, bigram=True)


def test_a_dump_says_when_a_parent_was_never_stored(journal):
    assert ask(journal)[1]["view"] == "exact"
    journal.apply_stored(5, tokens(1), [9], 999)
    assert ask(journal)[1]["view"] == "partial"


@pytest.mark.parametrize(
    "call",
    [
        lambda journal: journal.apply_stored(5, tokens(1), [1, 2]),
        lambda journal: journal.apply_stored(5, tokens(3), [1, 2]),
        lambda journal: journal.apply_stored(5, tokens(1), [1], is_eagle=True),
        lambda journal: journal.apply_stored(5, tokens(1), [1], block_extras=[[], []]),
        lambda journal: journal.apply_stored(5, tokens(1), [1], block_extras=[[-1]]),
        lambda journal: journal.apply_stored(5, [1, 2, 3, -4], [1]),
        lambda journal: journal.apply_stored(5, tokens(1), [1 << 64]),
        lambda journal: journal.apply_stored(-5, tokens(1), [1]),
        lambda journal: journal.apply_removed(5, [101], storage_tier="tape"),
        lambda journal: journal.apply_cleared(5, -1),
    ],
)
def test_bad_arguments_change_nothing(journal, call):
    before = journal.get_events_json(), journal.get_events_json(2)
    with pytest.raises(ValueError, match=r"need|must|not from"):
        call(journal)
    assert (journal.get_events_json(), journal.get_events_json(2)) == before


def test_a_block_size_of_zero_raises_what_the_wheel_does():
    with pytest.raises(RuntimeError, match="kv_block_size"):
        LocalIndexer(0, 0)


def test_a_dump_is_of_one_moment_while_another_thread_goes_on():
    journal = LocalIndexer(0, 1, 10)
    done = threading.Event()

    def engine():
        for seq in range(20_000):
            journal.apply_stored(seq, [seq], [seq], seq - 1 if seq else None)
        done.set()

    thread = threading.Thread(target=engine)
    thread.start()
    while not done.is_set():
        _, body = ask(journal)
        assert not body["events"] or list(blocks(body)) == list(range(body["last_event_id"] + 1))
    thread.join()
