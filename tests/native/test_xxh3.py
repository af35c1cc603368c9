import random

import pytest
import xxhash

from kvatlas._native import xxh3

SEEDS = [0, 1, 1337, 2**32 - 1, 2**32, 2**63, 2**64 - 1, 0x9E3779B97F4A7C15]


@pytest.mark.parametrize(
    "lengths",
    [
        pytest.param([0], id="empty"),
        pytest.param(range(1, 4), id="1-3"),
        pytest.param(range(4, 9), id="4-8"),
        pytest.param(range(9, 17), id="9-16"),
        pytest.param(range(17, 129), id="17-128"),
        pytest.param(range(129, 241), id="129-240"),
        pytest.param(range(241, 1025), id="one round of stripes"),
        pytest.param([*range(1025, 2200), 4096, 4097, 100_003], id="several rounds"),
    ],
)
def test_equals_the_reference_implementation(lengths):
    rng = random.Random(0)
    for length in lengths:
        data = rng.randbytes(length)
        for seed in SEEDS:
            assert xxh3(data, seed) == xxhash.xxh3_64_intdigest(data, seed), (length, seed)
