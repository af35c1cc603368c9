"""The dashboard, in a real browser."""

import asyncio
import json
import shlex
from urllib.parse import unquote

import pytest
from aiohttp import web

from kvatlas.web.admin_auth import AdminAuth
from tests.support.browser import Page, chromium
from tests.support.net import until
from tests.support.tenants import tenant_file
from tests.support.transfers import ALWAYS, nixl

HOSTILE = "<img/src=x/onerror=document.title=1>"
PROMPT = list(range(200))


@pytest.fixture(scope="module")
def browser():
    with chromium() as driver:
        # The page then refreshes ten times as often, which makes the tests quicker.
        faster = "const later = setTimeout; window.setTimeout = (f, ms) => later(f, ms / 10)"
        driver.execute_cdp_cmd("Page.addScriptToEvaluateOnNewDocument", {"source": faster})
        yield driver


async def test_the_dashboard_shows_the_fleet_and_names_stay_text(browser, cluster, tmp_path):
    engines = [await cluster.engine(names=[HOSTILE]) for _ in range(2)]
    tenants, keys = tenant_file(tmp_path, "north", "south")
    gateway = await cluster.gateway(*engines, cluster.stopped_engine(), tenants=tenants)
    for name, identity in ("north", "first"), ("north", "second"), ("south", HOSTILE):
        await until(gateway.caught_up)
        headers = {**keys[name], "x-request-id": identity}
        body = {"model": HOSTILE, "prompt": PROMPT, "stream": True}
        async with gateway.post("completions", json=body, headers=headers) as response:
            await response.read()
    page = Page(browser)
    await page.open(gateway.admin)
    await page.shows("#summary", "2 of 3 workers up")
    await page.shows("#hit-rate", "32.0%")
    await page.shows("#causes", "other scope\t\t192\t1")
    await page.shows("#tenants", "north\t2\t0\t0\t400\t48.0%")
    workers = await page.shows("#workers", "Connection refused")
    assert (workers.count(HOSTILE), workers.count("up, exact")) == (2, 2)
    paths = "[...document.querySelectorAll('path')]"
    lines = await page.run(f"return {paths}.map(p => p.getAttribute('d'))")
    assert [line[:1] == "M" and "NaN" not in line for line in lines] == [True] * 4

    await page.use("#decisions button")
    details = await page.shows(".details", f"{HOSTILE}: /v1/completions, {HOSTILE}")
    assert all(engine.url in details for engine in engines)
    await page.use("#search", "second")
    await until(
        lambda: page.run("return document.querySelectorAll('#decisions button').length == 1")
    )
    await page.shows("#decisions", "full hit")
    assert await page.run("return [document.title, document.images.length]") == ["kvatlas", 0]
    loaded = await page.run("return performance.getEntriesByType('resource').map(e => e.name)")
    assert {url.startswith(f"{gateway.admin}/") for url in loaded} == {True}
    assert await asyncio.to_thread(browser.get_log, "browser") == []
    await gateway.stop()
    await page.shows("#connection", "out of date")


async def test_the_dashboard_shows_both_legs_of_a_handoff_and_why(browser, cluster):
    workers = [await cluster.own_worker(transfers=nixl(role)) for role in ("producer", "consumer")]
    gateway = await cluster.gateway(*workers, transfer_rules=ALWAYS)
    await gateway.ask(prompt=PROMPT, max_tokens=1)
    page = Page(browser)
    await page.open(gateway.admin)
    await page.shows("#workers", "prefill")
    await page.shows("#decisions", f"{workers[1]}, prefilled on {workers[0]}")
    await page.use("#decisions button")
    details = await page.shows(".details", f"Decode on {workers[1]}, which fetched")
    assert "compute locally" in details
    assert "remote prefill" in await page.shows(".details table:last-child .chosen", workers[0])


async def test_the_dashboard_asks_for_the_token(browser, cluster):
    gateway = await cluster.gateway(admin_auth=AdminAuth("open-sesame"))
    page = Page(browser)
    await page.open(gateway.admin)
    await page.shows("#login", "token")
    await page.use("#token", "open-\n")
    await page.shows("#connection", "not the token")
    await page.use("#token", "sesame\n")
    await page.shows("#workers", "There are no workers")


async def opened(browser, gateway, query="", **options):
    page = Page(browser)
    await page.open(f"{gateway.admin}/{query}", **options)
    await page.shows("#summary", "up")
    return page


async def test_a_leak_is_named_at_the_top_and_in_the_workers_row(browser, cluster, tmp_path):
    sound = await cluster.engine()
    leaky = await cluster.proxy(await cluster.engine(), fault=lambda _, b: b.pop("cache_salt", 0))
    tenants, keys = tenant_file(tmp_path, "north")
    gateway = await cluster.gateway(sound, leaky, tenants=tenants)
    await gateway.ask(headers=keys["north"], prompt=PROMPT)
    page = await opened(browser, gateway)
    notice = await page.shows("#notices .error", "1 worker is leaking across tenants")
    assert leaky.url in notice
    assert "kvatlas audit" in notice
    await page.shows("#summary", "2 of 2 workers up, 1 in trouble")
    first_row = await page.shows("#workers tbody tr", "leaking across tenants: completions: of")
    assert first_row.startswith(leaky.url)
    await page.use("#workers tbody tr:last-child button")
    await page.shows("#workers", "completions: isolated (of")


