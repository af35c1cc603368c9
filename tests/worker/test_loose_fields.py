"""The worker reads booleans and integers as loosely as vLLM, whose answers were recorded."""

import gzip
import json

import pytest

from kvatlas.api import chat, completions
from tests.support.recorded import FOLDER

RECORDED = json.loads(gzip.decompress((FOLDER / "vllm.json.gz").read_bytes()))["loose_fields"]


def differs_by_design(route, field, value):
    """Tell whether the two engines answer a case differently for a reason other than its type."""
    if field == "n":
        return True  # vLLM refuses several greedy choices.
    if value is None and field in ("echo", "add_special_tokens"):
        return True  # The worker takes null as the default in every field.
    return route is chat.ROUTE and field == "echo" and value == 1  # The worker lacks this feature.


def effects(status, content_type, body):
    """Return what an answer shows of how its request's flags were read."""
    return {
        "status": status,
        "streamed": "text/event-stream" in content_type,
        "has_usage": '"usage":{' in body,
        "has_logprobs": '"logprobs":{' in body,
        "has_prompt_logprobs": '"prompt_logprobs":[' in body,
        "echoed": "What is the capital" in body and status == 200,
    }


@pytest.mark.parametrize("route", [completions.ROUTE, chat.ROUTE], ids=lambda route: route.path)
async def test_each_loose_value_has_the_effect_that_it_has_on_vllm(start, route):
    worker = await start(names=["m"])
    cases = [
        case
        for case in RECORDED[route.path]
        if not differs_by_design(route, case["field"], case["value"])
    ]
    assert len(cases) > 30
    for case in cases:
        async with worker.session.post(worker.url + route.path, json=case["request"]) as response:
            found = effects(response.status, response.content_type, await response.text())
        expected = effects(case["status"], case["content_type"], case["body"])
        assert found == expected, (case["field"], case["value"])


async def test_loose_values_give_the_same_answer_as_strict_ones(worker):
    strict = {"n": 2, "seed": 7, "max_tokens": 5, "top_k": 3, "stop_token_ids": [300]}
    loose = {"n": "2", "seed": 7.0, "max_tokens": "5.0", "top_k": 3.0, "stop_token_ids": ["300"]}
    expected = await worker.complete("a", temperature=1, **strict, return_token_ids=True)
    found = await worker.complete("a", temperature=1, **loose, return_token_ids="yes")
    assert found["choices"] == expected["choices"]
    assert [len(choice["token_ids"]) for choice in found["choices"]] == [5, 5]


async def test_embeddings_take_loose_values_too(start):
    worker = await start(runner="pooling")
    strict = await worker.post("/v1/embeddings", input="a", dimensions=64, normalize=False)
    loose = await worker.post("/v1/embeddings", input="a", dimensions=64.0, normalize=0)
    assert loose["data"] == strict["data"]


@pytest.mark.parametrize(
    ("fields", "says"),
    [
        ({"max_tokens": 1.5}, "max_tokens must be a whole number"),
        ({"ignore_eos": 2}, "ignore_eos must be true or false"),
        ({"stream_options": {"include_usage": "maybe"}}, "include_usage must be true or false"),
        ({"n": "129"}, "<= 128"),
        ({"logprobs": 21.0}, "<= 20"),
        ({"temperature": 10**400}, "temperature"),
    ],
)
async def test_a_value_that_fits_no_reading_is_refused_with_its_field(worker, fields, says):
    refusal = await worker.post("/v1/completions", 400, prompt="a", **fields)
    assert says in refusal["error"]["message"]
