"""The cache and load metrics, under vLLM's names."""

from collections.abc import Iterator

from prometheus_client import Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from kvatlas.cache import RecurrentState
from kvatlas.web.metrics import new_registry
from kvatlas.worker.served import Served

_SECONDS = (0.005, 0.02, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160)


class WorkerMetrics:
    def __init__(self, served: Served) -> None:
        self._served = served
        self._labels = {"engine": "0", "model_name": served.name}
        self.registry = new_registry(self._collect)
        self.first_token = Histogram(
            "vllm:time_to_first_token_seconds",
            "From a request's arrival to its first token",
            list(self._labels),
            registry=self.registry,
            buckets=_SECONDS,
        ).labels(**self._labels)

    def _collect(self) -> Iterator[Metric]:
        engine = self._served.engine
        counts, scheduler = engine.counts, engine.scheduler
        in_use = max(u.in_use / (u.in_use + u.cached + u.free) for u in engine.cache.usage())
        counter, gauge = CounterMetricFamily, GaugeMetricFamily
        for kind, name, meaning, value in [
            (counter, "prefix_cache_queries", "Tokens looked up in the cache", counts.queried),
            (counter, "prefix_cache_hits", "Tokens found in the cache", counts.hit),
            (counter, "prompt_tokens", "Tokens in prompts", counts.prompts),
            (counter, "prompt_tokens_cached", "Tokens in prompts that were reused", counts.hit),
            (counter, "generation_tokens", "Tokens generated", counts.generated),
            (counter, "num_preemptions", "Times that a sequence gave way", scheduler.preemptions),
            (gauge, "num_requests_running", "Sequences that run", len(scheduler.running)),
            (gauge, "num_requests_waiting", "Sequences that wait", len(scheduler.waiting)),
            (gauge, "kv_cache_usage_perc", "The fullest pool's share in use, 0 to 1", in_use),
        ]:
            family = kind(f"vllm:{name}", meaning, labels=list(self._labels))
            family.add_metric(list(self._labels.values()), value)
            yield family
        yield self._configuration()

    def _configuration(self) -> Metric:
        settings, cache = self._served.settings, self._served.engine.cache
        first = cache.groups[0]
        labels = {
            "engine": 0,
            "block_size": settings.sizes.block_size,
            "prefix_match_unit": cache.match_unit,
            "kv_event_block_size": cache.match_unit,
            "num_gpu_blocks": first.slots if isinstance(first, RecurrentState) else first.pages,
            "enable_prefix_caching": settings.prefix_caching,
        }
        family = GaugeMetricFamily(
            "vllm:cache_config_info", "The cache's shape", labels=list(labels)
        )
        family.add_metric([str(value) for value in labels.values()], 1)
        return family
