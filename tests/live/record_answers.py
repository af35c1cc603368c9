"""Record how a running engine answers on each API route, for the stand-in engines to replay.

    python tests/live/record_answers.py URL ENGINE [PART ...]

The server must serve SmolLM2-135M-Instruct as "m", with the chat template chatml_tools.jinja and
a parser for its tool calls. The answers go to tests/data/answers/ENGINE.json.gz. If parts are
named, only those are recorded again. The part "embeddings" needs an embedding server instead, so
it is recorded only when it is named. For "other_streams", vLLM needs the package `cohere` and the
variable VLLM_ENABLE_COHERE_API=1.
"""

import argparse
import gzip
import http.client
import json
import re
import secrets
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

Json = dict[str, Any]

FOLDER = Path(__file__).parents[1] / "data" / "answers"
COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"
RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"
GENERATING_ROUTES = (COMPLETIONS, CHAT, RESPONSES, MESSAGES)
OTHER_STREAMING_ROUTES = ("/generate", "/api/chat", "/api/generate", "/cohere/v2/chat")
"""Only one of the engines offers each of these."""
DISCOVERY_PATHS = (
    "/v1/models",
    "/metrics",
    "/kv_event_sources",
    "/server_info",
    "/get_server_info",
)

EVENT_SEPARATORS = {"text/event-stream": b"\n\n", "application/x-ndjson": b"\n"}

FILLER = "It rained all day. "
FILLER_REPEATS = 120
FILLER_MARK = "<filler> "
LOCAL_PATH = re.compile(r"/(?:root|home|tmp|work|opt|var|usr)/(?:[\w.+@-]+/)*")

CITY = {"type": "string", "enum": ["Paris"]}
PARAMETERS = {
    "type": "object",
    "properties": {"city": CITY},
    "required": ["city"],
    "additionalProperties": False,
}
FUNCTION = {"name": "weather", "description": "Get the weather.", "parameters": PARAMETERS}
TOOL_FIELDS: dict[str, Json] = {
    CHAT: {
        "tools": [{"type": "function", "function": FUNCTION}],
        "tool_choice": {"type": "function", "function": {"name": "weather"}},
    },
    RESPONSES: {"tools": [{"type": "function", **FUNCTION}], "tool_choice": "required"},
    MESSAGES: {
        "tools": [{"name": "weather", "input_schema": PARAMETERS}],
        "tool_choice": {"type": "tool", "name": "weather"},
    },
}

# The HTTP front ends accept this schema, and the grammar compiler behind them refuses it.
BAD_SCHEMA = {"type": "object", "properties": {"a": {"$ref": "#/missing"}}, "required": ["a"]}
BAD_FORMAT = {"type": "json_schema", "json_schema": {"name": "a", "schema": BAD_SCHEMA}}
BAD_SCHEMA_FIELDS: dict[str, Json] = {
    COMPLETIONS: {"response_format": BAD_FORMAT},
    CHAT: {"response_format": BAD_FORMAT},
    RESPONSES: {"text": {"format": {"type": "json_schema", "name": "a", "schema": BAD_SCHEMA}}},
    MESSAGES: {"output_config": {"format": {"type": "json_schema", "schema": BAD_SCHEMA}}},
}

LOOSE_VALUES: dict[str, list[Any]] = {
    "stream": [1, 0, 1.0, 0.0, "true", "yes", "on", "1", "false", "0", "", 2, None],
    "echo": [0, 1, "false", None],
    "logprobs": [1, 1.0, "1", "1.0", True, False, 0, 1.5],
    "prompt_logprobs": [1.0, "1", False],
    "truncate_prompt_tokens": [20, 20.0, "20", True, 20.5],
    "add_special_tokens": [0, "no", None],
    "prompt": [[1.0, 2.0], ["1"], ["1", 2], [True, 2], [1.5], [[1.0, 2.0]], 7],
    "cache_salt": [7, "", None],
    "n": [2.0, "2"],
    "stream_options": [None, {}, {"include_usage": 1}, {"include_usage": "yes"}],
}
FIELDS_OF_ROUTE = {
    COMPLETIONS: list(LOOSE_VALUES),
    CHAT: [name for name in LOOSE_VALUES if name != "prompt"],
    RESPONSES: ["stream", "cache_salt"],
    MESSAGES: ["stream", "cache_salt"],
}


