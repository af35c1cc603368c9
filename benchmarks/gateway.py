"""Compare the gateway's CPU time per request with smg's, vllm-router's and its own as a picker."""

import argparse
import asyncio
import contextlib
import itertools
import json
import random
import statistics
import sys
import time
from collections.abc import Callable
from io import BytesIO
from pathlib import Path

import aiohttp
import uvloop

from benchmarks.load import prose
from benchmarks.processes import Gateway, Process, free_port, peer_router

_CHUNKS = 16
_MANY_CHUNKS = 516
_ENVOY_CONFIG = Path(__file__).parents[1] / "deploy/helm/kvatlas/files/envoy.yaml"
_PICKERS = {"picker": "FULL_DUPLEX_STREAMED", "picker without response bodies": "NONE"}
_JSON = {"content-type": "application/json"}


def _body(texts: list[str], chunks: int = _CHUNKS, *, stream: bool = True) -> bytes:
    roles = itertools.cycle(["user", "assistant"])
    messages = [{"role": role, "content": text} for text, role in zip(texts, roles, strict=False)]
    return json.dumps(
        {"model": "m", "messages": messages, "stream": stream, "max_tokens": chunks}
    ).encode()


_Results = dict[str, list[dict[str, float]]]
"""These are the CPU seconds per request, by router, round and case."""

_Case = Callable[[random.Random], tuple[list[bytes], list[bytes]]]
"""A case returns the requests that fill the caches, and then the requests that are measured."""


def _follow_ups(rng: random.Random) -> tuple[list[bytes], list[bytes]]:
    """Return 20 long chats, and ten further turns of each."""
    chats = [[prose(rng, 2200) for _ in range(21)] for _ in range(20)]
    first = [_body(chat) for chat in chats]
    turns = []
    for chat in chats * 10:
        chat += [prose(rng, 400), prose(rng, 300)]
        turns.append(_body(chat))
    return first, turns


_CASES: dict[str, _Case] = {
    "small": lambda rng: ([], [_body([prose(rng, 1000)]) for _ in range(200)]),
    "long answer": lambda rng: ([], [_body([prose(rng, 1000)], _MANY_CHUNKS) for _ in range(8)]),
    "follow-up": _follow_ups,
    "new": lambda rng: ([], [_body([prose(rng, 50_000)]) for _ in range(100)]),
    "whole": lambda rng: ([], [_body([prose(rng, 50_000)], stream=False) for _ in range(100)]),
}
_ROWS = [
    ("A 1 KB chat, streamed", "small", "smg"),
    ("A 50 KB follow-up turn, streamed", "follow-up", "smg"),
    ("Each further chunk", "chunk", "smg"),
    ("A new 50 KB prompt", "whole", "vllm-router"),
    ("A new 50 KB prompt, streamed", "new", "vllm-router"),
]
"""Each row has a title, a case, and the peer with which the gateway is compared."""


async def _send(session: aiohttp.ClientSession, router: Process, body: bytes) -> list[float]:
    """Send a chat and check its answer. Return the time at which each piece arrived."""
    times = []
    answer = b""
    async with session.post(
        f"{router.url}/v1/chat/completions", data=BytesIO(body), headers=_JSON
    ) as response:
        async for piece in response.content.iter_any():
            times.append(time.perf_counter())
            answer += piece
    end = b"[DONE]" if b'"stream": true' in body[-50:] else b'"usage"'
    max_tokens = int(body[body.rindex(b" ") : -1])  # It is the last field of the body.
    if answer.count(b" word") != max_tokens or end not in answer:
        raise ValueError(f"{router.url} answered {response.status}: {answer[-300:]!r}")
    return times


async def _measure(
    session: aiohttp.ClientSession, router: Process, case: _Case, seed: int
) -> float:
    """Return the router's CPU seconds for each measured request of a case."""
    before, bodies = case(random.Random(seed))
    for body in before:
        await _send(session, router, body)
    started = router.cpu_seconds()
    for body in bodies:
        await _send(session, router, body)
    await asyncio.sleep(0.02)  # Let the router take in the last events.
    return (router.cpu_seconds() - started) / len(bodies)


async def _longest_pause(session: aiohttp.ClientSession, router: Process, seed: int) -> float:
    """Return the longest pause in another model's streams while a million-token prompt passes."""
    huge = _body([prose(random.Random(seed), 4_400_000)])
    small = _body(["Hello"], 100).replace(b'"m"', b'"other"')
    task = asyncio.create_task(_send(session, router, huge))
    pauses = [0.0]
    while not task.done():
        times = [time.perf_counter(), *await _send(session, router, small)]
        pauses += [later - earlier for earlier, later in itertools.pairwise(times)]
    await task
    return max(pauses)


def _mock(tokenizer: str, name: str = "m") -> Process:
    return Process([sys.executable, "-m", "benchmarks.mock", tokenizer, name, "{port}"])


def _peer(name: str, folder: Path, worker: Process, events: str) -> Process:
    flags = [] if name == "smg" else ["--kv-event-source", f"{worker.url}={events}"]
    return peer_router(folder / name, [worker.url], *flags)


