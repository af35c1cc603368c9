"""These tests use the public interface of `Index`, with workers that have full attention."""

import random

import pytest

from kvatlas import Index, Prompt
from kvatlas.keys import SaltScheme, block_hashes
from tests.support.wire import CLEARED, PLAIN, FedWorker, message, removed, scope, stored, tokens

T = tokens(4)
CHAIN = stored([1, 2, 3, 4], T)


@pytest.fixture
def worker():
    worker = FedWorker()
    worker.send(CHAIN)
    return worker


@pytest.mark.parametrize(
    ("length", "cached", "matched"), [(0, 0, 0), (4, 0, 4), (5, 4, 4), (16, 12, 16), (40, 16, 16)]
)
def test_the_last_token_is_never_cached(worker, length, cached, matched):
    match = worker.match(tokens(10)[:length])
    assert (match.cached_tokens, match.longest_matched, match.view) == (cached, matched, "exact")


def test_a_block_stored_twice_and_removed_once_is_still_there(worker):
    worker.send(stored([4], T[12:], parent=3), removed(4))
    assert worker.matched(T) == 16
    worker.send(removed(4))
    assert worker.matched(T) == 12


def test_a_middle_block_that_returns_brings_its_descendants_back(worker):
    worker.send(removed(2))
    assert worker.matched(T) == 4
    worker.send(stored([5], tokens(5)[16:], parent=4))
    worker.send(stored([2], T[4:8], parent=1))
    assert worker.matched(tokens(5)) == 20


def test_evicting_an_adapters_old_blocks_keeps_those_of_its_reloaded_weights():
    worker = FedWorker()
    owner = scope(adapter="a")
    worker.send(stored([1, 2], T[:8], lora_name="a"), stored([11, 12], T[:8], lora_name="a"))
    worker.send(removed(2, 1))
    assert worker.matched(T, owner) == 8
    worker.send(removed(12, 11))
    assert worker.matched(T, owner) == 0


@pytest.mark.parametrize("scheme", SaltScheme)
def test_later_events_inherit_the_salt(scheme):
    worker = FedWorker(Index(salt_scheme=scheme))
    worker.send(stored([1], T[:4], extra_keys=[["s"]]))
    worker.send(stored([2], T[4:8], parent=1), stored([3], T[8:12], parent=2))
    assert (worker.matched(T, scope(salt="s")), worker.matched(T)) == (12, 0)
    hashes = block_hashes(Prompt(T, scope(salt="s")), 4, salt_scheme=scheme)
    by_hash = worker.index.match_hashes(hashes, model="m")["w"]
    assert (by_hash.longest_matched, by_hash.cached_tokens) == (12, 12)


def test_equal_tokens_and_hashes_under_two_models_stay_apart(worker):
    other = FedWorker(worker.index, "other", model="x")
    other.send(stored([1], T[:4]))
    matches = worker.index.match(Prompt(T, scope(model="x")))
    assert list(matches) == ["other"]
    assert (matches["other"].longest_matched, matches["w"].longest_matched) == (4, 0)
    with pytest.raises(KeyError):
        matches["nobody"]


def test_a_thousand_workers_share_a_block():
    index = Index()
    prompt = tokens(40)
    workers = [FedWorker(index, str(n)) for n in range(1000)]
    for n, worker in enumerate(workers):
        worker.send(stored(list(range(1 + n % 40)), prompt[: 4 + n % 40 * 4]))
    for worker in workers[::3]:
        worker.send(removed(0))
    matches = index.match(Prompt(prompt, PLAIN))
    expected = {str(n): 4 + n % 40 * 4 if n % 3 else 0 for n in range(1000)}
    assert {name: match.longest_matched for name, match in matches.items()} == expected


def test_workers_with_equal_matches_keep_their_own_rank_and_view(worker):
    late = FedWorker(worker.index, "late")
    other_rank = FedWorker(worker.index, "other rank")
    late.seq = 5
    late.send(CHAIN)
    other_rank.send(CHAIN, rank=2)
    matches = worker.index.match(Prompt(T, PLAIN)).values()
    assert [(m.view, *m.ranks) for m in matches] == [("exact", 0), ("partial", 0), ("exact", 2)]


def test_ranks_have_their_own_blocks_and_sequences(worker):
    worker.index.feed("w", message(0, stored([1, 2], T[:8]), rank=1))
    worker.index.feed("w", message(1, removed(2), rank=1))
    assert {rank: hit.device for rank, hit in worker.match(T).ranks.items()} == {0: 16, 1: 4}
    worker.send(CLEARED)
    assert (list(worker.match(T).ranks), worker.status.view) == ([1], "exact")


def test_a_batch_without_a_rank_gets_the_workers_default_rank():
    worker = FedWorker(rank=3)
    worker.send(CHAIN, rank=None)
    assert list(worker.match(T).ranks) == [3]


@pytest.mark.parametrize(
    ("seq", "counter"),
    [(3, "gaps"), (0, "restarts"), (1, "restarts")],
    ids=["gap", "restart", "late"],
)
def test_a_gap_or_restart_drops_the_blocks_and_only_a_clear_makes_the_view_exact(
    worker, seq, counter
):
    worker.send()
    worker.seq = seq
    assert worker.send(stored([9], tokens(1, 100)))
    assert (worker.matched(T), worker.matched(tokens(1, 100))) == (0, 4)
    status = worker.status
    assert (status.view, status.last_seq, getattr(status.counts, counter)) == ("partial", seq, 1)
    worker.send(CLEARED)
    assert (worker.status.view, worker.status.reason) == ("exact", None)


