"""Measure the gateway before a large fleet, under many connections, and with several processes."""

import argparse
import asyncio
import contextlib
import random
import re
import statistics
import time
import urllib.request
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path

import uvloop

from benchmarks.load import Client, chat_body, prose
from benchmarks.mock_fleet import MockFleet, count_followed
from benchmarks.processes import Gateway, Process, peer_router, raise_file_limit

_Rows = list[tuple[str, str]]
_CONNECTIONS = 64
_CHUNKS = 16
_CHAT_BYTES = 1000
_OPEN_STREAMS = 1000
_BURST = 5000
_rng = random.Random(0)


def _chats(count: int, chunks: int = _CHUNKS, system: str | None = None) -> list[bytes]:
    return [chat_body(prose(_rng, _CHAT_BYTES), chunks, system) for _ in range(count)]


async def _cpu_seconds(router: Process, bodies: list[bytes], connections: int) -> float:
    """Return a router's CPU time for each of these requests, all of which it must serve."""
    with Client(router.url) as client:
        started = router.cpu_seconds()
        statuses = await client.send_all(bodies, connections)
        await asyncio.sleep(0.02)  # Let the router take in the last events.
        seconds = router.cpu_seconds() - started
    if statuses != {200: len(bodies)}:
        raise ValueError(f"{router.url} has answered with the statuses {statuses}")
    return seconds / len(bodies)


def _ratio(ours: Sequence[float], theirs: Sequence[float]) -> str:
    ratios = [one / other for one, other in zip(ours, theirs, strict=True)]
    micros = [f"{1e6 * statistics.median(seconds):,.0f}" for seconds in (ours, theirs)]
    spread = f"{min(ratios):.2f}-{max(ratios):.2f}"
    return f"{statistics.median(ratios):.2f}x ({spread}; {micros[0]} against {micros[1]} µs)"


def _metric(gateway: Gateway, pattern: str) -> float:
    """Return the sum of the gateway's samples whose name and labels match a pattern."""
    with urllib.request.urlopen(f"{gateway.admin}/metrics") as response:
        page = response.read().decode()
    return sum(map(float, re.findall(rf"^kvatlas_{pattern}\S* (\S+)$", page, re.MULTILINE)))


def _check_predictions(gateway: Gateway) -> None:
    """Raise unless the gateway has tokenized by itself, and has predicted the workers' hits."""
    exact = _metric(gateway, 'predictions_total{outcome="exact"')
    if exact < 0.9 * _metric(gateway, "predictions_total"):
        raise ValueError("under 90% of the gateway's predictions were exact")
    if _metric(gateway, 'predictions_total{outcome="over"'):
        raise ValueError("the gateway has predicted hits that the workers did not have")
    if _metric(gateway, 'tokenized_total{model="m",source="local"') < 0.5 * exact:
        raise ValueError("the gateway has not tokenized these requests itself")


async def _start_gateway(stack: contextlib.ExitStack, fleet: MockFleet, *flags: str) -> Gateway:
    gateway = stack.enter_context(fleet.gateway(*flags))
    fleet.wait_until_followed(gateway)
    while not _metric(gateway, 'tokenized_total{model="m",source="local"'):
        await _cpu_seconds(gateway, _chats(_CONNECTIONS), _CONNECTIONS)
    await _cpu_seconds(gateway, _chats(500), _CONNECTIONS)
    return gateway


async def _start_smg(stack: contextlib.ExitStack, fleet: MockFleet, peers: Path) -> Process:
    smg = stack.enter_context(peer_router(peers / "smg", fleet.worker_urls()))
    for _ in range(120):
        with contextlib.suppress(ValueError):
            await _cpu_seconds(smg, _chats(500), _CONNECTIONS)
            return smg
        await asyncio.sleep(0.5)
    raise ValueError("smg does not serve the mock workers")


async def _fleet_size(peers: Path, rounds: int) -> _Rows:
    """Every worker holds the system prompt, so every worker has a hit that must be weighed."""
    seconds: dict[int, list[float]] = {512: [], 8: []}
    with contextlib.ExitStack() as stack:
        fleets = {size: stack.enter_context(MockFleet(size)) for size in seconds}
        gateways = {size: await _start_gateway(stack, fleet) for size, fleet in fleets.items()}
        system = fleets[8].system_prompt().text
        for _ in range(rounds + 1):
            bodies = _chats(1000, system=system)
            for size, gateway in gateways.items():
                seconds[size].append(await _cpu_seconds(gateway, bodies, _CONNECTIONS))
        for gateway in gateways.values():
            _check_predictions(gateway)
    ratio = _ratio(seconds[512][1:], seconds[8][1:])
    return [("A gateway request at 512 workers, over one at 8", ratio)]


