"""Salted chats of several turns give one server's cold answers, on every kind of model."""

import json
import random
import secrets
import shutil
import statistics

import pytest

from kvatlas.probing.answers import Logprobs, largest_gap, read_answer
from kvatlas.worker.memory import CacheSizes
from tests.support.models import FOLDER
from tests.support.tokenizer import write_tokenizer
from tests.support.transfers import (
    CHAT,
    COMPLETIONS,
    PEER,
    TransferFleet,
    new_text,
    nixl,
    request_for,
)

TURNS = 5


def logprobs_of(answer):
    content = [
        entry
        for event in answer.events
        for choice in event["choices"]
        for entry in (choice["logprobs"] or {}).get("content") or ()
    ]
    top = [{one["token"]: one["logprob"] for one in entry["top_logprobs"]} for entry in content]
    return Logprobs([entry["token"] for entry in content], top)


async def check_conversations(fleet, requests, noise):
    """Check the answers, the predictions, and that tokens have moved. `noise` is in nats."""
    rng = random.Random(0)
    run = secrets.token_hex(4)
    chats = [(f"{run}-{number % 3}", []) for number in range(requests // TURNS)]
    taps = fleet.sender, fleet.receiver
    moved = -sum([await fleet.fetched_tokens(tap) for tap in taps])
    wrong = []
    gaps = []
    transfers = hits = other_texts = 0
    for salt, messages in rng.sample(chats * TURNS, requests):
        messages.append({"role": "user", "content": new_text(rng.randint(20, 50))})
        body = request_for(CHAT, "", messages=messages, logprobs=True, top_logprobs=5)
        streaming = {"stream": True, "stream_options": {"include_usage": True}}
        await fleet.indexed()
        answer = await fleet.ask({**body, "cache_salt": salt, **rng.choice([{}, streaming])}, CHAT)
        cold_body = {**body, "cache_salt": secrets.token_hex()}
        cold = await fleet.ask_directly(fleet.receiver, cold_body, CHAT)
        assert cold.cached == 0
        gaps.append(largest_gap(logprobs_of(answer), logprobs_of(cold)))
        other_texts += answer.text != cold.text
        transfers += bool(answer.prefiller or answer.peer)
        hits += answer.cached > 0
        if answer.predicted != answer.cached:
            wrong.append((answer.predicted, answer.cached))
        messages.append({"role": "assistant", "content": answer.text})
    await fleet.sender_is_freed()
    moved += sum([await fleet.fetched_tokens(tap) for tap in taps])
    usual_gap = statistics.quantiles(gaps, n=10)[-1]
    print(
        f"\n{requests - len(wrong)} of {requests} predicted exactly, {hits} hits; "
        f"{transfers} transfers moved {moved:.0f} tokens; {other_texts} other texts; gaps: "
        f"median {statistics.median(gaps):.2g}, p90 {usual_gap:.2g}, largest {max(gaps):.2g}"
    )
    # In bfloat16, one server's own warm and cold answers differ by as much as a fault now and then.
    assert statistics.median(gaps) <= noise if noise else max(gaps) <= 1e-3
    assert noise or not other_texts
    assert len(wrong) <= requests // 100, wrong
    assert min(transfers, hits) >= requests // 2
    assert moved >= 16 * transfers


async def test_through_a_prefiller_and_a_decoder(pair, pytestconfig):
    is_real = pytestconfig.getoption("--prefill") is not None
    await check_conversations(pair, 100 if is_real else 20, pytestconfig.getoption("--noise"))


async def test_through_two_peers(peers, pytestconfig):
    is_real = pytestconfig.getoption("--peer") is not None
    await check_conversations(peers, 100 if is_real else 20, pytestconfig.getoption("--noise"))


HYBRID = {"model": "tiny-hybrid", "sizes": CacheSizes(block_size=64), "match_unit": 8}


@pytest.mark.parametrize("configs", [(nixl("producer"), nixl("consumer")), (PEER, PEER)])
async def test_on_a_hybrid_model(cluster, configs):
    workers = [await cluster.own_worker(transfers=config, **HYBRID) for config in configs]
    await check_conversations(await TransferFleet.start(cluster, *workers), 15, noise=0)


async def test_a_hybrid_resumes_inside_a_block_from_a_pulled_state(cluster):
    workers = [await cluster.own_worker(transfers=PEER, **HYBRID) for _ in range(2)]
    peers = await TransferFleet.start(cluster, *workers)
    tokens = [97 + number * number % 26 for number in range(190)]
    await peers.ask_directly(peers.sender, request_for(COMPLETIONS, tokens[:170], max_tokens=1))
    await peers.indexed()
    answer = await peers.right_answer(request_for(COMPLETIONS, tokens))
    assert (answer.peer, answer.predicted, answer.cached) == (peers.sender.url, 168, 168)


@pytest.mark.parametrize("configs", [(nixl("producer"), nixl("consumer")), (PEER, PEER)])
async def test_on_a_model_with_a_sliding_window(cluster, tmp_path, configs):
    model = write_tokenizer(shutil.copytree(FOLDER / "qwen3", tmp_path / "model"))
    workers = [await cluster.own_worker(model=model, transfers=config) for config in configs]
    fleet = await TransferFleet.start(cluster, *workers)
    tokens = [number * number % 97 for number in range(150)]
    for length in 1, 70, 97, 150:
        await fleet.indexed()
        answer = await fleet.right_answer(request_for(COMPLETIONS, tokens[:length]))
        assert answer.predicted == answer.cached
    assert answer.prefiller or answer.peer


async def test_every_length_around_the_edges_of_blocks_and_windows(pair, pytestconfig):
    """With a window of 64 and blocks of 32, vLLM's own handoff is wrong for 95 and 127 tokens."""
    for length in *range(93, 99), *range(125, 131):
        prompt = [secrets.randbelow(250) for _ in range(length)]
        body = request_for(COMPLETIONS, prompt, max_tokens=1, logprobs=5)
        answer = await pair.ask(body)
        cold = await pair.ask_directly(pair.receiver, {**body, "cache_salt": secrets.token_hex()})
        gap = largest_gap(
            *(read_answer(json.dumps(one.events[0])).logprobs for one in (answer, cold))
        )
        assert gap <= (pytestconfig.getoption("--noise") or 1e-4), length
        assert answer.prefiller or length % 32 == 31
    await pair.sender_is_freed()
