"""Records the prompts that a real engine makes of many requests, into tests/data/prompts/.

    python -m tests.live.record_prompts ENGINE chatml=URL parts=URL fields=URL

Each URL is a server with that chat template (see `TEMPLATES`), a tool parser and KV events. SGLang
also needs `--reasoning-parser qwen3` with `parts` and `fields`, and pages of one token. vLLM needs
`--enable-scale-out`. Every request is really served. Its prompt is then read from vLLM's render
route or from SGLang's KV events, and must be as long as the answer's usage says.

The roles and types are read from the server's OpenAPI description. For each that no case in
prompt_cases.py has, the smallest request that the description allows is added.
"""

import gzip
import json
import secrets
import sys
import urllib.error
import urllib.request

import msgspec
import zmq

from kvatlas.api.inputs import ChatInput
from kvatlas.engines import ENGINES
from tests.live.prompt_cases import ASK, CASES, OUTPUT_LIMITS
from tests.support import prompts

MODEL = "m"
NEEDS_THE_NETWORK = ("image_url", "audio_url", "video_url", "file_url", "server_url")
"""These fields get an inline value, so that the engine has nothing to fetch."""


def call(url, body=None):
    """Return the answer as JSON, or None if the server refuses the request."""
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"content-type": "application/json"})
    try:
        with urllib.request.urlopen(request, timeout=120) as response:
            return json.load(response)
    except urllib.error.HTTPError:
        return None


class RequestModels:
    """The request models in a server's OpenAPI description."""

    def __init__(self, url):
        self._description = call(f"{url}/openapi.json")

    def of_route(self, path):
        body = self._description["paths"][path]["post"]["requestBody"]
        return body["content"]["application/json"]["schema"]

    def choices(self, schema):
        """Yield the schemas that a schema allows, looking through references, unions and lists."""
        if "$ref" in schema:
            name = schema["$ref"].rpartition("/")[2]
            yield from self.choices(self._description["components"]["schemas"][name])
        elif "anyOf" in schema or "oneOf" in schema:
            for choice in schema.get("anyOf") or schema["oneOf"]:
                yield from self.choices(choice)
        elif "items" in schema:
            yield from self.choices(schema["items"])
        else:
            yield schema

    def words(self, path, place):
        """Return each role or type that is allowed at a place, with the model that has it."""
        *way, last = place.split(".")
        models = list(self.choices(self.of_route(path)))
        for name in way:
            fields = [
                one["properties"][name] for one in models if name in one.get("properties", ())
            ]
            models = [choice for one in fields for choice in self.choices(one)]
        found = {}
        for model in models:
            for choice in self.choices(model.get("properties", {}).get(last, {})):
                for word in choice.get("enum", [choice.get("const")]):
                    if word is not None:
                        found.setdefault(word, model)
        return found

    def smallest(self, schema, name=""):
        """Return a value that has only what a schema requires."""
        if schema.get("type") == "array":
            return []
        schema = next(self.choices(schema))
        if "const" in schema or "enum" in schema:
            return schema.get("enum", [schema.get("const")])[0]
        if "properties" in schema:
            fields = schema["properties"]
            return {key: self.smallest(fields[key], key) for key in schema.get("required", ())}
        word = "data:," if name in (*NEEDS_THE_NETWORK, "url") else "a"
        values = {"object": {}, "integer": 1, "number": 1, "boolean": True}
        return values.get(schema.get("type"), word)


def request_with(path, place, value):
    """Return a request that has this value at a place."""
    field = "input" if path == "/v1/responses" else "messages"
    read = CASES[path]["tools"]["tools"][0]
    match place.split(".")[:-1]:
        case ["tools"]:
            return {field: [ASK], "tools": [read, value]}
        case ["tool_choice" | "thinking" as name]:
            return {field: [ASK], "tools": [read], name: value}
        case [_, "content"]:
            return {field: [{"role": "user", "content": [value]}]}
        case [_, "content", "tool"]:
            change = {"type": "tool_addition", "tool": value}
            return {field: [ASK, {"role": "system", "content": [change]}]}
        case [_, "output"]:
            return {
                field: [ASK, {"type": "function_call_output", "call_id": "a", "output": [value]}]
            }
    return {field: [ASK, value, ASK]}


