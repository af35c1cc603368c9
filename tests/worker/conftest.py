import contextlib

import aiohttp
import pytest
from prometheus_client.parser import text_string_to_metric_families

from kvatlas.worker.app import running
from kvatlas.worker.loader import load_model
from kvatlas.worker.settings import WorkerSettings


class WorkerClient:
    """Sends requests to a worker that runs in the test's process."""

    def __init__(self, session, url, loaded):
        self.session = session
        self.url = url
        self.loaded = loaded

    async def post(self, route, status=200, **body):
        async with self.session.post(self.url + route, json=body) as response:
            answer = await response.json()
        assert response.status == status, answer
        return answer

    async def get(self, route):
        async with self.session.get(self.url + route) as response:
            return await response.json()

    async def complete(self, prompt, **body):
        """Complete greedily by default, and merge the first choice and the hit into the answer."""
        answer = await self.post("/v1/completions", prompt=prompt, **{"temperature": 0, **body})
        details = answer["usage"]["prompt_tokens_details"]
        return {**answer, **answer["choices"][0], **details}

    async def metric(self, name, path="/metrics"):
        async with self.session.get(self.url + path) as response:
            families = text_string_to_metric_families(await response.text())
        [value] = [s.value for family in families for s in family.samples if s.name == name]
        return value


@pytest.fixture
async def start():
    """Return a function that starts a worker in this process."""
    async with contextlib.AsyncExitStack() as stack:

        async def start(model="tiny", **settings):
            loaded = load_model(WorkerSettings(model=str(model), **settings))
            url = await stack.enter_async_context(running(loaded))
            return WorkerClient(
                await stack.enter_async_context(aiohttp.ClientSession()), url, loaded
            )

        yield start


@pytest.fixture
async def worker(start):
    return await start(max_model_len=512)
