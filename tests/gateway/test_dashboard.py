"""The dashboard, in a real browser."""

import asyncio

import pytest
from selenium import webdriver

from kvatlas.web.admin_auth import AdminAuth
from tests.support.net import until
from tests.support.programs import program
from tests.support.tenants import tenant_file
from tests.support.transfers import ALWAYS, nixl

HOSTILE = "<img/src=x/onerror=document.title=1>"
PROMPT = list(range(200))


@pytest.fixture(scope="module")
def browser():
    options = webdriver.ChromeOptions()
    options.binary_location = program("chromium", "chromium-browser", "google-chrome")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    for flag in "headless", "no-sandbox", "disable-dev-shm-usage", "disable-background-networking":
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(program("chromedriver"))) as driver:
        yield driver


class Page:
    """Drives the browser from a thread, since its calls block and the gateway shares the loop."""

    def __init__(self, browser):
        self.browser = browser

    async def open(self, url):
        await asyncio.to_thread(self.browser.get, url)

    async def run(self, script, *arguments):
        return await asyncio.to_thread(self.browser.execute_script, script, *arguments)

    async def shows(self, selector, text):
        async def holds():
            script = "const e = document.querySelector(arguments[0]);"
            script += "return e?.checkVisibility() ? e.innerText : ''"
            found = await self.run(script, selector)
            return found if text in found else None

        return await until(holds)

    async def use(self, selector, keys=None):
        def act():
            found = self.browser.find_element("css selector", selector)
            if keys is None:
                found.click()
            else:
                found.send_keys(keys)

        await asyncio.to_thread(act)


async def test_the_dashboard_shows_the_fleet_and_names_stay_text(browser, cluster, tmp_path):
    engines = [await cluster.engine(names=[HOSTILE]) for _ in range(2)]
    tenants, keys = tenant_file(tmp_path, "north", "south")
    gateway = await cluster.gateway(*engines, cluster.stopped_engine(), tenants=tenants)
    for name, identity in ("north", "first"), ("north", "second"), ("south", HOSTILE):
        await gateway.ask(
            headers={**keys[name], "x-request-id": identity}, model=HOSTILE, prompt=PROMPT
        )
    page = Page(browser)
    await page.open(gateway.admin)
    await page.shows("#summary", "2 of 3 workers up")
    await page.shows("#hit-rate", "32.0%")
    await page.shows("#causes", "other scope\t\n\t192\t1")
    await page.shows("#tenants", "north\t2\t0\t0\t400\t48.0%")
    workers = await page.shows("#workers", "Connection refused")
    assert (workers.count(HOSTILE), workers.count("exact")) == (2, 2)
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
    await page.shows("#problems", "out of date")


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
    await page.shows("#problems", "not the token")
    await page.use("#token", "sesame\n")
    await page.shows("#workers", "There are no workers")
