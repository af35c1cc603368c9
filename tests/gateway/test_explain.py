import asyncio
import json
import random

import pytest
from aiohttp import web
from typer.testing import CliRunner

from kvatlas.cli import app
from kvatlas.routing.miss_causes import MEANINGS
from kvatlas.routing.types import MissCause
from kvatlas.web.server import StartupError
from kvatlas.worker.memory import CacheSizes
from tests.support.net import until
from tests.support.wire import removed as removal

PROMPT = list(range(200))
SCENARIOS = {}


def causes(cause):
    """Register a scenario whose last request must get this cause of a miss."""

    def register(scenario):
        SCENARIOS[scenario] = cause
        return scenario

    return register


async def warm(cluster, count=1, **options):
    engines = [await cluster.engine(**options) for _ in range(count)]
    gateway = await cluster.gateway(*engines)
    await gateway.ask(prompt=PROMPT)
    return gateway, *engines


async def ask_own_worker(gateway, **body):
    """Send a request to a `kvatlas worker`, and wait until its events have been applied."""
    [worker] = await gateway.workers()
    await gateway.ask(model=worker["models"][0], max_tokens=1, **body)
    recover_url = f"{worker['url']}/kv_recover?start=0"

    async def has_every_batch():
        async with gateway.session.get(recover_url) as response:
            published = (await response.json()).get("Events", {}).get("last_event_id")
        [listener] = (await gateway.workers())[0]["listeners"]
        return published is not None and listener["last_seq"] == published

    await until(has_every_batch)


@causes(None)
async def repeated(cluster):
    gateway, _ = await warm(cluster)
    await gateway.ask(prompt=PROMPT)
    return gateway


@causes("new_prompt")
async def longer(cluster):
    gateway, _ = await warm(cluster)
    await gateway.ask(prompt=PROMPT + [1] * 100)
    return gateway


@causes("new_prompt")
async def only_a_template_in_common_with_another_tenant(cluster):
    gateway, _ = await warm(cluster)
    await gateway.ask(prompt=PROMPT[:32] + [1] * 200, cache_salt="b")
    return gateway


@causes("new_prompt")
async def sent_twice_at_once(cluster):
    engine = await cluster.engine()
    engine.caches = False
    engine.before_prefill = asyncio.Event()
    gateway = await cluster.gateway(engine)
    both = asyncio.gather(gateway.ask(prompt=PROMPT), gateway.ask(prompt=PROMPT))
    await until(lambda: engine.in_flight == 2)
    engine.before_prefill.set()
    await both
    return gateway


@causes("evicted")
async def removed(cluster):
    gateway, first, _ = await warm(cluster, 2)
    first.evict()
    await gateway.ask(prompt=PROMPT)
    return gateway


@causes("evicted")
async def removed_without_events(cluster):
    gateway, engine = await warm(cluster, events=None)
    engine.evict()
    await gateway.ask(prompt=PROMPT)
    return gateway


@causes("evicted")
async def crowded_out_of_a_real_cache(cluster):
    gateway = await cluster.gateway(
        await cluster.own_worker(model="tiny", sizes=CacheSizes(16, None, 0, 20))
    )
    for prompt in PROMPT, PROMPT[::-1], [7] * 200, PROMPT:
        await ask_own_worker(gateway, prompt=prompt)
    return gateway


@causes("other_scope")
async def salted(cluster):
    gateway, _ = await warm(cluster)
    await gateway.ask(prompt=PROMPT, cache_salt="b")
    return gateway


@causes("other_scope")
async def adapted(cluster):
    gateway, _ = await warm(cluster, adapters=["sql"])
    await gateway.ask(prompt=PROMPT, model="sql")
    return gateway


@causes("other_scope")
async def another_image(cluster):
    gateway = await cluster.gateway(await cluster.engine())
    for image in "ab":
        parts = [
            {"type": "image_url", "image_url": {"url": f"data:{image}"}},
            {"type": "text", "text": "x" * 200},
        ]
        await gateway.ask("chat/completions", messages=[{"role": "user", "content": parts}])
    return gateway


@causes("lost_state")
async def restarted(cluster):
    gateway, engine = await warm(cluster)
    await engine.stop()
    await engine.start()
    await engine.publisher.subscribed()
    await gateway.every_worker(lambda worker: worker["up"])
    await gateway.ask(prompt=PROMPT)
    return gateway


@causes("lost_state")
async def died(cluster):
    gateway, first, _ = await warm(cluster, 2)
    await first.stop()
    await gateway.ask(prompt=PROMPT)
    return gateway


@causes("lost_state")
async def a_hybrid_has_no_state_at_the_branch(cluster):
    gateway = await cluster.gateway(await cluster.own_worker(model="tiny-hybrid"))
    for prompt in PROMPT, PROMPT[:150] + [3] * 20:
        await ask_own_worker(gateway, prompt=prompt)
    return gateway


