"""What a vLLM server says about itself. Our own worker says the same, and a little more."""

import re

from msgspec import Struct

from kvatlas.engines.client import Client
from kvatlas.engines.facts import GUESSED_BLOCK_SIZE, EventSource, Facts

EVENTS_FLAG = (
    """--kv-events-config '{"enable_kv_cache_events":true,"publisher":"zmq","""
    """"endpoint":"tcp://*:0","replay_endpoint":"tcp://*:0"}'"""
)

_CACHE_CONFIG = re.compile(rb"^vllm:cache_config_info\{(.*)", re.MULTILINE)
_WILDCARD = re.compile(r"(?<=^tcp://)(\*|\[::\])(?=:)")
_ANY_ADDRESS = re.compile(r"(?<=^tcp://)(\*|\[::\]|0\.0\.0\.0)(?=:)")


class _Source(Struct):
    endpoint: str | None = None
    enable_kv_cache_events: bool = True
    publisher: str | None = "zmq"
    replay_endpoint: str | None = None
    buffer_steps: int = 1
    serves_kv_recover: bool = False  # our own worker does


async def event_sources(client: Client) -> list[EventSource]:
    """One for each data-parallel rank that publishes; none if the engine is too old to say."""
    ranks, sources = await client.offered("/kv_event_sources", dict[int, _Source]) or {}, []
    for rank, source in sorted(ranks.items()):
        if source.endpoint and source.enable_kv_cache_events and source.publisher == "zmq":
            endpoint, wild = _WILDCARD.subn(lambda _: client.host, source.endpoint)
            replay = source.replay_endpoint if source.buffer_steps else None
            replay = replay and _ANY_ADDRESS.sub(lambda _: client.host, replay)
            recover = f"{client.base_url}/kv_recover" if source.serves_kv_recover else None
            sources.append(
                EventSource(rank, endpoint, bool(wild) or "::" in endpoint, replay, recover)
            )
    return sources


async def describe(client: Client, sources: list[EventSource]) -> Facts:
    """From the metrics, which have a series about the cache for each rank."""
    series = _CACHE_CONFIG.findall(await client.metrics()) or [b""]
    ours = _label(series[0], "kv_event_block_size")  # only our own worker has it
    size = ours or _label(series[0], "effective_attention_block_size", "block_size")
    unit = _label(series[0], "hash_block_size", "prefix_match_unit")
    unit = unit if size and unit and not size % unit else None
    return Facts(
        "kvatlas" if ours else "vllm", sources, size or GUESSED_BLOCK_SIZE, unit, len(series)
    )


def _label(series: bytes, *names: str) -> int | None:
    """The first of these labels that has a number."""
    found = (re.search(rb'\b%b="([1-9][0-9]{0,5})"' % name.encode(), series) for name in names)
    return next((int(number[1]) for number in found if number), None)
