"""These tests compare the table with dictionaries, at sizes that make it grow and shrink."""

import random
from array import array

import pytest

from kvatlas._native import Chain, Snapshot, Table


def pack(values):
    return array("Q", values).tobytes()


def chain_of(hashes, parent_key):
    return Chain.from_hashes(pack(hashes), parent_key, 0, False)


def contents(table, holder):
    """Return each label's key and number of copies, as a snapshot reports them."""
    snapshot = Snapshot(0)
    found = {}
    table.snapshot(holder, 0, snapshot)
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


def test_a_large_table_that_grows_into_preallocated_memory_loses_nothing():
    rng = random.Random(0)
    table = Table()
    small, large = table.add_holder(), table.add_holder()
    runs = [rng.randbytes(8 * 500) for _ in range(700)]
    chains = [Chain.from_hashes(run, 0, 0, False) for run in runs]
    table.store(small, runs[0], None, chains[0], 0)
    for run, chain in zip(runs, chains, strict=True):
        table.store(large, run, None, chain, 0)
        table.anticipate(large, True)
    assert {table.leading(chain)[large] for chain in chains} == {500}
    snapshot = Snapshot(table.places(large) - 9)
    assert sum(iter(snapshot.warm, False)) > 1
    table.snapshot(large, 0, snapshot)
    table.clear(large)
    assert [table.leading(chain) for chain in chains[:2]] == [[500, 0], [0, 0]]
    assert [run[0] for run in iter(lambda: snapshot.next_run(500), None)] == runs
