"""A scripted engine, for the cases that `kvatlas worker` cannot produce.

The stand-in imports nothing from kvatlas, so the same one serves every release.
"""

import json
import queue
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

import msgspec
import zmq

from tests.released.driving import PATIENCE_SECONDS

# A completion with one of these prompts fails in the way that the name says.
HOLD = [1] * 64
DISCONNECT = [2] * 64
ERROR_EVENT = [3] * 64

_GENERATING = ("/v1/completions", "/v1/responses", "/v1/messages")


class StandIn:
    """A server that looks like vLLM and serves one model.

    The model's name chooses how it caches: `leaky` ignores salts, `uncached` never hits, and any
    other hits when the same prompt comes again with the same salt.
    """

    def __init__(self, model, *, ranks=1, adapters=()):
        self.model = model
        self.requests = []
        """The headers and the body of each request to generate."""
        self.held = queue.Queue()
        """An event for each request with the prompt HOLD. Setting it lets the answer go."""
        self.is_dead = False
        """Whether every request gets 500, as from a server whose engine has crashed."""
        self._cache = set()
        self._releases = []
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.stand_in = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        self._publishers = [_bound_publisher() for _ in range(ranks)]
        endpoints = [publisher.last_endpoint.decode() for publisher in self._publishers]
        self.events = endpoints[0]
        """Where the first rank publishes. Only an engine with several ranks tells that itself."""

        models = [{"id": model, "owned_by": "vllm", "root": model, "max_model_len": 1024}]
        models += [{"id": name, "root": f"/{name}", "parent": model} for name in adapters]
        metrics = "".join(
            f'vllm:cache_config_info{{block_size="16",prefix_match_unit="4",engine="{rank}"}} 1.0\n'
            for rank in range(ranks)
        )
        self.pages = {
            "/health": lambda _: "",
            "/metrics": lambda _: metrics,
            "/v1/models": lambda _: {"object": "list", "data": models},
        }
        """The answer to each GET, as a function of the query. Tests add their own."""
        if ranks > 1:
            sources = {rank: {"endpoint": endpoint} for rank, endpoint in enumerate(endpoints)}
            self.pages["/kv_event_sources"] = lambda _: sources

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        for release in self._releases:
            release.set()
        self._server.shutdown()
        self._server.server_close()
        for publisher in self._publishers:
            publisher.close(linger=0)

    def publish(self, batches, *, subscribers):
        """Send batches of vLLM's events, once so many have subscribed."""
        publisher = self._publishers[0]
        for _ in range(subscribers):
            assert publisher.poll(1000 * PATIENCE_SECONDS)
            publisher.recv()
        for seq, events in enumerate(batches):
            payload = msgspec.msgpack.encode([0.0, events, 0])
            publisher.send_multipart([b"", seq.to_bytes(8), payload])

    def hold(self):
        release = threading.Event()
        self._releases.append(release)
        self.held.put(release)
        release.wait()

    def generate(self, path, headers, body):
        self.requests.append((headers, body))
        prompt = body.get("prompt") or body.get("input") or str(body.get("messages"))
        key = (str(prompt), None if self.model == "leaky" else body.get("cache_salt"))
        cached = len(prompt) - 1 if key in self._cache and self.model != "uncached" else 0
        self._cache.add(key)
        details = {"cached_tokens": cached}
        if path == "/v1/completions":
            usage = {"prompt_tokens": len(prompt), "prompt_tokens_details": details}
            return {"choices": [{"text": "a"}], "usage": {**usage, "completion_tokens": 1}}
        if path == "/v1/messages":
            usage = {"input_tokens": len(prompt) - cached, "cache_read_input_tokens": cached}
            return {"type": "message", "usage": {**usage, "output_tokens": 1}}
        usage = {"input_tokens": len(prompt), "input_tokens_details": details, "output_tokens": 1}
        response = {"id": body.get("request_id", "resp_1"), "object": "response", "usage": usage}
        self.pages[f"/v1/responses/{response['id']}"] = lambda _: response
        return response


def _bound_publisher():
    publisher = zmq.Context.instance().socket(zmq.XPUB)
    publisher.setsockopt(
        zmq.XPUB_VERBOSE, 1
    )  # It then reports every subscriber, not just the first.
    publisher.bind("tcp://127.0.0.1:*")
    return publisher


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        target = urlsplit(self.path)
        page = self.server.stand_in.pages.get(target.path)
        if page is None:
            self._answer(404, {"detail": "Not Found"})
        else:
            self._answer(200, page(dict(parse_qsl(target.query))))

    def do_POST(self):
        stand_in = self.server.stand_in
        body = json.loads(self.rfile.read(int(self.headers.get("content-length", 0))) or "{}")
        if body.get("prompt") == DISCONNECT:
            return
        if body.get("prompt") == HOLD:
            stand_in.hold()
        if body.get("prompt") == ERROR_EVENT:
            events = 'data: {"choices":[{"text":"a"}]}\n\ndata: {"error":{"message":"no"}}\n\n'
            self._answer(200, events, "text/event-stream")
        elif self.path in _GENERATING and not body.get("stream"):
            self._answer(200, stand_in.generate(self.path, self.headers, body))
        elif self.path == "/v1/messages/count_tokens":
            self._answer(200, {"input_tokens": 1})
        elif self.path.removesuffix("/cancel") in stand_in.pages:
            self._answer(200, {"status": "cancelled"})
        else:
            self._answer(404, {"detail": "Not Found"})

    def _answer(self, status, content, content_type="application/json"):
        if self.server.stand_in.is_dead:
            status = 500
        body = (content if isinstance(content, str) else json.dumps(content)).encode()
        self.send_response(status)
        self.send_header("content-type", content_type)
        self.send_header("content-length", str(len(body)))
        self.send_header("connection", "close")
        try:
            self.end_headers()
            self.wfile.write(body)
        except ConnectionError:
            pass  # The gateway has given up on a held request.

    def log_message(self, *_):
        pass
