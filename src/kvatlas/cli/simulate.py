"""`kvatlas simulate`."""

import itertools
import json
import math
import re
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

from kvatlas.cli.common import fail, split_commas
from kvatlas.cli.config import Config
from kvatlas.routing.router import POLICIES
from kvatlas.simulate.settings import EngineConfig, FleetConfig, ModelLayout

_T = TypeVar("_T")
MAX_WORKERS, MAX_FLEETS = 1024, 200
_COUNT = re.compile(r"(\d[\d_]{0,20}(?:\.\d+)?(?:e\d\d?)?) ?([kmg]?)", re.ASCII)
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9}


def _swept(text: str) -> Any:
    return typer.Option(metavar="LIST", help=text)


def _cost(text: str, low: float = 1, high: float = 1e15) -> Any:
    def check(value: float) -> float:
        if not low <= value <= high:  # unlike Typer's own range, this refuses NaN
            raise typer.BadParameter(f"it must be from {low:g} to {high:g}")
        return value

    return typer.Option(callback=check, help=text)


def simulate(
    trace: Annotated[
        str,
        typer.Argument(metavar="TRACE", help="A Mooncake JSONL file, or chat, agent or documents."),
    ],
    workers: Annotated[str, _swept("The fleet's size.")] = "8",
    cache_tokens: Annotated[str, _swept("Each worker's cache: 300k, 2M or unlimited.")] = "1M",
    host_tokens: Annotated[str, _swept("Each worker's host tier.")] = "0",
    layout: Annotated[str, _swept("The model's layers: full, window or mamba.")] = "full",
    rate: Annotated[str | None, _swept("Requests per second.  [default: the trace's]")] = None,
    tenants: Annotated[str, _swept("Among how many salts the sessions are dealt.")] = "1",
    policy: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help=f"{', '.join(POLICIES)}; repeat it.  [default: all]"),
    ] = None,
    requests: Annotated[
        int | None, typer.Option(min=1, max=1_000_000, help="Take only the first so many.")
    ] = None,
    seed: Annotated[int, typer.Option(help="Of a built-in workload.")] = 0,
    block_size: Annotated[
        int, typer.Option(min=1, max=1 << 16, help="Tokens in a page.")
    ] = EngineConfig.block_size,
    max_num_batched_tokens: Annotated[
        int, typer.Option(min=16, help="Tokens in a step.")
    ] = EngineConfig.batch_tokens,
    max_num_seqs: Annotated[
        int, typer.Option(min=1, help="Sequences in a step.")
    ] = EngineConfig.batch_requests,
    window: Annotated[
        int, typer.Option(min=2, max=1 << 24, help="Of the window layout, in tokens.")
    ] = EngineConfig.window,
    tokens_per_state: Annotated[
        int, typer.Option(min=1, help="The mamba layout has a slot for each so many of its tokens.")
    ] = EngineConfig.tokens_per_state,
    step_seconds: Annotated[
        float, _cost("What any step costs.", 1e-6, 3600)
    ] = EngineConfig.step_seconds,
    prefill_rate: Annotated[
        float, _cost("Tokens per second, at a prompt's start.")
    ] = EngineConfig.prefill_rate,
    attention_tokens: Annotated[
        float, _cost("The position at which prefill has slowed to half.")
    ] = EngineConfig.attention_tokens,
    read_rate: Annotated[
        float, _cost("Context tokens that decoding reads per second.")
    ] = EngineConfig.read_rate,
    host_rate: Annotated[
        float, _cost("Tokens loaded from the host per second.")
    ] = EngineConfig.host_rate,
    event_lag: Annotated[
        float, _cost("Seconds until the index hears of a change.", 0, 3600)
    ] = EngineConfig.event_lag,
    as_json: Annotated[
        bool,
        typer.Option("--json", envvar="KVATLAS_SIMULATE_JSON", help="Print the result as JSON."),
    ] = False,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", dir_okay=False, help="Also write a report.")
    ] = None,
    config: Config = None,
) -> None:
    """Replay a trace through a simulated fleet, under each routing policy.

    A LIST is one value, or several with commas between them. Every combination is run.
    """
    # Imported here, so that other commands do not load NumPy and Jinja.
    from kvatlas.simulate import report, table
    from kvatlas.simulate.sweep import sweep
    from kvatlas.simulate.trace import TraceError, read_trace
    from kvatlas.simulate.workloads import WORKLOADS, generate

    axes: list[list[Any]] = [
        _values(workers, "--workers", lambda text: _count(text, 1, MAX_WORKERS)),
        _values(cache_tokens, "--cache-tokens", lambda text: _size(text, 1)),
        _values(host_tokens, "--host-tokens", lambda text: _size(text, 0)),
        _values(layout, "--layout", lambda text: ModelLayout(_one_of(text, [*ModelLayout]))),
        [None] if rate is None else _values(rate, "--rate", _rate),
        _values(tenants, "--tenants", lambda text: _count(text, 1, 10**9)),
    ]
    if (count := math.prod(map(len, axes))) > MAX_FLEETS:
        raise typer.BadParameter(f"the lists make {count} fleets, and the limit is {MAX_FLEETS}")
    fleets = [*itertools.starmap(FleetConfig, itertools.product(*axes))]
    policies = _values(",".join(policy or POLICIES), "--policy", lambda n: _one_of(n, [*POLICIES]))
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
    )
    if html is not None and not html.parent.is_dir():  # found out now, not after a long sweep
        raise typer.BadParameter(f"there is no folder {html.parent}", param_hint="--html")
    try:
        if trace.lower() in WORKLOADS and not Path(trace).is_file():
            name, replayed = f"{trace.lower()} (built in)", generate(trace.lower(), requests, seed)
        else:
            name, replayed = Path(trace).name, read_trace(Path(trace), requests)
        with _Progress(len(fleets) * len(policies), len(replayed)) as progress:
            result = sweep(name, replayed, fleets, engine, policies, progress.advance)
    except TraceError as error:
        fail(TraceError(f"{trace}: {error}"))
    except MemoryError:
        fail(MemoryError("out of memory; take fewer --requests, --workers or --cache-tokens"))
    typer.echo(json.dumps(result.as_json(), indent=2) if as_json else table.as_text(result))
    if html is not None:
        try:
            html.write_text(report.as_html(result), "utf-8", "replace")
        except OSError as error:
            fail(OSError(f"cannot write {html}: {error.strerror}"))


