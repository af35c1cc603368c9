"""These tests cover recovery without I/O, one fault at a time. test_faults.py mixes faults."""

import dataclasses
import itertools
import json

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvatlas import Index, LocalIndexer, Media, Prompt, Scope
from kvatlas.events.dynamo_reader import SectionEvent, SectionReader
from kvatlas.events.model import MalformedError
from kvatlas.index.recovery import reorder_buffer
from kvatlas.index.recovery.readers import RecoverReader
from kvatlas.index.recovery.sources import RecoverySourceKind
from kvatlas.keys import SaltScheme
from tests.support.journals import journalled, recovered
from tests.support.wire import FedWorker, message, removed, scope, stored, tokens

T = tokens(4)


# Each part of a block's identity has the fields of a first and of a later event, a query that
# must hit, and a query that must miss.
IDENTITIES = {
    "model": ({}, {}, Prompt(T, scope()), Prompt(T, scope(model="other"))),
    "adapter": (*[{"lora_name": "a"}] * 2, Prompt(T, scope(adapter="a")), Prompt(T, scope())),
    "salt": ({"extra_keys": [["s"], None]}, {}, Prompt(T, scope(salt="s")), Prompt(T, scope())),
    "media": (
        {"extra_keys": [None, [["cat", 0]]]},
        {},
        Prompt(T, scope(), [Media("cat", 4, 4)]),
        Prompt(T, scope(), [Media("dog", 4, 4)]),
    ),
}


def test_every_field_of_a_scope_has_a_case():
    assert IDENTITIES.keys() == {field.name for field in dataclasses.fields(Scope)} | {"media"}


@pytest.mark.parametrize("scheme", SaltScheme)
@pytest.mark.parametrize("identity", IDENTITIES)
def test_live_replayed_and_dumped_blocks_answer_alike_and_can_be_continued(identity, scheme):
    first, later, owner, stranger = IDENTITIES[identity]
    relay, journal = journalled(scheme=scheme)
    live = FedWorker(Index(salt_scheme=scheme))
    frames = message(0, stored([1, 2], T[:8], **first))
    replayed = FedWorker(Index(salt_scheme=scheme), sources=[RecoverySourceKind.REPLAY])
    worker = replayed.index.worker("w")
    fetch = worker.main_stream.poll(1)
    worker.main_stream.on_replayed_batch(fetch, worker.decode_replayed(frames))
    worker.main_stream.on_replay_end(fetch)
    for each in (live, relay):
        each.index.feed("w", frames)
    answers = []
    for each in (live, replayed, *(recovered(journal.recover(n, None), scheme) for n in (0, None))):
        each.seq = 1
        each.send(stored([3, 4], T[8:], 2, **later))
        answers.append([each.index.match(prompt)["w"] for prompt in (owner, stranger)])
    assert answers == [answers[0]] * 4
    assert answers[0][0].longest_matched == 16
    assert answers[0][1].longest_matched == (4 if identity == "media" else 0)


@pytest.mark.parametrize("start", [0, None], ids=["replay", "dump"])
def test_copies_tiers_and_the_descendants_of_a_removed_block_survive(start):
    relay, journal = journalled()
    relay.send(stored([1, 2, 3, 4], T), stored([1], T[:4]))
    relay.send(stored([4], [], medium="CPU", block_size=0), removed(2), removed(4))
    client = recovered(journal.recover(start, None))
    assert (client.matched(T), client.status.last_seq) == (4, 1)
    client.seq = 2
    client.send(stored([2], T[4:8], 1), removed(1))
    hit = client.match(T).ranks[0]
    assert (hit.device, hit.host) == (12, 16)


def test_events_carry_their_batchs_number_and_batches_leave_whole():
    relay, journal = journalled(capacity=3)
    relay.send(stored([1], T[:4]), stored([2], T[4:8], 1))
    relay.send()
    relay.send(removed(2), removed(1), stored([1], T[:4]))
    body = json.loads(b"".join(journal.recover(1, None)))["Events"]
    assert ([e["event"]["event_id"] for e in body["events"]], body["last_event_id"]) == (
        [1, 2, 2],
        2,
    )
    assert b"TreeDump" in b"".join(journal.recover(0, None))


def test_a_relay_that_started_late_says_so_and_does_not_replace_a_better_view():
    relay, journal = journalled()
    relay.seq = 5
    relay.send(stored([1], T[:4]))
    client = recovered(journal.recover(None, None))
    assert (client.matched(T), client.status.view) == (4, "partial")

    client = FedWorker(sources=[RecoverySourceKind.RECOVER])
    client.send(stored([1, 2, 3, 4], T))
    worker = client.index.worker("w")
    worker.main_stream.poll(1)
    reader = RecoverReader(worker, worker.main_stream.poll(3))
    reader.feed(b"".join(journalled()[1].recover(0, None)))
    reader.feed(b"")
    assert (client.matched(T), client.status.view) == (16, "exact")


