"""A proxy in front of one worker, which records its inference and can hold up or change it."""

import asyncio
import json

import aiohttp
from aiohttp import web

from tests.support.net import free_port


class Tap:
    """Streams pass through as they come, and a client that leaves ends the worker's request too.

    `on_request` and `on_answer` are coroutine functions that get the body of a request for
    inference, and of its answer if that is not streamed. They may change it, wait, or raise one of
    aiohttp's HTTP errors.
    """

    def __init__(self, upstream):
        self.upstream = upstream
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.on_request = self.on_answer = None
        self.bodies = []
        """The body of each request for inference, as the gateway sent it."""
        self.held = asyncio.Event()
        """Set once `hold` has caught a request or an answer."""
        self.resume = asyncio.Event()

    async def hold(self, body):
        """Wait for `resume` if the body is part of a transfer. This suits both hooks."""
        if body.get("kv_transfer_params") and not is_release(body):
            self.held.set()
            await self.resume.wait()

    @property
    def transfers(self):
        """The bodies that had transfer parameters, apart from releases."""
        return [one for one in self.bodies if "kv_transfer_params" in one and not is_release(one)]

    async def start(self):
        app = web.Application(client_max_size=1 << 26)
        app.router.add_route("*", "/{path:.*}", self._pass_on)
        self._session = aiohttp.ClientSession()
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.05)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self.port).start()
        return self

    async def stop(self):
        if self._runner is not None:
            runner, self._runner = self._runner, None
            await runner.cleanup()
            await self._session.close()

    async def _pass_on(self, request):
        data = await request.read()
        is_inference = bool(data) and not request.path.endswith(("/tokenize", "/render"))
        if is_inference:
            body = json.loads(data)
            self.bodies.append(json.loads(data))
            if self.on_request is not None:
                await self.on_request(body)
            data = json.dumps(body).encode()
        async with self._session.request(
            request.method,
            self.upstream + request.path_qs,
            data=data or None,
            headers={"content-type": "application/json"},
        ) as answer:
            if answer.content_type == "text/event-stream":
                response = web.StreamResponse(headers={"content-type": answer.content_type})
                await response.prepare(request)
                async for chunk in answer.content.iter_any():
                    await response.write(chunk)
                return response
            data = await answer.read()
        if is_inference and self.on_answer is not None and answer.status == 200:
            body = json.loads(data)
            await self.on_answer(body)
            data = json.dumps(body).encode()
        return web.Response(body=data, status=answer.status, content_type=answer.content_type)


def is_release(body):
    return str(body.get("model")).startswith("release-")
