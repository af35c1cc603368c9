"""Recovery without I/O: one case at a time. test_faults.py has them all at once."""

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
from kvatlas.index.recovery import reorder_buffer as held
from kvatlas.index.recovery.readers import RecoverReader
from kvatlas.index.recovery.sources import RecoverySourceKind
from kvatlas.keys import SaltScheme
from tests.support.journals import journalled, recovered
from tests.support.wire import Fed, message, removed, scope, stored, tokens

T = tokens(4)


# For each part of an identity: first and later event fields, an owner's and a stranger's query.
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
    live = Fed(Index(salt_scheme=scheme))
    frames = message(0, stored([1, 2], T[:8], **first))
    replayed = Fed(Index(salt_scheme=scheme), sources=[RecoverySourceKind.REPLAY])
    worker = replayed.index.worker("w")
    worker.main_stream.on_replayed_batch(
        fetch := worker.main_stream.poll(1), worker.decode_replayed(frames)
    )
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
    follower = recovered(journal.recover(start, None))
    assert (follower.matched(T), follower.status.last_seq) == (4, 1)
    follower.seq = 2
    follower.send(stored([2], T[4:8], 1), removed(1))
    hit = follower.match(T).ranks[0]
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
    follower = recovered(journal.recover(None, None))
    assert (follower.matched(T), follower.status.view) == (4, "partial")

    follower = Fed(sources=[RecoverySourceKind.RECOVER])
    follower.send(stored([1, 2, 3, 4], T))
    worker = follower.index.worker("w")
    worker.main_stream.poll(1)
    reader = RecoverReader(worker, worker.main_stream.poll(3))
    reader.feed(b"".join(journalled()[1].recover(0, None)))
    reader.feed(b"")
    assert (follower.matched(T), follower.status.view) == (16, "exact")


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
    follower = recovered([text.replace("\n", "\r\n").encode("utf-8-sig")])
    assert (follower.matched(T), follower.status.view) == (4, "exact")
    follower.seq = 2
    follower.send(removed(-1))
    assert follower.matched(T) == 0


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
    list((reader := SectionReader()).feed(text[: cuts[-2] or 1]))
    with pytest.raises(MalformedError, match="breaks off"):
        list(reader.feed(b""))


@pytest.fixture
def silent():
    """A follower with a gap, whose replay endpoint never answers."""
    follower = Fed(sources=[RecoverySourceKind.REPLAY])
    follower.send(stored([1, 2, 3, 4], T))
    main = follower.index.worker("w").main_stream
    main.poll(1)
    follower.seq = 2
    follower.send(stored([9], tokens(1, 50)))
    return follower, main


def test_it_holds_live_batches_then_gives_up_and_backs_off(silent):
    follower, main = silent
    assert (follower.status.view, follower.matched(T), follower.matched(tokens(1, 50))) == (
        "recovering",
        0,
        0,
    )
    for n in range(35):
        main.poll(1 + n / 10)
    assert (follower.status.view, follower.matched(T), follower.matched(tokens(1, 50))) == (
        "partial",
        0,
        4,
    )
    fetches = {(main.poll(5 + n / 10), main.background_fetch)[1] for n in range(6000)}
    assert 5 < len(fetches) < 20


def test_what_is_held_is_bounded(silent, monkeypatch):
    monkeypatch.setattr(held, "MAX_BYTES", 50_000)
    follower, main = silent
    for n in range(1000):
        follower.send(stored([n + 10], tokens(1, n + 100)))
    assert 20 < len(main._buffer) < 100
    main.poll(9)
    assert follower.matched(tokens(1, 1099)) == 4


def test_an_idle_stream_whose_source_falls_silent_is_hidden_until_a_sign_of_life():
    follower = Fed(sources=[RecoverySourceKind.REPLAY])
    follower.index.feed("w", frames := message(0, stored([1, 2, 3, 4], T)))
    worker = follower.index.worker("w")
    worker.main_stream.poll(1)
    worker.main_stream.on_replayed_batch(
        fetch := worker.main_stream.poll(2), worker.decode_replayed(frames)
    )
    worker.main_stream.on_replay_end(fetch)
    for tick in range(20):
        worker.main_stream.poll(2 + tick / 4)
    assert follower.matched(T) == 0
    follower.seq = 1
    follower.send()
    assert (follower.matched(T), follower.status.view) == (16, "exact")


def test_a_source_that_has_never_answered_says_nothing_of_the_engine():
    follower = Fed(sources=[RecoverySourceKind.REPLAY])
    follower.send(stored([1, 2, 3, 4], T))
    for tick in range(100):
        follower.index.worker("w").main_stream.poll(1 + tick / 4)
    assert (follower.matched(T), follower.status.view) == (16, "exact")


