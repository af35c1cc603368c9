"""Compare the hit rate of two replicas with that of one, on the same traffic."""

import argparse
import asyncio
import contextlib
import random
import statistics

import aiohttp
import uvloop

from benchmarks.processes import Gateway, Process, kvatlas, valkey

_USERS = 16
_CONVERSATIONS = 4
_TURNS = 4
_DOCUMENTS = 12
_SETUPS = {"One replica": (1, False), "Two, with Valkey": (2, True), "Two, without": (2, False)}
"""Each set-up has a number of replicas, and says whether they share state."""


async def _user(
    session: aiohttp.ClientSession, gateways: list[Gateway], seed: str
) -> tuple[int, int]:
    """Hold one user's conversations, and return their cached tokens and their prompt tokens.

    Each conversation opens with one of a few documents. Any turn may reach any replica.
    """
    rng = random.Random(seed)
    cached = 0
    tokens = 0
    for _ in range(_CONVERSATIONS):
        prompt = random.Random(rng.randrange(_DOCUMENTS)).choices(range(256), k=384)
        for _ in range(_TURNS):
            prompt += rng.choices(range(256), k=rng.randint(32, 128))
            gateway = gateways[rng.randrange(2) % len(gateways)]
            body = {"prompt": prompt, "max_tokens": 4}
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
        flags = []
        if shared:
            store = stack.enter_context(valkey())
            flags.append(f"--shared-state=valkey://127.0.0.1:{store.port}")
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
    for position, name in enumerate(_SETUPS):
        rate = statistics.median(by_setup[position] for by_setup in rates)
        ratios = [by_setup[position] / by_setup[0] for by_setup in rates]
        spread = f"{min(ratios):.1%}-{max(ratios):.1%}"
        print(f"| {name} | {rate:.1%} | {statistics.median(ratios):.1%} ({spread}) |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    uvloop.run(run(parser.parse_args().rounds))