async def _beside_smg(
    peers: Path, rounds: int, pause: float, case: Callable[[Process], Awaitable[float]]
) -> str:
    """Run a case on the gateway and on smg in turn. Each has 8 workers of its own."""
    with contextlib.ExitStack() as stack:
        fleets = [stack.enter_context(MockFleet(8, chunk_seconds=pause)) for _ in range(2)]
        gateway = await _start_gateway(stack, fleets[0])
        smg = await _start_smg(stack, fleets[1], peers)
        seconds = [(await case(gateway), await case(smg)) for _ in range(rounds)]
        _check_predictions(gateway)
    return _ratio(*zip(*seconds, strict=True))


async def _small_chats(peers: Path, rounds: int) -> _Rows:
    async def case(router: Process) -> float:
        return await _cpu_seconds(router, _chats(2000), _CONNECTIONS)

    ratio = await _beside_smg(peers, rounds, 0.001, case)
    return [(f"A 1 KB chat at {_CONNECTIONS} connections, over smg's", ratio)]


async def _open_streams(peers: Path, rounds: int) -> _Rows:
    """The workers pause for so long that a router reads nearly every chunk by itself."""

    async def case(router: Process) -> float:
        short = await _cpu_seconds(router, _chats(_OPEN_STREAMS, 10), _OPEN_STREAMS)
        long = await _cpu_seconds(router, _chats(_OPEN_STREAMS, 70), _OPEN_STREAMS)
        return (long - short) / 60

    ratio = await _beside_smg(peers, rounds, 0.1, case)
    return [(f"A chunk with {_OPEN_STREAMS:,} streams open, over smg's", ratio)]


async def _processes(peers: Path, rounds: int) -> _Rows:
    shares = []
    with contextlib.ExitStack() as stack:
        fleet = stack.enter_context(MockFleet(8, chunk_seconds=0.01))
        gateway = await _start_gateway(stack, fleet, "--processes=4")
        for _ in range(rounds):
            before = gateway.cpu_seconds_by_process()
            await _cpu_seconds(gateway, _chats(2000, 20), 4 * _CONNECTIONS)
            after = gateway.cpu_seconds_by_process()
            seconds = [end - start for start, end in zip(before, after, strict=True)]
            shares.append((max(seconds) / sum(seconds), seconds[0] / 2000, sum(seconds) / 2000))
        _check_predictions(gateway)
    busiest, first, total = map(statistics.median, zip(*shares, strict=True))
    figure = f"{busiest:.0%} (the coordinator takes {1e6 * first:,.0f} of {1e6 * total:,.0f} µs)"
    return [("The busiest process's share with `--processes 4`, streams of 20 chunks", figure)]


async def _burst(peers: Path, rounds: int) -> _Rows:
    with contextlib.ExitStack() as stack:
        fleet = stack.enter_context(MockFleet(256, chunk_seconds=0.05))
        gateway = await _start_gateway(stack, fleet)
        bodies = _chats(_BURST, system=fleet.system_prompt().text)
        started = time.monotonic()
        with Client(gateway.url) as client:
            statuses = await client.send_all(bodies, _BURST)
        seconds = time.monotonic() - started
        ejections = gateway.log().count(" is down: ")
        if count_followed(gateway) < 256 and not ejections:
            raise ValueError("the gateway has lost the events of a worker in the burst")
    answers = f"{statuses[200]:,} got 200 and {statuses[429]:,} got 429 in {seconds:.0f} s"
    title = f"{_BURST:,} requests at once on 256 workers"
    return [(title, f"{answers}; {ejections} workers were ejected")]


CASES = {
    "fleet-size": _fleet_size,
    "small-chats": _small_chats,
    "open-streams": _open_streams,
    "processes": _processes,
    "burst": _burst,
}


def measure(peers: Path, rounds: int, cases: Sequence[str] = tuple(CASES)) -> _Rows:
    """Return each row's wording and its figure. `peers` is the folder that has smg."""
    raise_file_limit()
    return [row for name in cases for row in uvloop.run(CASES[name](peers, rounds))]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", type=Path, required=True, help="the folder that has smg")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--case", action="append", choices=CASES, help="run only this case")
    arguments = parser.parse_args()
    for title, figure in measure(arguments.peers, arguments.rounds, arguments.case or [*CASES]):
        print(f"| {title} | {figure} |")
