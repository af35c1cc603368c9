"""A stand-in for an SGLang server, from its documented routes and events."""

from aiohttp import web

from kvatlas import Adapter, Prompt, Scope
from kvatlas.keys import sglang
from tests.support.engine import BLOCK_SIZE, Engine
from tests.support.wire import stored


class Sglang(Engine):
    queued = 0

    def add_routes(self, router):
        router.add_get("/server_info", self._info)

    async def _info(self, _):
        port = int(self.publisher.address.rpartition(":")[2])
        events = {"publisher": "zmq", "endpoint_host": "*", "endpoint_port_base": port}
        events |= {"topic": "", "block_size": BLOCK_SIZE, "dp_size": 1}
        info = {"tokenizer_path": self.root, "enable_cache_report": True, "page_size": 1}
        return web.json_response({**info, "kv_events": events})

    async def _sources(self, _):
        raise web.HTTPNotFound

    async def _metrics(self, _):
        lines = (f'sglang:num_queue_reqs{{tp_rank="{n}"}} {self.queued}.0\n' for n in range(2))
        return web.Response(text="".join(lines))

    def _details(self, cached):
        return {"cached_tokens": cached} if cached else None

    def _prefill(self, tokens, body):
        name, salt = body["model"].partition(":")[2], body.get("cache_salt")
        prompt = Prompt(tokens, Scope("m", Adapter(name, f"{name}'s id") if name else None, salt))
        labels = sglang.event_hashes(
            prompt, BLOCK_SIZE, extra_key=body.get("extra_key"), event_format="dynamo"
        )
        held = next((n for n, label in enumerate(labels) if label not in self._cache), len(labels))
        self._cache.update(labels)
        if labels[held:]:
            ids, parent = (
                tokens[held * BLOCK_SIZE : len(labels) * BLOCK_SIZE],
                [None, *labels][held],
            )
            fields = {"block_size": BLOCK_SIZE, "lora_name": name or None, "cache_salt": salt}
            self.publisher.send(stored(labels[held:], ids, parent, **fields))
        return min(held, (len(tokens) - 1) // BLOCK_SIZE) * BLOCK_SIZE