def drive(follower, answer, since, seconds=5):
    """Poll, with `answer(start)` as the journal and an empty replay. Returns its answers."""
    worker, answers = follower.index.worker("w"), []
    for tick in range(4 * seconds):
        for fetch in filter(
            None, (worker.main_stream.poll(since + tick / 4), worker.main_stream.background_fetch)
        ):
            if fetch.source is RecoverySourceKind.REPLAY:
                worker.main_stream.on_replay_end(fetch)
            elif text := answer(fetch.start):
                answers.append(text)
                (reader := RecoverReader(worker, fetch)).feed(text.encode())
                reader.feed(b"")
    return answers


@pytest.mark.parametrize("restarted", [False, True])
def test_a_journal_that_is_behind_is_told_from_one_of_a_restarted_engine(restarted):
    follower, journal = Fed(sources=[RecoverySourceKind.RECOVER]), LocalIndexer(0, 4)
    follower.send(stored([1, 2, 3, 4], T))
    follower.send(removed(4, 3, 2))
    journal.apply_stored(0, T, [5, 6, 7, 8] if restarted else [1, 2, 3, 4])
    answers = drive(follower, journal.get_events_json, 1)
    assert (follower.matched(T), follower.status.view) == (16 if restarted else 4, "exact")
    assert sum("TreeDump" in text for text in answers) == restarted


@pytest.mark.parametrize("source", [RecoverySourceKind.REPLAY, RecoverySourceKind.RECOVER])
def test_a_source_that_keeps_nothing_costs_the_blocks_once_and_is_then_left_alone(source):
    follower, empty = Fed(sources=[source]), LocalIndexer(0, 4)
    follower.send(stored([9], tokens(1, 50)))
    drive(follower, empty.get_events_json, 1)
    assert (follower.matched(tokens(1, 50)), follower.status.view) == (0, "partial")
    follower.send(stored([1, 2, 3, 4], T))
    assert drive(follower, empty.get_events_json, 6) == []
    assert (follower.matched(T), follower.status.view) == (16, "partial")


@pytest.mark.parametrize("arrives", ["live", "lost"])
def test_a_dump_from_between_two_events_of_a_batch_is_made_good(arrives):
    follower, journal = Fed(sources=[RecoverySourceKind.RECOVER]), LocalIndexer(0, 4)
    journal.apply_stored(0, T[:8], [1, 2])
    journal.apply_stored(1, T[8:], [3, 4], 2)
    drive(follower, journal.get_events_json, 1, 1)
    journal.apply_removed(1, [2])
    if arrives == "live":
        follower.seq = 1
        follower.send(stored([3, 4], T[8:], 2), removed(2))
        assert follower.matched(T) == 0
    drive(follower, journal.get_events_json, 2)
    assert (follower.matched(T), follower.status.view) == (4, "exact")


def test_a_dump_that_is_slow_to_begin_does_not_stop_the_idle_checks():
    follower = Fed(sources=[RecoverySourceKind.REPLAY, RecoverySourceKind.RECOVER])
    follower.seq, worker, checks = 7, follower.index.worker("w"), []
    follower.index.feed("w", frames := message(7, stored([1, 2, 3, 4], T)))
    for tick in range(400):
        if (
            fetch := worker.main_stream.poll(1 + tick / 4)
        ) and fetch.source is RecoverySourceKind.REPLAY:
            worker.main_stream.on_replayed_batch(fetch, worker.decode_replayed(frames))
            worker.main_stream.on_replay_end(fetch)
            checks.append(tick / 4)
    assert max(b - a for a, b in itertools.pairwise([*checks, 100])) < 2
    assert (follower.matched(T), worker.main_stream.background_fetch.timeout > 10) == (16, True)


def test_a_batch_that_is_malformed_in_the_replay_too_is_healed_by_a_dump():
    follower, journal = (
        Fed(sources=[RecoverySourceKind.REPLAY, RecoverySourceKind.RECOVER]),
        LocalIndexer(0, 4),
    )
    worker, messages = follower.index.worker("w"), [message(0), [b"", (1).to_bytes(8), b"junk"]]
    journal.apply_stored(1, T, [1, 2, 3, 4])
    for frames in messages:
        follower.index.feed("w", frames)
    fetch = worker.main_stream.poll(1)
    for frames in messages:
        worker.main_stream.on_replayed_batch(fetch, worker.decode_replayed(frames))
    worker.main_stream.on_replay_end(fetch)
    drive(follower, journal.get_events_json, 1, 1)
    assert (follower.matched(T), follower.status.view) == (16, "exact")


def test_a_relay_that_sees_a_restarted_engines_first_batch_is_exact():
    relay, journal = journalled()
    relay.send(stored([9], tokens(1, 50)))
    relay.index.forget("w", "the connection broke")
    relay.seq = 0
    relay.send(stored([1, 2, 3, 4], T))
    assert recovered(journal.recover(None, None)).status.view == "exact"
