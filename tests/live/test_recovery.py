"""Killing real vLLM servers and gateways under traffic. docs/development.md says how to run it."""

import contextlib
import json
import random
import threading
import time
import urllib.request
from typing import NamedTuple

from tests.live.servers import call, two_vllms
from tests.support.net import kvatlas_process

rng = random.Random(0)


@contextlib.contextmanager
def gateway(*workers):
    arguments = [f"--worker={worker}" for worker in workers]
    with kvatlas_process("serve", "--admin-port=0", *arguments) as (process, [url, _], _):
        yield url
        process.kill()


class Turn(NamedTuple):
    sent: float
    worker: str
    predicted: int
    cached: int
    reachable: int


class Conversation:
    SYSTEM = tuple(range(1000, 1100))

    def __init__(self):
        self.tokens, self.salt = list(self.SYSTEM), rng.choice([None, "a", "b"])

    def turn(self, url):
        reachable = len(self.tokens) // 32 * 32
        tokens = self.tokens + rng.choices(range(100, 40_000), k=70)
        body = {"prompt": tokens, "cache_salt": self.salt, "max_tokens": 1}
        headers, sent = {"content-type": "application/json"}, time.monotonic()
        request = urllib.request.Request(
            f"{url}/v1/completions", json.dumps(body).encode(), headers
        )
        with urllib.request.urlopen(request, timeout=60) as response:
            cached = json.load(response)["usage"]["prompt_tokens_details"]["cached_tokens"]
            worker = response.headers["x-kvatlas-worker"]
            predicted = int(response.headers["x-kvatlas-predicted-tokens"] or 0)
        self.tokens = tokens
        time.sleep(0.03)
        return Turn(sent, worker, predicted, cached, reachable)


def spread(workers, count=12):
    """Conversations that have had a turn, half of them on each worker."""
    conversations = [Conversation() for _ in range(count)]
    for number, conversation in enumerate(conversations):
        conversation.turn(workers[number % 2].url)
    return conversations


def report(title, turns):
    exact = sum(turn.predicted == turn.cached for turn in turns)
    share = sum(turn.cached for turn in turns) / sum(turn.reachable for turn in turns)
    print(f"\n{title}: {exact} of {len(turns)} exact, {share:.1%} of the reachable tokens hit")
    return exact == len(turns), share


def test_with_replay_a_restarted_worker_and_then_gateway_are_exact_again(request):
    with two_vllms(request, replay_endpoint="tcp://*:0") as workers:
        urls, conversations = [worker.url for worker in workers], spread(workers)
        turns, stop = [], threading.Event()

        def traffic(url):
            while not stop.wait(0.1):
                conversation = conversations.pop(0)
                turns.append(conversation.turn(url))
                conversations.append(
                    conversation if len(conversation.tokens) < 600 else Conversation()
                )

        with gateway(*urls) as url:
            (thread := threading.Thread(target=traffic, args=[url])).start()
            try:
                time.sleep(3)
                workers[0].kill()
                workers[0].start()
                workers[0].wait()
                healthy = time.monotonic()
                direct = spread(workers[:1] * 2, 4)  # stored before the gateway can have noticed
                conversations.extend(direct)
                time.sleep(15)
            finally:
                stop.set()
                thread.join()
        later = [turn for turn in turns if turn.sent > healthy]
        first = next(turn for turn in later if turn.worker == urls[0] and turn.predicted)
        print(f"\nfirst hit predicted there: {first.sent - healthy:.1f} s after /health")
        report("from its /health on", later)
        assert report("from 5 s on", [turn for turn in later if turn.sent > healthy + 5])[0]

        with gateway(*urls) as url:
            assert report("new gateway", [each.turn(url) for each in conversations * 2])[0]


def test_with_a_short_replay_a_relay_makes_a_new_gateway_exact_at_once(request):
    with contextlib.ExitStack() as stack:
        workers = stack.enter_context(
            two_vllms(request, replay_endpoint="tcp://*:0", buffer_steps=4)
        )
        specs = []
        for worker in workers:
            _, [url], _ = stack.enter_context(kvatlas_process("relay", "--source", worker.url))
            while call(f"{url}/status").json.get("view") != "exact":
                time.sleep(0.05)
            specs.append(f"{worker.url},recover={url}")
        conversations = spread(workers, 24)
        for _ in range(2):
            with gateway(*specs) as url:
                assert report("with a relay", [each.turn(url) for each in conversations]) == (
                    True,
                    1,
                )


def test_with_neither_a_new_gateway_has_the_hits_back_by_the_second_turn(request):
    with two_vllms(request) as workers:
        conversations = spread(workers, 24)
        with gateway(*(worker.url for worker in workers)) as url:
            rounds = [[each.turn(url) for each in conversations] for _ in range(3)]
        shares = [report(f"turn {n}", turns)[1] for n, turns in enumerate(rounds, 1)]
        assert min(shares[1:]) >= 0.95
        assert all(turn.predicted <= turn.cached for turns in rounds for turn in turns)
