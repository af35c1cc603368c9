"""Every entry of ENGINES must pass these tests, on the pages and events in its example."""

import json
from collections.abc import Callable
from typing import NamedTuple

import pytest

from kvatlas import Index, Prompt
from kvatlas.engines import DEFAULT_ENGINE, ENGINES, engine_named, engine_of_models
from kvatlas.engines.adapter import EngineInfo, EventSource, ServerPages
from kvatlas.engines.prometheus import read_hit_totals, read_load
from kvatlas.engines.transfers import TransferSetup
from tests.support import recorded, trtllm, wire
from tests.support.captures import RecordedRequest, frames_of, lines_of, vllm_capture

URL = "http://127.0.0.1:8000"


class CachedPrompt(NamedTuple):
    """Event messages, and the hit that the engine reported for a prompt after them."""

    block_size: int
    messages: list[list[bytes]]
    prompt: Prompt
    cached_tokens: int


class EngineExample(NamedTuple):
    pages: dict[str, str]
    """The body of each page that answers 200, with `/v1/models` and the metrics."""
    info: EngineInfo
    hit_totals: tuple[int, int]
    """The tokens that the metrics count as looked up and as found."""
    load_gauges: tuple[str, str]
    """The gauges of running and of waiting requests, which are 0 in `pages`."""
    cached_prompt: Callable[[], CachedPrompt]


def recorded_pages(engine):
    pages = recorded.load(engine)["discovery"]
    return {path: page["body"] for path, page in pages.items() if page["status"] == 200}


def first_vllm_hit():
    block_size, steps = vllm_capture("cache_salt")
    messages = []
    for step in steps:
        if not isinstance(step, RecordedRequest):
            messages.append(step)
        elif step.cached:
            return CachedPrompt(block_size, messages, step.prompt, step.cached)
    raise AssertionError("the capture has no hit")


def first_sglang_hit():
    messages = []
    for line in lines_of("sglang/page16-salted"):
        if line["kind"] == "frames":
            messages.append(frames_of(line))
        elif line["cached_tokens"]:
            prompt = Prompt(line["prompt_token_ids"], wire.scope(salt=line["cache_salt"]))
            return CachedPrompt(16, messages, prompt, line["cached_tokens"])
    raise AssertionError("the capture has no hit")


def documented_trtllm_hit():
    scope = wire.scope(salt="a")
    events = trtllm.Numbered()(trtllm.CREATED, trtllm.stored(wire.tokens(2), scope))
    return CachedPrompt(4, [[json.dumps(events).encode()]], Prompt(wire.tokens(3), scope), 8)


# Nothing was recorded from TensorRT-LLM, so its pages follow its source.
TRTLLM_PAGES = {
    "/v1/models": '{"data":[{"id":"m","owned_by":"tensorrt_llm"}]}',
    "/server_info": '{"kv_cache_hash_algo":"v2_sha256","tokens_per_block":64}',
    "/metrics": '[{"numActiveRequests":1}]',
    "/prometheus/metrics": (
        'trtllm_num_requests_running{model_name="m"} 0.0\n'
        'trtllm_num_requests_waiting{model_name="m"} 0.0\n'
        'trtllm_kv_cache_missed_blocks_total{model_name="m"} 3.0\n'
        'trtllm_kv_cache_reused_blocks_total{model_name="m"} 2.0\n'
    ),
}
# tests/gateway/test_discovery.py discovers a running `kvatlas worker` too.
KVATLAS_PAGES = {
    "/v1/models": '{"data":[{"id":"m","owned_by":"kvatlas"}]}',
    "/kv_event_sources": '{"0":{"endpoint":"tcp://*:5557","serves_kv_recover":true}}',
    "/metrics": (
        'vllm:cache_config_info{block_size="16",kv_event_block_size="8",prefix_match_unit="8"} 1\n'
        'vllm:num_requests_running{engine="0"} 0.0\n'
        'vllm:num_requests_waiting{engine="0"} 0.0\n'
        'vllm:prefix_cache_queries_total{engine="0"} 70.0\n'
        'vllm:prefix_cache_hits_total{engine="0"} 64.0\n'
    ),
}

EXAMPLES = {
    "vllm": EngineExample(
        pages=recorded_pages("vllm"),
        info=EngineInfo(
            sources=[EventSource(0, "tcp://127.0.0.1:33439", False, "tcp://127.0.0.1:38413")],
            block_size=32,
            cache_tokens=8672,
            ranks=1,
        ),
        hit_totals=(22852, 128),
        load_gauges=("vllm:num_requests_running", "vllm:num_requests_waiting"),
        cached_prompt=first_vllm_hit,
    ),
    "sglang": EngineExample(
        pages=recorded_pages("sglang"),
        info=EngineInfo(
            sources=[EventSource(0, "tcp://127.0.0.1:57359", False, "tcp://127.0.0.1:57363")],
            block_size=1,
            cache_tokens=8192,
            ranks=1,
            tokenizer="HuggingFaceTB/SmolLM2-135M-Instruct",
            template_file="/path/chatml_tools.jinja",
            omits_zero_hits=True,
            transfers=TransferSetup(has_handoffs=False),
        ),
        hit_totals=(2354 + 16695, 314),
        load_gauges=("sglang:num_running_reqs", "sglang:num_queue_reqs"),
        cached_prompt=first_sglang_hit,
    ),
    "trtllm": EngineExample(
        pages=TRTLLM_PAGES,
        info=EngineInfo(sources=[EventSource(0, f"{URL}/kv_cache_events")], block_size=64, ranks=1),
        hit_totals=(5 * 32, 2 * 32),
        load_gauges=("trtllm_num_requests_running", "trtllm_num_requests_waiting"),
        cached_prompt=documented_trtllm_hit,
    ),
    "kvatlas": EngineExample(
        pages=KVATLAS_PAGES,
        info=EngineInfo(
            sources=[EventSource(0, "tcp://127.0.0.1:5557", recover=f"{URL}/kv_recover")],
            block_size=8,
            match_unit=8,
            ranks=1,
        ),
        hit_totals=(70, 64),
        load_gauges=("vllm:num_requests_running", "vllm:num_requests_waiting"),
        cached_prompt=first_vllm_hit,  # The worker publishes in vLLM's format.
    ),
}


