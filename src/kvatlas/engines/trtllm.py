"""The adapter for TensorRT-LLM.

TensorRT-LLM describes itself on `/server_info`, and hands out the events of all its ranks on
`/kv_cache_events`. Its `/metrics` is a JSON queue that empties when it is read, so kvatlas leaves
that route to its owner and reads `/prometheus/metrics`.
"""

from msgspec import Struct

from kvatlas.engines.adapter import (
    BlockSize,
    CacheRules,
    EngineAdapter,
    EngineInfo,
    EventSource,
    HitCounter,
    MetricNames,
    ServerPages,
    SetupFlags,
)
from kvatlas.engines.prompts.trtllm import PROMPT_RULES
from kvatlas.events.trtllm import TrtllmDecoder, split_events

_INFO_PATH = "/server_info"
_DEFAULT_BLOCK_SIZE = 32


class _TrtllmInfo(Struct):
    kv_cache_hash_algo: str | None = None
    tokens_per_block: BlockSize | None = None


def _recognizes(pages: ServerPages) -> bool:
    info = pages.json(_INFO_PATH, _TrtllmInfo) or _TrtllmInfo()
    return bool(info.kv_cache_hash_algo or info.tokens_per_block)


def _describe(pages: ServerPages) -> EngineInfo:
    info = pages.json(_INFO_PATH, _TrtllmInfo) or _TrtllmInfo()
    return EngineInfo(
        sources=[EventSource(0, f"{pages.base_url}/kv_cache_events")],
        block_size=info.tokens_per_block or _DEFAULT_BLOCK_SIZE,
        ranks=1,  # The engine chooses the rank itself, so a router sees only one.
    )


ADAPTER = EngineAdapter(
    name="trtllm",
    owned_by="tensorrt_llm",
    decoder=TrtllmDecoder,
    prompt_rules=PROMPT_RULES,
    split_polled_events=split_events,
    cache_rules=CacheRules(
        short_blocks=True,
        counts_copies=False,
        only_windows=True,
        scoped_offloads=True,
        scope_only_in_hashes=True,
        ranks_share_stream=True,
    ),
    metrics=MetricNames(
        path="/prometheus/metrics",
        request_gauges=("trtllm_num_requests_running", "trtllm_num_requests_waiting"),
        waiting_gauges=("trtllm_num_requests_waiting",),
        hit_counters=(
            HitCounter("trtllm_kv_cache_missed_blocks_total", queried_tokens=_DEFAULT_BLOCK_SIZE),
            HitCounter(
                "trtllm_kv_cache_reused_blocks_total",
                queried_tokens=_DEFAULT_BLOCK_SIZE,
                hit_tokens=_DEFAULT_BLOCK_SIZE,
            ),
        ),
        counts_blocks=True,
    ),
    discovery_paths=(_INFO_PATH,),
    recognizes=_recognizes,
    describe=_describe,
    setup_flags=SetupFlags(
        events="event_buffer_max_size in its kv_cache_config",
        caching="set enable_block_reuse in its kv_cache_config",
    ),
)
