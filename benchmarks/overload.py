"""Overload real `kvatlas worker` processes through a gateway, without a queue and with one."""

import argparse
import asyncio
import contextlib
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import aiohttp
import uvloop

from benchmarks.processes import Gateway, Process, kvatlas
from benchmarks.routing import header, row

_QUEUE_SECONDS = 60
_FLOOD_WORKERS = 2
_SLOTS = 4
_FLOOD_CLIENTS = 10 * _FLOOD_WORKERS * _SLOTS
_TENANTS = {
    "batch": ["--priority=low"],
    "chat": ["--priority=high"],
    "light": ["--weight=1"],
    "heavy": ["--weight=3"],
}


class _Answer(NamedTuple):
    first_token_seconds: float
    ended_at: float
    prompt_tokens: int
    predicted_tokens: int
    cached_tokens: int
    output_tokens: int


class _Client(NamedTuple):
    session: aiohttp.ClientSession
    url: str
    key: str = "none"

    async def ask(self, prompt: list[int], max_tokens: int, *, stream: bool) -> _Answer:
        body = {"prompt": prompt, "max_tokens": max_tokens, "ignore_eos": True, "stream": stream}
        if stream:
            body["stream_options"] = {"include_usage": True}
        headers = {"authorization": f"Bearer {self.key}"}
        began = time.monotonic()
        async with self.session.post(
            f"{self.url}/v1/completions", json=body, headers=headers
        ) as got:
            text = await got.content.readany()
            first_token_seconds = time.monotonic() - began
            text += await got.content.read()
        usage = json.loads(text.split(b"data: ")[-2] if stream else text)["usage"]
        return _Answer(
            first_token_seconds,
            time.monotonic(),
            usage["prompt_tokens"],
            int(got.headers["x-kvatlas-predicted-tokens"]),
            usage["prompt_tokens_details"]["cached_tokens"],
            usage["completion_tokens"],
        )


def _new_session() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), raise_for_status=True)


def _random_tokens(rng: random.Random, count: int) -> list[int]:
    return rng.choices(range(256), k=count)


@contextlib.contextmanager
def _workers(count: int, *flags: str) -> Iterator[list[Process]]:
    with contextlib.ExitStack() as stack:
        command = kvatlas("worker", "--model=tiny", *flags)
        yield [stack.enter_context(Process(command)) for _ in range(count)]


def _add_tenant(path: Path, name: str) -> str:
    command = [sys.executable, "-m", "kvatlas", "tenants", "add", name, f"--file={path}"]
    return subprocess.check_output([*command, *_TENANTS[name]], text=True).strip()


async def _keep_asking(client: _Client, answers: list[_Answer], stream: bool, pause: float) -> None:
    rng = random.Random()
    while True:
        prompt = _random_tokens(rng, 64)
        answers.append(await client.ask(prompt, rng.randint(32, 96), stream=stream))
        await asyncio.sleep(pause)


async def _flood(
    gateway: Gateway, clients: dict[str, int], stream: bool, seconds: float
) -> list[list[_Answer]]:
    """Run so many clients for each key. Return each key's answers from after a warm-up.

    A key with a single client stands for a chat, which streams and pauses between its requests.
    """
    answers: dict[str, list[_Answer]] = {key: [] for key in clients}
    async with _new_session() as session:
        tasks = []
        for key in clients:  # The first requests wait for the canaries.
            for is_streamed in True, False:
                await _Client(session, gateway.url, key).ask([1], 1, stream=is_streamed)
        for key, count in clients.items():
            client = _Client(session, gateway.url, key)
            options = (True, 0.1) if count == 1 else (stream, 0.0)
            tasks += [
                asyncio.create_task(_keep_asking(client, answers[key], *options))
                for _ in range(count)
            ]
        start = time.monotonic() + seconds / 3
        failed, _ = await asyncio.wait(
            tasks, timeout=4 * seconds / 3, return_when="FIRST_COMPLETED"
        )
        for task in tasks:
            task.cancel()
        await asyncio.gather(*failed)
    return [[one for one in of_key if one.ended_at > start] for of_key in answers.values()]


