"""The simulator agrees with a gateway and real worker processes that get the same requests."""

import contextlib
import random

import pytest

from kvatlas.routing.router import DEFAULT_POLICY
from kvatlas.simulate.requests import SEGMENT_TOKENS, TraceRequest
from kvatlas.simulate.reuse import ceiling
from kvatlas.simulate.run import simulate
from kvatlas.simulate.settings import EngineConfig, FleetConfig
from kvatlas.simulate.trace import read_trace
from tests.support.net import kvatlas_process

PAGES = 256


def conversations(count):
    """Return the turns of ten chats. From its third turn on, a chat edits its last message."""
    rng = random.Random(0)
    chats = {}
    requests = []
    for number in range(count):
        chat = chats.setdefault(rng.randrange(10), [])
        if len(chat) == 2:
            chat.pop()
        segments = [*chat, number]
        chat[:] = segments
        requests.append(TraceRequest(number, SEGMENT_TOKENS * len(segments), 2, segments))
    return requests


async def test_the_simulated_hit_rate_is_that_of_real_workers(cluster):
    requests = conversations(60)
    hits = 0
    worker = f"worker --model tiny --served-model-name m --num-gpu-blocks-override {PAGES}".split()
    with contextlib.ExitStack() as stack:
        urls = []
        for _ in range(2):
            _, [url], _ = stack.enter_context(kvatlas_process(*worker))
            urls.append(url)
        gateway = await cluster.gateway(*urls)
        for request in requests:
            tokens = [segment for segment in request.segments for _ in range(SEGMENT_TOKENS)]
            hits += (await gateway.ask(prompt=tokens, max_tokens=2, ignore_eos=True)).cached
    real = hits / sum(request.input_length for request in requests)
    fleet = FleetConfig(workers=2, cache_tokens=16 * PAGES)
    simulated = simulate(requests, fleet, EngineConfig(), DEFAULT_POLICY).hit_rate
    print(f"simulated {simulated:.1%}, real {real:.1%}")
    assert simulated == pytest.approx(real, abs=0.02)
    assert 0.2 < real < ceiling(requests, [0] * len(requests), 16) - 0.05, "evictions must matter"


async def test_a_recorded_trace_of_short_prompts_gives_the_real_hit_rate(cluster, tmp_path):
    workers = [await cluster.own_worker(model="tiny") for _ in range(2)]
    gateway = await cluster.gateway(*workers, record_trace=tmp_path / "trace")
    rng = random.Random(0)
    chats = [[7] * 150 for _ in range(6)]
    hits = tokens = 0
    for prompt in chats * 5:
        prompt += rng.choices(range(256), k=rng.randint(30, 200))
        hits += (await gateway.ask(model=None, prompt=prompt, max_tokens=2)).cached
        tokens += len(prompt)
    await gateway.stop()
    requests = read_trace(tmp_path / "trace").requests
    simulated = simulate(requests, FleetConfig(workers=2, rate=1), EngineConfig(), DEFAULT_POLICY)
    assert simulated.hit_rate == pytest.approx(hits / tokens, abs=0.02)
    assert hits / tokens > 0.6
