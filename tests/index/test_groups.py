"""These tests cover layer groups, tiers and adapters. test_captures.py has real traffic."""

import pytest

from kvatlas.index.recovery.readers import RecoverReader
from tests.support.journals import journalled, recovered
from tests.support.wire import CLEARED, FedWorker, removed, scope, stored, tokens

T = tokens(6)
LABELS = [1, 2, 3, 4, 5, 6]
FULL = stored(LABELS, T, group_idx=0, kv_cache_spec_kind="full_attention")


def mamba_state(*labels, group=1, **fields):
    return stored([*labels], T, group_idx=group, kv_cache_spec_kind="mamba", **fields)


def window(*labels, group=1, kind="sliding_window", size=9):
    fields = {"kv_cache_spec_kind": kind, "kv_cache_spec_sliding_window": size}
    return stored([*labels], T, group_idx=group, **fields)


def offloaded(label, medium="CPU", group=0):
    return stored([label], [], medium=medium, block_size=0, group_idx=group)


def cached(worker, length=25, **owner):
    return worker.match(tokens(7)[:length], scope(**owner)).cached_tokens


def test_the_hit_is_where_all_groups_agree_and_not_the_least_of_their_longest():
    worker = FedWorker()
    worker.send(mamba_state(2, 4, 6), window(1, 2, 4, 5, group=2), FULL)
    assert (cached(worker), worker.matched(T), worker.status.view) == (8, 24, "exact")
    worker.send(window(3, group=2))
    assert cached(worker) == 16


@pytest.mark.parametrize("kind", ["sliding_window", "sliding_window_mla"])
def test_a_short_run_of_a_window_counts_only_from_the_start(kind):
    worker = FedWorker()
    worker.send(FULL, window(1, 5, kind=kind))
    assert cached(worker) == 4


@pytest.mark.parametrize(
    ("event", "hit", "says"),
    [
        (window(*LABELS, kind="new_kind"), 0, "new_kind"),
        (removed(1, group_idx=1), 0, "has not said"),
        (mamba_state(6, group=2), 0, "1 of the 3 layer groups"),
        (window(1, 2, 5, 6, kind="chunked_local_attention", size=None), 8, "whole prefix"),
        (window(1, 2, 5, 6, size=None), 8, "whole prefix"),
    ],
)
def test_a_group_that_cannot_be_predicted_lowers_the_hit_and_says_why(event, hit, says):
    worker = FedWorker()
    worker.send(FULL, event)
    assert (cached(worker), worker.status.view) == (hit, "partial")
    assert says in worker.status.reason


def test_too_many_groups_end_predictions():
    worker = FedWorker()
    worker.send(FULL, *[mamba_state(6, group=n) for n in range(1, 70)])
    assert (cached(worker), worker.status.view) == (0, "partial")


def test_a_match_unit_that_the_events_contradict_is_reported():
    worker = FedWorker(match_unit=1)
    worker.send(FULL, mamba_state(6))
    assert "is 2, not 1" in worker.send(stored([9], [7, 7], 8, block_size=2, group_idx=0))
    with pytest.raises(ValueError, match="does not divide"):
        FedWorker(match_unit=3)


def test_slower_tiers_continue_the_device_and_are_told_apart():
    worker = FedWorker()
    remote = {**offloaded(5), "locality": "REMOTE"}
    worker.send(FULL, offloaded(3), offloaded(4, "STORAGE"), remote, removed(6, 5, 4, 3))
    hit = worker.match(T).ranks[0]
    assert (hit.cached_tokens, hit.device, hit.host, hit.disk) == (20, 8, 12, 20)
    assert (hit.loaded, worker.status.view) == ((4, 4, 4), "exact")


def test_vllm_does_not_go_back_to_the_device_after_a_slower_tier():
    for engine, hit in [("vllm", 8), ("kvatlas", 24)]:
        worker = FedWorker(engine=engine)
        worker.send(FULL, offloaded(2), removed(2))
        assert cached(worker) == hit


