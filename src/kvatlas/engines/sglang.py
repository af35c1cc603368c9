"""The adapter for SGLang.

SGLang describes itself on `/server_info`. Its data-parallel ranks publish on consecutive ports.
"""

import secrets
from typing import Annotated

from msgspec import UNSET, Meta, Struct, UnsetType

from kvatlas.api.transfers import Hazard
from kvatlas.engines.adapter import (
    GUESSED_BLOCK_SIZE,
    BlockSize,
    CacheRules,
    EngineAdapter,
    EngineInfo,
    EventSource,
    HitCounter,
    MetricNames,
    RankCount,
    ServerPages,
    SetupFlags,
)
from kvatlas.engines.prompts.sglang import PROMPT_RULES
from kvatlas.engines.transfers import ConcurrentHandoff, Fields, PeerAddress, Role, TransferSetup
from kvatlas.events.sglang import SglangDecoder

_INFO_PATH = "/server_info"
_WILDCARD_HOSTS = ("*", "0.0.0.0", "::", "[::]")
_ROLES = {"prefill": Role.PREFILL, "decode": Role.DECODE}
_DEFAULT_BOOTSTRAP_PORT = 8998


class _KvEvents(Struct):
    endpoint_host: str
    endpoint_port_base: int
    publisher: str = "zmq"
    replay_endpoint_port_base: int | None = None
    block_size: BlockSize | None = None
    dp_size: RankCount = 1


class _SglangInfo(Struct):
    kv_events: _KvEvents | UnsetType | None = UNSET
    page_size: BlockSize | None = None
    dp_size: RankCount | None = None
    max_total_num_tokens: int | None = None
    tokenizer_path: str | None = None
    chat_template: str | None = None
    enable_cache_report: bool = False
    frontend: str = "python"
    disaggregation_mode: str | None = None
    disaggregation_bootstrap_port: Annotated[int, Meta(ge=1, le=65535)] | None = None


def _recognizes(pages: ServerPages) -> bool:
    info = pages.json(_INFO_PATH, _SglangInfo) or _SglangInfo()
    return info.kv_events is not UNSET or info.page_size is not None


def _describe(pages: ServerPages) -> EngineInfo:
    info = pages.json(_INFO_PATH, _SglangInfo) or _SglangInfo()
    sources: list[EventSource] = []
    block_size = info.page_size
    if isinstance(info.kv_events, _KvEvents):
        block_size = info.kv_events.block_size or block_size
        if info.kv_events.publisher == "zmq":
            sources = _event_sources(info.kv_events, pages.host)
    # Any other value is a built-in name or a JSON file, which SGLang renders in its own code.
    is_jinja = (info.chat_template or "").endswith(".jinja")
    return EngineInfo(
        sources=sources,
        block_size=block_size or GUESSED_BLOCK_SIZE,
        cache_tokens=info.max_total_num_tokens or None,
        ranks=len(sources) or info.dp_size,
        tokenizer=info.tokenizer_path,
        template_file=info.chat_template if is_jinja else None,
        # The Rust front end leaves out the hits of some routes altogether.
        omits_zero_hits=info.enable_cache_report and info.frontend == "python",
        transfers=_transfer_setup(info, pages.host),
    )


def _transfer_setup(info: _SglangInfo, server_host: str) -> TransferSetup:
    mode = info.disaggregation_mode
    if mode is not None and mode not in _ROLES:
        return TransferSetup(has_handoffs=False)
    port = info.disaggregation_bootstrap_port or _DEFAULT_BOOTSTRAP_PORT
    return TransferSetup(
        role=_ROLES.get(mode or "", Role.BOTH),
        has_handoffs=None if mode is None else True,
        bootstrap=PeerAddress(server_host.strip("[]"), port),
    )


def _bootstrap_fields(bootstrap: PeerAddress, rank: int | None) -> Fields:
    """Name a new room. The prompts of a batch take the numbers that follow it."""
    return {
        "bootstrap_host": bootstrap.host,
        "bootstrap_port": bootstrap.port,
        "bootstrap_room": 1 + secrets.randbits(62),
        **({} if rank is None else {"disagg_prefill_dp_rank": rank}),
    }


def _event_sources(events: _KvEvents, server_host: str) -> list[EventSource]:
    listens = events.endpoint_host in _WILDCARD_HOSTS
    host = server_host if listens else events.endpoint_host
    sources = []
    for rank in range(events.dp_size):
        endpoint = f"tcp://{host}:{events.endpoint_port_base + rank}"
        replay = None
        if events.replay_endpoint_port_base:
            replay = f"tcp://{server_host}:{events.replay_endpoint_port_base + rank}"
        sources.append(EventSource(rank, endpoint, listens, replay))
    return sources


def _lora_model_name(base_model: str, lora: str) -> str:
    """Join the names, since SGLang silently serves the base model for an adapter's plain name."""
    return f"{base_model}:{lora}"


ADAPTER = EngineAdapter(
    name="sglang",
    owned_by="sglang",
    decoder=SglangDecoder,
    prompt_rules=PROMPT_RULES,
    cache_rules=CacheRules(scoped_offloads=True, wide_media_tokens=True),
    metrics=MetricNames(
        # Some versions write an underscore in place of the colon.
        request_gauges=(
            "sglang:num_running_reqs",
            "sglang:num_queue_reqs",
            "sglang_num_running_reqs",
            "sglang_num_queue_reqs",
        ),
        waiting_gauges=("sglang:num_queue_reqs", "sglang_num_queue_reqs"),
        rank_label="dp_rank",
        progress_metrics=(
            "sglang:realtime_tokens_total",
            "sglang:generation_tokens_total",
            "sglang:token_usage",
        ),
        hit_counters=(
            HitCounter("sglang:prompt_tokens_total", queried_tokens=1),
            HitCounter("sglang:cached_tokens_total", hit_tokens=1),
        ),
    ),
    discovery_paths=(_INFO_PATH,),
    former_paths={_INFO_PATH: "/get_server_info"},
    recognizes=_recognizes,
    describe=_describe,
    lora_model_name=_lora_model_name,
    sums_batch_hits=True,
    embedder_dies_of_generation=True,
    ready_path="/ready",  # Its /health runs the model, and takes at least a second.
    handoff=ConcurrentHandoff(
        fields=_bootstrap_fields,
        rank_field="routed_dp_rank",  # Some routes ignore the header that names a rank.
        overriding_headers=tuple(
            f"x-override-{name}"
            for name in (
                "bootstrap-host",
                "bootstrap-port",
                "bootstrap-room",
                "disagg-prefill-dp-rank",
                "routed-dp-rank",
            )
        ),
        # Both legs get the same body, and SGLang itself refuses a route that has no handoffs.
        safe_hazards=frozenset([Hazard.SEVERAL_PROMPTS, Hazard.TRUNCATION, Hazard.UNKNOWN_LIMITS]),
    ),
    setup_flags=SetupFlags(
        events="""--kv-events-config '{"publisher":"zmq","endpoint":"tcp://*:5557"}'""",
        caching="start it without --disable-radix-cache",
        usage="--enable-cache-report",
        replay='add "replay_endpoint" to its --kv-events-config',
    ),
)