async def test_failures_are_counted_filtered_and_named_without_their_text(browser, cluster):
    async def fail(request, body):
        return web.json_response({"error": {"message": "bad: my secret prompt"}}, status=500)

    engine = await cluster.engine()
    gateway = await cluster.gateway(engine)
    await gateway.ask(headers={"x-request-id": "good"}, prompt=PROMPT)
    engine.answer = fail
    await gateway.ask(headers={"x-request-id": "bad"}, prompt=PROMPT)
    page = await opened(browser, gateway, "?filter=failed")
    await page.shows("#notices", "1 of 2 requests failed")
    assert "good" not in await page.shows("#decisions", "500 worker error")
    await page.use("#decisions button")
    await page.shows(".details", "Its log has the cause")
    assert "secret" not in await page.shows("body", "kvatlas")


async def test_a_tie_is_explained_and_absent_workers_are_named(browser, cluster):
    stopped = cluster.stopped_engine()
    gateway = await cluster.gateway(await cluster.engine(), await cluster.engine(), stopped)
    await gateway.ask(prompt=PROMPT)
    page = await opened(browser, gateway)
    await page.shows("#summary", "1 request in")
    await page.use("#decisions button")
    details = await page.shows(".details", "it had gone longest without a request")
    assert f"Left out: {stopped.url} (down: cannot connect" in details
    assert "Credited also counts" in details


async def test_a_paused_list_says_so_and_selections_and_focus_stay(browser, cluster):
    engine = await cluster.engine()
    gateway = await cluster.gateway(engine)
    await gateway.ask(headers={"x-request-id": "first"}, prompt=PROMPT)
    page = await opened(browser, gateway)
    await page.use("#decisions button")
    await page.shows("#paused", "Paused")
    await page.run("document.querySelector('[data-sort=name]').focus()")
    await page.run("getSelection().selectAllChildren(document.querySelector('#workers td'))")
    await gateway.ask(headers={"x-request-id": "second"}, prompt=PROMPT[::-1])
    await page.shows("#summary", "2 requests")
    assert "second" not in await page.shows("#decisions", "first")
    kept = await page.run("return [`${getSelection()}`, document.activeElement.dataset.sort]")
    assert kept == [engine.url, "name"]
    await page.use("#resume")
    await page.shows("#decisions", "second")
    assert await page.run("return document.getElementById('paused').hidden")


async def test_the_notice_of_stale_data_stays_in_view(browser, cluster):
    gateway = await cluster.gateway(await cluster.engine())
    await gateway.ask(prompt=PROMPT)
    page = await opened(browser, gateway, width=390)
    await page.run("scrollTo(0, 10000)")
    await gateway.stop()
    await page.shows("#connection", "out of date")
    scrolled, top, opacity = await page.run(
        "return [scrollY, document.getElementById('connection').getBoundingClientRect().top, "
        "+getComputedStyle(document.querySelector('main')).opacity]"
    )
    assert scrolled > 200
    assert 0 <= top < 100
    assert opacity < 0.5


async def test_an_unused_gateway_shows_a_request_that_works(browser, cluster):
    gateway = await cluster.gateway(await cluster.engine(names=["it's $(mine)"]))
    page = await opened(browser, gateway)
    await page.shows("#notices", "Nothing is known to be wrong")
    await page.shows("#public-url", f"{gateway.url}/v1")
    _, url, *_, body = shlex.split(await page.shows("#example", "curl"))
    async with gateway.session.post(url, json=json.loads(body)) as response:
        assert response.status == 200
    await page.shows("#decisions", "new prompt")


async def test_a_large_fleet_fits_a_phone_with_its_troubles_first(browser, cluster):
    sound = await cluster.engine()
    stopped = [cluster.stopped_engine() for _ in range(39)]
    gateway = await cluster.gateway(sound, *stopped, poll_seconds=5)
    await gateway.ask(prompt=PROMPT)
    page = await opened(browser, gateway, width=390)
    await page.shows("#notices", "39 workers are down")
    await page.shows("#more-workers", "Showing 10 of 40 workers")
    assert sound.url not in await page.shows("#workers", "down")
    await page.use("#decisions button")
    await page.shows(".details", "and 35 more")
    assert await page.run("return document.documentElement.scrollWidth <= innerWidth")
    await page.use("#worker-filter", sound.url)
    assert "down" not in await page.shows("#workers", sound.url)


async def test_a_shortened_id_is_found_and_the_search_is_in_the_url(browser, cluster):
    gateway = await cluster.gateway(await cluster.engine())
    await gateway.ask(headers={"x-request-id": "other"}, prompt=PROMPT)
    await gateway.ask(prompt=PROMPT)
    page = await opened(browser, gateway)
    shortened = await page.shows("#decisions button", "…")
    await page.open(f"{gateway.admin}/?search={shortened}")
    assert "other" not in await page.shows("#decisions", shortened)
    await page.use("#search", "x")
    await page.shows("#decisions", "A request in flight is listed once it ends")
    assert unquote(await page.run("return location.search")) == f"?search={shortened}x"


async def test_the_costliest_divergence_is_shown_with_its_remedy(browser, cluster):
    gateway = await cluster.gateway(await cluster.engine())
    for time in "09:00", "09:01":
        messages = [{"role": "system", "content": time}, {"role": "user", "content": "word " * 99}]
        await gateway.ask("chat/completions", messages=messages)
    page = await opened(browser, gateway)
    assert "Move what varies" in await page.shows("#divergences", "changed start at messages[0]")
