"""TensorRT-LLM's event JSON, and a stand-in for its server, both from its documented shapes.

The functions that build events for the index's tests take their hashes from kvatlas. The stand-in
computes its own, and shares no code with kvatlas.
"""

import hashlib

from aiohttp import web

from kvatlas import Prompt
from kvatlas.keys import trtllm
from tests.support.engine import BLOCK_SIZE, Engine, reusable

FULL = 4096
"""The window size that the events of a full-attention layer state."""


def hashes(prompt, algorithm="v1_block_key", **options):
    """Return the hashes that events have for a prompt's blocks of 4 tokens."""
    if algorithm == "v1_block_key":
        return trtllm.v1_hashes(prompt, 4, **options)
    keys = trtllm.v2_hashes(prompt, 4, **options)
    return [key.hex() if algorithm == "v2_sha256" else int.from_bytes(key[:8]) for key in keys]


def stored(token_ids, scope, *, media=(), start=0, shows_salt=True, level=0, **options):
    """Return the event that stores a prompt's blocks, from the block numbered `start` on."""
    named = hashes(Prompt(token_ids, scope, media), **options)
    blocks = [
        {
            "type": "stored_block",
            "block_hash": named[n],
            "tokens": [
                {"type": "unique_token", "token_id": one, "token_extra_id": 0}
                for one in token_ids[4 * n : 4 * n + 4]
            ],
            "cache_level": level,
            "priority": 35,
            "cache_salt": scope.salt if shows_salt else None,
            "mm_keys": [
                {"type": "mm_key", "hash": digest.hex(), "start_offset": at}
                for digest, at in trtllm.media_keys(media, 4 * n, 4 * n + 4)
            ],
        }
        for n in range(start, len(named))
    ]
    return {"type": "stored", "parent_hash": named[start - 1] if start else None, "blocks": blocks}


def removed(*block_hashes):
    return {"type": "removed", "block_hashes": [*block_hashes]}


def moved(block_hash, old, new):
    change = {"type": "event_diff", "old_value": old, "new_value": new}
    return {"type": "updated", "block_hash": block_hash, "cache_level": change, "priority": None}


CREATED = {"type": "created", "num_blocks_per_cache_level": [100, 0]}


class Numbered:
    """A callable that puts events into envelopes, and numbers each rank's events from 0."""

    def __init__(self):
        self.next = {}

    def __call__(self, *events, rank=None, window=FULL, **fields):
        first = self.next.get(rank, 0)
        self.next[rank] = first + len(events)
        fields |= {} if rank is None else {"attention_dp_rank": rank}
        return [
            {"event_id": first + n, "data": data, "window_size": window, **fields}
            for n, data in enumerate(events)
        ]


class Trtllm(Engine):
    """A TensorRT-LLM server with the V2 cache manager, whose events are polled over HTTP.

    No answers were recorded from TensorRT-LLM, so the stand-in replays those of vLLM. It has no
    adapters, and neither /tokenize nor the render routes of vLLM.
    """

    queued = 0
    """The number of waiting requests that /prometheus/metrics states."""

    def __init__(self, root, **options):
        super().__init__(root, **options, events=None)
        self.has_sources = False
        self.has_tokenize = False
        self.renders = False
        self.iteration_stats = []
        """One entry for each prefill. GET /metrics returns the list as JSON, and empties it."""
        self.unread_events = []
        """The KV events that POST /kv_cache_events has not yet returned."""

    async def start(self):
        self._numbered = Numbered()
        self.unread_events = []
        self._publish(CREATED)
        return await super().start()

    def add_routes(self, router):
        router.add_get("/server_info", self._info)
        router.add_get("/prometheus/metrics", super()._metrics)
        router.add_post("/kv_cache_events", self._take_events)

    def evict(self, *, silently=False):
        if not silently:
            self._publish(removed(*self._cache))
        self._cache.clear()

    def _model_card(self, name):
        return {"id": name, "owned_by": "tensorrt_llm"}

    async def _info(self, _):
        return web.json_response(
            {"kv_cache_hash_algo": "v2_sha256", "tokens_per_block": BLOCK_SIZE}
        )

    async def _metrics(self, _):
        if self.metrics_status != 200:
            return web.Response(status=self.metrics_status)
        response = web.json_response(self.iteration_stats)
        self.iteration_stats.clear()
        return response

    def _metric_lines(self):
        labels = f'engine_type="pytorch",model_name="{self.names[0]}"'
        return [
            f"trtllm_num_requests_running{{{labels}}} {self.running}.0",
            f"trtllm_num_requests_waiting{{{labels}}} {self.queued}.0",
        ]

    async def _take_events(self, _):
        response = web.json_response(self.unread_events)
        self.unread_events.clear()
        return response

    def _publish(self, event):
        self.unread_events += self._numbered(event, hash_algo="v2_sha256")

    def _prefill(self, tokens, body):
        stats = {"numActiveRequests": self.running, "numQueuedRequests": self.queued}
        self.iteration_stats.append(stats)
        ends = range(BLOCK_SIZE, len(tokens) + 1, BLOCK_SIZE)
        blocks = [tokens[end - BLOCK_SIZE : end] for end in ends]
        labels = _v2_block_keys(blocks, body.get("cache_salt"))
        held = self._cached_blocks(labels)
        self._cache.update(labels)
        if labels[held:]:
            new = map(_v2_stored_block, labels[held:], blocks[held:])
            parent = labels[held - 1] if held else None
            self._publish({"type": "stored", "parent_hash": parent, "blocks": list(new)})
        return reusable(held, tokens) * BLOCK_SIZE


def _v2_block_keys(blocks, salt):
    """Return each block's key in hex. The root hashes a mask byte, and the salt's id if any."""
    scope = b"\2" + hashlib.sha256(salt.encode()).digest()[:8] if salt else b"\0"
    key = hashlib.sha256(scope).digest()
    keys = []
    for block in blocks:
        packed = b"".join(token.to_bytes(4, "little") for token in block)
        key = hashlib.sha256(key + packed).digest()
        keys.append(key.hex())
    return keys


def _v2_stored_block(key, token_ids):
    tokens = [{"type": "unique_token", "token_id": one, "token_extra_id": 0} for one in token_ids]
    return {
        "type": "stored_block",
        "block_hash": key,
        "tokens": tokens,
        "cache_level": 0,
        "priority": 35,
        "cache_salt": None,
        "mm_keys": [],
    }
