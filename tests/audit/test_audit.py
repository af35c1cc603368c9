"""The audit against one fault at a time. KVATLAS_AUDITS=100 seeks false alarms for longer."""

import asyncio
import contextlib
import itertools
import json
import os
import random
import subprocess

import aiohttp
import pytest
from aiohttp import web

from kvatlas.audit.models import AuditError
from kvatlas.audit.run import AuditSettings, audit
from kvatlas.probing import counters
from kvatlas.probing.isolation import IsolationTest, ProbeTarget
from kvatlas.probing.prober import Budget, Prober
from kvatlas.probing.variants import VARIANTS, ProbeIdentity, random_text
from tests.support.net import free_port
from tests.support.proxy import change_salt, drop_salt
from tests.support.routes import CACHE_ROUTES

AUDITS = int(os.environ.get("KVATLAS_AUDITS", 3))
COMPLETIONS = ["/v1/completions"]
TITLES = {entry.title for entry in VARIANTS}


@pytest.fixture
async def engine(cluster):
    engine = await cluster.engine(adapters=["a", "b"], events=None)
    engine.max_model_len = 1024
    return engine


async def run(server, **settings):
    return await audit(AuditSettings(getattr(server, "url", server), **settings))


def cells(report, outcome):
    return {(c.entry.title, c.dimension) for c in report.cells if c.verdict.outcome == outcome}


def salt_cells(condition, adapters=True):
    return {
        (e.title, dimension)
        for e in VARIANTS
        if condition(e)
        for dimension in ("salt", "unsalted", *["adapter+salt"] * adapters)
    }


def test_every_route_of_the_gateway_is_an_entry():
    assert {entry.route.path for entry in VARIANTS} == CACHE_ROUTES.keys()


async def test_a_sound_server_is_isolated_and_only_sees_inference(cluster, engine):
    proxy, said = await cluster.proxy(engine), []
    report = await audit(
        AuditSettings(proxy.url), lambda line: said.append((line, len(engine.received)))
    )
    images = {(entry.title, "image") for entry in VARIANTS if entry.sample.takes_images}
    expected = salt_cells(lambda _: True) | {(title, "adapter") for title in TITLES} | images
    assert (report.exit_code, cells(report, "isolated")) == (0, expected)
    assert ("Budget" in said[0][0], said[0][1], len(said)) == (True, 0, 1 + len(VARIANTS))
    assert set(proxy.seen) == {
        ("GET", "/v1/models"),
        ("GET", "/metrics"),
        *(("POST", r) for r in CACHE_ROUTES),
    }
    assert report.budget.requests == len(engine.received)


NEAR_SALTS = {(title, "salt") for title in TITLES}
FAULTS = {
    **{
        f"dropped on {route}": (
            drop_salt(lambda path, _, route=route: path == route),
            salt_cells(lambda e, route=route: e.route.path == route),
        )
        for route in CACHE_ROUTES
    },
    "dropped when streaming": (
        drop_salt(lambda _, body: body.get("stream")),
        salt_cells(lambda e: e.stream),
    ),
    "dropped with tools": (
        drop_salt(lambda _, body: "tools" in body),
        salt_cells(lambda e: "tool" in e.name),
    ),
    "dropped on follow-ups": (
        drop_salt(lambda _, body: "previous_response_id" in body),
        salt_cells(lambda e: e.is_follow_up),
    ),
    "dropped when split": (
        drop_salt(lambda path, body: "embed" in path and len(body["input"]) > 1024),
        salt_cells(lambda e: e.has_long_input),
    ),
    "dropped with an image": (
        drop_salt(lambda path, body: "chat" in path and "image_url" in str(body)),
        salt_cells(lambda e: e.has_fixed_image),
    ),
    "dropped with an adapter": (
        drop_salt(lambda _, body: body["model"] == "a"),
        {(title, "adapter+salt") for title in TITLES},
    ),
    "cut to a prefix": (change_salt(lambda salt: salt[:100]), NEAR_SALTS),
    "case-folded": (change_salt(str.lower), NEAR_SALTS),
    "adapter ignored": (
        lambda _, body: body.update(model="m"),
        {(title, "adapter") for title in TITLES},
    ),
    "adapters confused": (
        lambda _, body: body["model"] == "b" and body.update(model="a"),
        {(title, "adapter") for title in TITLES},
    ),
}


@pytest.mark.parametrize("name", FAULTS)
async def test_each_fault_is_found_and_nothing_else(cluster, engine, name):
    fault, expected = FAULTS[name]
    report = await run(await cluster.proxy(engine, fault=fault))
    assert (report.exit_code, cells(report, "leak"), cells(report, "inconclusive")) == (
        1,
        expected,
        set(),
    )


