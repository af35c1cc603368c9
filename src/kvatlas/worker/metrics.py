"""The worker's cache and load metrics, under the names that the real engines use."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from kvatlas.cache import RecurrentState
from kvatlas.engines import POLLED_ENGINE, REFERENCE_ENGINE
from kvatlas.engines.adapter import MetricNames
from kvatlas.engines.vllm_transfers import EXPIRED_LEASES, OFFLOAD_CONFIG
from kvatlas.web.metrics import new_registry
from kvatlas.worker.engine import EngineCore
from kvatlas.worker.loader import LoadedModel
from kvatlas.worker.transfers.connector import Connector

_TTFT_BUCKETS = (0.005, 0.02, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160)


class WorkerMetrics:
    """Exports vLLM's metrics. All but the histogram are read from the engine at each scrape."""

    def __init__(self, loaded: LoadedModel, connector: Connector | None) -> None:
        self._loaded = loaded
        self._connector = connector
        self._labels = {"engine": "0", "model_name": loaded.name}
        self.registry = new_registry(self._collect)
        self.time_to_first_token = Histogram(
            "vllm:time_to_first_token_seconds",
            "Time from a request's arrival to its first token",
            list(self._labels),
            registry=self.registry,
            buckets=_TTFT_BUCKETS,
        ).labels(**self._labels)

    def _collect(self) -> Iterator[Metric]:
        engine = self._loaded.engine
        tokens = engine.token_counters
        for name, description, value in [
            ("vllm:prefix_cache_queries", "Tokens looked up in the cache", tokens.queried),
            ("vllm:prefix_cache_hits", "Tokens found in the cache", tokens.hit),
            ("vllm:prompt_tokens", "Tokens in prompts", tokens.prompt),
            ("vllm:prompt_tokens_cached", "Prompt tokens that were reused", tokens.hit),
            ("vllm:generation_tokens", "Tokens generated", tokens.generated),
            ("vllm:num_preemptions", "Preemptions of sequences", engine.scheduler.preemptions),
        ]:
            yield self._counter(name, description, value)
        yield from _load_gauges(engine, REFERENCE_ENGINE.metrics, self._labels)
        fullest = max(
            usage.in_use / (usage.in_use + usage.cached + usage.free)
            for usage in engine.cache.usage()
        )
        description = "The share of the fullest pool that is in use, from 0 to 1"
        yield _gauge("vllm:kv_cache_usage_perc", description, self._labels, fullest)
        yield self._cache_config()
        if self._connector is not None:
            yield from self._transfer_metrics(self._connector)

    def _transfer_metrics(self, connector: Connector) -> Iterator[Metric]:
        tokens = self._loaded.engine.token_counters
        by_source = {
            "local_compute": tokens.prompt - tokens.hit - tokens.loaded,
            "local_cache_hit": tokens.hit,
            "external_kv_transfer": tokens.loaded,
        }
        description = "Prompt tokens, by where their KV cache came from"
        yield self._counter_by_source("vllm:prompt_tokens_by_source", description, by_source)
        cached = {"device": tokens.hit, "p2p": tokens.pulled}
        yield self._counter_by_source("vllm:prompt_tokens_cached_by_source", description, cached)
        yield self._counter("vllm:external_prefix_cache_hits", "Tokens loaded", tokens.loaded)
        if connector.config.handoff_connector is not None:
            description = "Handoffs that were not read within their lease"
            yield self._counter(EXPIRED_LEASES, description, connector.sender.expired_leases)
        if connector.config.peer_tier is not None:
            labels = {**self._labels, "tier": "1:p2p"}
            yield _gauge(OFFLOAD_CONFIG, "The tiers from which blocks are loaded", labels, 1)

    def _counter(self, name: str, description: str, value: int) -> Metric:
        counter = CounterMetricFamily(name, description, labels=list(self._labels))
        counter.add_metric(list(self._labels.values()), value)
        return counter

    def _counter_by_source(self, name: str, description: str, values: dict[str, int]) -> Metric:
        counter = CounterMetricFamily(name, description, labels=[*self._labels, "source"])
        for source, value in values.items():
            counter.add_metric([*self._labels.values(), source], value)
        return counter

    def _cache_config(self) -> Metric:
        settings = self._loaded.settings
        cache = self._loaded.engine.cache
        group = cache.groups[0]
        config = {
            "engine": 0,
            "block_size": settings.sizes.block_size,
            "prefix_match_unit": cache.match_unit,
            "kv_event_block_size": cache.match_unit,
            "num_gpu_blocks": group.slots if isinstance(group, RecurrentState) else group.pages,
            "enable_prefix_caching": settings.prefix_caching,
        }
        labels = {name: str(value) for name, value in config.items()}
        return _gauge("vllm:cache_config_info", "The cache's configuration", labels, 1)


def trtllm_registry(engine: EngineCore) -> CollectorRegistry:
    """Return the engine's load under TensorRT-LLM's names, for a worker that imitates it."""
    return new_registry(lambda: _load_gauges(engine, POLLED_ENGINE.metrics, {}))


def _load_gauges(engine: EngineCore, names: MetricNames, labels: dict[str, str]) -> list[Metric]:
    running, waiting = names.request_gauges
    return [
        _gauge(running, "Sequences that are running", labels, len(engine.scheduler.running)),
        _gauge(waiting, "Sequences that are waiting", labels, len(engine.scheduler.waiting)),
    ]


def _gauge(name: str, description: str, labels: dict[str, str], value: float) -> Metric:
    gauge = GaugeMetricFamily(name, description, labels=list(labels))
    gauge.add_metric(list(labels.values()), value)
    return gauge
