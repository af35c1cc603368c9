"""These tests pin the third-party packages that the library loads.

An engine can install kvatlas with `--no-deps` and add only the packages that its use needs. Each
case runs in a fresh interpreter, and prints the distributions whose modules it has loaded.
"""

import subprocess
import sys
import textwrap

import pytest

BEFORE = """
import sys
preloaded = set(sys.modules)
"""
# msgspec imports typing_extensions if that is installed, and works without it.
AFTER = """
loaded = {name.partition(".")[0] for name in set(sys.modules) - preloaded}
from importlib.metadata import packages_distributions
distributions = packages_distributions()
found = {one for name in loaded for one in distributions.get(name, ())}
print(*sorted(found - {"kvatlas", "typing_extensions"}))
"""
PROMPT = """
from kvatlas import Prompt, Scope, keys
plain = Prompt(range(9), Scope("m", None, None))
salted = Prompt(range(9), Scope("m", None, "tenant"))
"""


def packages_loaded_by(*snippets):
    code = "\n".join(map(textwrap.dedent, [BEFORE, *snippets, AFTER]))
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return set(result.stdout.split())


@pytest.mark.parametrize("module", ["kvatlas", "kvatlas.keys", "kv_local_indexer"])
def test_importing_the_library_loads_only_msgspec(module):
    assert packages_loaded_by(f"import {module}") == {"msgspec"}


def test_the_index_needs_only_msgspec():
    code = """
        import msgspec
        from kvatlas import Index

        index = Index()
        index.add_worker("w", model="m", block_size=4)
        store = {
            "type": "BlockStored",
            "block_hashes": [1, 2],
            "parent_block_hash": None,
            "token_ids": list(range(8)),
            "block_size": 4,
            "extra_keys": [["tenant"], None],
        }
        index.feed("w", [b"", bytes(8), msgspec.msgpack.encode([0.0, [store], 0])])
        assert index.match(salted)["w"].cached_tokens == 8
    """
    assert packages_loaded_by(PROMPT, code) == {"msgspec"}


def test_the_local_indexer_needs_only_msgspec():
    code = """
        from kv_local_indexer import LocalIndexer, cache_salt_extra_hash

        journal = LocalIndexer(worker_id=0, kv_block_size=4)
        extras = [[cache_salt_extra_hash("tenant")], []]
        journal.apply_stored(0, range(8), [1, 2], block_extras=extras)
        journal.apply_removed(1, [2])
        assert "Events" in journal.get_events_json(start=1)
        assert "TreeDump" in journal.get_events_json()
    """
    assert packages_loaded_by(code) == {"msgspec"}


def test_the_cache_needs_only_msgspec_and_numpy():
    code = """
        from kvatlas.cache import FullAttention, PrefixCache

        cache = PrefixCache([FullAttention(block_size=4, pages=8)], events=True)
        lease = cache.open(salted)
        lease.commit(lease.plan(budget=100))
        lease.close()
        assert cache.probe(salted) == 8
        assert cache.take_events()
    """
    assert packages_loaded_by(PROMPT, code) == {"msgspec", "numpy"}


@pytest.mark.parametrize(
    ("call", "extra_packages"),
    [
        ("keys.vllm.block_hashes(salted, 4)", set()),
        ("keys.vllm.block_hashes(salted, 4, algorithm='sha256_cbor')", {"cbor2"}),
        ("keys.sglang.event_hashes(salted, 4)", set()),
        ("keys.trtllm.v1_hashes(plain, 4)", set()),
        ("keys.trtllm.v1_hashes(salted, 4)", {"blake3"}),
        ("keys.llmd.block_keys(salted, 4)", {"cbor2"}),
        ("keys.llmd.block_keys(salted, 4, algorithm='xxh64')", {"xxhash"}),
    ],
)
def test_a_hash_function_loads_only_the_package_that_it_uses(call, extra_packages):
    assert packages_loaded_by(PROMPT, f"assert {call}") == {"msgspec", *extra_packages}