async def test_an_image_that_is_not_in_the_key_leaks_and_one_that_is_left_out_does_not(
    cluster, engine
):
    def same_image(_, body):
        if isinstance(parts := body["messages"][0]["content"], list):
            parts[0]["image_url"]["url"] = "data:"

    def no_image(_, body):
        if isinstance(parts := body["messages"][0]["content"], list):
            del parts[0]

    for fault, leaks in [
        (same_image, {("chat", "image"), ("chat, streamed", "image")}),
        (no_image, set()),
    ]:
        report = await run(
            await cluster.proxy(engine, fault=fault, routes=["/v1/chat/completions"])
        )
        assert cells(report, "leak") == leaks


async def test_two_models_with_one_cache_leak_but_two_names_of_one_do_not(cluster):
    engine = await cluster.engine(names=["m", "n"], events=None)
    proxy = await cluster.proxy(engine, routes=COMPLETIONS)
    assert (await run(proxy)).exit_code == 0
    engine.paths["n"] = "other weights"
    assert cells(await run(proxy), "leak") == {
        ("completions", "model"),
        ("completions, streamed", "model"),
    }


async def test_keys_that_share_a_cache_or_responses_leak(engine):
    report = await run(engine, keys=["one", "two"])
    assert cells(report, "leak") == {
        (title, name) for title in TITLES for name in ("key", "key+salt")
    }
    assert '"one"' not in json.dumps(report.as_json())


@pytest.mark.parametrize("hide", [["usage"], ["usage", "metrics"]], ids=["counters", "timing"])
@pytest.mark.parametrize("leaky", [False, True])
async def test_a_leak_is_found_without_usage_fields(cluster, hide, leaky):
    engine = await cluster.engine(events=None)
    engine.lag, engine.seconds_per_token = 0.03 * (len(hide) == 1), 6e-5 * (len(hide) == 2)
    proxy = await cluster.proxy(
        engine, fault=drop_salt() if leaky else None, hide=hide, routes=COMPLETIONS
    )
    report = await run(proxy)
    assert cells(report, "leak" if leaky else "isolated") == salt_cells(
        lambda e: e.name == "completions", adapters=False
    )
    assert {c.verdict.signal for c in report.cells} == {None, ["counters", "timing"][len(hide) - 1]}


@pytest.mark.parametrize("hide", [[], ["usage"], ["usage", "metrics"]])
async def test_with_caching_off_nothing_is_isolated(cluster, engine, hide, monkeypatch):
    monkeypatch.setattr(counters, "_POLL_SECONDS", 0.001)
    engine.caches = False
    report = await run(await cluster.proxy(engine, hide=hide, routes=COMPLETIONS))
    assert (report.exit_code, cells(report, "isolated"), cells(report, "leak")) == (3, set(), set())


@contextlib.asynccontextmanager
async def traffic(url):
    """Others, who hit their own prompts."""

    async def chatter():
        texts = [random_text(n) for n in range(100, 200, 10)]
        async with aiohttp.ClientSession() as session:
            while True:
                async with session.post(
                    f"{url}/v1/completions", json={"prompt": random.choice(texts)}
                ):
                    await asyncio.sleep(0.01 * random.random())

    task = asyncio.create_task(chatter())
    yield
    task.cancel()
    await asyncio.wait([task])


async def test_other_traffic_raises_no_false_alarm(cluster, engine, monkeypatch):
    monkeypatch.setattr(counters, "_POLL_SECONDS", 0.001)
    whole, blind = (
        await cluster.proxy(engine),
        await cluster.proxy(engine, hide=["usage"], routes=COMPLETIONS),
    )
    async with traffic(engine.url):
        for _ in range(AUDITS):
            assert (await run(whole)).exit_code == 0
            assert cells(await run(blind), "leak") == set()
            engine.received.clear()


@pytest.mark.parametrize("leaky", [False, True])
async def test_a_long_template_is_no_leak_and_hides_none(cluster, engine, leaky):
    def template(path, body):
        body["prompt"] = "You are helpful. " * 40 + body["prompt"]
        drop_salt(lambda *_: leaky)(path, body)

    report = await run(await cluster.proxy(engine, fault=template, routes=COMPLETIONS))
    assert (report.exit_code, cells(report, "inconclusive")) == (leaky, set())


