"""The `kvatlas simulate` command."""

import itertools
import json
import math
import re
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

from kvatlas.cli.common import fail, split_commas
from kvatlas.cli.config import Config
from kvatlas.routing.policies import POLICIES
from kvatlas.routing.transfers.rules import PULL_RULES, REMOTE_PREFILL_RULES
from kvatlas.simulate.requests import TraceError, TraceRequest
from kvatlas.simulate.settings import EngineConfig, FleetConfig, ModelLayout
from kvatlas.simulate.trace import MAX_REQUESTS, read_trace
from kvatlas.simulate.trace_formats import TIME_UNITS
from kvatlas.simulate.workloads import WORKLOADS, generate
from kvatlas.terminal import printable

MAX_WORKERS = 1024
MAX_FLEETS = 200

_T = TypeVar("_T")
_COUNT = re.compile(r"(\d[\d_]{0,20}(?:\.\d+)?(?:e\d\d?)?) ?([kmg]?)", re.ASCII)
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9}


def _list_option(description: str) -> Any:
    return typer.Option(metavar="LIST", help=description)


def _cost_option(description: str, low: float = 1, high: float = 1e15) -> Any:
    def check(value: float) -> float:
        if not low <= value <= high:  # Unlike Typer's own range check, this refuses NaN.
            raise typer.BadParameter(f"the value must be from {low:g} to {high:g}")
        return value

    return typer.Option(callback=check, help=description)