def test_a_message_that_arrives_twice_counts_once(worker):
    frames = message(1, stored([5], tokens(5)[16:], parent=4))
    worker.index.feed("w", frames)
    worker.index.feed("w", frames)
    worker.seq = 2
    worker.send(removed(5))
    assert (worker.matched(tokens(5)), worker.status.view) == (16, "exact")


def test_the_view_is_partial_before_the_first_batch_and_after_a_late_join():
    worker = FedWorker()
    assert (worker.status.view, worker.status.last_seq) == ("partial", None)
    worker.seq = 7
    worker.send(CHAIN)
    assert (worker.status.view, worker.matched(T)) == ("partial", 16)
    orphan = stored([11], tokens(1, 100), parent=99)
    assert "cannot be predicted" in worker.send(orphan)
    assert worker.send(orphan) is None


@pytest.mark.parametrize(
    ("event", "says"),
    [
        (stored([11], tokens(1, 100), parent=99), "parent"),
        (stored([11], tokens(3, 100)), "left out"),
        (stored([11], tokens(1, 100), lora_id=1), "adapter's name"),
        (stored([11], tokens(1, 100), lookahead_token_ids=[[7]]), "speculative"),
        (stored([11], tokens(1, 100), lookahead_token_ids=[[7, 8]]), "several tokens"),
        (stored([11], tokens(1, 100), medium="CPU"), "salt"),
        (stored([11], tokens(1, 100), medium="NEW"), "salt"),
        (stored([11], tokens(1, 100), locality="REMOTE"), "salt"),
        (stored([11], tokens(2, 100), block_size=8), "another shape"),
        (stored([11], [], block_size=0), "left out"),
    ],
)
def test_a_block_of_uncertain_identity_is_skipped(worker, event, says):
    assert says in worker.send(event)
    assert (worker.matched(tokens(3, 100)), worker.matched(T)) == (0, 16)
    assert (worker.status.view, worker.status.counts.skipped_blocks) == ("partial", 1)


def test_a_store_with_too_few_tokens_indexes_its_whole_blocks():
    worker = FedWorker()
    worker.send(stored([1, 2, 3, 4], T[:10]))
    assert (worker.matched(T), worker.status.view) == (8, "partial")


@pytest.mark.parametrize("kind", ["mla_attention", "sink_full_attention"])
def test_other_kinds_of_full_attention_are_exact(kind):
    worker = FedWorker()
    worker.send(stored([1], T[:4], kv_cache_spec_kind=kind))
    assert (worker.matched(T), worker.status.view) == (4, "exact")


def test_the_block_size_is_learned_from_the_events():
    worker = FedWorker()
    assert "8 tokens, not 4" in worker.send(stored([1, 2], T, block_size=8))
    FedWorker(worker.index, "small").send(stored([1, 2, 3], T[:12]))
    matches = worker.index.match(Prompt(T, PLAIN))
    assert (matches["w"].cached_tokens, matches["small"].cached_tokens) == (8, 12)
    assert (worker.status.block_size, worker.status.view) == (8, "exact")


def test_bigram_blocks_need_the_token_after_them():
    worker = FedWorker()
    worker.send(stored([1, 2], [[n, n + 1] for n in range(1, 9)]))
    assert (worker.matched(T[:9]), worker.matched([*T[:8], 0])) == (8, 4)
    assert (worker.match(T[:9]).cached_tokens, worker.match(T[:10]).cached_tokens) == (4, 8)


def test_a_removed_worker_leaves_nothing_behind(worker):
    worker.index.remove_worker("w")
    assert worker.index.match(Prompt(T, PLAIN)) == {}
    again = FedWorker(worker.index)
    again.send()
    assert again.matched(T) == 0


@pytest.mark.parametrize("scheme", SaltScheme)
@pytest.mark.parametrize("order", ["tail first", "head first", "shuffled"])
def test_memory_follows_live_blocks(order, scheme):
    worker = FedWorker(Index(salt_scheme=scheme))
    rng = random.Random(0)
    used = worker.index._table.bytes_used

    def churn(numbers, live):
        for n in numbers:
            worker.send(stored([*range(n * 50, n * 50 + 50)], tokens(50), extra_keys=[[f"s{n}"]]))
            old = [*range((n - live) * 50, (n - live) * 50 + 50)]
            old = rng.sample(old, 50) if order == "shuffled" else old
            worker.send(removed(*(reversed(old) if order == "tail first" else old)))

    churn(range(400), 200)
    steady = used()
    churn(range(400, 4000), 200)
    assert worker.status.blocks == 200 * 50
    assert used() <= steady * 1.05
    worker.send(removed(*range(3800 * 50, 3999 * 50)))
    assert worker.matched(tokens(50), scope(salt="s3999")) == 200
    assert used() < steady / 20


def test_a_sequence_that_slides_forever_keeps_no_ancestors():
    worker = FedWorker()
    worker.send(stored([0], T[:4]))
    for n in range(1, 5000):
        worker.send(stored([n], T[:4], parent=n - 1), removed(n - 1))
    assert worker.status.blocks == 1
    assert worker.index._table.bytes_used() < 2000


def test_misuse_raises_an_error_that_names_the_cause(worker):
    index = worker.index
    with pytest.raises(ValueError, match="already in the index"):
        index.add_worker("w", model="m", block_size=4)
    with pytest.raises(ValueError, match="engine must be one of"):
        index.add_worker("x", model="m", block_size=4, engine="tgi")
    with pytest.raises(ValueError, match="block_size"):
        index.add_worker("x", model="m", block_size=0)
    with pytest.raises(KeyError, match="call add_worker"):
        index.feed("x", message(0))
    with pytest.raises(TypeError, match="expected Prompt"):
        index.match(T)
    with pytest.raises(ValueError, match="64-bit"):
        index.match_hashes([2**64], model="m")
    assert worker.matched(T) == 16