def test_a_journal_of_another_salt_scheme_is_refused():
    with pytest.raises(MalformedError, match="--salt-scheme is dynamo"):
        recovered(journalled(scheme="dynamo")[1].recover(None, None))


def test_a_cached_dump_with_removals_and_signed_hashes_is_read():
    relay, journal = journalled()
    relay.send(stored([-1, 2], T[:8]))
    relay.send(removed(2))
    events = json.loads(b"".join(journal.recover(0, None)))["Events"]["events"]
    events[0]["event"]["data"]["stored"]["blocks"][0]["block_hash"] = -1
    text = json.dumps(
        {"TreeDump": {"events": events, "last_event_id": 1, "reset_scope": "all"}}, indent=1
    )
    client = recovered([text.replace("\n", "\r\n").encode("utf-8-sig")])
    assert (client.matched(T), client.status.view) == (4, "exact")
    client.seq = 2
    client.send(removed(-1))
    assert client.matched(T) == 0


@given(st.data())
def test_an_answer_reads_the_same_however_it_is_cut_and_never_passes_for_whole_if_it_is_not(data):
    relay, journal = journalled()
    payload = msgspec.msgpack.encode([1.0, [stored([1, 2], T[:8]), removed(2)], 0])
    relay.index.feed("w", [b"", bytes(8), payload])
    text = b"".join(journal.recover(0, None)).replace(
        b'"salt_scheme"', b'"x":"}\\"]","salt_scheme"'
    )
    cuts = [0, *sorted(data.draw(st.sets(st.integers(1, len(text) - 1), max_size=9))), len(text)]
    reader = SectionReader()
    items = [item for a, b in itertools.pairwise(cuts) for item in reader.feed(text[a:b])]
    assert [*items, *reader.feed(b"")] == list(SectionReader().feed(text))
    assert sum(isinstance(item, SectionEvent) for item in items) == 2
    reader = SectionReader()
    list(reader.feed(text[: cuts[-2] or 1]))
    with pytest.raises(MalformedError, match="breaks off"):
        list(reader.feed(b""))


@pytest.fixture
def gap_with_silent_source():
    """Return a worker that has a gap and a replay endpoint that never answers, and its stream."""
    client = FedWorker(sources=[RecoverySourceKind.REPLAY])
    client.send(stored([1, 2, 3, 4], T))
    stream = client.index.worker("w").main_stream
    stream.poll(1)
    client.seq = 2
    client.send(stored([9], tokens(1, 50)))
    return client, stream


def test_a_stream_buffers_live_batches_then_gives_up_and_backs_off(gap_with_silent_source):
    client, stream = gap_with_silent_source
    assert (client.status.view, client.matched(T), client.matched(tokens(1, 50))) == (
        "recovering",
        0,
        0,
    )
    for n in range(35):
        stream.poll(1 + n / 10)
    assert (client.status.view, client.matched(T), client.matched(tokens(1, 50))) == (
        "partial",
        0,
        4,
    )
    fetches = set()
    for n in range(6000):
        stream.poll(5 + n / 10)
        fetches.add(stream.background_fetch)
    assert 5 < len(fetches) < 20


def test_the_reorder_buffer_is_bounded(gap_with_silent_source, monkeypatch):
    monkeypatch.setattr(reorder_buffer, "MAX_BYTES", 50_000)
    client, stream = gap_with_silent_source
    for n in range(1000):
        client.send(stored([n + 10], tokens(1, n + 100)))
    assert 20 < len(stream._buffer) < 100
    stream.poll(9)
    assert client.matched(tokens(1, 1099)) == 4


def test_an_idle_stream_whose_source_falls_silent_is_hidden_until_the_next_batch():
    client = FedWorker(sources=[RecoverySourceKind.REPLAY])
    frames = message(0, stored([1, 2, 3, 4], T))
    client.index.feed("w", frames)
    worker = client.index.worker("w")
    worker.main_stream.poll(1)
    fetch = worker.main_stream.poll(2)
    worker.main_stream.on_replayed_batch(fetch, worker.decode_replayed(frames))
    worker.main_stream.on_replay_end(fetch)
    for tick in range(20):
        worker.main_stream.poll(2 + tick / 4)
    assert client.matched(T) == 0
    client.seq = 1
    client.send()
    assert (client.matched(T), client.status.view) == (16, "exact")


def test_a_source_that_has_never_answered_does_not_hide_the_blocks():
    client = FedWorker(sources=[RecoverySourceKind.REPLAY])
    client.send(stored([1, 2, 3, 4], T))
    for tick in range(100):
        client.index.worker("w").main_stream.poll(1 + tick / 4)
    assert (client.matched(T), client.status.view) == (16, "exact")


