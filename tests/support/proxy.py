"""A proxy that puts one fault into the requests that it passes on."""

import json
import re

import aiohttp
from aiohttp import web

from tests.support.net import free_port

_CACHED = re.compile(rb'"(cached_tokens|cache_read_input_tokens)"')


class Proxy:
    """`fault` may change a request's body in place. Several upstreams are chosen by `choose`."""

    def __init__(self, urls, fault=None, *, hide=(), routes=None, choose=None):
        self.urls, self.fault, self.hide, self.routes, self.choose = (
            urls,
            fault,
            hide,
            routes,
            choose,
        )
        self.port, self.seen = free_port(), []
        self.url = f"http://127.0.0.1:{self.port}"

    async def __aenter__(self):
        app = web.Application(client_max_size=1 << 26)
        app.router.add_route("*", "/{path:.*}", self._pass_on)
        self._session, self._runner = (
            aiohttp.ClientSession(),
            web.AppRunner(app, shutdown_timeout=0.05),
        )
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self.port).start()
        return self

    async def __aexit__(self, *_):
        await self._runner.cleanup()
        await self._session.close()

    async def _pass_on(self, request):
        data, url = await request.read(), self.urls[0]
        self.seen.append((request.method, request.path))
        if request.path == "/metrics" and "metrics" in self.hide:
            raise web.HTTPNotFound
        if data and request.path.startswith("/v1/"):
            if self.routes is not None and request.path not in self.routes:
                raise web.HTTPNotFound
            body, url = json.loads(data), self.choose(self.urls) if self.choose else url
            if self.fault is not None:
                self.fault(request.path, body)
            data = json.dumps(body).encode()
        kept = {
            name: request.headers[name] for name in ["authorization"] if name in request.headers
        }
        headers = {"content-type": "application/json", **kept}
        async with self._session.request(
            request.method, url + request.path, data=data or None, headers=headers
        ) as answer:
            body = await answer.read()
        body = _CACHED.sub(b'"hidden"', body) if "usage" in self.hide else body
        return web.Response(body=body, status=answer.status, content_type=answer.content_type)


def drop_salt(when=lambda path, body: True):
    return lambda path, body: when(path, body) and body.pop("cache_salt", None)


def change_salt(change):
    return lambda _, body: (
        "cache_salt" in body and body.update(cache_salt=change(body["cache_salt"]))
    )