def test_a_slower_tier_may_cover_the_last_token():
    worker = FedWorker()
    worker.send(FULL)
    assert cached(worker, 24) == 20
    worker.send(offloaded(6))
    assert cached(worker, 24) == 24


def test_a_hybrid_loads_only_what_every_group_has_offloaded():
    worker = FedWorker()
    worker.send(FULL, mamba_state(4, 6), *map(offloaded, LABELS), offloaded(4, group=1))
    worker.send(removed(*LABELS, group_idx=0), removed(4, 6, group_idx=1))
    assert cached(worker) == 16


def test_an_offloaded_block_keeps_its_salt_even_if_the_device_evicted_it_first():
    worker = FedWorker()
    worker.send(stored([1, 2], T[:8], extra_keys=[["s"], None]), offloaded(1))
    worker.send(removed(2, 1))
    worker.send(stored([2], T[4:8], 1, medium="CPU"))
    assert (cached(worker, salt="s"), cached(worker)) == (8, 0)


def test_offloaded_children_may_come_before_their_parents():
    worker = FedWorker()
    worker.send(stored([1], T[:4]))
    worker.send(*[stored([n], T[4 * n - 4 : 4 * n], n - 1, medium="CPU") for n in (4, 6, 3, 5, 2)])
    assert (cached(worker), worker.status.view) == (24, "exact")


def test_only_vllms_connector_survives_a_clear_and_its_hits_are_then_partial():
    connector = FedWorker()
    other = FedWorker()
    connector.send(FULL, offloaded(1), CLEARED)
    other.send(FULL, offloaded(1, "CPU_PINNED"), CLEARED)
    assert (cached(connector), connector.match(T).view, cached(other)) == (4, "partial", 0)


def test_storing_a_kept_block_again_shows_that_the_clear_emptied_its_tier():
    worker = FedWorker()
    worker.send(FULL, offloaded(1), offloaded(2), CLEARED)
    worker.send(stored([1], T[:4]), offloaded(1), removed(1))
    assert (cached(worker), worker.match(T).view) == (4, "exact")


def test_a_speculative_decoding_block_depends_on_the_token_after_it():
    worker = FedWorker()
    worker.send(stored([1, 2], T[:8], lookahead_token_ids=[[5], [9]]))
    assert [worker.match(ids).cached_tokens for ids in (T[:9], [*T[:8], 0], T[:8])] == [8, 4, 4]


def stored_with_adapter(labels, token_ids, parent=None, name="a", number=1):
    return stored(labels, token_ids, parent, lora_name=name, lora_id=number)


@pytest.mark.parametrize("through_a_dump", [False, True])
def test_an_adapter_that_is_reloaded_loses_its_old_blocks(through_a_dump):
    worker, journal = journalled() if through_a_dump else (FedWorker(), None)
    worker.send(
        stored_with_adapter(LABELS, T),
        stored_with_adapter([11], T[:4], name="b"),
        stored([21], T[:4]),
    )
    if journal:
        worker = recovered(journal.recover(None, None))
        worker.seq = 1
    worker.send(stored_with_adapter([31, 32], T[:8]))
    assert [cached(worker, adapter=name) for name in ("a", "b", None)] == [8, 4, 4]


def test_a_new_lora_id_shows_a_reload_unless_the_labels_are_the_same():
    worker = FedWorker()
    worker.send(stored_with_adapter(LABELS[:5], T[:20]))
    worker.send(
        stored_with_adapter([6], T[20:], 5, number=2),
        stored_with_adapter([40], tokens(1, 100), number=2),
    )
    assert cached(worker, adapter="a") == 24
    worker.send(stored_with_adapter([50], tokens(1, 200), number=3))
    assert cached(worker, adapter="a") == 0


