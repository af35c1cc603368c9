"""One process serves many mock vLLM workers, each with its own port, cache and event sockets.

Every worker serves the model `m`, and holds the same system prompt of 2,048 tokens from the start.
It answers completions and chats, streamed or not, with " word" for each of `max_tokens`. Its usage
gives the true number of cached tokens. A benchmark starts a fleet and a gateway like this:

    with MockFleet(512) as fleet, fleet.gateway() as gateway:
        fleet.wait_until_followed(gateway)
        system = fleet.system_prompt()  # A chat starts with `text`, a completion with `token_ids`.
        ...  # Send requests to `gateway.url`, and read `gateway.cpu_seconds()`.

By hand, the same takes two commands:

    python -m benchmarks.mock_fleet --workers 512 --workers-file workers.txt &
    kvatlas serve --workers-file workers.txt
"""

import argparse
import asyncio
import contextlib
import json
import random
import sys
import tempfile
import time
import urllib.request
from collections import Counter
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import zmq
import zmq.asyncio

from benchmarks.mock_metrics import metrics_page
from benchmarks.processes import Gateway, Process
from kvatlas import Prompt, Scope
from kvatlas.api import ROUTES
from kvatlas.api.inputs import ChatInput, TextInput
from kvatlas.cache import FullAttention, PrefixCache
from kvatlas.feeds.publisher import EventsConfig, Publisher, open_socket
from kvatlas.feeds.sockets import shared_context
from kvatlas.tokenization.tokenizer import LocalTokenizer, load_tokenizer
from kvatlas.web.http import Answer, HttpError, Request, Response, find_route, json_response
from kvatlas.web.server import listening, run_until_signalled

SYSTEM_PROMPT_TOKENS = 2048
DEFAULT_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"

_HOST = "127.0.0.1"
_BLOCK_SIZE = 16
_PAGES = 8192
_CHAT = "/v1/chat/completions"
_COMPLETION = "/v1/completions"
_WORDS = ["read", "the", "file", "and", "answer", "with", "care", "about", "each", "tool", "call"]
_EVENT_STREAM = [("content-type", "text/event-stream")]
_FOLLOW_SECONDS = 120


class SystemPrompt(NamedTuple):
    text: str
    """A chat whose system message has this text starts with `token_ids`."""
    token_ids: list[int]


class MockFleet(Process):
    """A process with `workers` mock workers, which pause for `chunk_seconds` before each token."""

    def __init__(
        self, workers: int, *, tokenizer: str = DEFAULT_TOKENIZER, chunk_seconds: float = 0.001
    ) -> None:
        self._folder = tempfile.TemporaryDirectory()
        self._workers_file = Path(self._folder.name, "workers.txt")
        flags = [
            f"--workers={workers}",
            f"--workers-file={self._workers_file}",
            f"--tokenizer={tokenizer}",
            f"--chunk-seconds={chunk_seconds}",
        ]
        super().__init__([sys.executable, "-m", "benchmarks.mock_fleet", *flags, "--port={port}"])

    def __exit__(self, *_: object) -> None:
        self.kill()
        self._folder.cleanup()

    def worker_urls(self) -> list[str]:
        return self._workers_file.read_text().split()

    def gateway(self, *flags: str) -> Gateway:
        """Return a gateway before all the workers. It has not been started."""
        return Gateway([], f"--workers-file={self._workers_file}", *flags)

    def system_prompt(self) -> SystemPrompt:
        return SystemPrompt(*get_json(f"{self.url}/system_prompt"))

    def calls(self) -> Counter[str]:
        """Return how often each path has been called so far, on all workers together."""
        return Counter(get_json(f"{self.url}/calls"))

    def wait_until_followed(self, gateway: Gateway) -> None:
        """Wait until the gateway has every worker up, with an exact view of its cache."""
        deadline = time.monotonic() + _FOLLOW_SECONDS
        while count_followed(gateway) < len(self.worker_urls()):
            if time.monotonic() > deadline:
                sys.exit(f"the gateway follows only {count_followed(gateway)} of the mock workers")
            time.sleep(0.5)


def count_followed(gateway: Gateway) -> int:
    """Return how many of a gateway's workers are up, with an exact view of their caches."""
    workers = get_json(f"{gateway.admin}/workers")
    return sum(
        worker["up"] and [stream["view"] for stream in worker["listeners"]] == ["exact"]
        for worker in workers
    )


def get_json(url: str) -> Any:
    with urllib.request.urlopen(url) as response:
        return json.load(response)


