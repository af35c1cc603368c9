"""The fuzzer's targets, on seeded changes to its seeds."""

import random

import pytest

from tests.fuzz import targets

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
