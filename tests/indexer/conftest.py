import contextlib

import aiohttp
import pytest

from kvatlas.indexer.app import running
from kvatlas.indexer.settings import IndexerSettings
from tests.support.net import Publisher, Replayer, until


class IndexerClient:
    """This client calls one indexer, and makes publishers that are closed when the test ends."""

    def __init__(self, session, url, stack):
        self.session = session
        self.url = url
        self._stack = stack

    async def get(self, path):
        async with self.session.get(path) as response:
            return await response.json()

    async def post(self, path, **body):
        async with self.session.post(path, json=body) as response:
            read = response.json if response.content_type == "application/json" else response.text
            return response.status, await read()

    def publisher(self, *arguments, **options):
        return self._stack.enter_context(Publisher(*arguments, **options))

    def replayer(self, *arguments, **options):
        return self._stack.enter_context(Replayer(*arguments, **options))

    async def matches(self, token_ids, count, instance=1, **fields):
        """Wait until a query matches exactly `count` tokens on the instance."""

        async def has_count():
            _, answer = await self.post("/query", model_name="m", token_ids=token_ids, **fields)
            return answer["instances"].get(str(instance), {}).get("longest_matched", 0) == count

        await until(has_count)

    async def view(self):
        """Return the view of the first instance's rank 0."""
        return (await self.get("/workers"))[0]["listeners"]["0"]["view"]

    async def register(self, instance_id=1, publisher=None, **fields):
        """Register a publisher, wait until the indexer has subscribed, and return it."""
        publisher = publisher or self.publisher()
        body = {"endpoint": publisher.address, "model_name": "m", "block_size": 4, **fields}
        assert (await self.post("/register", instance_id=instance_id, **body))[0] == 201
        await publisher.subscribed()
        return publisher

    async def applied(self, *publishers):
        """Wait until the indexer has applied the last batch of each publisher."""

        async def done():
            seqs = {
                listener["endpoint"].removeprefix("bind:"): listener["last_seq"]
                for worker in await self.get("/workers")
                for listener in worker["listeners"].values()
            }
            return all(seqs[one.address] == one.seq - 1 for one in publishers)

        await until(done)


@pytest.fixture
async def start_indexer():
    async with contextlib.AsyncExitStack() as stack:

        async def start(**settings):
            url = await stack.enter_async_context(running(IndexerSettings(port=0, **settings)))
            return IndexerClient(
                await stack.enter_async_context(aiohttp.ClientSession(url)), url, stack
            )

        yield start


@pytest.fixture
async def indexer(start_indexer):
    return await start_indexer()
