"""These tests compare the table with dictionaries, at sizes that make it grow and shrink."""

import random
from array import array

import pytest

from kvatlas._native import Chain, Table


def pack(values):
    return array("Q", values).tobytes()


def chain_of(hashes, parent_key):
    return Chain.from_hashes(pack(hashes), parent_key, 0, False)


def contents(table, holder):
    """Return each label's key and number of copies, as a snapshot reports them."""
    snapshot = table.snapshot(holder, 0)
    found = {}
    while run := snapshot.next_run(7):
        labels, hashes, _, key, _, _, copies = run
        run_keys = array("Q", Chain.from_hashes(hashes, key, 0, True).keys())
        for n, label in enumerate(array("Q", labels)):
            assert label not in found
            found[label] = [run_keys[n], array("I", copies)[n] if copies else 1]
    return found


def keys(hashes, parent_key=0):
    return array("Q", chain_of(hashes, parent_key).keys()).tolist()


@pytest.mark.parametrize("seed", range(12))
def test_agrees_with_dictionaries_even_if_labels_are_reused(seed):
    rng = random.Random(seed)
    table = Table()
    holders = [table.add_holder() for _ in range(70)][::23]  # They lie in more than one shard.
    model = {holder: {} for holder in holders}  # Each label maps to [key, copies].
    paths = [[rng.getrandbits(64) for _ in range(100)]]
    for _ in range(7):
        shared = rng.choice(paths)[: rng.randrange(100)]
        paths.append(shared + [rng.getrandbits(64) for _ in range(rng.randrange(1, 150))])
    # In a small label space, one label is reused for different blocks.
    label_space = 2**64 if seed % 3 else 300

    for _ in range(400):
        holder = rng.choice(holders)
        path = rng.choice(paths)
        held = model[holder]
        # Sometimes the same blocks arrive under a second set of labels.
        shift = 1 if rng.random() < 0.1 else 0
        labels = [(key + shift) % label_space for key in keys(path)]
        start = rng.choice([0, rng.randrange(len(path))])
        end = rng.choice([len(path), start + 1, rng.randint(start, len(path))])
        action = rng.random()
        if action < 0.4 and (start == 0 or labels[start - 1] in held):
            parent = labels[start - 1] if start else None
            parent_key = held[parent][0] if start else 0
            assert start == 0 or table.lineage(holder, parent) == (parent_key, 0)
            chain = chain_of(path[start:end], parent_key)
            table.store(holder, pack(labels[start:end]), parent, chain, 0)
            for label, key in zip(
                labels[start:end], keys(path[start:end], parent_key), strict=True
            ):
                same = label in held and held[label][0] == key
                held[label] = [key, held[label][1] + 1 if same else 1]
        elif action < 0.98:
            gone = labels[start:end][:: rng.choice([1, -1])]
            table.remove(holder, pack(gone))
            for label in filter(held.__contains__, gone):
                held[label][1] -= 1
                if not held[label][1]:
                    del held[label]
        else:
            table.clear(holder)
            held.clear()

        present = {key for key, _ in held.values()}
        for query in paths:
            run = next((i for i, k in enumerate(keys(query)) if k not in present), len(query))
            assert table.leading(chain_of(query, 0))[holder] == run
        assert contents(table, holder) == held
        assert table.size(holder) == len(held)


def test_a_block_that_is_its_own_parent_does_no_harm():
    table = Table()
    holder = table.add_holder()
    table.store(holder, pack([1]), None, chain_of([10], 0), 0)
    table.store(holder, pack([1]), 1, chain_of([11], keys([10])[0]), 0)
    assert len(contents(table, holder)) == 1
    assert table.remove(holder, pack([1, 1])) == 1
    assert (table.size(holder), contents(table, holder)) == (0, {})


def test_a_dropped_holder_leaves_nothing_to_the_next():
    table = Table()
    chain = chain_of([10], 0)
    holder = table.add_holder()
    table.store(holder, pack([1]), None, chain, 0)
    table.drop_holder(holder)
    with pytest.raises(IndexError, match="no such holder"):
        table.size(holder)
    assert table.add_holder() == holder
    assert table.leading(chain) == [0]


