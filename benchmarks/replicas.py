"""The hit rate of two replicas beside that of one, on the same traffic and our own workers."""

import argparse
import asyncio
import contextlib
import random
import statistics

import aiohttp
import uvloop

from benchmarks.processes import Gateway, Process, kvatlas, valkey

_USERS, _CONVERSATIONS, _TURNS, _DOCUMENTS = 16, 4, 4, 12
_SETUPS = {"One replica": (1, False), "Two, with Valkey": (2, True), "Two, without": (2, False)}


async def _user(
    session: aiohttp.ClientSession, gateways: list[Gateway], seed: str
) -> tuple[int, int]:
    """Conversations that open with one of a few documents; any turn may reach any replica."""
    rng, cached, tokens = random.Random(seed), 0, 0
    for _ in range(_CONVERSATIONS):
        prompt = random.Random(rng.randrange(_DOCUMENTS)).choices(range(256), k=384)
        for _ in range(_TURNS):
            prompt += rng.choices(range(256), k=rng.randint(32, 128))
            gateway, body = (
                gateways[rng.randrange(2) % len(gateways)],
                {"prompt": prompt, "max_tokens": 4},
            )
            async with session.post(f"{gateway.url}/v1/completions", json=body) as response:
                usage = (await response.json())["usage"]
            cached += usage["prompt_tokens_details"]["cached_tokens"]
            tokens += usage["prompt_tokens"]
            await asyncio.sleep(rng.expovariate(2))
    return cached, tokens


async def _hit_rate(replicas: int, shared: bool, seed: int) -> float:
    with contextlib.ExitStack() as stack:
        command = kvatlas("worker", "--model=tiny", "--num-gpu-blocks-override=400")
        workers = [stack.enter_context(Process(command)) for _ in range(4)]
        flags = (
            [f"--shared-state=valkey://127.0.0.1:{stack.enter_context(valkey()).port}"]
            if shared
            else []
        )
        gateways = [stack.enter_context(Gateway(workers, *flags)) for _ in range(replicas)]
        async with aiohttp.ClientSession(raise_for_status=True) as session:
            results = await asyncio.gather(
                *(_user(session, gateways, f"{seed} {n}") for n in range(_USERS))
            )
    return sum(cached for cached, _ in results) / sum(tokens for _, tokens in results)


async def run(rounds: int) -> None:
    rates = [
        [await _hit_rate(*setup, seed) for setup in _SETUPS.values()] for seed in range(rounds)
    ]
    print("| | Hit rate | Of one replica's (range) |\n|---|---|---|")
    for at, name in enumerate(_SETUPS):
        rate, ratios = (
            statistics.median(one[at] for one in rates),
            [one[at] / one[0] for one in rates],
        )
        spread = f"{min(ratios):.1%}-{max(ratios):.1%}"
        print(f"| {name} | {rate:.1%} | {statistics.median(ratios):.1%} ({spread}) |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    uvloop.run(run(parser.parse_args().rounds))