class _Progress:
    """On a terminal, one line that is rewritten. In a log, a line for each run, or each while."""

    def __init__(self, runs: int, requests: int) -> None:
        self._runs, self._requests, self._done = runs, requests, 0
        self._live, self._due = sys.stderr.isatty(), 0.0

    def advance(self, policy: str) -> None:
        run, request = divmod(self._done, self._requests)
        self._done += 1
        if not request or time.monotonic() >= self._due:
            self._due = time.monotonic() + (0.2 if self._live else 5)
            line = f"Run {run + 1} of {self._runs}, {policy}: {request / self._requests:.0%}"
            typer.echo(f"\r{line}\x1b[K" if self._live else line, err=True, nl=not self._live)

    def __enter__(self) -> "_Progress":
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            typer.echo("\r\x1b[K", err=True, nl=False)


def _values(text: str, flag: str, parse: Callable[[str], _T]) -> list[_T]:
    try:
        if re.search(r"\d,0\d\d\b", text):
            raise ValueError("commas part the values of a sweep; write a million as 1000000 or 1M")
        return [*dict.fromkeys(map(parse, split_commas(text.lower()) or [""]))]
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint=flag) from None


def _one_of(text: str, names: list[str]) -> str:
    if text not in names:
        raise ValueError(f"expected one of {', '.join(names)}, not {text!r}")
    return text


def _count(text: str, low: int, high: int) -> int:
    found = _COUNT.fullmatch(text)
    value = round(float(found[1]) * _UNITS[found[2]], 3) if found else -1.0
    if not (value.is_integer() and low <= value <= high):
        raise ValueError(f"expected a whole number from {low:,} to {high:,}, not {text!r}")
    return int(value)


def _size(text: str, low: int) -> int | None:
    return None if text in ("unlimited", "inf") else _count(text, low, 10**20)


def _rate(text: str) -> float:
    if not 1e-6 <= (rate := float(text)) <= 1e9:
        raise ValueError(f"expected from 0.000001 to 1,000,000,000 requests a second, not {text!r}")
    return rate
