"""These tests feed the index TensorRT-LLM's events, whose scope may show only in hashes."""

import itertools
import json

import pytest

from kvatlas import Adapter, Media, Prompt, Scope
from kvatlas.events.model import MalformedError
from kvatlas.keys import trtllm
from tests.support import wire
from tests.support.journals import journalled, recovered
from tests.support.trtllm import CREATED, Numbered, hashes, moved, removed, stored
from tests.support.wire import PLAIN, FedWorker, tokens

T = tokens(4)
H = hashes(Prompt(T, PLAIN))
ADAPTERS = [None, Adapter("a", engine_id=0), Adapter("b", engine_id=1)]
SCOPES = [Scope("m", *pair) for pair in itertools.product(ADAPTERS, [None, "x", "y"])]
VERSIONS = [{"salt": scheme} for scheme in trtllm.SALT_IDS] + [
    {"algorithm": algorithm, "layout": layout, "salt": salt}
    for algorithm, salt in [("v2_sha256", "blake3"), ("v2_sha256_64", "sha256")]
    for layout in trtllm.LAYOUTS
]


class TrtllmWorker:
    """This feeds a worker in an index with answers of `/kv_cache_events`."""

    def __init__(self, fed=None):
        self.fed = fed or FedWorker(engine="trtllm")
        self.number = Numbered()

    def send(self, *events, **envelope):
        return self.fed.index.feed("w", [json.dumps(self.number(*events, **envelope)).encode()])

    def cached(self, token_ids=(*T, 0), scope=PLAIN, media=()):
        return self.fed.match(token_ids, scope, media).cached_tokens


@pytest.mark.parametrize("version", VERSIONS, ids=lambda version: "-".join(version.values()))
@pytest.mark.parametrize("shows_salt", [True, False])
def test_each_scope_finds_its_own_blocks_whatever_the_events_leave_out(version, shows_salt):
    for owner in SCOPES:
        relay, journal = journalled(engine="trtllm")
        options = {"shows_salt": shows_salt, **version}
        events = stored(T[:8], owner, **options), stored(T, owner, start=2, **options)
        for engine in (TrtllmWorker(), TrtllmWorker(relay)):
            engine.send(CREATED, *events)
            if engine.fed is relay:
                engine.fed = recovered(journal.recover(None, None), engine="trtllm")
            assert [engine.cached(scope=candidate) for candidate in SCOPES] == [
                16 if candidate == owner else 0 for candidate in SCOPES
            ]


@pytest.mark.parametrize("owner", SCOPES[:5])
def test_each_scope_finds_only_its_own_blocks_over_zmq(owner):
    worker = FedWorker(engine="trtllm")
    keys = trtllm.v2_hashes(Prompt(T, owner), 4)
    labels = [int.from_bytes(key[:8], signed=True) for key in keys]
    worker.send(wire.stored(labels, T), wire.stored(labels, T), wire.removed(labels[3]))
    assert [worker.matched(T, candidate) for candidate in SCOPES] == [
        12 if candidate == owner else 0 for candidate in SCOPES
    ]


def test_an_adapter_without_its_engine_id_misses_with_a_partial_view():
    engine = TrtllmWorker()
    engine.send(CREATED, stored(T, SCOPES[3]), stored(T, PLAIN))
    match = engine.fed.match(T, wire.scope(adapter="a"))
    assert (match.cached_tokens, match.view) == (0, "partial")


def test_updates_move_blocks_and_a_removal_takes_them_from_any_tier():
    engine = TrtllmWorker()
    priority = {"type": "updated", "block_hash": H[0], "cache_level": None, "priority": {}}
    engine.send(
        CREATED, stored(T, PLAIN), stored(T, PLAIN), moved(H[2], 0, 1), moved(H[3], 0, 2), priority
    )
    hit = engine.fed.match([*T, 0]).ranks[0]
    assert (hit.cached_tokens, hit.device, hit.host, hit.loaded) == (16, 8, 12, (4, 4, 0))
    engine.send(moved(H[2], 1, 0), removed(H[3]))
    assert (engine.cached(), engine.fed.match(T).ranks[0].device) == (12, 12)
    engine.send(removed(H[1]))
    assert (engine.cached(), engine.fed.status.view) == (4, "exact")


@pytest.mark.parametrize("owner", SCOPES[:4])
def test_a_short_last_block_counts_if_the_prompt_has_all_of_it(owner):
    engine = TrtllmWorker()
    engine.send(CREATED, stored(T[:10], owner))
    prompts = T[:10], T[:11], T, [*T[:9], 0, 0]
    assert [engine.cached(candidate, owner) for candidate in prompts] == [8, 10, 10, 8]
    engine.send(removed(hashes(Prompt(T[:10], owner))[2]), stored(T[:12], owner, start=2))
    assert [engine.cached(candidate, owner) for candidate in prompts] == [8, 8, 12, 8]


