"""These tests compare the table with dictionaries while its gradual work is half done.

The table does that work in proportion to the blocks of a call. So with a few blocks in each call,
rebuilds, compactions and sweeps last for many calls, and the other operations fall in between.
"""

import random
from array import array
from collections import Counter
from typing import NamedTuple

import pytest

from kvatlas._native import Chain, Table


class Block(NamedTuple):
    parent: int | None
    hash: int
    key: int
    seed: int
    tag: int
    copies: int


class Sequence(NamedTuple):
    labels: list[int]
    hashes: list[int]
    keys: list[int]
    seed: int
    tag: int


def pack(values):
    return array("Q", values).tobytes()


def chain_of(hashes, parent_key=0):
    return Chain.from_hashes(pack(hashes), parent_key, 0, False)


def sequences(rng):
    """Return sequences that share prefixes. Some have the same keys under other labels."""
    made = []
    for _ in range(120):
        parent = rng.choice(made) if made and rng.random() < 0.5 else None
        shared = parent.hashes[: rng.randrange(1, 12)] if parent else []
        hashes = shared + [rng.getrandbits(64) for _ in range(rng.randrange(1, 24))]
        keys = array("Q", chain_of(hashes).keys()).tolist()
        labels = [key ^ (len(made) % 10 == 9) for key in keys]
        seed = parent.seed if parent else rng.choice([0, 0, 5])
        made.append(Sequence(labels, hashes, keys, seed, rng.choice([0, 0, 1, 2])))
    return made


def read(snapshot):
    """Return a snapshot's blocks, and check that no block comes before its parent."""
    blocks = {}
    awaited_parents = set()
    while run := snapshot.next_run(9):
        labels, hashes, parent, key, seed, tag, copies = run
        keys = array("Q", Chain.from_hashes(hashes, key, 0, True).keys())
        counts = array("I", copies) or [1] * len(keys)
        awaited_parents.add(parent)
        for label, *fields, count in zip(
            array("Q", labels), array("Q", hashes), keys, counts, strict=True
        ):
            assert label not in blocks
            assert label not in awaited_parents
            blocks[label] = Block(parent, *fields, seed, tag, count)
            parent = label
    return blocks


class ModelledTable:
    """This applies each operation to a table and to a dictionary of blocks for each holder."""

    def __init__(self, rng):
        self.rng = rng
        self.table = Table()
        self.sequences = sequences(rng)
        # The first shard is full, so a holder that is cleared moves between shards.
        everyone = [self.table.add_holder() for _ in range(64)]
        self.held = {holder: {} for holder in everyone[::30]}
        self.snapshots = []

    def store(self, holder):
        one = self.rng.choice(self.sequences)
        start = self.rng.choice([0, 0, self.rng.randrange(len(one.labels))])
        parent, parent_key = (one.labels[start - 1], one.keys[start - 1]) if start else (None, 0)
        labels = one.labels[start:]
        chain = chain_of(one.hashes[start:], parent_key)
        self.table.store(holder, pack(labels), parent, chain, one.seed)
        held = self.held[holder]
        for label, block_hash, key in zip(
            labels, one.hashes[start:], one.keys[start:], strict=True
        ):
            block = held.get(label, Block(parent, block_hash, key, one.seed, 0, 0))
            held[label] = block._replace(tag=one.tag or block.tag, copies=block.copies + 1)
            parent = label
        if one.tag:
            self.table.tag(holder, pack(labels), one.tag)

    def remove(self, holder):
        held = self.held[holder]
        labels = self.rng.sample(list(held), min(len(held), self.rng.randrange(8)))
        labels = [label for label in labels for _ in range(min(held[label].copies, 3))]
        assert self.table.remove(holder, pack([*labels, 12345])) == len(labels)
        for label in labels:
            held[label] = held[label]._replace(copies=held[label].copies - 1)
            if not held[label].copies:
                del held[label]

    def clear(self, holder):
        if self.rng.random() < 0.5:
            self.table.clear(holder)
        else:
            self.table.drop_holder(holder)
            assert self.table.add_holder() == holder
        self.held[holder] = {}

    def tidy(self, _):
        self.table.tidy(self.rng.randrange(1, 5))

    def take_snapshot(self, holder):
        self.snapshots.append((self.table.snapshot(holder, 0), dict(self.held[holder])))

    def read_snapshot(self, _):
        if self.snapshots:
            snapshot, expected = self.snapshots.pop(self.rng.randrange(len(self.snapshots)))
            assert read(snapshot) == expected

    def check_some(self, holder):
        one = self.rng.choice(self.sequences)
        held = self.held[holder]
        present = {block.key for block in held.values()}
        has = [key in present for key in one.keys]
        chain = chain_of(one.hashes)
        assert list(self.table.has_keys([holder], chain, len(has))) == has
        assert self.table.leading(chain)[holder] == [*has, False].index(False)
        assert self.table.size(holder) == len(held)
        for label in one.labels:
            assert self.table.describe(holder, label) == (
                held[label][:5] if label in held else None
            )

    def check_scans(self, holder):
        one = self.rng.choice(self.sequences)
        held = self.held[holder].items()
        tagged = {label: block.copies for label, block in held if block.tag == 1}
        assert Counter(array("Q", self.table.tagged(holder, 1))) == tagged
        labels = [label for label, block in held if block.key in one.keys[1:9] and block.copies > 1]
        found = self.table.labels_of(holder, chain_of(one.hashes), 1, 9, 2)
        assert sorted(array("Q", found)) == sorted(labels)


@pytest.mark.parametrize("seed", range(6))
def test_agrees_with_dictionaries_while_it_grows_shrinks_and_sweeps(seed):
    rng = random.Random(seed)
    both = ModelledTable(rng)
    empty = both.table.bytes_used()
    holders = list(both.held)
    for stores, removals, clears in [(80, 5, 0), (2, 90, 0), (2, 90, 0), (60, 20, 2)] * 2:
        weights = {
            both.store: stores,
            both.remove: removals,
            both.clear: clears,
            both.tidy: 5,
            both.take_snapshot: 1,
            both.read_snapshot: 4,
            both.check_scans: 3,
        }
        for operation in rng.choices(list(weights), list(weights.values()), k=400):
            [holder] = rng.choices(holders, [6, 2, 1])
            operation(holder)
            both.check_some(holder)

    while both.snapshots:
        both.read_snapshot(None)
    for holder in holders:
        assert read(both.table.snapshot(holder, 0)) == both.held[holder]
        both.clear(holder)
    while both.table.tidy(10):
        pass
    assert both.table.bytes_used() < empty + 20_000
