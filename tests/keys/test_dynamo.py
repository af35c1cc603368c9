import dataclasses

import pytest
import xxhash

from kvatlas import Adapter, Index, Media, Prompt, Scope
from kvatlas.keys import SaltScheme, block_hashes, sequence_hashes
from kvatlas.keys.dynamo import BlockSpec, extra_id, prompt_chain
from tests.support.wire import PLAIN, FedWorker, load_json, scope, tokens

VECTORS = load_json("dynamo/hashes.json.gz")


def named(vectors):
    return pytest.mark.parametrize("vector", vectors, ids=lambda vector: vector["name"])


@named(VECTORS["vectors"])
@pytest.mark.parametrize("scheme", SaltScheme)
def test_reproduces_dynamo(vector, scheme):
    size, salt = vector["block_size"], vector["cache_namespace"]
    media = [
        Media(extra.to_bytes(8), block * size, 1)
        for block, extras in enumerate(vector["block_extras"] or [])
        for extra in extras or []
    ]
    adapter = None if vector["lora_name"] is None else Adapter(vector["lora_name"])
    prompt = Prompt(vector["tokens"], Scope("m", adapter, salt), media)
    hashes = block_hashes(prompt, size, salt_scheme=scheme, bigram=vector["is_eagle"])
    if salt and scheme is SaltScheme.DEEPINFRA:
        assert hashes != vector["tokens_hashes"]
    else:
        assert hashes == vector["tokens_hashes"]
        assert sequence_hashes(hashes) == vector["sequence_hashes"]


@named(VECTORS["deepinfra_fork_vectors"])
def test_reproduces_the_deepinfra_fork_by_default(vector):
    media = [Media(vector["image_id"], 0, 1)] if vector["image_id"] else []
    owner = scope(adapter=vector["lora_name"], salt=vector["cache_salt"])
    hashes = block_hashes(Prompt(vector["tokens"], owner, media), vector["block_size"])
    assert hashes == vector["tokens_hashes"]


@named(VECTORS["wire_vectors"])
def test_events_get_dynamos_hashes_except_where_it_ignores_an_identity(vector):
    worker = FedWorker(Index(salt_scheme="dynamo"))
    worker.send(vector["event"])
    [run] = worker.index.worker("w").snapshots()[0].runs()
    hashes = memoryview(run.hashes).cast("Q").tolist()
    assert (hashes == vector["tokens_hashes"]) != vector["name"].endswith("_ignored")


def test_each_kind_of_id_counts():
    assert extra_id("0123456789ABCDEF" * 4) == 0x0123456789ABCDEF
    assert extra_id("client-id-1") == xxhash.xxh3_64_intdigest(b"client-id-1")
    assert extra_id("a" * 64 + "\n") == xxhash.xxh3_64_intdigest(b"a" * 64 + b"\n")
    assert extra_id(bytes(range(1, 33))) == 0x0102030405060708


OTHER_VALUES = {"model": "x", "adapter": Adapter("x"), "salt": "x"}


@pytest.mark.parametrize("scheme", SaltScheme)
def test_every_field_of_a_scope_and_media_separate_every_key(scheme):
    """Every field gets the same text, which also shows that a salt cannot pose as an adapter."""
    prompts = [Prompt(tokens(3), PLAIN), Prompt(tokens(3), PLAIN, [Media("y", 3, 1)])]
    for field in dataclasses.fields(Scope):
        changed = dataclasses.replace(PLAIN, **{field.name: OTHER_VALUES[field.name]})
        prompts.append(Prompt(tokens(3), changed))
    keys = b"".join(prompt_chain(prompt, BlockSpec(4), scheme).keys() for prompt in prompts)
    assert len(set(memoryview(keys).cast("Q"))) == 3 * len(prompts)


def test_media_enter_exactly_the_blocks_that_they_overlap():
    plain = block_hashes(Prompt(tokens(4), PLAIN), 4)
    with_image = block_hashes(Prompt(tokens(4), PLAIN, [Media("x", 7, 5)]), 4)
    assert [a == b for a, b in zip(plain, with_image, strict=True)] == [True, False, False, True]


@pytest.mark.parametrize("size", [0, -1, 2**21, 4.0])
def test_a_bad_block_size_is_refused(size):
    with pytest.raises(ValueError, match="block_size must be from 1"):
        block_hashes(Prompt(tokens(1), PLAIN), size)
