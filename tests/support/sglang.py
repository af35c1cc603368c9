"""A stand-in for an SGLang server, which replays SGLang's answers and publishes its events.

The stand-in shares no code with kvatlas.
"""

import asyncio
import hashlib

from aiohttp import web

from tests.support.engine import BLOCK_SIZE, Engine, reusable
from tests.support.wire import stored


class Sglang(Engine):
    recordings = "sglang"

    queued = 0
    """The number of waiting requests that the metrics state, once for each of two TP ranks."""
    omits_misses = False
    """Whether no route reports a miss, as in SGLang 0.5. In 1.0, only /v1/messages omits it."""
    chat_template = None
    """The value of its `--chat-template`, which the stand-in only reports."""

    def add_routes(self, router):
        router.add_get("/server_info", self._info)

    async def _info(self, _):
        events = {
            "publisher": "zmq",
            "endpoint_host": "*",
            "endpoint_port_base": int(self.publisher.address.rpartition(":")[2]),
            "topic": "",
            "block_size": BLOCK_SIZE,
            "dp_size": 1,
        }
        info = {"tokenizer_path": self.root, "enable_cache_report": True, "page_size": 1}
        info |= self._further_info()
        return web.json_response({**info, "chat_template": self.chat_template, "kv_events": events})

    def _further_info(self):
        return {}

    async def _sources(self, _):
        raise web.HTTPNotFound

    def _metric_lines(self):
        return [f'sglang:num_queue_reqs{{tp_rank="{n}"}} {self.queued}.0' for n in range(2)]

    def _usage_on(self, route, usage):
        if usage.cached == 0 and (self.omits_misses or route == "/v1/messages"):
            return usage._replace(cached=None)
        return usage

    def _prefill(self, tokens, body):
        adapter = body["model"].partition(":")[2] or None
        salt = body.get("cache_salt")
        extra_key = body.get("extra_key")
        if adapter:
            extra_key = f"{extra_key or ''}{adapter}'s id"
        labels = page_hashes(tokens, salt or None, extra_key)
        held = self._cached_blocks(labels)
        self._cache.update(labels)
        if labels[held:]:
            event = stored(
                labels[held:],
                tokens[held * BLOCK_SIZE : len(labels) * BLOCK_SIZE],
                labels[held - 1] if held else None,
                block_size=BLOCK_SIZE,
                lora_name=adapter,
                cache_salt=salt,
            )
            self.publisher.send(event)
        return reusable(held, tokens) * BLOCK_SIZE


class SglangPart(Sglang):
    """A prefiller or a decoder. As the real ones do, each waits until the other is in its room.

    The decoder caches nothing, and reports the prefiller's hit.
    """

    mode = "null"
    rooms = None
    """A dictionary that the servers of one fleet share."""
    loses_salt = False

    def _further_info(self):
        return {"disaggregation_mode": self.mode, "disaggregation_bootstrap_port": 8123}

    async def _generate(self, request, body):
        if self.mode != "null" and "bootstrap_room" not in body:
            raise web.HTTPBadRequest(text="{}")
        return await super()._generate(request, body)

    async def _prefill_all(self, prompts, body):
        if self.mode == "null":
            return await super()._prefill_all(prompts, body)
        decoder_came, usages = self.rooms.setdefault(
            body["bootstrap_room"], (asyncio.Event(), asyncio.Queue())
        )
        if self.mode == "decode":
            decoder_came.set()
            return await usages.get()
        await decoder_came.wait()
        usage = await super()._prefill_all(
            prompts, {**body, "cache_salt": None} if self.loses_salt else body
        )
        usages.put_nowait(usage)
        return usage


def page_hashes(tokens, salt, extra_key):
    """Return the hash that SGLang publishes for each whole page, in its "dynamo" event format."""
    digest = b"" if salt is None else sha256(b"sglang-cache-salt-v1\0" + salt.encode())
    namespace = sha256(b"sglang-kv-event-namespace-v1" + framed(extra_key) + framed(salt))
    hashes = []
    for end in range(BLOCK_SIZE, len(tokens) + 1, BLOCK_SIZE):
        page = b"".join(token.to_bytes(4, "little") for token in tokens[end - BLOCK_SIZE : end])
        digest = sha256(digest + page)
        published = digest
        if salt is not None or extra_key is not None:
            published = sha256(namespace + digest[:8])
        hashes.append(int.from_bytes(published[:8], signed=True))
    return hashes


def framed(text):
    """Return an optional string as SGLang hashes it: a presence flag, a length and the bytes."""
    if text is None:
        return b"\0"
    data = text.encode()
    return b"\1" + len(data).to_bytes(8, "little") + data


def sha256(data):
    return hashlib.sha256(data).digest()