def all_cases(models):
    """Return the cases by route, and the roles and types of the request models by route."""
    cases = {path: dict(table) for path, table in CASES.items()}
    words = {path: {} for path in CASES}
    for path, table in cases.items():
        for place in prompts.PLACES:
            allowed = models.words(path, place)
            words[path][place] = sorted(allowed)
            used = {word for body in table.values() for word in prompts.values_at(body, place)}
            for word in sorted(allowed.keys() - used):
                value = {**models.smallest(allowed[word]), place.rpartition(".")[2]: word}
                table[f"smallest {place} {word}"] = request_with(path, place, value)
    return cases, words


class Server:
    def __init__(self, engine, url):
        self._url = url
        self._events = None
        if engine == "sglang":
            port = call(f"{url}/server_info")["kv_events"]["endpoint_port_base"]
            self._events = zmq.Context.instance().socket(zmq.SUB)
            self._events.subscribe(b"")
            self._events.connect(f"tcp://127.0.0.1:{port}")
            while not self._events.poll(500):
                call(f"{url}/v1/completions", {"model": MODEL, "prompt": secrets.token_hex()})

    def prompt_tokens(self, path, body):
        """Have a request served, and return its prompt. Return None if it is refused."""
        salt = secrets.token_hex()
        body = {"model": MODEL, "cache_salt": salt, **OUTPUT_LIMITS[path], **body}
        answer = call(self._url + path, body)
        if answer is None:
            return None
        usage = answer["usage"]
        parts = ("prompt_tokens", "input_tokens", "cache_creation_input_tokens")
        count = usage.get("prompt_tokens") or sum(usage.get(name) or 0 for name in parts)
        if self._events is None:
            tokens = call(f"{self._url}{path}/render", body)["token_ids"]
        else:
            tokens = self._stored_tokens(salt, count)
        assert len(tokens) == count, (path, body)
        return tokens

    def _stored_tokens(self, salt, count):
        tokens = []
        while len(tokens) < count and self._events.poll(20_000):
            for event in msgspec.msgpack.decode(self._events.recv_multipart()[2])[1]:
                if salt in (event.get("cache_salt"), event.get("request_cache_salt")):
                    tokens += event["token_ids"]
        return tokens[:count]

    def tokenize(self, body):
        return (call(f"{self._url}/tokenize", body) or {}).get("tokens")

    def text(self, tokens):
        body = {"model": MODEL, "tokens": tokens, "skip_special_tokens": False}
        answer = call(f"{self._url}/detokenize", body)
        return answer.get("prompt", answer.get("text"))


def record(server, engine, template, path, body):
    """Return a request's prompt, and how `/tokenize` answers the body that kvatlas sends it."""
    tokens = server.prompt_tokens(path, body)
    if tokens is None:
        return None
    result = {"prompt": server.text(tokens), "tokens": len(tokens)}
    chat = prompts.convert(engine, template, path, body)
    rules = ENGINES[engine].prompt_rules
    asked = rules.tokenize_body(chat, MODEL) if isinstance(chat, ChatInput) else None
    if asked is not None:
        answered = server.tokenize(asked)
        result["tokenize_body"] = prompts.digest(asked)
        result["tokenize_agrees"] = None if answered is None else answered == tokens
    return result


def main(engine, *servers):
    urls = dict(server.split("=", 1) for server in servers)
    cases, words = all_cases(RequestModels(urls["chatml"]))
    recorded = {
        path: {name: {"body": body, "results": {}} for name, body in table.items()}
        for path, table in cases.items()
    }
    for template, url in urls.items():
        server = Server(engine, url)
        for path, table in recorded.items():
            for case in table.values():
                case["results"][template] = record(server, engine, template, path, case["body"])
    about = call(urls["chatml"] + ("/version" if engine == "vllm" else "/server_info"))
    whole = {"version": about["version"], "words": words, "cases": recorded}
    packed = gzip.compress(json.dumps(whole, indent=1).encode(), mtime=0)
    (prompts.FOLDER / f"{engine}.json.gz").write_bytes(packed)


if __name__ == "__main__":
    main(*sys.argv[1:])
