"""Tests of the worker's completions and chat routes."""

import asyncio
import math

import openai
import pytest

from kvatlas.engines import trtllm
from kvatlas.engines.prometheus import read_load
from kvatlas.worker.memory import CacheSizes
from tests.support.models import FOLDER, with_tokenizer
from tests.support.net import until

TEXT = "The harbour lay still under a low grey sky."
CHAT = [{"role": "user", "content": "Name three things to see in a harbour."}]


@pytest.fixture
async def client(worker):
    async with openai.AsyncOpenAI(base_url=f"{worker.url}/v1", api_key="-") as client:
        yield client


async def test_a_chat_streams_what_it_would_answer_and_is_cached_the_second_time(client):
    ask = {"model": "tiny", "messages": CHAT, "seed": 1, "logprobs": True, "top_logprobs": 2}
    whole = await client.chat.completions.create(**ask)
    [choice] = whole.choices
    assert (choice.finish_reason, len(choice.message.content)) == ("length", 64)
    assert [len(entry.top_logprobs) for entry in choice.logprobs.content] == [2] * 64
    usage = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = [chunk async for chunk in await client.chat.completions.create(**ask, **usage)]
    assert chunks[0].choices[0].delta.role == "assistant"
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == choice.message.content
    assert chunks[-1].choices[0].finish_reason == "length"
    assert [u.prompt_tokens_details.cached_tokens for u in (whole.usage, last.usage)] == [0, 48]


async def test_openais_stream_helper_gets_each_token_of_each_choice_once(client):
    ask = {"model": "tiny", "messages": CHAT, "n": 2, "max_tokens": 3, "logprobs": True}
    async with client.chat.completions.stream(**ask) as stream:
        await stream.until_done()
        for choice in stream.current_completion_snapshot.choices:
            assert [entry.token for entry in choice.logprobs.content] == list(
                choice.message.content
            )


async def test_an_echo_is_the_callers_text_and_its_tokens_add_up_to_it(worker):
    echoed = await worker.complete("né!", echo=True, logprobs=0, max_tokens=0)
    assert echoed["logprobs"]["tokens"] == ["n", "", "é", "!"]
    assert echoed["logprobs"]["text_offset"] == [0, 1, 1, 2]
    cut = await worker.complete("abc", echo=True, max_tokens=0, truncate_prompt_tokens=1)
    assert cut["text"] == "abc"


async def test_several_prompts_and_samples_come_in_order(worker):
    answer = await worker.complete(["a" * 40, TEXT], n=2, temperature=1, seed=5, max_tokens=12)
    assert [choice["index"] for choice in answer["choices"]] == [0, 1, 2, 3]
    assert len({choice["text"] for choice in answer["choices"]}) == 4
    assert answer["usage"]["total_tokens"] == 40 + len(TEXT) + 4 * 12
    alone = await worker.complete(TEXT, temperature=1, seed=5, max_tokens=12)
    assert alone["text"] == answer["choices"][2]["text"]


async def test_stop_strings_and_tokens_end_an_answer(worker):
    sampled = {"temperature": 1, "seed": 0, "max_tokens": 40}
    text = (await worker.complete(TEXT, **sampled))["text"]
    stop = text[20:24]
    cut = await worker.complete(TEXT, **sampled, stop=["??", stop])
    assert (cut["text"], cut["finish_reason"], cut["stop_reason"]) == (text[:20], "stop", stop)
    kept = await worker.complete(TEXT, **sampled, stop=stop, include_stop_str_in_output=True)
    assert kept["text"] == text[:24]
    cut = await worker.complete(TEXT, **sampled, stop_token_ids=[ord(text[5])])
    assert (cut["text"], cut["stop_reason"]) == (text[: text.index(text[5])], ord(text[5]))


async def test_the_end_of_a_turn_waits_for_min_tokens_and_can_be_ignored(start, tmp_path):
    worker = await start(with_tokenizer("qwen3", tmp_path))
    ends = {"logit_bias": {"257": 100}, "return_token_ids": True}
    assert (await worker.complete(TEXT, **ends))["token_ids"] == [257]
    answer = await worker.complete(TEXT, **ends, min_tokens=3)
    assert (answer["token_ids"].index(257), answer["finish_reason"]) == (3, "stop")
    assert (await worker.complete(TEXT, **ends, ignore_eos=True))["token_ids"] == [257] * 16


