"""A `/metrics` page with the names, the order and the size of a real vLLM server's."""

_HISTOGRAM_BUCKETS = {
    "request_prompt_tokens": 17,
    "request_generation_tokens": 17,
    "iteration_tokens_total": 14,
    "request_max_num_generation_tokens": 17,
    "request_params_n": 6,
    "request_params_max_tokens": 17,
    "time_to_first_token_seconds": 23,
    "inter_token_latency_seconds": 20,
    "request_time_per_output_token_seconds": 20,
    "e2e_request_latency_seconds": 22,
    "request_queue_time_seconds": 22,
    "request_inference_time_seconds": 22,
    "request_prefill_time_seconds": 22,
    "request_decode_time_seconds": 22,
    "request_prefill_kv_computed_tokens": 17,
}
_OTHER_COUNTERS = 40
_LABELS = 'engine="0",model_name="meta-llama/Llama-3.1-8B-Instruct"'


def _family(name: str, kind: str, samples: list[str]) -> str:
    head = [f"# HELP vllm:{name} This describes the metric in about as many words as vLLM does."]
    head.append(f"# TYPE vllm:{name} {kind}")
    return "".join(f"{line}\n" for line in head + [f"vllm:{name}{sample}" for sample in samples])


def _single(name: str, kind: str, value: str, labels: str = "") -> str:
    return _family(name, kind, [f"{{{_LABELS}{labels}}} {value}"])


def _created(name: str) -> str:
    return _single(f"{name}_created", "gauge", "1.7985165201234567e+09")


def _histogram(name: str, buckets: int) -> str:
    samples = [f'_bucket{{{_LABELS},le="{2.0**power}"}} 0.0' for power in range(buckets)]
    samples += [f"_{total}{{{_LABELS}}} 0.0" for total in ("count", "sum")]
    return _family(name, "histogram", samples) + _created(name)


_START = "".join(
    [
        "process_start_time_seconds 1.79851652e+09\n",
        _single("num_requests_running", "gauge", "%d.0"),
        _single("num_requests_waiting", "gauge", "0.0"),
        _single("engine_sleep_state", "gauge", "1.0", ',sleep_state="awake"'),
        _single("engine_sleep_state", "gauge", "0.0", ',sleep_state="weights_offloaded"'),
        _single("engine_sleep_state", "gauge", "0.0", ',sleep_state="discard_all"'),
        _single("kv_cache_usage_perc", "gauge", "0.0"),
        _single("prompt_tokens_total", "counter", "%d.0"),
        _single("generation_tokens_total", "counter", "%d.0"),
    ]
).encode()
_REST = "".join(
    [
        *(
            _single(f"other_{number}_total", "counter", "0.0") + _created(f"other_{number}")
            for number in range(_OTHER_COUNTERS)
        ),
        *(_histogram(name, buckets) for name, buckets in _HISTOGRAM_BUCKETS.items()),
        _single("cache_config_info", "gauge", "1.0", ',block_size="16"'),
    ]
).encode()


def metrics_page(running: int, prompt_tokens: int, generated_tokens: int) -> bytes:
    return _START % (running, prompt_tokens, generated_tokens) + _REST