def simulate(
    trace: Annotated[
        str,
        typer.Argument(
            metavar="TRACE",
            help="A file or folder in the format of Mooncake, aiperf, Bailian, LMCache or "
            "kv-cache-tester, or a built-in workload: chat, agent or documents.",
        ),
    ],
    workers: Annotated[str, _list_option("The number of workers.")] = "8",
    cache_tokens: Annotated[
        str, _list_option("The tokens in each worker's cache, such as 300k, 2M or unlimited.")
    ] = "1M",
    host_tokens: Annotated[str, _list_option("The tokens in each worker's host tier.")] = "0",
    layout: Annotated[str, _list_option("The model's layers: full, window or mamba.")] = "full",
    rate: Annotated[
        str | None, _list_option("The requests per second.  [default: the trace's own rate]")
    ] = None,
    tenants: Annotated[
        str, _list_option("The number of tenants over which the sessions are spread.")
    ] = "1",
    prefill_workers: Annotated[
        str, _list_option("How many of the workers only prefill, and hand off to the others.")
    ] = "0",
    remote_prefill: Annotated[
        str, _list_option(f"The rule for handoffs: {', '.join(REMOTE_PREFILL_RULES)}.")
    ] = FleetConfig.remote_prefill,
    pull: Annotated[
        str, _list_option(f"The rule for pulls from peers: {', '.join(PULL_RULES)}.")
    ] = FleetConfig.pull,
    link_rate: Annotated[
        str, _list_option("The tokens of KV cache that a worker sends or receives per second.")
    ] = "200k",
    queue_seconds: Annotated[
        str, _list_option("How long a request may wait in the gateway. 0 means no queue.")
    ] = "0",
    closed_loop: Annotated[
        bool,
        typer.Option(
            "--closed-loop",
            help="Each turn of a session waits for the previous answer, and then for its pause.",
        ),
    ] = False,
    sessions: Annotated[
        str | None,
        _list_option(
            "Run so many sessions at once, in a closed loop.  [default: each starts as recorded]"
        ),
    ] = None,
    high_share: Annotated[
        float, _cost_option("The share of the sessions that have the high priority.", 0, 1)
    ] = 0.0,
    low_share: Annotated[
        float, _cost_option("The share of the sessions that have the low priority.", 0, 1)
    ] = 0.0,
    time_unit: Annotated[
        str | None,
        typer.Option(
            metavar="UNIT",
            help=f"The unit of the trace's times: {', '.join(TIME_UNITS)}.  "
            "[default: that of its format]",
        ),
    ] = None,
    policy: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help=f"A routing policy: {', '.join(POLICIES)}. Repeatable.  [default: all]",
        ),
    ] = None,
    requests: Annotated[
        int | None,
        typer.Option(
            min=1, max=MAX_REQUESTS, help="Replay only this many of the earliest requests."
        ),
    ] = None,
    seed: Annotated[int, typer.Option(help="The random seed of a built-in workload.")] = 0,
    block_size: Annotated[
        int, typer.Option(min=1, max=1 << 16, help="The tokens in a cache block.")
    ] = EngineConfig.block_size,
    max_num_batched_tokens: Annotated[
        int, typer.Option(min=16, help="The most tokens in one step.")
    ] = EngineConfig.batch_tokens,
    max_num_seqs: Annotated[
        int, typer.Option(min=1, help="The most sequences in one step.")
    ] = EngineConfig.batch_requests,
    window: Annotated[
        int, typer.Option(min=2, max=1 << 24, help="The window layout's sliding window, in tokens.")
    ] = EngineConfig.window,
    tokens_per_state: Annotated[
        int,
        typer.Option(min=1, help="The mamba layout has one state slot for this many cache tokens."),
    ] = EngineConfig.tokens_per_state,
    step_seconds: Annotated[
        float, _cost_option("The fixed cost of a step, in seconds.", low=1e-6, high=3600)
    ] = EngineConfig.step_seconds,
    prefill_rate: Annotated[
        float, _cost_option("The tokens prefilled per second, at the start of a prompt.")
    ] = EngineConfig.prefill_rate,
    attention_tokens: Annotated[
        float, _cost_option("The position in a prompt at which prefill runs at half that rate.")
    ] = EngineConfig.attention_tokens,
    read_rate: Annotated[
        float, _cost_option("The context tokens that decoding reads per second.")
    ] = EngineConfig.read_rate,
    host_rate: Annotated[
        float, _cost_option("The tokens loaded from the host tier per second.")
    ] = EngineConfig.host_rate,
    event_lag: Annotated[
        float,
        _cost_option("The seconds that a KV event takes to reach the index.", low=0, high=3600),
    ] = EngineConfig.event_lag,
    transfer_seconds: Annotated[
        float, _cost_option("The fixed cost of a transfer, in seconds.", low=0, high=3600)
    ] = EngineConfig.transfer_seconds,
    as_json: Annotated[
        bool,
        typer.Option("--json", envvar="KVATLAS_SIMULATE_JSON", help="Print the result as JSON."),
    ] = False,
    html: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", dir_okay=False, help="Also write a report with charts to this file."
        ),
    ] = None,
    config: Config = None,
) -> None:
    """Replay a trace through a simulated fleet, under each routing policy.

    A LIST is one value, or several with commas between them. Every combination is run.
    """
    # These are imported here, so that other commands do not load NumPy, Jinja and Rich.
    from kvatlas.simulate import report, table
    from kvatlas.simulate.progress import SweepProgress
    from kvatlas.simulate.sweep import run_sweep

    fleets = _every_fleet(
        workers=_parse_list(workers, "--workers", partial(_parse_count, low=1, high=MAX_WORKERS)),
        cache_tokens=_parse_list(cache_tokens, "--cache-tokens", partial(_parse_size, low=1)),
        host_tokens=_parse_list(host_tokens, "--host-tokens", partial(_parse_size, low=0)),
        layout=_parse_list(layout, "--layout", _parse_layout),
        rate=[None] if rate is None else _parse_list(rate, "--rate", _parse_rate),
        tenants=_parse_list(tenants, "--tenants", partial(_parse_count, low=1, high=10**9)),
        prefill_workers=_parse_list(
            prefill_workers, "--prefill-workers", partial(_parse_count, low=0, high=MAX_WORKERS)
        ),
        remote_prefill=_parse_list(
            remote_prefill, "--remote-prefill", partial(_parse_choice, choices=REMOTE_PREFILL_RULES)
        ),
        pull=_parse_list(pull, "--pull", partial(_parse_choice, choices=PULL_RULES)),
        link_rate=_parse_list(link_rate, "--link-rate", partial(_parse_count, low=1, high=10**15)),
        queue_seconds=_parse_list(queue_seconds, "--queue-seconds", _parse_seconds),
        closed_loop=[closed_loop or sessions is not None],
        sessions=[None]
        if sessions is None
        else _parse_list(sessions, "--sessions", _parse_sessions),
        high_share=[high_share],
        low_share=[low_share],
    )
    if high_share + low_share > 1:
        raise typer.BadParameter("it and --high-share add up to over 1", param_hint="--low-share")
    if time_unit is not None:
        parse_unit = partial(_parse_choice, choices=TIME_UNITS)
        [time_unit] = _parse_list(time_unit.replace(",", " "), "--time-unit", parse_unit)
    if any(fleet.prefill_workers >= fleet.workers for fleet in fleets):
        message = "they must be fewer than --workers, so that some worker decodes"
        raise typer.BadParameter(message, param_hint="--prefill-workers")
    policies = _parse_list(",".join(policy or POLICIES), "--policy", _parse_policy)
    engine = EngineConfig(
        block_size=block_size,
        batch_tokens=max_num_batched_tokens,
        batch_requests=max_num_seqs,
        window=window,
        tokens_per_state=tokens_per_state,
        step_seconds=step_seconds,
        prefill_rate=prefill_rate,
        attention_tokens=attention_tokens,
        read_rate=read_rate,
        host_rate=host_rate,
        event_lag=event_lag,
        transfer_seconds=transfer_seconds,
    )
    # A missing folder is reported now, and not after a long sweep.
    if html is not None and not html.parent.is_dir():
        raise typer.BadParameter(f"there is no folder {html.parent}", param_hint="--html")
    try:
        name, trace_requests, trace_format = _load_trace(trace, requests, seed, time_unit)
        with SweepProgress(len(fleets) * len(policies), len(trace_requests)) as progress:
            result = run_sweep(name, trace_requests, fleets, engine, policies, progress.advance)
        result = replace(result, trace_format=trace_format)
    except TraceError as error:
        fail(TraceError(printable(f"{trace}: {error}")))
    except MemoryError:
        fail(MemoryError("out of memory; lower --requests, --workers or --cache-tokens"))
    typer.echo(json.dumps(result.as_json(), indent=2) if as_json else table.as_text(result))
    if html is not None:
        try:
            html.write_text(report.as_html(result), "utf-8", "replace")
        except OSError as error:
            fail(OSError(f"cannot write {html}: {error.strerror}"))