def _start_picker(
    stack: contextlib.ExitStack, envoy: Path, worker: Process, response_mode: str
) -> Process:
    """Start a gateway behind Envoy. The result has Envoy's URL, and the gateway's CPU time."""
    picker_port = free_port()
    gateway = stack.enter_context(Gateway([worker], f"--picker-port={picker_port}"))
    text = _ENVOY_CONFIG.read_text().replace("9002", str(picker_port))
    text = text.replace("response_body_mode: NONE", f"response_body_mode: {response_mode}")
    config = text.replace("port_value: 8081", "port_value: {port}")
    command = [envoy, "--disable-hot-restart", "--concurrency", 1, "--config-yaml", config]
    gateway.url = stack.enter_context(Process(command)).url
    return gateway


async def _warm_up(session: aiohttp.ClientSession, router: Process) -> None:
    """Send requests until the router has found its worker, and has made its first checks."""
    for _ in range(120):
        with contextlib.suppress(ValueError):
            await _send(session, router, _body(["Hello"]))
            break
        await asyncio.sleep(0.5)
    await asyncio.sleep(3)
    for case in "small", "follow-up", "new":
        await _measure(session, router, _CASES[case], -1 - len(case) * 1000)


async def _start_routers(
    stack: contextlib.ExitStack,
    session: aiohttp.ClientSession,
    peers: Path,
    envoy: Path,
    tokenizer: str,
) -> dict[str, Process]:
    """Start each router before a worker of its own, so that it gets only its own events."""
    routers = {}
    for name in "kvatlas", "smg", "vllm-router":
        worker = stack.enter_context(_mock(tokenizer))
        async with session.get(f"{worker.url}/kv_event_sources") as response:
            events = (await response.json())["0"]["endpoint"]
        router = Gateway([worker]) if name == "kvatlas" else _peer(name, peers, worker, events)
        await _warm_up(session, stack.enter_context(router))
        routers[name] = router
    for name, response_mode in _PICKERS.items():
        worker = stack.enter_context(_mock(tokenizer))
        routers[name] = _start_picker(stack, envoy, worker, response_mode)
        await _warm_up(session, routers[name])
    return routers


async def _measure_rounds(
    session: aiohttp.ClientSession, routers: dict[str, Process], rounds: int
) -> _Results:
    """Run every case on the routers in turn, with the same requests for each router."""
    results: _Results = {name: [{} for _ in range(rounds)] for name in routers}
    for number in range(rounds):
        print(f"round {number + 1} of {rounds}", file=sys.stderr)
        for position, (case_name, case) in enumerate(_CASES.items()):
            seed = number * 100 + position
            for name, router in routers.items():
                results[name][number][case_name] = await _measure(session, router, case, seed)
    return results


async def _check_tokenizing(session: aiohttp.ClientSession, gateway: Gateway) -> None:
    """Exit unless the gateway has tokenized locally, and has never predicted too much."""
    async with session.get(f"{gateway.admin}/metrics") as response:
        metrics = await response.text()
    if 'outcome="over"' in metrics or 'source="local"' not in metrics:
        sys.exit("the gateway has not tokenized these requests correctly")


async def run(peers: Path, envoy: Path, tokenizer: str, rounds: int) -> None:
    async with aiohttp.ClientSession() as session:
        with contextlib.ExitStack() as stack:
            routers = await _start_routers(stack, session, peers, envoy, tokenizer)
            results = await _measure_rounds(session, routers, rounds)
            await _check_tokenizing(session, routers["kvatlas"])
        with (
            _mock(tokenizer) as worker,
            _mock(tokenizer, "other") as other,
            Gateway([worker, other]) as gateway,
        ):
            await _warm_up(session, gateway)
            pauses = [await _longest_pause(session, gateway, seed) for seed in range(rounds)]
    _report(results, pauses)


def _report(results: _Results, pauses: list[float]) -> None:
    for seconds in itertools.chain(*results.values()):
        seconds["chunk"] = (seconds["long answer"] - seconds["small"]) / (_MANY_CHUNKS - _CHUNKS)
    pickers = {name: results.pop(name) for name in _PICKERS}
    print(f"| CPU µs | {' | '.join(results)} | kvatlas as a share (range) |")
    print("|---|---|---|---|---|")
    for title, case, peer in _ROWS:
        figures = [
            f"{1e6 * statistics.median(seconds[case] for seconds in rounds):,.0f}"
            for rounds in results.values()
        ]
        ratios = [a[case] / b[case] for a, b in zip(results["kvatlas"], results[peer], strict=True)]
        share = f"{statistics.median(ratios):.2f} of {peer}'s ({min(ratios):.2f}-{max(ratios):.2f})"
        print(f"| {title} | {' | '.join(figures)} | {share} |")
    median = 1000 * statistics.median(pauses)
    worst = 1000 * max(pauses)
    print(f"Longest pause beside a million-token prompt: {median:.0f} ms (worst {worst:.0f})")
    print(f"\n| CPU µs, and as a share of the proxy's | {' | '.join(pickers)} |")
    print("|---|---|---|")
    for title, case, _ in _ROWS:
        cells = []
        for rounds in pickers.values():
            ratios = [a[case] / b[case] for a, b in zip(rounds, results["kvatlas"], strict=True)]
            microseconds = 1e6 * statistics.median(seconds[case] for seconds in rounds)
            spread = f"{min(ratios):.2f}-{max(ratios):.2f}"
            cells.append(f"{microseconds:,.0f}; {statistics.median(ratios):.2f} ({spread})")
        print(f"| {title} | {' | '.join(cells)} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", type=Path, required=True, help="the folder that has both peers")
    parser.add_argument("--envoy", type=Path, required=True)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    uvloop.run(run(arguments.peers, arguments.envoy, arguments.tokenizer, arguments.rounds))