def _tokens(answers: list[_Answer]) -> int:
    return sum(one.prompt_tokens - one.cached_tokens + one.output_tokens for one in answers)


async def compare_floods(seconds: float) -> None:
    header(
        "Flood",
        "Queue",
        "The chat's median first token",
        "Tokens a second",
        "Weight 3 over weight 1",
    )
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "tenants.json"
        keys = {name: _add_tenant(path, name) for name in _TENANTS}
        with _workers(_FLOOD_WORKERS, f"--max-num-seqs={_SLOTS}") as workers:
            for stream in True, False:
                for queue_seconds in 0, _QUEUE_SECONDS:
                    flags = f"--tenants={path}", f"--queue-seconds={queue_seconds}"
                    with Gateway(workers, *flags) as gateway:
                        clients = {keys["batch"]: _FLOOD_CLIENTS, keys["chat"]: 1}
                        batch, chat = await _flood(gateway, clients, stream, seconds)
                        clients = {keys[name]: _FLOOD_CLIENTS // 2 for name in ("light", "heavy")}
                        light, heavy = await _flood(gateway, clients, stream, seconds)
                    median = statistics.median(one.first_token_seconds for one in chat)
                    row(
                        [
                            "Streamed" if stream else "Not streamed",
                            "Yes" if queue_seconds else "No",
                            f"{1000 * median:,.0f} ms",
                            f"{_tokens(batch + chat) / seconds:,.0f}",
                            f"{_tokens(heavy) / _tokens(light):.2f}",
                        ]
                    )


async def _converse(client: _Client, seed: int, pause: float) -> list[_Answer]:
    rng = random.Random(seed)
    prompt = _random_tokens(random.Random(0), 64) + _random_tokens(rng, 128)
    answers = []
    for _ in range(5):
        prompt += _random_tokens(rng, rng.randint(32, 96))
        answers.append(await client.ask(prompt, 16, stream=bool(seed % 2)))
        await asyncio.sleep(pause * rng.expovariate(1))
    return answers


async def compare_thrashing(seconds: float) -> None:
    header("Mean pause", "Queue", "Predictions too high", "Hit rate", "Seconds for all")
    for pause in 0.0, 0.1:
        for queue_seconds in 0, _QUEUE_SECONDS:
            with (
                _workers(3, "--num-gpu-blocks-override=160") as workers,
                Gateway(workers, f"--queue-seconds={queue_seconds}") as gateway,
            ):
                async with _new_session() as session:
                    client = _Client(session, gateway.url)
                    began = time.monotonic()
                    chats = [_converse(client, seed, pause) for seed in range(1, 65)]
                    answers = [one for chat in await asyncio.gather(*chats) for one in chat]
            too_high = statistics.mean(one.predicted_tokens > one.cached_tokens for one in answers)
            hits = sum(one.cached_tokens for one in answers)
            row(
                [
                    f"{pause:g} s",
                    "Yes" if queue_seconds else "No",
                    f"{too_high:.1%}",
                    f"{hits / sum(one.prompt_tokens for one in answers):.1%}",
                    f"{max(one.ended_at for one in answers) - began:.1f}",
                ]
            )


_PARTS: dict[str, Callable[[float], Awaitable[None]]] = {
    "floods": compare_floods,
    "thrashing": compare_thrashing,
}


async def run(parts: list[str], seconds: float) -> None:
    for part in parts:
        await _PARTS[part](seconds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=_PARTS, nargs="+", default=[*_PARTS])
    parser.add_argument("--seconds", type=float, default=15, help="the length of each flood")
    arguments = parser.parse_args()
    uvloop.run(run(arguments.only, arguments.seconds))
