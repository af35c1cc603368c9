"""A proxy that puts one fault into the requests that it passes on."""

import json
import re

import aiohttp
from aiohttp import web

from tests.support.net import free_port

_CACHED = re.compile(rb'"(cached_tokens|cache_read_input_tokens)"')


class Proxy:
    """A server that passes requests on to the first of `urls`.

    `fault` is called with the path and the body of each request for inference, and may change the
    body in place. `choose` picks one of several `urls` for such a request. If `routes` is given,
    other inference routes answer 404. `hide` may contain "metrics" and "usage".
    """

    def __init__(self, urls, fault=None, *, hide=(), routes=None, choose=None):
        self.urls = urls
        self.fault = fault
        self.hide = hide
        self.routes = routes
        self.choose = choose
        self.failing = {}
        """For each path that is to fail, the status with which it does."""
        self.seen = []
        """The method and the path of each request."""
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"

    async def __aenter__(self):
        app = web.Application(client_max_size=1 << 26)
        app.router.add_route("*", "/{path:.*}", self._pass_on)
        self._session = aiohttp.ClientSession()
        self._runner = web.AppRunner(app, shutdown_timeout=0.05)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self.port).start()
        return self

    async def __aexit__(self, *_):
        await self._runner.cleanup()
        await self._session.close()

    async def _pass_on(self, request):
        data = await request.read()
        url = self.urls[0]
        self.seen.append((request.method, request.path))
        if request.path in self.failing:
            return web.Response(status=self.failing[request.path])
        if request.path == "/metrics" and "metrics" in self.hide:
            raise web.HTTPNotFound
        if data and request.path.startswith("/v1/"):
            if self.routes is not None and request.path not in self.routes:
                raise web.HTTPNotFound
            if self.choose is not None:
                url = self.choose(self.urls)
            body = json.loads(data)
            if self.fault is not None:
                self.fault(request.path, body)
            data = json.dumps(body).encode()
        headers = {"content-type": "application/json"}
        if "authorization" in request.headers:
            headers["authorization"] = request.headers["authorization"]
        async with self._session.request(
            request.method, url + request.path, data=data or None, headers=headers
        ) as answer:
            body = await answer.read()
        if "usage" in self.hide:
            body = _CACHED.sub(b'"hidden"', body)
        return web.Response(body=body, status=answer.status, content_type=answer.content_type)


def drop_salt(when=lambda path, body: True):
    """Return a fault that removes the salt from the requests that `when` selects."""

    def fault(path, body):
        if when(path, body):
            body.pop("cache_salt", None)

    return fault


def change_salt(change):
    """Return a fault that replaces each salt with `change(salt)`."""

    def fault(path, body):
        if "cache_salt" in body:
            body["cache_salt"] = change(body["cache_salt"])

    return fault