class _Model(NamedTuple):
    """What all the workers of a fleet share."""

    source: str
    tokenizer: LocalTokenizer
    chunk_seconds: float
    calls: Counter[str]


class _App:
    """An app whose routes are in a table."""

    max_body_bytes = 1 << 26
    routes: dict[str, Any]

    def handle(self, request: Request) -> Answer:
        answer: Answer = find_route(self.routes, request)(request)
        return answer

    def refuse(self, error: HttpError) -> Response:
        return json_response({"error": {"message": error.message}}, error.status)


class _Control(_App):
    """The routes through which a benchmark asks about the whole fleet."""

    def __init__(self, system_prompt: SystemPrompt, calls: Counter[str]) -> None:
        self.routes = {
            "/system_prompt": ("GET", lambda _: json_response(list(system_prompt))),
            "/calls": ("GET", lambda _: json_response(dict(calls))),
        }


class _Worker(_App):
    """The routes and the cache of one mock worker."""

    def __init__(self, model: _Model, publisher: Publisher) -> None:
        self._model = model
        self._publisher = publisher
        self._cache = PrefixCache([FullAttention(_BLOCK_SIZE, _PAGES)], events=True)
        self._running = 0
        self._prompt_tokens = 0
        self._generated_tokens = 0
        self.routes = {
            "/health": ("GET", lambda _: Response()),
            "/v1/models": ("GET", self._models),
            "/kv_event_sources": ("GET", lambda _: json_response({"0": publisher.config})),
            "/metrics": ("GET", self._metrics),
            "/tokenize": ("POST", self._tokenize),
            f"{_CHAT}/render": ("POST", self._render),
            _CHAT: ("POST", self._generate),
            _COMPLETION: ("POST", self._generate),
        }

    def handle(self, request: Request) -> Answer:
        self._model.calls[request.path] += 1
        return super().handle(request)

    def prefill(self, tokens: Any) -> int:
        """Cache a prompt, publish its events, and return how many tokens were cached before."""
        prompt = Prompt(tokens, Scope("m", None, None))
        with self._cache.open(prompt) as lease:
            while lease.computed < len(prompt):
                lease.commit(lease.plan(8192))
        if events := self._cache.take_events():
            self._publisher.publish(events)
        self._prompt_tokens += len(prompt)
        return lease.cached_tokens

    def _models(self, _: Request) -> Response:
        entry = {
            "id": "m",
            "object": "model",
            "created": int(time.time()),
            "owned_by": "vllm",
            "root": self._model.source,
            "parent": None,
            "max_model_len": _BLOCK_SIZE * _PAGES // 2,
            "permission": [{"id": f"modelperm-{random.getrandbits(64):016x}"}],
        }
        return json_response({"object": "list", "data": [entry]})

    def _metrics(self, _: Request) -> Response:
        page = metrics_page(self._running, self._prompt_tokens, self._generated_tokens)
        return Response(200, page, [("content-type", "text/plain; version=1.0.0")])

    def _tokenize(self, request: Request) -> Response:
        path = _CHAT if "messages" in msgspec.json.decode(request.body) else _COMPLETION
        return json_response({"tokens": self._tokens(path, request.body).tolist()})

    def _render(self, request: Request) -> Response:
        return json_response({"token_ids": self._tokens(_CHAT, request.body).tolist()})

    def _tokens(self, path: str, body: bytes) -> memoryview:
        [item] = ROUTES[path].parse_body(body).inputs
        if isinstance(item, TextInput | ChatInput):
            item = self._model.tokenizer.encode(item, owner="any")
        assert isinstance(item, bytes)
        return memoryview(item).cast("I")

    async def _generate(self, request: Request) -> Response | None:
        options = msgspec.json.decode(request.body, type=_Options)
        count = options.max_tokens or options.max_completion_tokens or 1
        tokens = self._tokens(request.path, request.body)
        usage = {
            "prompt_tokens": len(tokens),
            "completion_tokens": count,
            "total_tokens": len(tokens) + count,
            "prompt_tokens_details": {"cached_tokens": self.prefill(tokens)},
        }
        self._running += 1
        try:
            if options.stream:
                wants_usage = (options.stream_options or {}).get("include_usage")
                await self._stream(request, count, usage if wants_usage else None)
                return None
            await asyncio.sleep(count * self._model.chunk_seconds)
            self._generated_tokens += count
            return json_response(_whole_answer(request.path, count, usage))
        finally:
            self._running -= 1

    async def _stream(self, request: Request, count: int, usage: dict[str, Any] | None) -> None:
        write = request.start_stream(200, _EVENT_STREAM)
        is_chat = request.path == _CHAT
        head = _head("chat.completion.chunk" if is_chat else "text_completion")
        word = {"delta": {"content": " word"}} if is_chat else {"text": " word"}
        choice = {"index": 0, **word, "logprobs": None, "finish_reason": None}
        chunk = _event(head | {"choices": [choice]})
        for _ in range(count):
            await asyncio.sleep(self._model.chunk_seconds)
            self._generated_tokens += 1
            await write(chunk)
        last = b"" if usage is None else _event(head | {"choices": [], "usage": usage})
        write.end(last + b"data: [DONE]\n\n")


