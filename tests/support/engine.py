"""A stand-in for a vLLM server: its routes, its prefix cache and its events, without a model.

The stand-in shares no code with kvatlas. Its answers replay recordings of the real engine, and
tests/live checks the rest of its behaviour against the real engine.
"""

import asyncio
import json
import secrets
from collections import deque

import xxhash
from aiohttp import web

from tests.support import recorded
from tests.support.net import Publisher, free_port
from tests.support.tokenizer import encode
from tests.support.wire import removed, stored

BLOCK_SIZE = 16
IMAGE = "\1" + "\2" * 39
"""The placeholder text of an image, which gives the same tokens for every image."""


class Engine:
    """A vLLM server whose behaviour a test sets through its attributes.

    `events` says how it publishes KV events: "bind", "connect", "wildcard" (it binds, and states
    its host as "*") or None. With `prints_tools`, its chat template puts the tools in the prompt.
    """

    recordings = "vllm"
    """The engine whose recorded answers are replayed."""

    def __init__(
        self,
        root,
        *,
        names=("m",),
        adapters=(),
        events="bind",
        prints_tools=False,
        host="127.0.0.1",
        port=None,
    ):
        self.host = host
        self.port = port or free_port()
        self.url = f"http://{host}:{self.port}"
        self.events = events
        self.publisher = None
        """The socket for KV events, while the server runs and has one."""
        self._runner = None

        # These attributes describe the models.
        self.root = str(root)
        self.names = list(names)
        self.adapters = list(adapters)
        self.paths = {}
        """The root that /v1/models states for a model or an adapter, if it is not the default."""
        self.owned_by = None
        """The owner that /v1/models states. Without one, only the other pages show the engine."""
        self.max_model_len = 100_000
        self.prints_tools = prints_tools
        self.opening = "<s>"
        """The text with which the chat template begins."""

        # These attributes control the routes that do not generate.
        self.key = None
        """The API key that every request needs, if any."""
        self.tls = None
        """The SSL context to serve with. It is read when the server starts."""
        self.frozen = None
        """An asyncio.Event that every request, of any kind, waits for."""
        self.failing = {}
        """For each path that is to fail, the status with which it does."""
        self.health = 200
        """The status of /health."""
        self.has_tokenize = True
        """If this is false, /tokenize answers 404."""
        self.renders = True
        """If this is false, the render routes answer 403."""
        self.has_sources = True
        """If this is false, /kv_event_sources answers 404."""
        self.sources = None
        """A function that returns the response to /kv_event_sources instead."""

        # These attributes control the metrics.
        self.metrics_status = 200
        """The status of the metrics routes. With any other than 200, they have no metrics."""
        self.ranks = 1
        self.stated_block_size = BLOCK_SIZE
        self.running = 0
        """The number of running requests that the metrics state, whatever is really running."""
        self.queried = 0
        """The counter of tokens that were looked up in the cache."""
        self.hit = 0
        """The counter of tokens that were found in the cache."""
        self.lag = 0
        """The seconds by which those two counters lag behind a prefill."""

        # These attributes control inference.
        self.ending = "completed"
        """The recording to replay, which is a key of `recorded.ENDINGS`."""
        self.before_prefill = None
        """An asyncio.Event that each prefill waits for. What precedes a prefill is sent first."""
        self.before_finish = None
        """An asyncio.Event that a stream's final events, or an unstreamed answer, wait for."""
        self.answer = None
        """A coroutine function of the request and its parsed body that answers instead."""
        self.caches = True
        """If this is false, blocks are published but not kept."""
        self.block_tokens = BLOCK_SIZE
        """Hits are rounded down to a multiple of this number."""
        self.reports_embedding_hits = True
        """Whether the usage of embeddings has the cached tokens. No recorded engine's does."""
        self.seconds_per_token = 0
        """The time that a prefill takes for each token that is not cached."""

        # These attributes record what happened.
        self.requests = deque(maxlen=10_000)
        """The path and the headers of each request, of any kind."""
        self.received = []
        """The raw body and the headers of each request for inference or for a token count."""
        self.tokenized = []
        """The body of each request to /tokenize."""
        self.rendered = []
        """The body of each request to a render route."""
        self.responses = {}
        """The messages of each stored response, by its id."""
        self.in_flight = 0
        self.cancelled = 0
        """The number of requests for inference whose client left."""
        self.polls = 0
        """The number of requests to /v1/models."""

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
        app.router.add_delete("/v1/responses/{id}", self._delete)
        app.router.add_post("/v1/responses/{id}/cancel", self._stored)
        app.router.add_post("/v1/{route:.*}", self._infer)
        self.add_routes(app.router)
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.05)
        await self._runner.setup()
        await web.TCPSite(self._runner, self.host, self.port, ssl_context=self.tls).start()
        return self

    async def stop(self):
        if self._runner:
            await self._runner.cleanup()
        if self.publisher:
            self.publisher.close()
        self.publisher = None
        self._runner = None

    def add_routes(self, router):
        """Add the routes that only a subclass's engine has."""

    def evict(self, *, silently=False):
        """Empty the cache, and publish that unless `silently` is set."""
        if self.publisher and not silently:
            self.publisher.send(removed(*self._cache))
        self._cache.clear()

    def requests_for(self, path):
        """Return how many of the recent requests had this path."""
        return sum(seen.partition("?")[0] == path for seen, _ in self.requests)

    @web.middleware
    async def _note(self, request, handler):
        self.requests.append((request.path_qs, dict(request.headers)))
        await wait_for(self.frozen)
        if self.key and request.headers.get("authorization") != f"Bearer {self.key}":
            raise web.HTTPUnauthorized
        if request.path in self.failing:
            return web.Response(status=self.failing[request.path])
        return await handler(request)

    async def _health(self, _):
        return web.Response(status=self.health)

    async def _models(self, _):
        self.polls += 1
        data = [self._model_card(name) for name in self.names]
        data += [
            {"id": name, "root": self.paths.get(name, name), "parent": self.names[0]}
            for name in self.adapters
        ]
        return web.json_response({"data": [{**entry, "object": "model"} for entry in data]})

    def _model_card(self, name):
        root = self.paths.get(name, self.root)
        card = {"id": name, "root": root, "max_model_len": self.max_model_len}
        if self.owned_by:
            card["owned_by"] = self.owned_by
        return card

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
        if self.metrics_status != 200:
            return web.Response(status=self.metrics_status)
        return web.Response(text="".join(f"{line}\n" for line in self._metric_lines()))

    def _metric_lines(self):
        size = self.stated_block_size
        labels = f'_block_size_resolved="True",block_size="{size}",mamba_block_size="64"'
        return [
            *(f'vllm:cache_config_info{{{labels},engine="{n}"}} 1' for n in range(self.ranks)),
            f'vllm:prefix_cache_queries_total{{engine="0"}} {self.queried}.0',
            f'vllm:prefix_cache_hits_total{{engine="0"}} {self.hit}.0',
            f"vllm:num_requests_running {self.running}",
        ]

    async def _tokenize(self, request):
        if not self.has_tokenize:
            raise web.HTTPNotFound
        body = await request.json()
        self.tokenized.append(body)
        return web.json_response({"tokens": self._prompts(body)[0]})

    async def _render(self, request):
        if not self.renders:
            raise web.HTTPForbidden
        body = as_chat(request, await request.json())
        self.rendered.append(body)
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

    async def _delete(self, request):
        answer = await self._stored(request)
        self.responses.pop(request.match_info["id"], None)
        return answer

    def _prompts(self, body):
        """Return the tokens of each prompt in a request."""
        if "messages" in body:
            text = self.opening
            if self.prints_tools and "tools" in body and body.get("tool_choice") != "none":
                text += json.dumps(body["tools"])
            text += "".join(f"<{m['role']}>{text_of(m['content'])}\n" for m in body["messages"])
            return [encode(text + "<assistant>")]
        given = body.get("prompt", body.get("input"))
        batch = given if isinstance(given, list) and not isinstance(given[0], int) else [given]
        return [encode(one, special=True) if isinstance(one, str) else one for one in batch]

    def _prefill(self, tokens, body):
        """Cache and publish a prompt's whole blocks, and return how many tokens were cached."""
        adapter = body.get("model") if body.get("model") in self.adapters else None
        salt = body.get("cache_salt")
        path = self.paths.get(adapter)
        found = images(body, tokens)
        ends = range(BLOCK_SIZE, len(tokens) + 1, BLOCK_SIZE)
        prefixes = ((adapter, path, salt, tokens[:n], [i for i in found if i[1] < n]) for n in ends)
        labels = [xxhash.xxh64_intdigest(repr(prefix).encode()) for prefix in prefixes]
        hit = 0 if "prompt_logprobs" in body else reusable(self._cached_blocks(labels), tokens)
        if self.caches:
            self._cache.update(labels)
        if self.publisher and labels[hit:]:
            starts = range(hit * BLOCK_SIZE, len(labels) * BLOCK_SIZE, BLOCK_SIZE)
            event = stored(
                labels[hit:],
                tokens[starts.start : starts.stop],
                labels[hit - 1] if hit else None,
                block_size=BLOCK_SIZE,
                lora_name=adapter,
                extra_keys=[extra_keys(start, adapter, found, salt) for start in starts],
            )
            self.publisher.send(event)
        return hit * BLOCK_SIZE // self.block_tokens * self.block_tokens

    def _cached_blocks(self, labels):
        """Return how many leading blocks are in the cache."""
        return next((n for n, label in enumerate(labels) if label not in self._cache), len(labels))

    def _details(self, cached):
        """Return the `prompt_tokens_details` for a hit, or None to report no hit on any route."""
        return {"cached_tokens": cached}

    def _usage_on(self, route, usage):
        """Return what a route reports of a request's usage."""
        return usage

    def _count(self, queried, hit):
        self.queried += queried
        self.hit += hit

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
        """Answer a request by replaying the recording for its route and for `ending`."""
        recording = self._recording(request.path, body)
        body = self._with_history(as_chat(request, body))
        prompts = self._prompts(body)
        if request.path == recorded.EMBEDDINGS:
            size = self.max_model_len
            prompts = [one[at : at + size] for one in prompts for at in range(0, len(one), size)]
        response_id = f"cmpl-{self.port}"  # A fixed id lets a test compare two answers.
        if request.path == "/v1/responses":
            response_id = body.get("request_id") or f"resp_{secrets.token_hex()}"
            self.responses[response_id] = body["messages"]
        fields = {"response_id": response_id, "model": body.get("model") or self.names[0]}

        async def process_prompts():
            if request.path == recorded.COUNT_TOKENS:
                return recorded.PromptUsage(len(prompts[0]), cached=None)
            if request.path != recorded.EMBEDDINGS and self.ending in recorded.ERROR_ENDINGS:
                return None
            return self._usage_on(request.path, await self._prefill_all(prompts, body))

        if isinstance(recording, recorded.RecordedStream):
            return await self._replay_stream(request, recording, fields, process_prompts)
        usage = await process_prompts()
        if request.path == recorded.EMBEDDINGS and not self.reports_embedding_hits:
            usage = usage._replace(cached=None)
        await wait_for(self.before_finish)
        filled = recorded.fill_body(recording.text, **fields, usage=usage)
        return web.Response(body=filled, status=recording.status, content_type="application/json")

    def _recording(self, route, body):
        if route not in (*recorded.GENERATING_ROUTES, recorded.EMBEDDINGS, recorded.COUNT_TOKENS):
            raise web.HTTPNotFound
        options = body.get("stream_options") or {}
        return recorded.answer(
            self.recordings,
            route,
            self.ending,
            stream=loose_bool(body.get("stream")),
            include_usage=loose_bool(options.get("include_usage")),
        )

    def _with_history(self, body):
        """Put the messages of the response that a request continues before its own."""
        previous = body.get("previous_response_id")
        if previous is None:
            return body
        if previous not in self.responses:
            raise web.HTTPNotFound(text="{}")
        return {**body, "messages": self.responses[previous] + body["messages"]}

    async def _prefill_all(self, prompts, body):
        """Prefill a request's prompts, and return its usage, which has the last prompt's hit."""
        await wait_for(self.before_prefill)
        hits = [self._prefill(tokens, body) for tokens in prompts]
        length = sum(map(len, prompts))
        asyncio.get_running_loop().call_later(self.lag, self._count, length, sum(hits))
        if self.seconds_per_token:
            await asyncio.sleep(self.seconds_per_token * (length - sum(hits)))
        details = self._details(hits[-1])
        return recorded.PromptUsage(
            length,
            cached=details["cached_tokens"] if details else None,
            written=len(prompts[-1]) // BLOCK_SIZE * BLOCK_SIZE - hits[-1],
        )

    async def _replay_stream(self, request, recording, fields, process_prompts):
        response = web.StreamResponse(headers={"content-type": recording.content_type})

        async def send(events, usage):
            await response.prepare(request)
            for event in events:
                await response.write(recorded.fill_event(event, **fields, usage=usage))

        if recording.headers_before_prefill:
            await send(recording.before_prefill, usage=None)
        usage = await process_prompts()
        await send(recording.tokens, usage)
        if recording.final:
            await wait_for(self.before_finish)
            await send(recording.final, usage)
        if recording.connection_broken:
            request.transport.close()
        return response