def tidy_up(table):
    """Finish the table's pending work, and return how many steps that took."""
    return sum(iter(lambda: table.tidy(1024), False))


def long_runs(count):
    """Return sequences of 500 blocks, each as its packed labels and its chain."""
    rng = random.Random(0)
    runs = [rng.randbytes(8 * 500) for _ in range(count)]
    return [(run, Chain.from_hashes(run, 0, 0, False)) for run in runs]


def test_a_large_holder_is_cleared_at_once_and_freed_in_steps():
    table = Table()
    small, large = table.add_holder(), table.add_holder()
    runs = long_runs(1200)
    table.store(small, runs[0][0], None, runs[0][1], 0)
    for labels, chain in runs:
        table.store(large, labels, None, chain, 0)
    assert {table.leading(chain)[large] for _, chain in runs} == {500}
    full = table.bytes_used()
    assert full < 62 * 1200 * 500

    table.clear(large)
    table.store(large, runs[1][0], None, runs[1][1], 0)
    expected = [[500, 0], [0, 500]] + [[0, 0]] * 1198
    assert [table.leading(chain) for _, chain in runs] == expected
    assert table.bytes_used() > full * 0.9
    assert tidy_up(table) > 100
    assert table.bytes_used() < full / 200
    assert [table.leading(chain) for _, chain in runs] == expected


def test_a_large_holder_gives_back_the_memory_between_its_remaining_blocks():
    table = Table()
    holder = table.add_holder()
    runs = long_runs(1200)
    for labels, chain in runs:
        table.store(holder, labels, None, chain, 7)
    full = table.bytes_used()
    for number, (labels, _) in enumerate(runs):
        if number % 10:
            table.remove(holder, labels)
    tidy_up(table)
    assert table.bytes_used() < full / 3
    assert [table.leading(chain)[holder] for _, chain in runs] == ([500] + [0] * 9) * 120
    snapshot = table.snapshot(holder, 0)
    found = [(run[0], run[4]) for run in iter(lambda: snapshot.next_run(500), None)]
    assert sorted(found) == sorted((labels, 7) for labels, _ in runs[::10])


def test_a_snapshot_outlives_a_clear_and_its_table():
    table = Table()
    holder = table.add_holder()
    runs = long_runs(20)
    for labels, chain in runs:
        table.store(holder, labels, None, chain, 0)
    snapshot = table.snapshot(holder, 0)
    table.remove(holder, runs[3][0])
    table.clear(holder)
    tidy_up(table)
    del table
    found = [run[0] for run in iter(lambda: snapshot.next_run(500), None)]
    assert found == [labels for labels, _ in runs]


def test_stores_alone_free_what_repeated_clears_leave_behind():
    table = Table()
    holder = table.add_holder()
    runs = long_runs(10)
    used = []
    for _ in range(100):
        for labels, chain in runs:
            table.store(holder, labels, None, chain, 0)
        used.append(table.bytes_used())
        table.clear(holder)
    assert max(used) < 2 * used[0]


def test_a_parent_is_kept_until_the_last_of_very_many_children_is_removed():
    table = Table()
    holder = table.add_holder()
    table.store(holder, pack([0]), None, chain_of([0], 0), 0)
    children = range(1, 10_000)
    for label in children:
        table.store(holder, pack([label]), 0, chain_of([label], keys([0])[0]), 0)
    table.remove(holder, pack([0]))
    for label in children:
        assert table.describe(holder, label)[0] == 0
        table.remove(holder, pack([label]))
    table.store(holder, pack([0]), None, chain_of([5], 0), 0)
    assert table.snapshot(holder, 0).next_run(9)[0] == pack([0])
    assert table.size(holder) == 1


def test_copies_beyond_the_limit_are_not_counted():
    table = Table()
    holder = table.add_holder()
    for _ in range(2):
        table.store(holder, pack([1]), None, chain_of([10], 0), 0)
        table.multiply(holder, pack([1]), array("I", [2**32 - 1]).tobytes())
    assert contents(table, holder)[1][1] == 2**20 - 1
