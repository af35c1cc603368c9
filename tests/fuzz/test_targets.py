"""Runs the fuzz targets on reproducible mutations of their seeds, without a fuzzer."""

import random

import msgspec
import pytest

from tests.fuzz import http_connection, targets
from tests.support.wire import FedWorker, stored, tokens

SEEDS = targets.seeds()
STRUCTURED_SEEDS = targets.structured_seeds()
# These bytes have a meaning in MessagePack, JSON or HTTP.
SPECIAL_BYTES = b'\x00\x01\x7f\x80\x90\x91\xc0\xc3\xcc\xce\xcf\xd3\xdd\xff09-"[]{},\r\n :;'


@pytest.mark.parametrize("number", range(len(SEEDS)))
def test_every_target_holds_on_damaged_input(number):
    rng = random.Random(number)
    for _ in range(150):
        data = bytearray(SEEDS[number])
        for _ in range(rng.choice([0, 1, 1, 1, 2, 4])):
            at = rng.randrange(1, len(data))
            new = rng.choice(
                [bytes([rng.choice(SPECIAL_BYTES)]), rng.randbytes(1), b"", data[at : at + 9]]
            )
            data[at : at + 1] = new
        targets.run(bytes(data))


def places(value):
    """Yield each nested container with each of its keys. Only a list's first number is visited."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            if isinstance(value, dict) or not key or not isinstance(value[key], int):
                yield value, key
                yield from places(value[key])


@pytest.mark.parametrize("number", range(len(STRUCTURED_SEEDS)))
def test_every_target_holds_on_edge_values_in_well_formed_input(number):
    rng = random.Random(number)
    target = STRUCTURED_SEEDS[number][:1]
    data = STRUCTURED_SEEDS[number][1:]
    codec = msgspec.json if data[:1] in b"[{" else msgspec.msgpack
    for _ in range(150):
        value = codec.decode(data)
        found = list(places(value))
        for container, key in rng.choices(found, k=rng.randint(1, 3)):
            container[key] = rng.choice([None, 0, 1, -1, 1 << 32, (1 << 64) - 1, "", [], {}, True])
        targets.run(target + codec.encode(value))


def test_a_hybrids_store_with_neither_tokens_nor_a_block_size_is_skipped():
    worker = FedWorker()
    state = {"group_idx": 0, "kv_cache_spec_kind": "mamba"}
    dense = {"group_idx": 1, "kv_cache_spec_kind": "full_attention"}
    worker.send(stored([4], tokens(4), **state), stored([1, 2, 3, 4], tokens(4), **dense))
    worker.send(stored([9], [], block_size=0, **dense))
    assert worker.status.counts.skipped_blocks == 1


def test_a_thousand_offers_to_upgrade_in_one_read_are_all_answered():
    http_connection.check(b"GET / HTTP/1.1\r\nConnection: Upgrade\r\nUpgrade: h2c\r\n\r\n" * 1000)
