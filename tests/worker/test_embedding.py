"""Tests of the worker's embeddings route."""

import base64

import numpy as np
import pytest

from kvatlas.worker.settings import PoolerConfig
from tests.support.models import with_tokenizer

CHUNKED = PoolerConfig(enable_chunked_processing=True, max_embed_len=10_000)


async def embed(worker, given, **body):
    answer = await worker.post("/v1/embeddings", input=given, **body)
    return [entry["embedding"] for entry in answer["data"]]


async def test_the_chunks_of_a_long_input_keep_its_salt(start):
    worker = await start(runner="pooling", max_model_len=512, pooler=CHUNKED)
    hits = [0]
    vectors = []
    for salt in ("tenant-a", "tenant-b", "tenant-b"):
        vectors += await embed(worker, list(range(1000, 9102)), cache_salt=salt)
        hits.append(await worker.metric("vllm:prefix_cache_hits_total"))
    assert np.diff(hits).tolist() == [0, 0, 7856]
    assert np.ptp(vectors, axis=0).max() < 1e-5


async def test_chunks_are_averaged_by_their_length(start):
    worker = await start(runner="pooling", max_model_len=8, pooler=CHUNKED)
    whole, first, second = np.array(await embed(worker, ["harbours at", "harbours", " at"]))
    mean = 8 * first + 3 * second
    assert whole == pytest.approx(mean / np.linalg.norm(mean), abs=1e-5)
    [encoded] = await embed(worker, [list(b"harbours at")], encoding_format="base64")
    assert np.frombuffer(base64.b64decode(encoded), "<f4") == pytest.approx(whole, abs=1e-5)


async def test_an_embedder_is_recognised_and_can_leave_its_vectors_unscaled(start, tmp_path):
    worker = await start(
        with_tokenizer("qwen3-embedder", tmp_path), pooler=PoolerConfig(normalize=False)
    )
    assert np.linalg.norm(await embed(worker, "harbour")) > 2
    refusal = await worker.post("/v1/completions", 404, prompt="a")
    assert "--runner generate" in refusal["error"]["message"]


@pytest.mark.parametrize(
    ("pooler", "longest", "says"),
    [(PoolerConfig(), 512, "enable_chunked_processing"), (CHUNKED, 10_000, "max_embed_len")],
)
async def test_an_input_beyond_the_limit_is_refused(start, pooler, longest, says):
    worker = await start(runner="pooling", max_model_len=512, pooler=pooler)
    refusal = await worker.post("/v1/embeddings", 400, input=["a", "a" * (longest + 1)])
    assert says in refusal["error"]["message"]
    assert len(await embed(worker, "a" * longest)) == 1


async def test_a_requests_own_fields_are_honoured_or_refused(start):
    worker = await start(runner="pooling")
    assert await embed(worker, "abcdefgh", truncate_prompt_tokens=3) == await embed(worker, "abc")
    assert np.linalg.norm(await embed(worker, "abc", use_activation=False)) > 2
    await worker.post("/v1/embeddings", 400, input="a", embed_dtype="float16")
