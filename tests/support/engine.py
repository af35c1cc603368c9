"""A stand-in for a vLLM server: its routes, its prefix cache and its events, without a model.

It shares no code with kvatlas. tests/live checks the same behaviour against the real engine.
"""

import asyncio
import json
import secrets
from collections import deque

import xxhash
from aiohttp import web

from tests.support.net import Publisher, free_port
from tests.support.tokenizer import encode
from tests.support.wire import removed, stored

BLOCK_SIZE = 16
IMAGE = "\1" + "\2" * 39  # the same tokens for every one


class Engine:
    def __init__(self, root, *, names=("m",), adapters=(), events="bind", prints_tools=False):
        self.root, self.names, self.adapters = str(root), list(names), list(adapters)
        self.events, self.prints_tools = events, prints_tools
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.has_tokenize = self.has_sources = True
        self.received = []  # the body and headers of each request for inference
        self.tokenized, self.requests = [], deque(maxlen=10_000)  # the latter of every kind
        self.renders, self.rendered = True, []
        self.responses = {}  # the messages of those that it has stored, by their ids
        self.caches, self.block_tokens = True, BLOCK_SIZE  # hits are multiples of the latter
        self.queried = self.hit = self.lag = self.seconds_per_token = 0
        self.max_model_len, self.paths = 100_000, {}  # the latter of adapters
        self.ranks, self.health, self.running = 1, 200, 0  # the last as its metrics have it
        self.key = self.tls = self.frozen = None  # the last is an event that all requests wait for
        self.opening, self.stated_block_size = "<s>", BLOCK_SIZE
        self.sources = None  # a function that answers /kv_event_sources in its place
        self.before_prefill = self.before_finish = None  # events to wait for
        self.answer = None  # a coroutine function that answers in its place
        self.cancelled = self.in_flight = self.polls = 0
        self.publisher = self._runner = None

    async def start(self):
        self._cache = set()
        if self.events == "connect":
            self.publisher = Publisher(f"tcp://127.0.0.1:{free_port()}", connect=True)
        elif self.events:
            self.publisher = Publisher()
        app = web.Application(client_max_size=1 << 30, middlewares=[self._note])
        app.router.add_get("/health", self._health)
        app.router.add_get("/v1/models", self._models)
        app.router.add_get("/kv_event_sources", self._sources)
        app.router.add_get("/metrics", self._metrics)
        app.router.add_post("/tokenize", self._tokenize)
        app.router.add_post("/v1/{route:.*}/render", self._render)
        app.router.add_get("/v1/responses/{id}", self._stored)
        app.router.add_post("/v1/responses/{id}/cancel", self._stored)
        app.router.add_post("/v1/{route:.*}", self._infer)
        self.add_routes(app.router)
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.05)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self.port, ssl_context=self.tls).start()
        return self

    @web.middleware
    async def _note(self, request, handler):
        self.requests.append((request.path_qs, dict(request.headers)))
        if self.frozen:
            await self.frozen.wait()
        if self.key and request.headers.get("authorization") != f"Bearer {self.key}":
            raise web.HTTPUnauthorized
        return await handler(request)

    async def _health(self, _):
        return web.Response(status=self.health)

    def evict(self, *, silently=False):
        if self.publisher and not silently:
            self.publisher.send(removed(*self._cache))
        self._cache.clear()

    def add_routes(self, router):
        pass

    def _details(self, cached):
        return {"cached_tokens": cached}

    async def stop(self):
        if self._runner:
            await self._runner.cleanup()
        if self.publisher:
            self.publisher.close()
        self.publisher = self._runner = None

    async def _models(self, _):
        self.polls += 1
        data = [
            {
                "id": name,
                "root": self.paths.get(name, self.root),
                "max_model_len": self.max_model_len,
            }
            for name in self.names
        ]
        data += [
            {"id": name, "root": self.paths.get(name, name), "parent": self.names[0]}
            for name in self.adapters
        ]
        return web.json_response({"data": [{**entry, "object": "model"} for entry in data]})

    async def _sources(self, _):
        if self.sources:
            return self.sources()
        if not self.has_sources:
            raise web.HTTPNotFound
        if not self.publisher:
            return web.json_response({})
        address = self.publisher.address
        if self.events == "wildcard":
            address = address.replace("127.0.0.1", "*")
        return web.json_response({"0": {"publisher": "zmq", "endpoint": address}})

    async def _metrics(self, _):
        size = self.stated_block_size
        labels = f'_block_size_resolved="True",block_size="{size}",mamba_block_size="64"'
        lines = (f'vllm:cache_config_info{{{labels},engine="{n}"}} 1\n' for n in range(self.ranks))
        counters = {"queries": self.queried, "hits": self.hit}
        totals = (
            f'vllm:prefix_cache_{name}_total{{engine="0"}} {n}.0\n' for name, n in counters.items()
        )
        return web.Response(
            text="".join([*lines, *totals, f"vllm:num_requests_running {self.running}\n"])
        )

    async def _tokenize(self, request):
        if not self.has_tokenize:
            raise web.HTTPNotFound
        self.tokenized.append(body := await request.json())
        return web.json_response({"tokens": self._prompts(body)[0]})

    async def _render(self, request):
        if not self.renders:
            raise web.HTTPForbidden
        self.rendered.append(body := as_chat(request, await request.json()))
        [tokens] = self._prompts(body)
        found = images(body, tokens)
        features = {
            "mm_hashes": {"image": [name for name, _ in found]},
            "mm_placeholders": {"image": [{"offset": at, "length": len(IMAGE)} for _, at in found]},
        }
        return web.json_response({"token_ids": tokens, "features": features if found else None})

    async def _stored(self, request):
        known = request.match_info["id"] in self.responses
        return web.json_response({"id": request.match_info["id"]}, status=200 if known else 404)

    def _prompts(self, body):
        if "messages" in body:
            text = self.opening + (
                json.dumps(body["tools"])
                if self.prints_tools and "tools" in body and body.get("tool_choice") != "none"
                else ""
            )
            text += "".join(f"<{m['role']}>{text_of(m['content'])}\n" for m in body["messages"])
            return [encode(text + "<assistant>")]
        given = body.get("prompt", body.get("input"))
        batch = given if isinstance(given, list) and not isinstance(given[0], int) else [given]
        return [encode(one, special=True) if isinstance(one, str) else one for one in batch]

    def _prefill(self, tokens, body):
        """Returns the cached tokens."""
        adapter = body.get("model") if body.get("model") in self.adapters else None
        salt = body.get("cache_salt")
        ends = range(BLOCK_SIZE, len(tokens) + 1, BLOCK_SIZE)
        found, path = images(body, tokens), self.paths.get(adapter)
        prefixes = ((adapter, path, salt, tokens[:n], [i for i in found if i[1] < n]) for n in ends)
        labels = [xxhash.xxh64_intdigest(repr(prefix).encode()) for prefix in prefixes]
        hit = next((i for i, label in enumerate(labels) if label not in self._cache), len(labels))
        hit = 0 if "prompt_logprobs" in body else min(hit, (len(tokens) - 1) // BLOCK_SIZE)
        self._cache.update(labels if self.caches else ())
        keys = []
        for start in range(0, len(labels) * BLOCK_SIZE, BLOCK_SIZE):
            within = [
                [name, at - start] for name, at in found if -len(IMAGE) < at - start < BLOCK_SIZE
            ]
            keys.append([key for key in (adapter, *within, not start and salt) if key] or None)
        if self.publisher and labels[hit:]:
            event = stored(
                labels[hit:],
                tokens[hit * BLOCK_SIZE : len(labels) * BLOCK_SIZE],
                labels[hit - 1] if hit else None,
                block_size=BLOCK_SIZE,
                lora_name=adapter,
                extra_keys=keys[hit:],
            )
            self.publisher.send(event)
        return hit * BLOCK_SIZE // self.block_tokens * self.block_tokens

    def _count(self, queried, hit):
        self.queried, self.hit = self.queried + queried, self.hit + hit

    async def _infer(self, request):
        raw = await request.read()
        self.received.append((raw, request.headers))
        self.in_flight += 1
        try:
            return await (self.answer or self._generate)(request, json.loads(raw))
        except asyncio.CancelledError:
            self.cancelled += 1
            raise
        finally:
            self.in_flight -= 1

    async def _generate(self, request, body):
        if self.before_prefill:
            await self.before_prefill.wait()
        body, previous = as_chat(request, body), body.get("previous_response_id")
        if previous is not None:
            if previous not in self.responses:
                raise web.HTTPNotFound(text="{}")
            body["messages"][:0] = self.responses[previous]
        prompts = self._prompts(body)
        if request.path == "/v1/embeddings":
            size = self.max_model_len
            prompts = [one[at : at + size] for one in prompts for at in range(0, len(one), size)]
        hits, length = [self._prefill(tokens, body) for tokens in prompts], sum(map(len, prompts))
        asyncio.get_running_loop().call_later(self.lag, self._count, length, sum(hits))
        if self.seconds_per_token:
            await asyncio.sleep(self.seconds_per_token * (length - sum(hits)))
        usage = {"prompt_tokens": length, "prompt_tokens_details": self._details(hits[-1])}
        if request.path == "/v1/messages":
            counts = {"input_tokens": length - hits[0], "cache_read_input_tokens": hits[0]}
            return whole_answer(body, {"usage": counts}, "message")
        if request.path == "/v1/responses":
            identity = body.get("request_id") or f"resp_{secrets.token_hex()}"
            self.responses[identity] = body["messages"]
            counts = {"input_tokens": length, "input_tokens_details": {"cached_tokens": hits[0]}}
            return whole_answer(body, {"id": identity, "usage": counts}, "response")
        choices = [{"index": 0, "text": "usage", "delta": {"content": "usage"}}]
        if not body.get("stream"):
            if self.before_finish:
                await self.before_finish.wait()
            return web.json_response({"choices": choices, "usage": usage})
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        await response.write(sse({"choices": choices}))
        if self.before_finish:
            await self.before_finish.wait()
        if (body.get("stream_options") or {}).get("include_usage"):
            await response.write(sse({"choices": [], "usage": usage}))
        await response.write(b"data: [DONE]\n\n")
        return response


def as_chat(request, body):
    if request.path.startswith("/v1/responses"):
        text = body["input"] if isinstance(body["input"], str) else json.dumps(body["input"])
        return {**body, "messages": [{"role": "user", "content": text}]}
    return body


def text_of(content):
    if not isinstance(content, list):
        return content
    return "".join(part.get("text", IMAGE) for part in content)


def images(body, tokens):
    """Each one's id and offset."""
    contents = [m["content"] for m in body.get("messages", ()) if isinstance(m["content"], list)]
    urls = [part["image_url"]["url"] for parts in contents for part in parts if "image_url" in part]
    urls += [part["source"]["data"] for parts in contents for part in parts if "source" in part]
    starts = [at for at, token in enumerate(tokens) if token == ord(IMAGE[0])]
    return [
        (xxhash.xxh64_hexdigest(url.encode()), at) for url, at in zip(urls, starts, strict=False)
    ]


def whole_answer(body, answer, name):
    if body.get("stream"):
        return web.Response(body=sse({name: answer}), content_type="text/event-stream")
    return web.json_response(answer)


def sse(chunk):
    return b"data: %s\n\n" % json.dumps(chunk).encode()
