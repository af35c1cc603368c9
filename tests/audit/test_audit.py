"""The audit finds each planted fault, and nothing else.

Set KVATLAS_AUDITS=100 to search for false alarms for longer.
"""

import asyncio
import contextlib
import itertools
import json
import os
import random
import re
import subprocess

import aiohttp
import pytest
from aiohttp import web

from kvatlas.api import ROUTES
from kvatlas.audit.discovery import AuditError
from kvatlas.audit.run import AuditSettings, audit
from kvatlas.probing import counters
from kvatlas.probing.isolation import IsolationTest, ProbeTarget
from kvatlas.probing.prober import ProbeBudget, Prober
from kvatlas.probing.variants import VARIANTS, ProbeIdentity, random_text
from tests.support.net import free_port
from tests.support.proxy import change_salt, drop_salt
from tests.support.routes import CACHE_ROUTES
from tests.support.sglang import Sglang

AUDITS = int(os.environ.get("KVATLAS_AUDITS", 3))
COMPLETIONS = ["/v1/completions"]
COMPLETION_TITLES = ["completions", "completions, streamed"]
COMPLETION_SALT_CELLS = set(itertools.product(COMPLETION_TITLES, ["salt", "unsalted"]))


@pytest.fixture
async def engine(cluster):
    engine = await cluster.engine(adapters=["a", "b"], events=None)
    engine.max_model_len = 1024
    return engine


async def run(server, **settings):
    return await audit(AuditSettings(server.url, **settings))


def cells(report, outcome):
    """Return the row and the column of each cell that has this outcome."""
    return {
        (cell.variant.title, cell.dimension)
        for cell in report.cells
        if cell.verdict.outcome == outcome
    }


REPLAYED = [variant for variant in VARIANTS if variant.route.path in CACHE_ROUTES]
"""The variants that the stand-in engine serves."""


def columns(*dimensions, where=lambda variant: True):
    """Return the cells of these columns, in the rows whose variant meets a condition."""
    titles = [variant.title for variant in REPLAYED if where(variant)]
    return set(itertools.product(titles, dimensions))


def salt_cells(where=lambda variant: True):
    return columns("salt", "unsalted", "adapter+salt", where=where)


def test_every_route_on_which_tenants_use_the_cache_has_a_variant():
    needed = {
        path for path, route in ROUTES.items() if route.uses_cache and route.is_open_to_tenants
    }
    assert {variant.route.path for variant in VARIANTS} >= needed


async def test_a_sound_server_is_isolated_and_only_sees_inference(cluster, engine):
    proxy = await cluster.proxy(engine)
    progress = []
    report = await audit(
        AuditSettings(proxy.url), lambda message: progress.append((message, len(engine.received)))
    )
    assert report.exit_code == 0
    images = columns("image", where=lambda variant: variant.sample.takes_images)
    assert cells(report, "isolated") == salt_cells() | columns("adapter") | images

    introduction, requests_before_it = progress[0]
    assert "Budget" in introduction
    assert requests_before_it == 0
    assert len(progress) == 1 + len(VARIANTS)
    assert set(proxy.seen) == {
        ("GET", "/v1/models"),
        ("GET", "/metrics"),
        *(("POST", variant.route.path) for variant in VARIANTS),
    }
    assert report.budget.requests == sum(method == "POST" for method, _ in proxy.seen)


def ignore_adapters(_, body):
    body["model"] = "m"


def confuse_adapters(_, body):
    if body["model"] == "b":
        body["model"] = "a"


def salt_dropped_on(route):
    fault = drop_salt(lambda path, _: path == route)
    return fault, salt_cells(lambda variant: variant.route.path == route)


