"""A server that passes unstreamed requests on to another, and edits their JSON on the way."""

import contextlib
import inspect

import aiohttp
from aiohttp import web
from aiohttp.test_utils import RawTestServer


@contextlib.asynccontextmanager
async def rewriter(upstream, edit_request=lambda path, body: body, edit_answer=lambda answer: None):
    """Yield the URL. `edit_request` returns the body to send, or None to refuse the request."""

    async def handle(request):
        body = None
        if request.method == "POST":
            body = edit_request(request.path, await request.json())
            body = await body if inspect.isawaitable(body) else body
            if body is None:
                return web.json_response({"error": {"message": "not supported"}}, status=400)
        async with session.request(request.method, request.path, json=body) as response:
            if body is None or response.status != 200:
                return web.Response(body=await response.read(), status=response.status)
            answer = await response.json()
            edit_answer(answer)
            return web.json_response(answer)

    async with aiohttp.ClientSession(upstream) as session, RawTestServer(handle) as server:
        yield f"http://127.0.0.1:{server.port}"