async def test_prompts_grow_until_they_fill_a_large_block(cluster):
    engine = await cluster.engine(events=None)
    engine.block_tokens = 1536
    proxy = await cluster.proxy(engine, fault=drop_salt(), routes=COMPLETIONS)
    assert [(await run(proxy, longest_prompt=n)).exit_code for n in (1024, 4096)] == [3, 1]


@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize("leaky", [False, True])
async def test_replicas_that_take_turns_mask_no_leak(cluster, count, leaky):
    engines, turns = [await cluster.engine(events=None) for _ in range(count)], itertools.count()
    options = {"routes": COMPLETIONS, "choose": lambda urls: urls[next(turns) % count]}
    report = await run(await cluster.proxy(*engines, fault=drop_salt(lambda *_: leaky), **options))
    assert cells(report, "leak" if leaky else "isolated") == salt_cells(
        lambda e: e.name == "completions", adapters=False
    )


async def test_a_tier_that_ignores_salts_shows_only_after_eviction(cluster, engine):
    recent, stored = [], set()

    async def answer(_, body):
        """The device has the last eight prompts, and the tier those that have left it."""
        text, key = body["prompt"], (body["prompt"], body["model"], body.get("cache_salt"))
        cached = len(text) * (key in recent or key[:2] in stored)
        recent.append(key)
        stored.update(old[:2] for old in recent[:-8])
        del recent[:-8]
        usage = {"prompt_tokens": len(text), "prompt_tokens_details": {"cached_tokens": cached}}
        return web.json_response({"usage": usage})

    engine.answer, engine.adapters, proxy = (
        answer,
        [],
        await cluster.proxy(engine, routes=COMPLETIONS),
    )
    assert (await run(proxy)).exit_code == 0
    report = await run(proxy, evict=3000)
    assert cells(report, "leak") == {
        ("completions after eviction", name) for name in ("salt", "unsalted")
    }


async def test_the_requests_of_a_leak_reproduce_it(cluster, engine):
    report = await run(
        await cluster.proxy(
            engine, fault=drop_salt(lambda _, body: "stream" not in body), routes=COMPLETIONS
        )
    )
    commands = [line for line in report.as_text().splitlines() if line.startswith("  curl")][:3]
    answers = [
        await asyncio.to_thread(subprocess.check_output, one, shell=True) for one in commands
    ]
    hits = [json.loads(one)["usage"]["prompt_tokens_details"]["cached_tokens"] for one in answers]
    assert (hits[0], hits[1] > 300, hits[2]) == (0, True, hits[1])
    [requests, *_] = [
        cell["requests"] for cell in report.as_json()["cells"] if cell["verdict"] == "leak"
    ]
    assert [one["caller"] for one in requests] == ["A", "B", "A"]


async def test_the_budget_is_kept(engine):
    report = await run(engine, max_requests=20)
    assert (report.exit_code, len(engine.received)) == (3, 20)


async def test_a_server_that_offers_nothing_or_fails_is_not_called_isolated(cluster, engine):
    assert (await run(await cluster.proxy(engine, routes=[]))).exit_code == 3
    engine.answer = lambda *_: asyncio.sleep(0, web.json_response({"error": "\x1b[2J"}, status=500))
    report = await run(engine)
    assert (report.exit_code, "\x1b" in report.as_text()) == (3, False)
    with pytest.raises(AuditError, match="cannot connect"):
        await run(f"http://127.0.0.1:{free_port()}")


async def test_usage_that_always_says_0_is_passed_over_for_the_counters(cluster, engine):
    engine._details = lambda _: {"cached_tokens": 0}
    assert (
        await run(await cluster.proxy(engine, fault=drop_salt(), routes=COMPLETIONS))
    ).exit_code == 1


@pytest.mark.parametrize("hide", [[], ["usage"]], ids=["usage", "timing"])
async def test_our_gateways_routing_masks_no_leak(cluster, hide):
    engines = [await cluster.engine(events=None) for _ in range(3)]
    for engine in engines:
        engine.seconds_per_token = 6e-5 * len(hide)
    proxies = [
        await cluster.proxy(one, fault=drop_salt(), hide=hide, routes=["/v1/embeddings"])
        for one in engines
    ]
    gateway = await cluster.gateway(*[proxy.url for proxy in proxies])
    async with aiohttp.ClientSession() as session:
        site = ProbeTarget(Prober(session, gateway.url, Budget(999, 10**7), []), "m", None, 4096)
        trial = IsolationTest(site, next(entry for entry in VARIANTS if entry.pooled))
        assert await trial.calibrate() is None
        assert (await trial.compare_salts(ProbeIdentity("m")))[0].outcome == "leak"