@pytest.fixture(params=ENGINES)
def engine(request):
    return ENGINES[request.param]


@pytest.fixture
def example(engine):
    if engine.name not in EXAMPLES:
        pytest.fail(
            f"add an EngineExample for {engine.name!r}, with its pages and an event, "
            "to EXAMPLES in tests/engines/test_adapters.py"
        )
    return EXAMPLES[engine.name]


def pages_for(engine, bodies):
    """Return those of a server's pages that discovery fetches for an engine."""
    fetched = {path: bodies[path].encode() for path in engine.discovery_paths if path in bodies}
    return ServerPages(URL, fetched)


def test_every_example_belongs_to_an_engine():
    assert EXAMPLES.keys() <= ENGINES.keys()


def test_an_engines_pages_are_recognized_by_its_adapter_alone(engine, example):
    recognizing = {one for one in ENGINES.values() if one.recognizes(pages_for(one, example.pages))}
    # Discovery asks the default engine last, so an engine that imitates its pages may match both.
    if engine.discovery_paths == DEFAULT_ENGINE.discovery_paths:
        assert recognizing == {engine, DEFAULT_ENGINE}
    else:
        assert recognizing == {engine}


def test_the_owner_of_the_models_names_the_engine(engine, example):
    entries = json.loads(example.pages["/v1/models"])["data"]
    assert engine_of_models(entries) is (engine if engine.owned_by else None)


def test_an_engines_pages_are_described(engine, example):
    assert engine.describe(pages_for(engine, example.pages)) == example.info


def test_an_engines_metrics_give_its_load(engine, example):
    lines = example.pages[engine.metrics.path].splitlines()
    values = dict(zip(example.load_gauges, [2, 5], strict=True))
    for number, line in enumerate(lines):
        name = line.partition("{")[0]
        if name in values:
            lines[number] = f"{line.rpartition(' ')[0]} {values[name]}"
    assert read_load("\n".join(lines).encode(), engine.metrics).requests_by_rank == {0: 7}


def test_an_engines_metrics_give_its_hit_counters(engine, example):
    metrics = example.pages[engine.metrics.path].encode()
    every_engines_names = [one.metrics for one in ENGINES.values()]
    assert read_hit_totals(metrics, every_engines_names)[:2] == example.hit_totals


def test_an_engines_events_become_a_hit_for_their_owner_only(engine, example):
    block_size, messages, prompt, cached_tokens = example.cached_prompt()
    index = Index()
    index.add_worker("w", model="m", block_size=block_size, engine=engine.name)
    for frames in messages:
        index.feed("w", frames)
    assert index.status("w").counts.malformed_messages == 0
    assert index.match(prompt)["w"].cached_tokens == cached_tokens
    stranger = Prompt(prompt.tokens, wire.scope(salt="a stranger"))
    assert index.match(stranger)["w"].cached_tokens == 0


JUNK = [
    b"",
    b"\xff",
    b"null",
    b"[]",
    b"{}",
    b'"a"',
    b"<html>",
    b"[" * 5000,
    b"vllm:cache_config_info{",
]


@pytest.mark.parametrize("junk", JUNK, ids=range(len(JUNK)))
def test_junk_pages_are_not_recognized_and_raise_nothing(engine, junk):
    pages = ServerPages(URL, dict.fromkeys(engine.discovery_paths, junk))
    assert not engine.recognizes(pages)
    assert engine.describe(pages).block_size > 0
    assert read_load(junk, engine.metrics).requests_by_rank == {}
    assert read_hit_totals(junk, [engine.metrics]) is None


def with_each_field_replaced(page, value):
    """Yield copies of a JSON value, in each of which another field has the given value."""
    if isinstance(page, dict):
        for name, field in page.items():
            for replacement in (value, *with_each_field_replaced(field, value)):
                yield {**page, name: replacement}


@pytest.mark.parametrize("value", [None, -1, 0, 10**30, 1.5, "", "\\1", [], {}], ids=repr)
def test_a_junk_field_in_a_real_page_raises_nothing(engine, example, value):
    for path in set(engine.discovery_paths) - {engine.metrics.path}:
        page = json.loads(example.pages[path])
        for changed in with_each_field_replaced(page, value):
            pages = pages_for(engine, {**example.pages, path: json.dumps(changed)})
            assert engine.recognizes(pages) in (True, False)
            assert engine.describe(pages).block_size > 0


def test_an_unknown_engine_is_refused_with_the_choices():
    with pytest.raises(ValueError, match=", ".join(ENGINES)):
        engine_named("tgi")