@causes("traded_for_load")
async def the_warm_worker_is_busy(cluster):
    gateway, first, _ = await warm(cluster, 2)
    first.running = 500
    await gateway.every_worker(
        lambda worker: worker["other_requests"] or worker["url"] != first.url
    )
    await gateway.ask(prompt=PROMPT)
    record = await gateway.last_record()
    assert [record[f"{name}_tokens"] for name in ("best", "predicted", "cached")] == [192, 0, 0]
    assert [(one["cached_tokens"], one["requests"] > 400) for one in record["scores"]] == [
        (192, True),
        (0, False),
    ]
    return gateway


@causes("traded_for_load")
async def the_warm_worker_is_full(cluster):
    gateway, first, _ = await warm(cluster, 2)
    first.running = 5000
    await gateway.every_worker(
        lambda worker: worker["other_requests"] or worker["url"] != first.url
    )
    await gateway.ask(prompt=PROMPT)
    assert [one["cost"] is None for one in (await gateway.last_record())["scores"]] == [True, False]
    return gateway


@causes("traded_for_load")
async def the_warm_worker_says_that_it_is_busy(cluster):
    gateway, first, _ = await warm(cluster, 2)

    async def refuse(*_):
        return web.Response(status=429)

    first.answer = refuse
    await gateway.ask(prompt=PROMPT)
    return gateway


async def while_it_waits(cluster, silently):
    gateway, engine = await warm(cluster)
    engine.evict()
    await gateway.ask(prompt=[1] * 40)
    others = [*engine._cache]
    await gateway.ask(prompt=PROMPT)
    engine.before_prefill = asyncio.Event()
    engine.before_finish = asyncio.Event()
    reply = asyncio.create_task(gateway.ask(prompt=PROMPT))
    await until(lambda: engine.in_flight)
    engine.evict(silently=silently)
    engine.publisher.send(removal(*others))
    published = engine.publisher.seq
    engine.before_prefill.set()
    await until(lambda: engine.publisher.seq > published)
    await until(gateway.caught_up)
    engine.before_finish.set()
    await reply
    return gateway


@causes("evicted")
async def removed_after_the_prediction(cluster):
    return await while_it_waits(cluster, silently=False)


@causes("stale_view")
async def lost_while_other_blocks_are_removed(cluster):
    return await while_it_waits(cluster, silently=True)


@causes("evicted")
async def removed_after_its_client_had_left(cluster):
    engine = await cluster.engine()
    gateway = await cluster.gateway(engine)
    engine.before_finish = asyncio.Event()
    async with gateway.post(json={"prompt": PROMPT, "stream": True}) as response:
        await response.content.readline()
    await until(lambda: engine.cancelled)
    engine.before_finish = None
    engine.evict()
    await gateway.ask(prompt=PROMPT)
    return gateway


@causes(None)
async def too_short_for_a_block(cluster):
    gateway, _ = await warm(cluster)
    await gateway.ask(prompt=PROMPT[:16])
    return gateway


@causes("stale_view")
async def cleared_without_an_event(cluster):
    gateway, engine = await warm(cluster)
    engine.evict(silently=True)
    await gateway.ask(prompt=PROMPT + [1] * 2000)
    return gateway


@causes("stale_view")
async def the_events_are_late(cluster):
    gateway, first, second = await warm(cluster, 2)
    await gateway.ask(prompt=[1] * 40)
    for engine in first, second:
        engine.publisher.send = lambda _: None
    await gateway.every_worker(lambda worker: worker["listeners"][0]["view"] == "exact")
    assert len({(await gateway.ask(prompt=PROMPT[::-1])).worker for _ in range(2)}) == 2
    return gateway


@causes("tokenizer_mismatch")
async def the_engine_has_another_template(cluster):
    engine = await cluster.engine(prints_tools=True)
    engine.has_tokenize = False
    gateway = await cluster.gateway(engine)
    await gateway.every_worker(lambda worker: worker["local_tokenizer"])
    tools = [{"type": "function", "function": {"name": "f"}}]
    await gateway.ask(
        "chat/completions", messages=[{"role": "user", "content": "x" * 99}], tools=tools
    )
    return gateway


@causes("not_reported")
async def no_details(cluster):
    gateway, engine = await warm(cluster)
    engine._details = lambda _: None
    await gateway.ask(prompt=PROMPT)
    return gateway


@causes("unpredictable")
async def log_probabilities(cluster):
    gateway, _ = await warm(cluster)
    await gateway.ask(prompt=PROMPT, prompt_logprobs=1)
    return gateway


def test_every_cause_has_a_scenario_and_a_meaning():
    assert set(SCENARIOS.values()) - {None} == set(MissCause) == set(MEANINGS)


@pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda scenario: scenario.__name__)
async def test_a_scenarios_miss_gets_its_cause(cluster, scenario):
    gateway = await scenario(cluster)
    cause = SCENARIOS[scenario]
    record = await gateway.last_record()
    assert (record["status"], record["cause"]) == (200, cause)
    if cause is not None:
        assert await gateway.metric("misses_total", cause=cause) >= 1
    if cause not in (None, "not_reported"):
        # Only the rest of the last block has no cause.
        explained = record["cached_tokens"] + sum(record["missed_tokens"].values())
        assert 0 <= record["prompt_tokens"] - explained <= 16