async def wait_for(event):
    """Wait for an asyncio.Event, unless it is None."""
    if event is not None:
        await event.wait()


def loose_bool(value):
    """Read a boolean field as the engines do, and answer 400 to a value that they refuse."""
    if isinstance(value, str):
        value = value.lower()
    if value in (True, "1", "true", "t", "yes", "y", "on"):
        return True
    if value in (None, False, "0", "false", "f", "no", "n", "off"):
        return False
    raise web.HTTPBadRequest(text="{}")


def reusable(cached_blocks, tokens):
    """Return how many cached blocks a prompt can use, since its last token must be computed."""
    return min(cached_blocks, (len(tokens) - 1) // BLOCK_SIZE)


def extra_keys(start, adapter, found_images, salt):
    """Return the `extra_keys` that vLLM publishes for the block that begins at token `start`."""
    keys = [adapter] if adapter else []
    keys += [
        [name, at - start] for name, at in found_images if -len(IMAGE) < at - start < BLOCK_SIZE
    ]
    if salt and start == 0:
        keys.append(salt)
    return keys or None


def as_chat(request, body):
    """Return the body, with the input of a Responses request added as a user's message."""
    if request.path.startswith("/v1/responses"):
        text = body["input"] if isinstance(body["input"], str) else json.dumps(body["input"])
        return {**body, "messages": [{"role": "user", "content": text}]}
    return body


def text_of(content):
    if not isinstance(content, list):
        return content
    return "".join(part.get("text", IMAGE) for part in content)


def images(body, tokens):
    """Return the id of each image in a chat, with the offset of its placeholder."""
    contents = [m["content"] for m in body.get("messages", ()) if isinstance(m["content"], list)]
    urls = [part["image_url"]["url"] for parts in contents for part in parts if "image_url" in part]
    urls += [part["source"]["data"] for parts in contents for part in parts if "source" in part]
    starts = [at for at, token in enumerate(tokens) if token == ord(IMAGE[0])]
    return [
        (xxhash.xxh64_hexdigest(url.encode()), at) for url, at in zip(urls, starts, strict=False)
    ]


def sse(chunk):
    """Return a server-sent event whose data is `chunk` as JSON."""
    return b"data: %s\n\n" % json.dumps(chunk).encode()
