"""Measure the gateway before a large fleet, under many connections, and with several processes."""

import contextlib
import random
import re
import statistics
import time
import urllib.request
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import uvloop

from benchmarks.load import Client, chat_body, prose
from benchmarks.mock_fleet import MockFleet, count_followed
from benchmarks.processes import Gateway, Process, peer_router
from benchmarks.scale.rows import Rows, Settings, ratio
from benchmarks.server import WrongAnswerError

_CONNECTIONS = 64
_CHUNKS = 16
_CHAT_BYTES = 1000
_OPEN_STREAMS = 1000
_LONG_STREAMS = 200
_LONG_CHAT_BYTES = 250_000
_BURST = 5000
_rng = random.Random(0)


def _chats(count: int, chunks: int = _CHUNKS, system: str | None = None) -> list[bytes]:
    return [chat_body(prose(_rng, _CHAT_BYTES), chunks, system) for _ in range(count)]


def _send(router: Process, bodies: list[bytes], connections: int) -> Counter[int]:
    """Send the bodies, so many at a time, and count the statuses."""

    async def send() -> Counter[int]:
        with Client(router.url) as client:
            return await client.send_all(bodies, connections)

    return uvloop.run(send())


def _cpu_micros(router: Process, bodies: list[bytes], connections: int) -> float:
    """Return a router's CPU microseconds for each of these requests. It must serve them all."""
    started = router.cpu_seconds()
    statuses = _send(router, bodies, connections)
    time.sleep(0.02)  # Let the router take in the last events.
    if statuses != {200: len(bodies)}:
        raise WrongAnswerError(f"{router.url} has answered with the statuses {statuses}")
    return 1e6 * (router.cpu_seconds() - started) / len(bodies)


def _metric(gateway: Gateway, pattern: str) -> float:
    """Return the sum of the gateway's samples whose name and labels match a pattern."""
    with urllib.request.urlopen(f"{gateway.admin}/metrics") as response:
        page = response.read().decode()
    return sum(map(float, re.findall(rf"^kvatlas_{pattern}\S* (\S+)$", page, re.MULTILINE)))


def _check_predictions(gateway: Gateway) -> None:
    """Raise unless the gateway has tokenized by itself, and has predicted the workers' hits."""
    exact = _metric(gateway, 'predictions_total{outcome="exact"')
    if exact < 0.9 * _metric(gateway, "predictions_total"):
        raise WrongAnswerError("under 90% of the gateway's predictions were exact")
    # The mocks' caches are full, so now and then a block is evicted while its request travels.
    if _metric(gateway, 'predictions_total{outcome="over"') > 0.001 * exact:
        raise WrongAnswerError("over 0.1% of the gateway's predictions were too high")
    if _metric(gateway, 'tokenized_total{model="m",source="local"') < 0.5 * exact:
        raise WrongAnswerError("the gateway has not tokenized these requests itself")


def _start_gateway(stack: contextlib.ExitStack, fleet: MockFleet, *flags: str) -> Gateway:
    gateway = stack.enter_context(fleet.gateway(*flags))
    fleet.wait_until_followed(gateway)
    while not _metric(gateway, 'tokenized_total{model="m",source="local"'):
        _cpu_micros(gateway, _chats(_CONNECTIONS), _CONNECTIONS)
    _cpu_micros(gateway, _chats(500), _CONNECTIONS)
    return gateway


def _start_smg(stack: contextlib.ExitStack, fleet: MockFleet, program: Path) -> Process:
    smg = stack.enter_context(peer_router(program, fleet.worker_urls()))
    for _ in range(120):
        with contextlib.suppress(WrongAnswerError):
            _cpu_micros(smg, _chats(500), _CONNECTIONS)
            return smg
        time.sleep(0.5)
    raise WrongAnswerError("smg does not serve the mock workers")


def fleet_size(settings: Settings) -> Rows:
    """Compare a request's cost in two fleets, in which every worker holds the system prompt."""
    micros: dict[int, list[float]] = {512: [], 8: []}
    with contextlib.ExitStack() as stack:
        fleets = {size: stack.enter_context(MockFleet(size)) for size in micros}
        gateways = {size: _start_gateway(stack, fleet) for size, fleet in fleets.items()}
        system = fleets[8].system_prompt().text
        for _ in range(settings.rounds + 1):
            bodies = _chats(1000, system=system)
            for size, gateway in gateways.items():
                micros[size].append(_cpu_micros(gateway, bodies, _CONNECTIONS))
        for gateway in gateways.values():
            _check_predictions(gateway)
    pairs = zip(micros[512][1:], micros[8][1:], strict=True)  # The first round is a warm-up.
    yield "A gateway request at 512 workers, over one at 8", ratio(pairs, "µs")