async def test_prompt_logprobs_agree_with_those_given_when_the_tokens_were_generated(start):
    worker = await start(max_num_batched_tokens=7)
    first = await worker.complete(TEXT, logprobs=1, max_tokens=5)
    echoed = await worker.complete(TEXT + first["text"], logprobs=1, echo=True, max_tokens=0)
    assert (echoed["text"], echoed["cached_tokens"]) == (TEXT + first["text"], 0)
    scores = echoed["logprobs"]["token_logprobs"]
    assert (scores[0], len(scores)) == (None, len(TEXT) + 5)
    assert scores[-5:] == pytest.approx(first["logprobs"]["token_logprobs"], abs=1e-3)
    ranked = (await worker.complete(TEXT + first["text"], prompt_logprobs=0))["prompt_logprobs"]
    assert ranked[-1][str(ord(first["text"][-1]))]["rank"] == 1
    top = (await worker.complete(TEXT, logprobs=20))["logprobs"]["top_logprobs"][0]
    assert 0.9 < sum(map(math.exp, top.values())) <= 1


async def test_salts_and_adapters_have_caches_of_their_own(start, tmp_path):
    loras = {"sql": str(FOLDER / "llama-lora")}
    worker = await start(with_tokenizer("llama", tmp_path), names=["m", "alias"], loras=loras)
    scopes = [{}, {"cache_salt": "a"}, {"cache_salt": "sql"}, {"model": "sql"}]
    for cached in (0, 32):
        answers = [await worker.complete(TEXT, **scope) for scope in scopes]
        assert [answer["cached_tokens"] for answer in answers] == [cached] * 4
        assert answers[0]["text"] == answers[1]["text"] != answers[3]["text"]
    assert (await worker.complete(TEXT, model="alias"))["cached_tokens"] == 32
    listed = [(entry["id"], entry["parent"]) for entry in (await worker.get("/v1/models"))["data"]]
    assert listed == [("m", None), ("alias", None), ("sql", "m")]


async def test_the_counters_follow_hits_and_a_reset_empties_the_cache(worker):
    for _ in range(2):
        await worker.complete(TEXT)
    names = "prefix_cache_queries", "prefix_cache_hits", "prompt_tokens_cached", "generation_tokens"
    assert [await worker.metric(f"vllm:{name}_total") for name in names] == [86, 32, 32, 32]
    assert await worker.post("/reset_prefix_cache") == {"success": True}
    assert (await worker.complete(TEXT))["cached_tokens"] == 0


async def test_caching_can_be_switched_off(start):
    worker = await start(prefix_caching=False)
    assert [(await worker.complete(TEXT))["cached_tokens"] for _ in range(2)] == [0, 0]


async def test_tokenize_gives_the_tokens_that_are_served(worker):
    tools = [{"type": "function", "function": {"name": "tide"}}]
    ask = {"messages": CHAT, "tools": tools}
    served = await worker.post("/v1/chat/completions", **ask, return_token_ids=True, max_tokens=1)
    assert (await worker.post("/tokenize", **ask))["tokens"] == served["prompt_token_ids"]
    assert (await worker.post("/tokenize", prompt="é\n"))["tokens"] == [195, 169, 10]


async def test_a_prompt_can_be_truncated_from_either_side(worker):
    ask = {"truncate_prompt_tokens": 2, "return_token_ids": True}
    assert (await worker.complete([1, 2, 49_151], **ask))["prompt_token_ids"] == [2, 49_151]
    right = await worker.complete([1, 2, 3], **ask, truncation_side="right")
    assert right["prompt_token_ids"] == [1, 2]


async def test_a_client_that_leaves_frees_its_sequence(start):
    worker = await start()
    body = {"prompt": TEXT, "max_tokens": 30_000, "stream": True}
    async with worker.session.post(f"{worker.url}/v1/completions", json=body) as response:
        await response.content.readline()
        assert await worker.metric("vllm:num_requests_running") == 1
        assert await worker.metric("vllm:kv_cache_usage_perc") > 0
        assert await worker.post("/reset_prefix_cache") == {"success": False}
    await until(lambda: not worker.loaded.engine.busy)
    assert await worker.metric("vllm:generation_tokens_total") < 30_000
    assert await worker.metric("vllm:kv_cache_usage_perc") == 0


