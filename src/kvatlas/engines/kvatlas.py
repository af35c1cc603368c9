"""The adapter for `kvatlas worker`, which has vLLM's routes and metrics but its own cache."""

from msgspec.structs import replace

from kvatlas.engines import vllm, vllm_transfers
from kvatlas.engines.adapter import CacheRules, ServerPages, SetupFlags


def _recognizes(pages: ServerPages) -> bool:
    return any("kv_event_block_size" in labels for labels in vllm.cache_configs(pages))


ADAPTER = replace(
    vllm.ADAPTER,
    name="kvatlas",
    owned_by=None,  # The worker can imitate TensorRT-LLM's events, so its pages decide.
    cache_rules=CacheRules(scoped_offloads=True, adapter_versions=True, compares_whole_scope=True),
    recognizes=_recognizes,
    handoff=replace(
        vllm_transfers.HANDOFF,
        prefiller_releases=True,
        skips_last_token=False,
        loses_window_edge=False,
    ),
    pull=replace(vllm_transfers.PULL, host_tier_only=False),
    setup_flags=SetupFlags(
        events="--kv-events-config '{}'", caching="start it with --enable-prefix-caching"
    ),
)