class _Options(msgspec.Struct):
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None


def _head(kind: str) -> dict[str, Any]:
    return {"id": f"chatcmpl-{'0' * 32}", "object": kind, "created": 1, "model": "m"}


def _event(fields: dict[str, Any]) -> bytes:
    return b"data: %s\n\n" % msgspec.json.encode(fields)


def _whole_answer(path: str, count: int, usage: dict[str, Any]) -> dict[str, Any]:
    text = " word" * count
    is_chat = path == _CHAT
    content = {"message": {"role": "assistant", "content": text}} if is_chat else {"text": text}
    choice = {"index": 0, **content, "finish_reason": "length"}
    head = _head("chat.completion" if is_chat else "text_completion")
    return head | {"choices": [choice], "usage": usage}


def _make_system_prompt(tokenizer: LocalTokenizer) -> SystemPrompt:
    """Return a text that is a few tokens longer than the part of it that the workers hold."""
    text = " ".join(random.Random(0).choices(_WORDS, k=SYSTEM_PROMPT_TOKENS))
    words = memoryview(tokenizer.encode(TextInput(text, add_special_tokens=False))).cast("I")
    text = tokenizer.decode(words[:SYSTEM_PROMPT_TOKENS].tolist(), skip_special=True)
    chat = ChatInput([{"role": "system", "content": text}, {"role": "user", "content": "Hi"}])
    tokens = memoryview(tokenizer.encode(chat)).cast("I")
    return SystemPrompt(text, tokens[:SYSTEM_PROMPT_TOKENS].tolist())


@contextlib.asynccontextmanager
async def _publishing() -> AsyncIterator[Publisher]:
    """Open a worker's event sockets. All workers share one context, since each has two threads."""
    context = shared_context()
    with (
        context.socket(zmq.PUB) as live,
        zmq.asyncio.Context.shadow(context.underlying).socket(zmq.ROUTER) as replay,
    ):
        live.sndhwm = replay.sndhwm = EventsConfig().hwm
        endpoint, replay_endpoint = (
            open_socket(socket, "tcp://*:0", _HOST, binds=True) for socket in (live, replay)
        )
        publisher = Publisher(live, EventsConfig(True, "zmq", endpoint, replay_endpoint))
        replays = asyncio.create_task(publisher.serve_replays(replay))
        try:
            yield publisher
        finally:
            replays.cancel()


@contextlib.asynccontextmanager
async def _serving(arguments: argparse.Namespace) -> AsyncIterator[None]:
    tokenizer = load_tokenizer(arguments.tokenizer)
    model = _Model(arguments.tokenizer, tokenizer, arguments.chunk_seconds, Counter())
    system_prompt = _make_system_prompt(tokenizer)
    async with contextlib.AsyncExitStack() as stack:
        urls = []
        for _ in range(arguments.workers):
            worker = _Worker(model, await stack.enter_async_context(_publishing()))
            worker.prefill(system_prompt.token_ids)
            urls.append(await stack.enter_async_context(listening(worker, _HOST, 0)))
        arguments.workers_file.write_text("\n".join(urls) + "\n")
        # This port opens last, so a benchmark that waits for it finds every worker ready.
        control = _Control(system_prompt, model.calls)
        await stack.enter_async_context(listening(control, _HOST, arguments.port))
        yield


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Serve many mock vLLM workers on loopback.")
    parser.add_argument("--workers", type=int, default=8)
    parser.add_argument("--workers-file", type=Path, required=True, help="gets the workers' URLs")
    parser.add_argument("--port", type=int, default=0, help="serves /system_prompt and /calls")
    parser.add_argument("--tokenizer", default=DEFAULT_TOKENIZER)
    parser.add_argument("--chunk-seconds", type=float, default=0.001)
    run_until_signalled(_serving(parser.parse_args()))