async def test_a_worker_that_imitates_tensorrt_llm_reports_its_load_as_that_engine_does(start):
    worker = await start(trtllm_events="v2_sha256", max_num_seqs=1)
    names = trtllm.ADAPTER.metrics
    body = {"prompt": TEXT, "n": 3, "max_tokens": 30_000, "stream": True}
    async with worker.session.post(f"{worker.url}/v1/completions", json=body) as response:
        await response.content.readline()
        assert [await worker.metric(name, names.path) for name in names.request_gauges] == [1, 2]
        async with worker.session.get(worker.url + names.path) as scrape:
            load = read_load(await scrape.read(), names)
    assert load.requests_by_rank == {0: 3}
    assert load.start_time is not None


async def test_preempted_requests_get_the_answers_that_they_get_alone(start):
    worker = await start(
        "tiny-hybrid", sizes=CacheSizes(pages=12), match_unit=4, max_num_batched_tokens=32
    )
    prompts = [f"{TEXT} {n}" for n in range(8)]
    together = await asyncio.gather(*(worker.complete(prompt, max_tokens=60) for prompt in prompts))
    assert await worker.metric("vllm:num_preemptions_total") > 0
    for prompt, answer in zip(prompts, together, strict=True):
        alone = await worker.complete(prompt, max_tokens=60, cache_salt=prompt)
        assert alone["text"] == answer["text"]


async def test_a_failed_forward_pass_fails_its_requests_and_no_others(worker, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(worker.loaded.engine.model, "forward", lambda *_: 1 / 0)
        await worker.post("/v1/completions", 500, prompt=TEXT)
    assert (await worker.complete(TEXT))["cached_tokens"] == 0


IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]


@pytest.mark.parametrize(
    ("route", "body", "status", "says"),
    [
        ("chat/completions", {"messages": IMAGE}, 400, "images, audio and files are not supported"),
        ("chat/completions", {"messages": []}, 400, "at least one message"),
        ("chat/completions", {"messages": CHAT, "tools": [{}]}, 400, "'function' is missing"),
        ("chat/completions", {"messages": CHAT, "tool_choice": "required"}, 400, "tool_choice"),
        ("completions", {"prompt": "a" * 512}, 400, "maximum context length is 512"),
        (
            "completions",
            {"prompt": "a" * 500, "max_tokens": 13},
            400,
            "500 tokens, but at most 499",
        ),
        ("completions", {"prompt": "a", "max_tokens": 0}, 400, "1 or more"),
        ("completions", {"prompt": "a", "max_tokens": 512}, 400, "max_tokens leaves no room"),
        ("completions", {"prompt": ""}, 400, "at least one token"),
        ("completions", {"prompt": []}, 400, "at least one token"),
        ("completions", {}, 400, "prompt must be text"),
        ("completions", {"prompt": [-1]}, 400, "prompt must be text"),
        ("completions", {"prompt": [49_152]}, 400, "49152, outside the vocabulary"),
        ("completions", {"prompt": "a", "logit_bias": {"-1": 1}}, 400, "outside the vocabulary"),
        ("completions", {"prompt": "a", "temperature": -1}, 400, "temperature"),
        ("completions", {"prompt": "a", "stop": [""]}, 400, "stop"),
        ("completions", {"prompt": "a", "cache_salt": ""}, 400, "cache_salt must have"),
        ("completions", {"prompt": ["a"] * 200, "n": 128}, 400, "at most 2048 prompts"),
        ("completions", {"prompt": "a", "model": "other"}, 404, "choose one of: tiny"),
        ("completions", {"prompt": "a", "response_format": {"type": "json"}}, 400, "not supported"),
        ("embeddings", {"input": "a"}, 404, "--runner pooling"),
    ],
)
async def test_a_bad_request_is_explained_and_the_worker_goes_on(worker, route, body, status, says):
    assert says in (await worker.post(f"/v1/{route}", status, **body))["error"]["message"]
    assert (await worker.complete("a" * 500, max_tokens=12))["finish_reason"] == "length"