def request_body(route: str, *, limit: int = 48, repeats: int = 0) -> Json:
    """Return a request whose answer is short and known.

    Filler text lengthens the prompt. A random number before the filler keeps it out of the cache.
    """
    filler = f"{secrets.randbelow(10**9):09} {FILLER * repeats}" if repeats else ""
    question = filler + "What is the capital of France?"
    body: Json = {"model": "m", "temperature": 0}
    if route == COMPLETIONS:
        prompt = question + "\nThe capital of France is"
        return {**body, "prompt": prompt, "max_tokens": limit, "stop": ["."]}
    if route == RESPONSES:
        return {**body, "input": question, "max_output_tokens": limit}
    return {**body, "messages": [{"role": "user", "content": question}], "max_tokens": limit}


def stream_requests(route: str) -> dict[str, Json]:
    """Return the streamed requests for a route, by the name of the ending that each provokes."""

    def streamed(fields: Json, *, limit: int = 48, repeats: int = FILLER_REPEATS) -> Json:
        return {**request_body(route, limit=limit, repeats=repeats), "stream": True, **fields}

    first_word = " Paris" if route == COMPLETIONS else "The"
    stop_field = "stop_sequences" if route == MESSAGES else "stop"
    cases = {
        "completed": ({}, 48),
        "incomplete": ({}, 1 if route == COMPLETIONS else 3),
        "empty": ({stop_field: [first_word]}, 48),
        "bad_schema": (BAD_SCHEMA_FIELDS[route], 48),
    }
    if route in TOOL_FIELDS:
        cases["tool_call"] = (TOOL_FIELDS[route], 48)
    requests = {"too_long": streamed({}, repeats=10 * FILLER_REPEATS)}
    for name, (fields, limit) in cases.items():
        requests[name] = streamed(fields, limit=limit)
        if route in (COMPLETIONS, CHAT):
            with_usage = {**fields, "stream_options": {"include_usage": True}}
            requests[f"{name}_with_usage"] = streamed(with_usage, limit=limit)
    return requests


def other_stream_request(route: str, *, limit: int = 48, repeats: int = FILLER_REPEATS) -> Json:
    """Return a streamed request like those above, for one of OTHER_STREAMING_ROUTES."""
    chat = request_body(CHAT, limit=limit, repeats=repeats)
    prompt = request_body(COMPLETIONS, repeats=repeats)["prompt"]
    sampling = {"temperature": 0, "stop": ["."]}
    ollama = {"model": "m", "options": {**sampling, "num_predict": limit}}
    bodies = {
        "/generate": {"text": prompt, "sampling_params": {**sampling, "max_new_tokens": limit}},
        "/api/chat": {**ollama, "messages": chat["messages"]},
        "/api/generate": {**ollama, "prompt": prompt},
        "/cohere/v2/chat": chat,
    }
    return {**bodies[route], "stream": True}


class Server:
    def __init__(self, url: str) -> None:
        self._address = urlsplit(url).netloc

    def send(self, path: str, body: Json | None = None) -> http.client.HTTPResponse:
        """Send a request, and return as soon as the response's headers have arrived."""
        connection = http.client.HTTPConnection(self._address, timeout=300)
        if body is None:
            connection.request("GET", path)
        else:
            connection.request("POST", path, json.dumps(body), {"content-type": "application/json"})
        return connection.getresponse()

    def answer(self, path: str, body: Json | None = None) -> Json:
        with self.send(path, body) as response:
            return {**describe(body, response), "body": response.read().decode()}

    def prefill_seconds(self) -> float:
        """Return the shortest of a few prefills of the prompt that the streams use."""
        times = []
        for _ in range(3):
            start = time.monotonic()
            self.answer(COMPLETIONS, request_body(COMPLETIONS, limit=1, repeats=FILLER_REPEATS))
            times.append(time.monotonic() - start)
        return min(times)

    def stream(self, route: str, body: Json, prefill_seconds: float) -> Json:
        """Record a stream. Whatever arrives within half a prefill came before the prefill ended."""
        start = time.monotonic()

        def arrival() -> Json:
            seconds = time.monotonic() - start
            return {"seconds": round(seconds, 3), "before_prefill": seconds < prefill_seconds / 2}

        with self.send(route, body) as response:
            record = {**describe(body, response), "headers": arrival()}
            separator = EVENT_SEPARATORS.get(record["content_type"].partition(";")[0])
            if separator is None:
                return {**record, "body": response.read().decode()}
            events = []
            pending = b""
            try:
                while chunk := response.read1():
                    *complete, pending = (pending + chunk).split(separator)
                    texts = [(text + separator).decode() for text in complete]
                    events += [{**arrival(), "text": text} for text in texts]
            except (http.client.IncompleteRead, ConnectionError):
                record["connection_broken"] = True
            if pending:
                events.append({**arrival(), "text": pending.decode()})
            return {**record, "events": events}