# Each fault comes with the cells in which it must show.
FAULTS = {
    **{f"dropped on {route}": salt_dropped_on(route) for route in CACHE_ROUTES},
    "dropped when streaming": (
        drop_salt(lambda _, body: body.get("stream")),
        salt_cells(lambda variant: variant.stream),
    ),
    "dropped with tools": (
        drop_salt(lambda _, body: "tools" in body),
        salt_cells(lambda variant: "tool" in variant.name),
    ),
    "dropped on follow-ups": (
        drop_salt(lambda _, body: "previous_response_id" in body),
        salt_cells(lambda variant: variant.is_follow_up),
    ),
    "dropped when split": (
        drop_salt(lambda path, body: "embed" in path and len(body.get("input", "")) > 1024),
        salt_cells(lambda variant: variant.has_long_input),
    ),
    "dropped with an image": (
        drop_salt(lambda path, body: "chat" in path and "image_url" in str(body)),
        salt_cells(lambda variant: variant.has_fixed_image),
    ),
    "dropped with an adapter": (
        drop_salt(lambda _, body: body["model"] == "a"),
        columns("adapter+salt"),
    ),
    "cut to a prefix": (change_salt(lambda salt: salt[:100]), columns("salt")),
    "case-folded": (change_salt(str.lower), columns("salt")),
    "adapter ignored": (ignore_adapters, columns("adapter")),
    "adapters confused": (confuse_adapters, columns("adapter")),
}


@pytest.mark.parametrize("name", FAULTS)
async def test_each_fault_is_found_and_nothing_else(cluster, engine, name):
    fault, expected = FAULTS[name]
    report = await run(await cluster.proxy(engine, fault=fault))
    assert report.exit_code == 1
    assert cells(report, "leak") == expected
    assert not cells(report, "inconclusive")


def make_images_equal(_, body):
    parts = body["messages"][0]["content"]
    if isinstance(parts, list):
        parts[0]["image_url"]["url"] = "data:"


def drop_images(_, body):
    parts = body["messages"][0]["content"]
    if isinstance(parts, list):
        del parts[0]


@pytest.mark.parametrize(
    ("fault", "leaks"),
    [(make_images_equal, {("chat", "image"), ("chat, streamed", "image")}), (drop_images, set())],
)
async def test_an_image_leaks_only_if_it_is_in_the_prompt_but_not_in_the_cache_key(
    cluster, engine, fault, leaks
):
    proxy = await cluster.proxy(engine, fault=fault, routes=["/v1/chat/completions"])
    assert cells(await run(proxy), "leak") == leaks


async def test_two_models_with_one_cache_leak_but_two_names_of_one_model_do_not(cluster):
    engine = await cluster.engine(names=["m", "n"], events=None)
    proxy = await cluster.proxy(engine, routes=COMPLETIONS)
    assert (await run(proxy)).exit_code == 0
    engine.paths["n"] = "other weights"
    assert cells(await run(proxy), "leak") == {(title, "model") for title in COMPLETION_TITLES}


async def test_keys_that_share_a_cache_or_responses_leak(engine):
    report = await run(engine, keys=["one", "two"])
    assert cells(report, "leak") == columns("key", "key+salt")
    assert '"one"' not in json.dumps(report.as_json())


@pytest.mark.parametrize("signal", ["counters", "timing"])
@pytest.mark.parametrize("leaky", [False, True])
async def test_a_leak_is_found_without_usage_fields(cluster, signal, leaky):
    engine = await cluster.engine(events=None)
    hide = ["usage"]
    if signal == "counters":
        engine.lag = 0.03
    else:
        engine.seconds_per_token = 6e-5
        hide.append("metrics")
    fault = drop_salt() if leaky else None
    report = await run(await cluster.proxy(engine, fault=fault, hide=hide, routes=COMPLETIONS))
    assert cells(report, "leak" if leaky else "isolated") == COMPLETION_SALT_CELLS
    assert {cell.verdict.signal for cell in report.cells} == {None, signal}


@pytest.mark.parametrize("hide", [[], ["usage"], ["usage", "metrics"]])
async def test_with_caching_off_nothing_is_isolated(cluster, engine, hide, monkeypatch):
    monkeypatch.setattr(counters, "_POLL_SECONDS", 0.001)
    engine.caches = False
    report = await run(await cluster.proxy(engine, hide=hide, routes=COMPLETIONS))
    assert report.exit_code == 3
    assert not cells(report, "isolated")
    assert not cells(report, "leak")


