"""The same requests through the simulator, and through the gateway to worker processes."""

import contextlib
import random

import pytest

from kvatlas.routing.router import DEFAULT_POLICY
from kvatlas.simulate.reuse import ceiling
from kvatlas.simulate.run import simulate
from kvatlas.simulate.settings import SEGMENT, EngineConfig, FleetConfig
from kvatlas.simulate.trace import TraceRequest
from tests.support.net import kvatlas_process

PAGES = 256


def conversations(count):
    rng, chats, requests = random.Random(0), {}, []
    for number in range(count):
        chat = chats.setdefault(rng.randrange(10), [])
        if len(chat) == 2:
            chat.pop()
        segments = [*chat, number]
        chat[:] = segments
        requests.append(TraceRequest(number, SEGMENT * len(segments), 2, segments))
    return requests


async def test_the_simulated_hit_rate_is_that_of_real_workers(cluster):
    requests, hits = conversations(60), 0
    worker = f"worker --model tiny --served-model-name m --num-gpu-blocks-override {PAGES}".split()
    with contextlib.ExitStack() as stack:
        urls = [stack.enter_context(kvatlas_process(*worker))[1][0] for _ in range(2)]
        gateway = await cluster.gateway(*urls)
        for request in requests:
            tokens = [segment for segment in request.segments for _ in range(SEGMENT)]
            hits += (await gateway.ask(prompt=tokens, max_tokens=2, ignore_eos=True)).cached
    real = hits / sum(request.input_length for request in requests)
    simulated = simulate(
        requests, FleetConfig(2, 16 * PAGES), EngineConfig(), DEFAULT_POLICY
    ).hit_rate
    print(f"simulated {simulated:.1%}, real {real:.1%}")
    assert simulated == pytest.approx(real, abs=0.02)
    assert 0.2 < real < ceiling(requests, [0] * len(requests), 16) - 0.05, "evictions must matter"