def _load_trace(
    trace: str, count: int | None, seed: int, time_unit: str | None
) -> tuple[str, list[TraceRequest], str | None]:
    """Return a trace's name, requests and format. A file comes before a built-in workload."""
    path = Path(trace)
    workload = trace.lower()
    if workload in WORKLOADS and not path.is_file():
        return f"{workload} (built in)", generate(workload, count, seed), None
    requests, description, warning = read_trace(path, count, time_unit)
    if warning is not None:
        typer.echo(warning, err=True)
    return path.name, requests, description


def _every_fleet(**settings: list[Any]) -> list[FleetConfig]:
    """Return a fleet for each combination of the values that the settings have."""
    count = math.prod(map(len, settings.values()))
    if count > MAX_FLEETS:
        raise typer.BadParameter(f"the lists make {count} fleets, and the limit is {MAX_FLEETS}")
    combinations = itertools.product(*settings.values())
    return [FleetConfig(**dict(zip(settings, values, strict=True))) for values in combinations]


def _parse_list(text: str, flag: str, parse: Callable[[str], _T]) -> list[_T]:
    """Parse the comma-separated values of an option, and drop any repeats."""
    try:
        if re.search(r"\d,0\d\d\b", text):
            raise ValueError("commas separate a sweep's values; write a million as 1000000 or 1M")
        # An empty list is parsed as one empty value, so that `parse` says what it expects.
        items = split_commas(text.lower()) or [""]
        return list(dict.fromkeys(map(parse, items)))
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint=flag) from None


def _parse_choice(text: str, choices: Collection[str]) -> str:
    if text not in choices:
        raise ValueError(f"expected one of {', '.join(choices)}, not {text!r}")
    return text


def _parse_layout(text: str) -> ModelLayout:
    return ModelLayout(_parse_choice(text, list(ModelLayout)))


def _parse_policy(text: str) -> str:
    return _parse_choice(text, list(POLICIES))


def _parse_count(text: str, low: int, high: int) -> int:
    """Parse a whole number that may be written as 300k, 1.5m or 1e6."""
    match = _COUNT.fullmatch(text)
    if match is not None:
        value = round(float(match[1]) * _UNITS[match[2]], 3)
        if value.is_integer() and low <= value <= high:
            return int(value)
    raise ValueError(f"expected a whole number from {low:,} to {high:,}, not {text!r}")


def _parse_size(text: str, low: int) -> int | None:
    """Parse a number of tokens. None stands for unlimited."""
    if text in ("unlimited", "inf"):
        return None
    return _parse_count(text, low, 10**20)


def _parse_rate(text: str) -> float:
    rate = float(text)
    if not 1e-6 <= rate <= 1e9:
        raise ValueError(f"expected from 0.000001 to 1,000,000,000 requests a second, not {text!r}")
    return rate


def _parse_seconds(text: str) -> float:
    seconds = float(text)
    if not (seconds == 0 or 0.01 <= seconds <= 1e6):
        raise ValueError(f"expected 0, or from 0.01 to 1,000,000 seconds, not {text!r}")
    return seconds


def _parse_sessions(text: str) -> int:
    return _parse_count(text, 1, MAX_REQUESTS)