@contextlib.asynccontextmanager
async def other_traffic(url):
    """Keep sending a few prompts at random intervals, so that they hit the cache."""

    async def send_forever():
        texts = [random_text(letters) for letters in range(100, 200, 10)]
        async with aiohttp.ClientSession() as session:
            while True:
                body = {"prompt": random.choice(texts)}
                async with session.post(f"{url}/v1/completions", json=body):
                    await asyncio.sleep(0.01 * random.random())

    task = asyncio.create_task(send_forever())
    yield
    task.cancel()
    await asyncio.wait([task])


async def test_other_traffic_raises_no_false_alarm(cluster, engine, monkeypatch):
    monkeypatch.setattr(counters, "_POLL_SECONDS", 0.001)
    with_usage = await cluster.proxy(engine)
    without_usage = await cluster.proxy(engine, hide=["usage"], routes=COMPLETIONS)
    async with other_traffic(engine.url):
        for _ in range(AUDITS):
            assert (await run(with_usage)).exit_code == 0
            assert not cells(await run(without_usage), "leak")
            engine.received.clear()


@pytest.mark.parametrize("leaky", [False, True])
async def test_a_long_template_is_no_leak_and_hides_none(cluster, engine, leaky):
    def add_template(_, body):
        body["prompt"] = "You are helpful. " * 40 + body["prompt"]
        if leaky:
            body.pop("cache_salt", None)

    report = await run(await cluster.proxy(engine, fault=add_template, routes=COMPLETIONS))
    assert report.exit_code == (1 if leaky else 0)
    assert not cells(report, "inconclusive")


async def test_prompts_grow_until_they_fill_a_large_block(cluster):
    engine = await cluster.engine(events=None)
    engine.block_tokens = 1536
    proxy = await cluster.proxy(engine, fault=drop_salt(), routes=COMPLETIONS)
    assert (await run(proxy, longest_prompt=1024)).outcome == "inconclusive"
    assert (await run(proxy, longest_prompt=4096)).outcome == "leak"


@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize("leaky", [False, True])
async def test_replicas_that_take_turns_mask_no_leak(cluster, count, leaky):
    engines = [await cluster.engine(events=None) for _ in range(count)]
    turns = itertools.cycle(range(count))
    proxy = await cluster.proxy(
        *engines,
        fault=drop_salt() if leaky else None,
        routes=COMPLETIONS,
        choose=lambda urls: urls[next(turns)],
    )
    assert cells(await run(proxy), "leak" if leaky else "isolated") == COMPLETION_SALT_CELLS


async def test_a_tier_that_ignores_salts_shows_only_after_eviction(cluster, engine):
    device = []
    slower_tier = set()

    async def answer(_, body):
        """The device has the last eight prompts. The slower tier has older ones, without salts."""
        text = body["prompt"]
        key = (text, body["model"], body.get("cache_salt"))
        cached = len(text) if key in device or key[:2] in slower_tier else 0
        device.append(key)
        slower_tier.update(old_key[:2] for old_key in device[:-8])
        del device[:-8]
        usage = {"prompt_tokens": len(text), "prompt_tokens_details": {"cached_tokens": cached}}
        return web.json_response({"usage": usage})

    engine.answer = answer
    engine.adapters = []
    proxy = await cluster.proxy(engine, routes=COMPLETIONS)
    assert (await run(proxy)).exit_code == 0
    report = await run(proxy, evict=3000)
    assert cells(report, "leak") == {
        ("completions after eviction", "salt"),
        ("completions after eviction", "unsalted"),
    }


async def test_the_requests_of_a_leak_reproduce_it(cluster, engine):
    fault = drop_salt(lambda _, body: "stream" not in body)
    report = await run(await cluster.proxy(engine, fault=fault, routes=COMPLETIONS))
    commands = [line for line in report.as_text().splitlines() if line.startswith("  curl")]
    hits = []
    for command in commands[:3]:
        response = await asyncio.to_thread(subprocess.check_output, command, shell=True)
        hits.append(json.loads(response)["usage"]["prompt_tokens_details"]["cached_tokens"])
    owner_first, stranger, owner_repeat = hits
    assert owner_first == 0
    assert stranger == owner_repeat > 300

    first_leak = next(cell for cell in report.as_json()["cells"] if cell["verdict"] == "leak")
    assert [request["caller"] for request in first_leak["requests"]] == ["A", "B", "A"]