def test_an_adapter_can_be_forgotten_on_every_tier():
    worker = FedWorker()
    worker.send(
        stored_with_adapter(LABELS, T),
        stored_with_adapter(LABELS, T),
        offloaded(1),
        stored([21], T[:4]),
    )
    worker.index.forget_adapter("w", "a")
    assert (cached(worker, adapter="a"), cached(worker), worker.status.blocks) == (0, 4, 1)


def test_a_reload_shows_even_if_the_old_blocks_are_only_offloaded():
    worker = FedWorker()
    worker.send(stored_with_adapter(LABELS, T), *map(offloaded, LABELS), removed(*LABELS))
    worker.send(stored_with_adapter([31], T[:4]))
    worker.send(*map(offloaded, LABELS))  # The engine announces these offloads late.
    assert cached(worker, adapter="a") == 4


@pytest.mark.parametrize("start", [0, None], ids=["replay", "dump"])
def test_an_adapters_lora_id_survives_a_recovery(start):
    relay, journal = journalled()
    relay.send(stored_with_adapter(LABELS, T))
    worker = recovered(journal.recover(start, None))
    worker.seq = 1
    worker.send(stored_with_adapter([50], tokens(1, 200), number=2))
    assert cached(worker, adapter="a") == 0


def test_a_recovery_does_not_bring_a_forgotten_adapter_back():
    relay, journal = journalled()
    relay.send(stored_with_adapter(LABELS, T), stored([21], T[:4]))
    client = recovered(journal.recover(None, None))
    client.index.forget_adapter("w", "a")
    relay.send()
    worker = client.index.worker("w")
    worker.on_disconnect("a break")
    worker.on_connect()
    reader = RecoverReader(worker, worker.main_stream.poll(2))
    reader.feed(b"".join(journal.recover(None, None)))
    reader.feed(b"")
    assert (cached(client, adapter="a"), cached(client)) == (0, 4)


def test_a_chunk_of_offloaded_blocks_loads_only_as_a_whole():
    relay, journal = journalled()
    relay.send(FULL, stored(LABELS[:4], T[:16], medium="CPU", group_idx=0), removed(*LABELS))
    worker = recovered(journal.recover(None, None))
    assert [worker.match([*T[:n], 0]).cached_tokens for n in (12, 16, 20)] == [0, 16, 16]


def test_an_offload_cannot_strip_a_block_of_its_image():
    worker = FedWorker()
    worker.send(stored([1, 2], T[:8], extra_keys=[None, [["cat", 0]]]), removed(2))
    worker.send(stored([2], T[4:8], 1, medium="CPU"))
    assert cached(worker) == 4


def test_states_whose_labels_cannot_be_recomputed_give_a_partial_match():
    worker = FedWorker()
    worker.send(mamba_state(6, group=0))
    assert (cached(worker), worker.match(T).view) == (0, "partial")


def test_pulled_blocks_reach_the_host_tier_before_their_tokens_are_told():
    worker = FedWorker()
    worker.send(*map(offloaded, LABELS))
    assert (cached(worker, salt="s"), worker.status.view) == (0, "partial")
    worker.send(removed(6, medium="CPU"))
    worker.send(stored(LABELS, T, extra_keys=[["s"], *[None] * 5]))
    worker.send(removed(*LABELS))
    assert (cached(worker, salt="s"), cached(worker), worker.status.view) == (20, 0, "exact")


def test_learning_the_tokens_of_early_offloads_does_not_end_another_doubt():
    worker = FedWorker()
    worker.send(offloaded(1), stored([9], T[:4], parent=8))
    worker.send(stored([1], T[:4]))
    assert worker.status.view == "partial"


def test_only_so_many_early_offloads_are_kept(monkeypatch):
    monkeypatch.setattr("kvatlas.index.early_offloads.MAX_BLOCKS", 2)
    worker = FedWorker()
    worker.send(*map(offloaded, [3, 2, 1]))
    worker.send(FULL)
    worker.send(removed(*LABELS))
    assert (cached(worker), worker.status.view) == (8, "partial")
