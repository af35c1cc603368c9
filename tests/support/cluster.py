"""Runs gateways, and the engines behind them, in the test's process."""

import contextlib
import json
from typing import NamedTuple

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from kvatlas.fleet.settings import WorkerSpec
from kvatlas.gateway.app import running
from kvatlas.gateway.settings import GatewaySettings, PickerSettings
from tests.support.engine import Engine
from tests.support.envoy import envoy
from tests.support.net import until
from tests.support.proxy import Proxy
from tests.support.workers import own_worker


class Reply(NamedTuple):
    """An unstreamed answer, with the worker and the prediction that its headers name."""

    status: int
    worker: str | None
    predicted: int | None
    body: dict

    @property
    def cached(self):
        usage = self.body["usage"]
        details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
        return details["cached_tokens"] if details else usage.get("cache_read_input_tokens", 0)


class Gateway:
    """A client for the public port and the admin port of a running gateway."""

    def __init__(self, session, urls, engines, stop):
        self.session = session
        self.url, self.admin, self.picker = urls
        self.stop = stop
        self._engines = engines

    async def caught_up(self):
        """Tell whether every event that a stand-in has published has been applied."""
        sent = {e.publisher.address: e.publisher.seq for e in self._engines if e.publisher}
        return all(
            listener["last_seq"] == sent[listener["endpoint"]] - 1
            for worker in await self.workers()
            for listener in worker["listeners"]
            if sent.get(listener["endpoint"])
        )

    def post(self, route="completions", **options):
        return self.session.post(f"{self.url}/v1/{route}", **options)

    async def ask(self, route="completions", headers=None, **body):
        """Send a request for the model `m`, once the stand-ins' events have been applied."""
        await until(self.caught_up)
        async with self.post(route, json={"model": "m", **body}, headers=headers) as response:
            worker = response.headers.get("x-kvatlas-worker")
            predicted = int(response.headers["x-kvatlas-predicted-tokens"]) if worker else None
            return Reply(response.status, worker, predicted, json.loads(await response.read()))

    async def get(self, path, **query):
        async with self.session.get(self.admin + path, params=query) as response:
            return await response.json()

    async def workers(self):
        return await self.get("/workers")

    async def last_record(self):
        """Return the record of the request that ended last."""
        return (await self.get("/requests", limit=1))[0]

    async def every_worker(self, condition):
        """Wait until `condition` holds for every entry of `/workers`."""

        async def holds():
            return all(map(condition, await self.workers()))

        await until(holds)

    async def metric(self, name, **labels):
        """Return the sum of the samples of `kvatlas_<name>` that have these labels."""
        async with self.session.get(f"{self.admin}/metrics") as response:
            families = text_string_to_metric_families(await response.text())
        samples = [s for family in families for s in family.samples if s.name == f"kvatlas_{name}"]
        return sum(s.value for s in samples if labels.items() <= s.labels.items())


class Cluster:
    """Starts servers on loopback, and stops them when the test ends."""

    def __init__(self, stack, root):
        self._stack = stack
        self._root = root
        self._engines = []

    def stopped_engine(self, root=None, kind=Engine, **options):
        engine = kind(root or self._root, **options)
        self._stack.push_async_callback(engine.stop)
        self._engines.append(engine)
        return engine

    async def engine(self, **options):
        return await self.stopped_engine(**options).start()

    async def proxy(self, *upstreams, **options):
        urls = [getattr(one, "url", one) for one in upstreams]
        return await self._stack.enter_async_context(Proxy(urls, **options))

    async def tap(self, tap):
        self._stack.push_async_callback(tap.stop)
        return await tap.start()

    async def enter(self, context):
        """Keep a context manager open until the test ends."""
        return await self._stack.enter_async_context(context)

    async def behind_envoy(self, *workers, response_bodies=True, edit=None, **settings):
        """Start a gateway as Envoy's picker. The client that is returned calls Envoy."""
        gateway = await self.gateway(*workers, **{"picker": PickerSettings(), **settings})
        gateway.url = await self.enter(envoy(gateway.picker, response_bodies, edit))
        return gateway

    async def own_worker(self, **settings):
        return await own_worker(self._stack, **settings)

    async def gateway(self, *workers, **settings):
        """Start a gateway. Each worker is a stand-in, or the text of a `--worker` flag."""
        specs = [WorkerSpec.parse(getattr(worker, "url", worker)) for worker in workers]
        defaults = {"max_body_bytes": 4 << 20, "poll_seconds": 0.05, "drain_seconds": 1}
        settings = GatewaySettings(
            specs, "127.0.0.1", 0, "127.0.0.1", 0, **{**defaults, **settings}
        )
        gateway_stack = await self._stack.enter_async_context(contextlib.AsyncExitStack())
        urls = await gateway_stack.enter_async_context(running(settings))
        for worker in workers:
            if getattr(worker, "publisher", None) and worker.has_sources:
                await worker.publisher.subscribed()
        session = await self._stack.enter_async_context(aiohttp.ClientSession())
        return Gateway(session, urls, self._engines, gateway_stack.aclose)