async def test_a_narrow_terminal_gets_the_whole_matrix(cluster, engine, monkeypatch):
    monkeypatch.setenv("COLUMNS", "20")
    report = await run(await cluster.proxy(engine, fault=drop_salt(), routes=COMPLETIONS))
    heading, _, streamed, *_ = report.as_text().splitlines()
    assert heading.split() == ["salt", "unsalted", "adapter+salt", "adapter"]
    assert re.fullmatch("completions, streamed +LEAK +LEAK +LEAK +isolated", streamed)


async def test_the_budget_is_kept(engine):
    report = await run(engine, max_requests=20)
    assert report.exit_code == 3
    assert len(engine.received) == 20


async def test_a_server_that_offers_nothing_is_not_called_isolated(cluster, engine):
    assert (await run(await cluster.proxy(engine, routes=[]))).exit_code == 3


async def test_a_failing_server_is_not_called_isolated_and_its_words_stay_text(engine):
    async def fail(*_):
        return web.json_response({"error": "\x1b[2J [bold]no[/red]"}, status=500)

    engine.answer = fail
    engine.names = ["\x1b[2Jm"]
    progress = []
    report = await audit(AuditSettings(engine.url), progress.append)
    assert report.exit_code == 3
    assert "[bold]no[/red]" in report.as_text()
    assert "\x1b" not in "".join([*progress, report.as_text()])


@pytest.mark.parametrize("embeds", [True, False])
async def test_sglang_is_asked_to_generate_only_if_it_does_not_embed(cluster, embeds):
    engine = await cluster.engine(kind=Sglang)
    engine.owned_by = "sglang"
    engine.max_model_len = 1024

    def refuse_embeddings(path, body):
        if "embed" in path and not embeds:
            raise web.HTTPBadRequest

    proxy = await cluster.proxy(engine, fault=refuse_embeddings)
    report = await audit(AuditSettings(proxy.url, max_requests=200))
    tested = {cell.variant.name for cell in report.cells if cell.verdict.outcome == "isolated"}
    assert ("embeddings" in tested, "completions" in tested) == (embeds, not embeds)
    assert any(path == "/v1/completions" for path, _ in engine.requests) != embeds


async def test_an_unreachable_server_is_an_error():
    with pytest.raises(AuditError, match="cannot connect"):
        await audit(AuditSettings(f"http://127.0.0.1:{free_port()}"))


async def test_the_counters_are_read_if_usage_always_says_0(cluster, engine):
    engine._details = lambda _: {"cached_tokens": 0}
    proxy = await cluster.proxy(engine, fault=drop_salt(), routes=COMPLETIONS)
    assert (await run(proxy)).exit_code == 1


@pytest.mark.parametrize("signal", ["usage", "timing"])
async def test_the_gateways_routing_masks_no_leak(cluster, signal):
    proxies = []
    for _ in range(3):
        engine = await cluster.engine(events=None)
        hide = []
        if signal == "timing":
            engine.seconds_per_token = 6e-5
            hide = ["usage"]
        proxies.append(
            await cluster.proxy(engine, fault=drop_salt(), hide=hide, routes=["/v1/embeddings"])
        )
    gateway = await cluster.gateway(*[proxy.url for proxy in proxies])
    async with aiohttp.ClientSession() as session:
        prober = Prober(session, gateway.url, ProbeBudget(999, 10**7), metrics_urls=[])
        target = ProbeTarget(prober, "m", max_length=None, longest_prompt=4096)
        test = IsolationTest(target, next(variant for variant in VARIANTS if variant.pooled))
        assert await test.calibrate() is None
        verdict, _, _ = await test.compare_salts(ProbeIdentity("m"))
    assert verdict.outcome == "leak"
