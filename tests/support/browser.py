"""A real browser, for the dashboard's tests."""

import asyncio
import contextlib

from selenium import webdriver

from tests.support.net import until
from tests.support.programs import program


@contextlib.contextmanager
def chromium():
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

    async def open(self, url, width=1300):
        metrics = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
        resize = self.browser.execute_cdp_cmd
        await asyncio.to_thread(resize, "Emulation.setDeviceMetricsOverride", metrics)
        await asyncio.to_thread(self.browser.get, url)

    async def run(self, script, *arguments):
        return await asyncio.to_thread(self.browser.execute_script, script, *arguments)

    async def shows(self, selector, text):
        """Wait until the element is visible and holds the text, and return all of its text."""
        script = "const e = document.querySelector(arguments[0]);"
        script += "return e?.checkVisibility() ? e.innerText : ''"
        found = ""

        async def holds():
            nonlocal found
            found = await self.run(script, selector)
            return text in found

        try:
            await until(holds)
        except AssertionError:
            raise AssertionError(f"{selector} lacks {text!r}, and shows {found!r}") from None
        return found

    async def use(self, selector, keys=None):
        def act():
            found = self.browser.find_element("css selector", selector)
            if keys is None:
                found.click()
            else:
                found.send_keys(keys)

        await asyncio.to_thread(act)
