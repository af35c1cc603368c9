"""The adapter for vLLM.

vLLM lists the event endpoints of its data-parallel ranks on `/kv_event_sources`. Its metrics have
one `vllm:cache_config_info` sample for each rank, whose labels give the block size.
"""

import re

from msgspec import Struct

from kvatlas.engines import vllm_transfers
from kvatlas.engines.adapter import (
    GUESSED_BLOCK_SIZE,
    CacheRules,
    EngineAdapter,
    EngineInfo,
    EventSource,
    HitCounter,
    MetricNames,
    ServerPages,
    SetupFlags,
)
from kvatlas.engines.prometheus import read_samples
from kvatlas.engines.prompts.vllm import PROMPT_RULES
from kvatlas.events.vllm import VllmDecoder

_SOURCES_PATH = "/kv_event_sources"
_WILDCARD_HOST = re.compile(r"(?<=^tcp://)(\*|\[::\])(?=:)")
_ANY_HOST = re.compile(r"(?<=^tcp://)(\*|\[::\]|0\.0\.0\.0)(?=:)")

_METRICS = MetricNames(
    request_gauges=("vllm:num_requests_running", "vllm:num_requests_waiting"),
    waiting_gauges=("vllm:num_requests_waiting",),
    rank_label="engine",
    progress_metrics=(
        "vllm:generation_tokens_total",
        "vllm:prompt_tokens_total",
        "vllm:kv_cache_usage_perc",
    ),
    awake_gauge=("vllm:engine_sleep_state", "sleep_state", "awake"),
    fetched_tokens=("vllm:prompt_tokens_by_source_total", "source", "external_kv_transfer"),
    expired_leases=vllm_transfers.EXPIRED_LEASES,
    hit_counters=(
        HitCounter("vllm:prefix_cache_queries_total", queried_tokens=1),
        HitCounter("vllm:prefix_cache_hits_total", hit_tokens=1),
        HitCounter("vllm:external_prefix_cache_hits_total", hit_tokens=1),
    ),
)


class _EventsConfig(Struct):
    """One rank's entry in `/kv_event_sources`."""

    endpoint: str | None = None
    enable_kv_cache_events: bool = True
    publisher: str | None = "zmq"
    replay_endpoint: str | None = None
    buffer_steps: int = 1
    serves_kv_recover: bool = False
    """Only `kvatlas worker` sets this field."""


def cache_configs(pages: ServerPages) -> list[dict[str, str]]:
    """Return the labels of `vllm:cache_config_info`, once for each data-parallel rank."""
    metrics = pages.bodies.get(_METRICS.path, b"")
    return [sample.labels for sample in read_samples(metrics, ("vllm:cache_config_info",))]


def _recognizes(pages: ServerPages) -> bool:
    return bool(_event_sources(pages) or cache_configs(pages))


def _describe(pages: ServerPages) -> EngineInfo:
    sources = _event_sources(pages)
    configs = cache_configs(pages)
    labels = configs[0] if configs else {}
    block_size = _first_number(
        labels, "kv_event_block_size", "effective_attention_block_size", "block_size"
    )
    match_unit = _first_number(labels, "hash_block_size", "prefix_match_unit")
    if block_size is None or match_unit is None or block_size % match_unit:
        match_unit = None
    return EngineInfo(
        sources=sources,
        block_size=block_size or GUESSED_BLOCK_SIZE,
        match_unit=match_unit,
        cache_tokens=_cache_tokens(labels),
        ranks=len(configs) or len(sources) or None,
        transfers=vllm_transfers.describe_transfers(pages),
    )


def _cache_tokens(labels: dict[str, str]) -> int | None:
    """Return the size of the cache, which newer versions state with regard to all layer groups."""
    pages = _first_number(labels, "num_gpu_blocks", digits=10) or 0
    in_pages = pages * (_first_number(labels, "block_size") or 0)
    return _first_number(labels, "kv_cache_size_tokens", digits=12) or in_pages or None


def _event_sources(pages: ServerPages) -> list[EventSource]:
    """Return a source for each rank that publishes. Older versions of vLLM list none."""
    configs = pages.json(_SOURCES_PATH, dict[int, _EventsConfig]) or {}
    sources = []
    for rank, config in sorted(configs.items()):
        if not (config.endpoint and config.enable_kv_cache_events and config.publisher == "zmq"):
            continue
        endpoint, wildcards = _WILDCARD_HOST.subn(lambda _: pages.host, config.endpoint)
        listens = wildcards > 0 or "::" in endpoint
        replay = None
        if config.replay_endpoint and config.buffer_steps:
            replay = _ANY_HOST.sub(lambda _: pages.host, config.replay_endpoint)
        recover = f"{pages.base_url}/kv_recover" if config.serves_kv_recover else None
        sources.append(EventSource(rank, endpoint, listens, replay, recover))
    return sources


def _first_number(labels: dict[str, str], *names: str, digits: int = 6) -> int | None:
    """Return the value of the first of these labels that holds a plausible size."""
    for name in names:
        if re.fullmatch(f"[1-9][0-9]{{0,{digits - 1}}}", labels.get(name, "")):
            return int(labels[name])
    return None


ADAPTER = EngineAdapter(
    name="vllm",
    owned_by="vllm",
    decoder=VllmDecoder,
    prompt_rules=PROMPT_RULES,
    cache_rules=CacheRules(partial_blocks=True, loads_after_device=True),
    metrics=_METRICS,
    discovery_paths=(_SOURCES_PATH, _METRICS.path),
    further_paths=vllm_transfers.further_paths,
    recognizes=_recognizes,
    describe=_describe,
    handoff=vllm_transfers.HANDOFF,
    pull=vllm_transfers.PULL,
    setup_flags=SetupFlags(
        events="""--kv-events-config '{"enable_kv_cache_events":true,"publisher":"zmq","""
        """"endpoint":"tcp://*:0","replay_endpoint":"tcp://*:0"}'""",
        caching="start it with --enable-prefix-caching",
        usage="--enable-prompt-tokens-details",
        replay='add "replay_endpoint" to its --kv-events-config',
        render="--enable-scale-out",
    ),
)
