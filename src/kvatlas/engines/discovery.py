"""Finding out which engine a server is, and where its events are."""

from typing import Annotated

from msgspec import UNSET, Meta, Struct, UnsetType

from kvatlas.engines import vllm
from kvatlas.engines.client import Client, EngineError
from kvatlas.engines.facts import GUESSED_BLOCK_SIZE, EventSource, Facts

EVENTS_FLAGS = {
    "vllm": vllm.EVENTS_FLAG,
    "kvatlas": "--kv-events-config '{}'",
    "sglang": """--kv-events-config '{"publisher":"zmq","endpoint":"tcp://*:5557"}'""",
    "trtllm": "event_buffer_max_size in its kv_cache_config",
}

_Size = Annotated[int, Meta(ge=1, le=1 << 20)]
_Ranks = Annotated[int, Meta(ge=1, le=1024)]


class _SglangEvents(Struct):
    endpoint_host: str
    endpoint_port_base: int
    publisher: str = "zmq"
    replay_endpoint_port_base: int | None = None
    block_size: _Size | None = None
    dp_size: _Ranks = 1


class _ServerInfo(Struct):
    # SGLang's.
    kv_events: _SglangEvents | UnsetType | None = UNSET
    page_size: _Size | None = None
    dp_size: _Ranks = 1
    tokenizer_path: str | None = None
    enable_cache_report: bool = False
    # TensorRT-LLM's.
    kv_cache_hash_algo: str | None = None
    tokens_per_block: _Size | None = None


async def discover(client: Client, engine: str | None, *, with_sources: bool = True) -> Facts:
    """`engine` is given if it is known. Raises EngineError if the server cannot say just now."""
    like_vllm = engine in (None, "vllm", "kvatlas")
    sources = await vllm.event_sources(client) if like_vllm and with_sources else []
    if not sources and engine not in ("vllm", "kvatlas"):
        try:
            info = await client.offered("/server_info", _ServerInfo)
        except EngineError:
            if engine is not None:
                raise
            info = None  # it was only a guess that it has the route
        if info is None and engine == "sglang":
            info = await client.offered("/get_server_info", _ServerInfo)
        info = info or _ServerInfo()
        if engine == "sglang" or (
            engine is None and (info.kv_events is not UNSET or info.page_size)
        ):
            return _sglang(client, info)
        if engine == "trtllm" or info.kv_cache_hash_algo or info.tokens_per_block:
            polled = EventSource(0, f"{client.base_url}/kv_cache_events")
            return Facts("trtllm", [polled], info.tokens_per_block or 32)
    facts = await vllm.describe(client, sources)
    return facts._replace(engine=engine or facts.engine)


def _sglang(client: Client, info: _ServerInfo) -> Facts:
    events, sources = info.kv_events or None, []
    if events is not None and events.publisher == "zmq":
        wild = events.endpoint_host in ("*", "0.0.0.0", "::", "[::]")
        host, replay = (
            client.host if wild else events.endpoint_host,
            events.replay_endpoint_port_base,
        )
        for rank in range(events.dp_size):
            replayed = f"tcp://{client.host}:{replay + rank}" if replay else None
            endpoint = f"tcp://{host}:{events.endpoint_port_base + rank}"
            sources.append(EventSource(rank, endpoint, wild, replayed))
    size = (events.block_size if events else None) or info.page_size or GUESSED_BLOCK_SIZE
    ranks = len(sources) or info.dp_size
    return Facts(
        "sglang", sources, size, None, ranks, info.tokenizer_path, info.enable_cache_report
    )