def describe(body: Json | None, response: http.client.HTTPResponse) -> Json:
    """Return the request, with its filler shortened, and the response's status and type."""
    request = re.sub(rf"\d{{9}} (?:{re.escape(FILLER)})+", FILLER_MARK, json.dumps(body))
    return {
        "request": json.loads(request),
        "status": response.status,
        "content_type": response.getheader("content-type", ""),
    }


def record_streams(server: Server) -> Json:
    prefill_seconds = server.prefill_seconds()
    return {
        route: {
            name: server.stream(route, body, prefill_seconds)
            for name, body in stream_requests(route).items()
        }
        for route in GENERATING_ROUTES
    }


def record_other_streams(server: Server) -> Json:
    prefill_seconds = server.prefill_seconds()
    endings: dict[str, Json] = {
        "completed": {},
        "incomplete": {"limit": 2},
        "too_long": {"repeats": 10 * FILLER_REPEATS},
    }
    streams = {
        route: {
            name: server.stream(route, other_stream_request(route, **sizes), prefill_seconds)
            for name, sizes in endings.items()
        }
        for route in OTHER_STREAMING_ROUTES
    }
    return {route: one for route, one in streams.items() if one["completed"]["status"] != 404}


def record_unstreamed(server: Server) -> Json:
    answers = {
        route: {
            "completed": server.answer(route, request_body(route, repeats=FILLER_REPEATS)),
            "incomplete": server.answer(route, request_body(route, limit=1)),
            "too_long": server.answer(route, request_body(route, repeats=10 * FILLER_REPEATS)),
            "bad_schema": server.answer(route, request_body(route) | BAD_SCHEMA_FIELDS[route]),
        }
        for route in GENERATING_ROUTES
    }
    count_tokens = f"{MESSAGES}/count_tokens"
    body = {"model": "m", "messages": request_body(MESSAGES)["messages"]}
    return {**answers, count_tokens: {"completed": server.answer(count_tokens, body)}}


def record_embeddings(server: Server) -> Json:
    return server.answer("/v1/embeddings", {"model": "m", "input": "It rained all day."})


def record_discovery(server: Server) -> Json:
    answers = {path: server.answer(path) for path in DISCOVERY_PATHS}
    for path in ("/server_info", "/get_server_info"):
        answers[path]["body"] = without_host_details(answers[path]["body"])
    return answers


def without_host_details(server_info: str) -> str:
    """Empty the fields in which vLLM describes its host and its environment variables."""
    info = json.loads(server_info)
    emptied: Json = {name: {} for name in ("vllm_env", "system_env") if name in info}
    return json.dumps({**info, **emptied}, separators=(",", ":"))


def record_loose_fields(server: Server) -> Json:
    """Record the answers to fields whose values do not have the documented type."""
    answers: Json = {}
    for route, names in FIELDS_OF_ROUTE.items():
        answers[route] = []
        for name in names:
            for value in LOOSE_VALUES[name]:
                body = {**request_body(route, limit=1, repeats=4), name: value}
                if name == "stream_options":
                    body["stream"] = True
                answers[route].append({"field": name, "value": value, **server.answer(route, body)})
    return answers


PARTS: dict[str, Callable[[Server], Json]] = {
    "streams": record_streams,
    "other_streams": record_other_streams,
    "unstreamed": record_unstreamed,
    "loose_fields": record_loose_fields,
    "discovery": record_discovery,
    "embeddings": record_embeddings,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("url")
    parser.add_argument("engine")
    parser.add_argument("parts", nargs="*", metavar="part", help=", ".join(PARTS))
    arguments = parser.parse_args()
    parts = arguments.parts or [name for name in PARTS if name != "embeddings"]
    if not PARTS.keys() >= set(parts):
        parser.error(f"The parts are {', '.join(PARTS)}.")

    server = Server(arguments.url)
    file = FOLDER / f"{arguments.engine}.json.gz"
    FOLDER.mkdir(exist_ok=True)
    for part in parts:
        recorded = PARTS[part](server)
        earlier = json.loads(gzip.decompress(file.read_bytes())) if file.exists() else {}
        text = json.dumps({**earlier, part: recorded}, indent=1)
        file.write_bytes(gzip.compress(LOCAL_PATH.sub("/path/", text).encode(), mtime=0))
        print(f"Recorded {part}.", flush=True)


if __name__ == "__main__":
    main()