def drive(client, answer, since, seconds=5):
    """Poll with an empty replay and with `answer(start)` as the journal, and return its answers."""
    worker = client.index.worker("w")
    answers = []
    for tick in range(4 * seconds):
        for fetch in filter(
            None, (worker.main_stream.poll(since + tick / 4), worker.main_stream.background_fetch)
        ):
            if fetch.source is RecoverySourceKind.REPLAY:
                worker.main_stream.on_replay_end(fetch)
            elif text := answer(fetch.start):
                answers.append(text)
                reader = RecoverReader(worker, fetch)
                reader.feed(text.encode())
                reader.feed(b"")
    return answers


@pytest.mark.parametrize("restarted", [False, True])
def test_a_journal_that_is_behind_is_told_from_one_of_a_restarted_engine(restarted):
    client = FedWorker(sources=[RecoverySourceKind.RECOVER])
    journal = LocalIndexer(0, 4)
    client.send(stored([1, 2, 3, 4], T))
    client.send(removed(4, 3, 2))
    journal.apply_stored(0, T, [5, 6, 7, 8] if restarted else [1, 2, 3, 4])
    answers = drive(client, journal.get_events_json, 1)
    assert (client.matched(T), client.status.view) == (16 if restarted else 4, "exact")
    assert sum("TreeDump" in text for text in answers) == restarted


@pytest.mark.parametrize("source", [RecoverySourceKind.REPLAY, RecoverySourceKind.RECOVER])
def test_a_source_that_keeps_nothing_costs_the_blocks_once_and_is_then_left_alone(source):
    client = FedWorker(sources=[source])
    empty = LocalIndexer(0, 4)
    client.send(stored([9], tokens(1, 50)))
    drive(client, empty.get_events_json, 1)
    assert (client.matched(tokens(1, 50)), client.status.view) == (0, "partial")
    client.send(stored([1, 2, 3, 4], T))
    assert drive(client, empty.get_events_json, 6) == []
    assert (client.matched(T), client.status.view) == (16, "partial")


@pytest.mark.parametrize("arrives", ["live", "lost"])
def test_a_dump_from_between_two_events_of_a_batch_is_repaired(arrives):
    client = FedWorker(sources=[RecoverySourceKind.RECOVER])
    journal = LocalIndexer(0, 4)
    journal.apply_stored(0, T[:8], [1, 2])
    journal.apply_stored(1, T[8:], [3, 4], 2)
    drive(client, journal.get_events_json, 1, 1)
    journal.apply_removed(1, [2])
    if arrives == "live":
        client.seq = 1
        client.send(stored([3, 4], T[8:], 2), removed(2))
        assert client.matched(T) == 0
    drive(client, journal.get_events_json, 2)
    assert (client.matched(T), client.status.view) == (4, "exact")


def test_a_dump_that_is_slow_to_begin_does_not_stop_the_idle_checks():
    client = FedWorker(sources=[RecoverySourceKind.REPLAY, RecoverySourceKind.RECOVER])
    client.seq = 7
    worker = client.index.worker("w")
    checks = []
    frames = message(7, stored([1, 2, 3, 4], T))
    client.index.feed("w", frames)
    for tick in range(400):
        fetch = worker.main_stream.poll(1 + tick / 4)
        if fetch is not None and fetch.source is RecoverySourceKind.REPLAY:
            worker.main_stream.on_replayed_batch(fetch, worker.decode_replayed(frames))
            worker.main_stream.on_replay_end(fetch)
            checks.append(tick / 4)
    assert max(b - a for a, b in itertools.pairwise([*checks, 100])) < 2
    assert (client.matched(T), worker.main_stream.background_fetch.timeout > 10) == (16, True)


def test_a_batch_that_is_malformed_in_the_replay_too_is_repaired_by_a_dump():
    client = FedWorker(sources=[RecoverySourceKind.REPLAY, RecoverySourceKind.RECOVER])
    journal = LocalIndexer(0, 4)
    worker = client.index.worker("w")
    messages = [message(0), [b"", (1).to_bytes(8), b"junk"]]
    journal.apply_stored(1, T, [1, 2, 3, 4])
    for frames in messages:
        client.index.feed("w", frames)
    fetch = worker.main_stream.poll(1)
    for frames in messages:
        worker.main_stream.on_replayed_batch(fetch, worker.decode_replayed(frames))
    worker.main_stream.on_replay_end(fetch)
    drive(client, journal.get_events_json, 1, 1)
    assert (client.matched(T), client.status.view) == (16, "exact")


def test_a_relay_that_sees_a_restarted_engines_first_batch_is_exact():
    relay, journal = journalled()
    relay.send(stored([9], tokens(1, 50)))
    relay.index.forget("w", "the connection broke")
    relay.seq = 0
    relay.send(stored([1, 2, 3, 4], T))
    assert recovered(journal.recover(None, None)).status.view == "exact"
