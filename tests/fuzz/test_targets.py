"""The fuzzer's targets, on seeded changes to its seeds."""

import random

import msgspec
import pytest

from tests.fuzz import targets
from tests.support.wire import Fed, stored, tokens

SEEDS = targets.seeds()
TELLING = b'\x00\x01\x7f\x80\x90\x91\xc0\xc3\xcc\xce\xcf\xd3\xdd\xff09-"[]{},'


@pytest.mark.parametrize("number", range(len(SEEDS)))
def test_damaged_input_raises_nothing_unforeseen_and_promises_no_more_than_the_prompt(number):
    rng = random.Random(number)
    for _ in range(150):
        data = bytearray(SEEDS[number])
        for _ in range(rng.choice([0, 1, 1, 1, 2, 4])):
            at = rng.randrange(1, len(data))
            new = rng.choice(
                [bytes([rng.choice(TELLING)]), rng.randbytes(1), b"", data[at : at + 9]]
            )
            data[at : at + 1] = new
        targets.run(bytes(data))


def places(value):
    """Each container in it, with each of its keys. Of a list of numbers, the first will do."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            if isinstance(value, dict) or not key or not isinstance(value[key], int):
                yield value, key
                yield from places(value[key])


@pytest.mark.parametrize("number", range(len(SEEDS)))
def test_neither_do_edge_values_in_well_formed_input(number):
    rng, (target, data) = random.Random(number), (SEEDS[number][:1], SEEDS[number][1:])
    codec = msgspec.json if data[:1] in b"[{" else msgspec.msgpack
    for _ in range(150):
        found = [*places(value := codec.decode(data))]
        for container, key in rng.choices(found, k=rng.randint(1, 3)):
            container[key] = rng.choice([None, 0, 1, -1, 1 << 32, (1 << 64) - 1, "", [], {}, True])
        targets.run(target + codec.encode(value))


def test_a_hybrids_store_with_neither_tokens_nor_a_block_size_is_skipped():
    worker, state = Fed(), {"group_idx": 0, "kv_cache_spec_kind": "mamba"}
    dense = {"group_idx": 1, "kv_cache_spec_kind": "full_attention"}
    worker.send(stored([4], tokens(4), **state), stored([1, 2, 3, 4], tokens(4), **dense))
    worker.send(stored([9], [], block_size=0, **dense))
    assert worker.status.counts.skipped_blocks == 1