def _beside_smg(
    settings: Settings, pause: float, case: Callable[[Process], float], unit: str = "µs"
) -> str:
    """Run a case on the gateway and on smg in turn. Each has 8 workers of its own."""
    with contextlib.ExitStack() as stack:
        fleets = [stack.enter_context(MockFleet(8, chunk_seconds=pause)) for _ in range(2)]
        gateway = _start_gateway(stack, fleets[0])
        smg = _start_smg(stack, fleets[1], settings.smg)
        pairs = [(case(gateway), case(smg)) for _ in range(settings.rounds)]
        _check_predictions(gateway)
    return ratio(pairs, unit)


def small_chats(settings: Settings) -> Rows:
    def case(router: Process) -> float:
        return _cpu_micros(router, _chats(2000), _CONNECTIONS)

    figure = _beside_smg(settings, 0.001, case)
    yield f"A 1 KB chat at {_CONNECTIONS} connections, over smg's", figure


def open_streams(settings: Settings) -> Rows:
    """Measure the cost of a chunk. The workers pause, so that chunks arrive one at a time."""

    def case(router: Process) -> float:
        short = _cpu_micros(router, _chats(_OPEN_STREAMS, 10), _OPEN_STREAMS)
        long = _cpu_micros(router, _chats(_OPEN_STREAMS, 70), _OPEN_STREAMS)
        return (long - short) / 60

    figure = _beside_smg(settings, 0.1, case)
    yield f"A chunk with {_OPEN_STREAMS:,} streams open, over smg's", figure


def stream_memory(settings: Settings) -> Rows:
    """Measure the memory of an open stream. Each stream stays open until all have begun.

    Only the second half is measured, because the first also fills buffers that all streams share.
    """

    async def case(router: Process) -> float:
        resident = []
        with Client(router.url) as client, contextlib.ExitStack() as streams:
            for half in bodies[:_LONG_STREAMS], bodies[_LONG_STREAMS:]:
                for body in half:
                    streams.enter_context(await client.open_stream(body))
                resident.append(router.resident_bytes())
        return (resident[1] - resident[0]) / _LONG_STREAMS / 1e3

    document = prose(_rng, _LONG_CHAT_BYTES)
    bodies = [chat_body(prose(_rng, 100), 1000, document) for _ in range(2 * _LONG_STREAMS)]
    # A second round would reuse the memory of the first.
    figure = _beside_smg(replace(settings, rounds=1), 0.1, lambda one: uvloop.run(case(one)), "kB")
    kilobytes = _LONG_CHAT_BYTES // 1000
    yield f"The memory of an open stream with a {kilobytes} KB prompt, over smg's", figure


def processes(settings: Settings) -> Rows:
    shares = []
    with contextlib.ExitStack() as stack:
        fleet = stack.enter_context(MockFleet(8, chunk_seconds=0.01))
        gateway = _start_gateway(stack, fleet, "--processes=4")
        for _ in range(settings.rounds):
            before = gateway.cpu_seconds_by_process()
            _cpu_micros(gateway, _chats(2000, 20), 4 * _CONNECTIONS)
            after = gateway.cpu_seconds_by_process()
            seconds = [end - start for start, end in zip(before, after, strict=True)]
            shares.append((max(seconds) / sum(seconds), seconds[0] / 2000, sum(seconds) / 2000))
        _check_predictions(gateway)
    busiest, first, total = map(statistics.median, zip(*shares, strict=True))
    figure = f"{busiest:.0%}; the coordinator takes {1e6 * first:,.0f} of {1e6 * total:,.0f} µs"
    yield "The busiest process's share with `--processes 4`, streams of 20 chunks", figure


def burst(settings: Settings) -> Rows:
    with contextlib.ExitStack() as stack:
        fleet = stack.enter_context(MockFleet(256, chunk_seconds=0.05))
        gateway = _start_gateway(stack, fleet)
        bodies = _chats(_BURST, system=fleet.system_prompt().text)
        started = time.monotonic()
        statuses = _send(gateway, bodies, _BURST)
        seconds = time.monotonic() - started
        ejections = gateway.log().count(" is down: ")
        if count_followed(gateway) < 256 and not ejections:
            raise WrongAnswerError("the gateway has lost the events of a worker in the burst")
    answers = f"{statuses[200]:,} got 200 and {statuses[429]:,} got 429 in {seconds:.0f} s"
    title = f"{_BURST:,} requests at once on 256 workers"
    yield title, f"{answers}; {ejections} workers were ejected"
