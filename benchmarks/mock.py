"""This mock of vLLM has a real tokenizer, cache and events, but answers with a fixed word."""

import asyncio
import json
import sys
from collections.abc import AsyncIterator
from typing import Any

import msgspec
from aiohttp import web

from kvatlas import Prompt, Scope
from kvatlas.api import ROUTES
from kvatlas.cache import FullAttention, PrefixCache
from kvatlas.feeds.publisher import EventsConfig, publishing
from kvatlas.tokenization.tokenizer import load_tokenizer

PAUSE_SECONDS = 0.001
"""The mock pauses this long between chunks, so that a router reads each one separately."""

_PAGES = 100_000
_CHUNK = {
    "id": f"chatcmpl-{'0' * 32}",
    "object": "chat.completion.chunk",
    "created": 1,
    "model": "m",
}
_WORD = {"index": 0, "delta": {"content": " word"}, "logprobs": None, "finish_reason": None}


class Mock:
    """The routes of a worker that serves the model `name`, with the tokenizer at `source`."""

    def __init__(self, source: str, name: str) -> None:
        self._name = name
        self._source = source
        self._tokenizer = load_tokenizer(source)
        self._cache = PrefixCache([FullAttention(16, _PAGES)], events=True)

    async def publish(self, _: web.Application) -> AsyncIterator[None]:
        async with publishing(EventsConfig(), "127.0.0.1") as self._publisher:
            yield

    async def get(self, request: web.Request) -> web.Response:
        model = {
            "id": self._name,
            "object": "model",
            "root": self._source,
            "max_model_len": 1 << 21,
        }
        answers = {
            "/health": {},
            "/v1/models": {"object": "list", "data": [model | {"owned_by": "vllm"}]},
            "/kv_event_sources": {"0": msgspec.structs.asdict(self._publisher.config)},
        }
        return web.json_response(
            answers.get(request.path, {}), status=200 if request.path in answers else 404
        )

    async def tokenize(self, request: web.Request) -> web.Response:
        name = "tokens" if request.path == "/tokenize" else "token_ids"
        tokens = (await self._tokens(request)).tolist()
        return web.Response(
            body=msgspec.json.encode({name: tokens}), content_type="application/json"
        )

    async def chat(self, request: web.Request) -> web.StreamResponse:
        body = await request.json()
        prompt = Prompt(await self._tokens(request), Scope("m", None, None))
        count = body.get("max_tokens") or body.get("max_completion_tokens") or 1
        with self._cache.open(prompt) as lease:
            while lease.computed < len(prompt):
                lease.commit(lease.plan(8192))
                self._publisher.publish(self._cache.take_events())
        usage = {
            "prompt_tokens": len(prompt),
            "completion_tokens": count,
            "total_tokens": len(prompt) + count,
            "prompt_tokens_details": {"cached_tokens": lease.cached_tokens},
        }
        if not body.get("stream"):
            await asyncio.sleep(count * PAUSE_SECONDS)
            message = {"role": "assistant", "content": " word" * count}
            choice = {"index": 0, "message": message, "finish_reason": "length"}
            fields = {"object": "chat.completion", "choices": [choice], "usage": usage}
            return web.json_response(_CHUNK | fields)
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        for _ in range(count):
            await asyncio.sleep(PAUSE_SECONDS)
            await response.write(_event({"choices": [_WORD]}))
        if (body.get("stream_options") or {}).get("include_usage"):
            await response.write(_event({"choices": [], "usage": usage}))
        await response.write_eof(b"data: [DONE]\n\n")
        return response

    async def _tokens(self, request: web.Request) -> memoryview:
        data = await request.read()
        [chat] = ROUTES["/v1/chat/completions"].parse_body(data).inputs
        encode = self._tokenizer.encode
        packed = encode(chat) if len(data) < 1 << 20 else await asyncio.to_thread(encode, chat)
        return memoryview(packed).cast("I")


def _event(fields: dict[str, Any]) -> bytes:
    return b"data: %s\n\n" % json.dumps(_CHUNK | fields, separators=(",", ":")).encode()


if __name__ == "__main__":
    mock = Mock(*sys.argv[1:3])
    app = web.Application(client_max_size=1 << 30)
    app.cleanup_ctx.append(mock.publish)
    app.router.add_post("/tokenize", mock.tokenize)
    app.router.add_post("/v1/chat/completions/render", mock.tokenize)
    app.router.add_post("/v1/chat/completions", mock.chat)
    app.router.add_get("/{any:.*}", mock.get)
    web.run_app(app, host="127.0.0.1", port=int(sys.argv[3]), access_log=None)