def test_a_short_block_has_only_the_images_that_begin_before_its_end():
    image = [Media("c" * 64, 9, 2)]
    before, with_image = TrtllmWorker(), TrtllmWorker()
    before.send(CREATED, stored(T[:9], PLAIN))
    with_image.send(CREATED, stored(T[:11], PLAIN, media=image))
    assert [before.cached(media=media) for media in (image, ())] == [9, 9]
    assert [with_image.cached(media=media) for media in (image, ())] == [11, 8]


def test_the_block_size_is_learned_from_the_events():
    engine = TrtllmWorker(FedWorker(engine="trtllm", block_size=32))
    engine.send(CREATED, stored(T[:2], PLAIN), stored(T, PLAIN))
    assert (engine.cached(), engine.fed.status.block_size) == (16, 4)


@pytest.mark.parametrize(
    "envelopes", [[{}, {"window": 9}], [{"layer_group_id": 0}, {"window": 9, "layer_group_id": 1}]]
)
def test_each_window_has_its_own_blocks(envelopes):
    engine = TrtllmWorker()
    full, window = envelopes
    engine.send(CREATED, stored(T, PLAIN), **window)
    engine.send(stored(T, PLAIN), **full)
    engine.send(removed(H[0]), **window)
    assert engine.cached() == 16
    engine.send(removed(H[3]), **window)
    assert (engine.cached(), engine.fed.matched(T)) == (12, 16)
    engine.send(removed(H[2]), **full)
    assert engine.cached() == 0


def test_images_and_extra_ids_are_part_of_a_block():
    engine = TrtllmWorker()
    cat = [Media("c" * 64, 2, 4)]
    dog = [Media("d" * 64, 2, 4)]
    with_ids = stored(T, PLAIN, extra_ids=[0] * 5 + [7] * 11)
    with_ids["blocks"][0]["block_hash"] = H[0]
    with_ids["blocks"][1]["tokens"][1]["token_extra_id"] = 7
    engine.send(CREATED, stored(T, PLAIN, media=cat), with_ids)
    assert [engine.cached(media=media) for media in (cat, dog, ())] == [16, 0, 4]


def test_ranks_count_their_own_events_and_a_gap_costs_only_its_rank():
    engine = TrtllmWorker()
    engine.send(CREATED, stored(T[:8], PLAIN), rank=1)
    engine.send(CREATED, stored(T, PLAIN), rank=0)
    assert {n: hit.device for n, hit in engine.fed.match(T).ranks.items()} == {0: 16, 1: 8}
    engine.number.next[0] += 1
    assert "lost" in engine.send(removed(), rank=0)
    assert (list(engine.fed.match(T).ranks), engine.fed.status.view) == ([1], "partial")


def test_a_restarted_engine_is_exact_again():
    engine = TrtllmWorker()
    engine.send(CREATED, stored(T, PLAIN))
    engine.number = Numbered()
    engine.send(CREATED, stored(T[:4], PLAIN))
    assert (engine.cached(), engine.fed.status.view) == (4, "exact")


@pytest.mark.parametrize(
    "answer",
    [
        b"{}",
        b"[1]",
        b"[{",
        b'[{"event_id":2,"data":{"type":"removed"}}]',
        b'[{"event_id":18446744073709551616}]',
    ],
)
def test_a_malformed_answer_counts_as_lost(answer):
    engine = TrtllmWorker()
    engine.send(CREATED, stored(T, PLAIN), {"type": "a new one"})
    assert (engine.cached(), engine.fed.status.counts.unknown_events) == (16, 1)
    assert "malformed" in engine.fed.index.feed("w", [answer])
    assert engine.cached() == 0


def test_a_restart_may_change_the_window():
    engine = TrtllmWorker()
    engine.send(CREATED, stored(T, PLAIN))
    engine.number = Numbered()
    engine.send(CREATED, stored(T, PLAIN), window=8192)
    assert (engine.cached(), engine.cached(scope=Scope("m", None, ""))) == (16, 0)


def test_the_journal_of_another_rank_is_refused():
    relay, journal = journalled(engine="trtllm", rank=1)
    TrtllmWorker(relay).send(CREATED, stored(T, PLAIN), rank=1)
    with pytest.raises(MalformedError, match="another rank"):
        recovered(journal.recover(None, None), engine="trtllm")