async def test_the_history_is_bounded_private_and_logged(cluster, tmp_path):
    gateway = await cluster.gateway(await cluster.engine(), history=3, request_log=tmp_path / "log")
    for number in range(4):
        await gateway.ask(
            headers={"x-request-id": str(number)}, prompt="whisper", cache_salt="pepper"
        )
    await gateway.ask(headers={"x-request-id": "4"}, model="whisper")
    kept = await gateway.get("/requests")
    overview = await gateway.get("/overview")
    assert [(one["request_id"], one["status"]) for one in kept] == [
        ("4", 404),
        ("3", 200),
        ("2", 200),
    ]
    assert (overview["total"]["requests"], overview["total"]["failures"]) == (5, 1)
    assert await gateway.get("/requests", status=404) == kept[:1]
    assert "limit" in (await gateway.get("/requests", limit=0))["error"]
    async with gateway.session.get(f"{gateway.url}/requests") as response:
        assert response.status == 404
    await gateway.stop()
    log = (tmp_path / "log").read_text()
    assert all(one.pop("notes") for one in kept)  # The log has the facts without the sentences.
    assert [*map(json.loads, log.splitlines())][:1:-1] == kept
    assert not any(secret in log + json.dumps(overview) for secret in ("whisper", "pepper"))


async def test_a_log_that_cannot_be_written_costs_no_request(cluster, tmp_path, caplog):
    engine = await cluster.engine()
    log = tmp_path / "folder" / "log"
    with pytest.raises(StartupError, match="No such file"):
        await cluster.gateway(engine.url, request_log=log)
    log.parent.mkdir()
    gateway = await cluster.gateway(engine, request_log=log)
    log.parent.rename(tmp_path / "elsewhere")
    assert (await gateway.ask(prompt=PROMPT)).status == 200
    await until(lambda: "are lost" in caplog.text)


async def test_explain_describes_one_request(cluster):
    engine = await cluster.engine(names=["m\x1b[2J"])
    gateway = await cluster.gateway(engine)
    for salt in "ab":
        await gateway.ask(
            headers={"x-request-id": f"{salt}&"}, model=None, prompt=PROMPT, cache_salt=salt
        )

    async def explain(*arguments, admin=gateway.admin):
        return await asyncio.to_thread(
            CliRunner().invoke, app, ["explain", *arguments, "--admin", admin]
        )

    text = (await explain("b&")).output
    assert all(part in text for part in ("Cause: other scope", f"* {engine.url}", "m\\x1b[2J"))
    assert json.loads((await explain("a&", "--json")).output)["cause"] == "new_prompt"
    unknown = await explain("c")
    misdirected = await explain("a&", admin=gateway.url)
    assert (unknown.exit_code, misdirected.exit_code) == (1, 1)
    assert "no request 'c'" in unknown.output
    assert "no admin port" in misdirected.output


async def test_a_trace_has_the_shape_of_the_traffic_and_nothing_else(cluster, tmp_path):
    worker = await cluster.own_worker(model="tiny")
    path = tmp_path / "trace"
    gateway = await cluster.gateway(worker, record_trace=path)
    head = random.Random(1).choices(range(200), k=600)
    for prompt, salt in (head, "a"), (head + [1] * 500, "a"), (head, "b"):
        await gateway.ask(model=None, prompt=prompt, cache_salt=salt, max_tokens=3, ignore_eos=True)
    await gateway.stop()
    lines = [*map(json.loads, path.read_text().splitlines())]
    first, longer, other = lines
    assert [
        (one["input_length"], one["output_length"], len(one["hash_ids"]), len(one)) for one in lines
    ] == [(600, 3, 2, 7), (1100, 3, 3, 7), (600, 3, 2, 7)]
    assert set(first["hash_ids"]) & {*longer["hash_ids"], *other["hash_ids"]} == {
        longer["hash_ids"][0]
    }
    shared = set(first["fine_hash_ids"]) & {*longer["fine_hash_ids"], *other["fine_hash_ids"]}
    assert shared == set(longer["fine_hash_ids"][: 600 // first["fine_block_size"]])
    assert first["timestamp"] <= longer["timestamp"] <= other["timestamp"]
    with pytest.raises(StartupError, match="not empty"):
        await cluster.gateway(worker, record_trace=path)


@pytest.mark.parametrize("leaves_at", [b"choices", b"[DONE]"])
async def test_a_client_may_leave_at_the_last_event(cluster, leaves_at):
    engine = await cluster.engine()
    gateway = await cluster.gateway(engine)

    async def linger(request, body):
        engine.before_finish = asyncio.Event() if leaves_at == b"choices" else None
        await engine._generate(request, body)
        await asyncio.Event().wait()

    engine.answer = linger
    async with gateway.post(json={"prompt": PROMPT, "stream": True}) as response:
        await response.content.readuntil(leaves_at)
    await until(lambda: engine.cancelled)
    record = await gateway.last_record()
    assert (record["status"], record["cause"]) == (
        (499, None) if leaves_at == b"choices" else (200, "new_prompt")
    )
