"""Stream through two replicas while workers, a replica and Valkey are killed and restarted.

With `--processes`, the replica that is restarted also loses a front process every few seconds.
A client cannot tell which front it has, so any connection to that replica may then break.

The run fails if a request fails, unless that request was in mid-stream on a killed process. It also
fails if load stays reserved at the end, or if the surviving replica's memory grows.
"""

import argparse
import asyncio
import contextlib
import itertools
import math
import os
import random
import signal
import statistics
import sys
import time
from collections import Counter

import aiohttp
import uvloop

from benchmarks.processes import Gateway, Process, kvatlas, valkey

_PAUSE_SECONDS = 15
_DOWN_SECONDS = 5
_FRONT_PAUSE_SECONDS = 7
_MAX_MEMORY_GROWTH = 1.03


class Soak:
    """The clients, the kills and the memory samples of one run."""

    def __init__(
        self, session: aiohttp.ClientSession, gateways: list[Gateway], seconds: float
    ) -> None:
        self.outcomes = Counter[str]()
        self.kills = Counter[str]()
        self.front_kills = 0
        self.memory: list[int] = []
        self._session = session
        self._gateways = gateways
        self._end = time.monotonic() + seconds
        self._down: Process | None = None
        self._front_lost_at: dict[Gateway, float] = {}
        """When a replica's last killed front was gone. It is infinite while that front dies."""

    async def converse(self, number: int) -> None:
        """Act as one client, whose prompt grows with each turn, until the run ends."""
        rng = random.Random(number)
        prompt: list[int] = []
        while time.monotonic() < self._end:
            prompt = prompt if len(prompt) < 200 else []
            prompt += rng.choices(range(256), k=rng.randint(20, 60))
            # A load balancer would also avoid the replica that is down.
            gateway = rng.choice([one for one in self._gateways if one is not self._down])
            body = {"prompt": prompt, "max_tokens": rng.randint(4, 16), "stream": True}
            self.outcomes[await self._stream(gateway, body | {"cache_salt": f"{number % 8}"})] += 1

    async def kill_in_turn(self, victims: list[Process]) -> None:
        for victim in itertools.cycle(victims):
            await asyncio.sleep(_PAUSE_SECONDS)
            if time.monotonic() > self._end - _DOWN_SECONDS:
                return
            victim.require_running()
            self._down = victim
            self.kills[victim.url] += 1
            victim.kill()
            await asyncio.sleep(_DOWN_SECONDS)
            await asyncio.to_thread(victim.start)
            self._down = None

    async def kill_fronts(self, gateway: Gateway) -> None:
        rng = random.Random(0)
        while time.monotonic() < self._end - _FRONT_PAUSE_SECONDS:
            await asyncio.sleep(_FRONT_PAUSE_SECONDS)
            # A gateway gives up if it loses a front while it starts, so that is not tried.
            has_started = gateway is not self._down and "kvatlas serves" in gateway.log()
            if has_started and (fronts := gateway.children()):
                front = rng.choice(fronts)
                self.front_kills += 1
                self._front_lost_at[gateway] = math.inf
                os.kill(front, signal.SIGKILL)
                # Until the process is gone, a client may still reuse one of its connections.
                while gateway is not self._down and front in gateway.children():  # noqa: ASYNC110
                    await asyncio.sleep(0.05)
                self._front_lost_at[gateway] = time.monotonic()

    async def sample_memory(self, gateway: Gateway) -> None:
        while time.monotonic() < self._end:
            self.memory.append(gateway.resident_bytes())
            await asyncio.sleep(1)

    async def _stream(self, gateway: Gateway, body: dict[str, object]) -> str:
        """Send one request, and return its outcome in words."""
        kills_before = self.kills.copy()
        began = time.monotonic()
        try:
            async with self._session.post(f"{gateway.url}/v1/completions", json=body) as response:
                worker = response.headers.get("x-kvatlas-worker", "")
                answer = await response.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            if self.kills[gateway.url] > kills_before[gateway.url]:
                return "on the killed replica"
            if began < self._front_lost_at.get(gateway, 0):
                return "on a replica whose front process was killed"
            return f"FAILED: {error!r}"
        if response.status == 200:
            if answer.endswith(b"[DONE]\n\n") and b'"error"' not in answer:
                return "complete"
            was_killed = self.kills[worker] > kills_before[worker]
            if was_killed and b'"choices"' in answer and b"worker_failed" in answer:
                return "in mid-stream on a killed worker, with an error event"
        # The fronts of a killed replica outlive it for a moment, and end their requests.
        if self.kills[gateway.url] > kills_before[gateway.url] and b"shutting_down" in answer:
            return "on the killed replica"
        return f"FAILED after {time.monotonic() - began:.0f} s: {response.status} {answer[-200:]!r}"


async def run(seconds: float, streams: int, processes: int) -> bool:
    """Run the soak test and print its figures. Tell whether it has passed."""
    with contextlib.ExitStack() as stack:
        command = kvatlas(
            "worker", "--model=tiny", "--max-num-seqs=48", "--num-gpu-blocks-override=2000"
        )
        workers = [stack.enter_context(Process(command)) for _ in range(3)]
        store = stack.enter_context(valkey())
        shared_state = f"--shared-state=valkey://127.0.0.1:{store.port}"
        flags = [shared_state, "--history=1000", f"--processes={processes}"]
        gateways = [stack.enter_context(Gateway(workers, *flags)) for _ in range(2)]
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout(120)
        ) as session:
            soak = Soak(session, gateways, seconds)
            victims = [workers[0], gateways[1], workers[1], store, workers[2]]
            await asyncio.gather(
                soak.kill_in_turn(victims),
                soak.kill_fronts(gateways[1]),
                soak.sample_memory(gateways[0]),
                *map(soak.converse, range(streams)),
            )
            await asyncio.sleep(6)
            left = 0
            replicas = []
            for gateway in gateways:
                gateway.require_running()
                async with session.get(f"{gateway.admin}/overview") as response:
                    overview = await response.json()
                replicas.append(overview["replicas"])
                for one in overview["workers"]:
                    left += one["requests_in_flight"] + one["other_requests"] + one["queued_tokens"]
    size = len(soak.memory) // 5
    fifths = [statistics.median(soak.memory[n * size : (n + 1) * size]) / 1e6 for n in range(5)]
    kills = [sum(soak.kills[one.url] for one in kind) for kind in (workers, gateways, [store])]
    kills.append(soak.front_kills)
    print("Kills: {} of workers, {} of a replica, {} of Valkey, {} of fronts".format(*kills))
    for outcome, count in soak.outcomes.most_common(20):
        print(f"{count:8,} {outcome}")
    print(f"Load left over: {left}; replicas that each one hears: {replicas}")
    print("The surviving replica's MB in each fifth of the run:", *(f"{mb:.1f}" for mb in fifths))
    failed = any(outcome.startswith("FAILED") for outcome in soak.outcomes)
    memory_is_flat = fifths[-1] <= _MAX_MEMORY_GROWTH * fifths[1]
    return not failed and not left and replicas == [2, 2] and memory_is_flat


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--streams", type=int, default=200)
    parser.add_argument("--processes", type=int, default=1, help="the fronts of each replica")
    arguments = parser.parse_args()
    has_passed = uvloop.run(run(arguments.seconds, arguments.streams, arguments.processes))
    sys.exit(0 if has_passed else 1)
