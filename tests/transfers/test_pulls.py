"""A worker fetches a prefix from the peer that holds it, and answers as that peer would."""

import secrets

import pytest

from kvatlas.routing.transfers.rules import TransferMode, TransferRules
from tests.support.net import free_port, until
from tests.support.transfers import (
    CHAT,
    COMPLETIONS,
    PEER,
    TransferFleet,
    new_text,
    request_for,
)


async def warm_the_source(peers, body, path=COMPLETIONS):
    """Have the source compute a prompt, and wait until the gateway would pull it from there."""
    for _ in range(2):  # The second request gives vLLM time to fill its host tier.
        await peers.ask_directly(peers.sender, body, path)
    await peers.indexed()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", [COMPLETIONS, CHAT, "/v1/responses", "/v1/messages"])
async def test_a_prefix_is_pulled_and_predicted(peers, path, stream):
    body = request_for(path, new_text(), cache_salt=secrets.token_hex())
    await warm_the_source(peers, body, path)
    before = await peers.fetched_tokens()
    if stream:
        body |= {"stream": True, "stream_options": {"include_usage": True}}
    answer = await peers.right_answer(body, path)
    assert (answer.peer, answer.worker) == (peers.sender.url, peers.receiver.url)
    assert answer.predicted == answer.cached > 0

    async def have_moved():
        return await peers.fetched_tokens() == before + answer.cached

    await until(have_moved)
    assert (await peers.gateway.last_record())["pulled_from"] == peers.sender.url


async def test_a_prompt_that_ends_on_a_block_edge_is_predicted(peers):
    body = request_for(COMPLETIONS, [secrets.randbelow(250) for _ in range(128)])
    await warm_the_source(peers, body)
    answer = await peers.right_answer(body)
    assert answer.peer == peers.sender.url
    assert answer.predicted == answer.cached > 0


async def test_another_salt_pulls_nothing(peers):
    body = request_for(COMPLETIONS, new_text(), cache_salt="owner")
    await warm_the_source(peers, body)
    stranger = await peers.right_answer({**body, "cache_salt": "stranger"})
    assert (stranger.peer, stranger.cached) == (None, 0)
    assert (await peers.right_answer(body)).peer == peers.sender.url


async def test_a_cordoned_worker_keeps_its_conversations_warm(cluster, server):
    peers = await TransferFleet.start(
        cluster, server("peer"), server("other-peer"), transfer_rules=TransferRules()
    )
    text = new_text(150)
    await warm_the_source(peers, request_for(COMPLETIONS, text))
    stays = await peers.right_answer(request_for(COMPLETIONS, f"{text} and"))
    assert (stays.peer, stays.worker) == (None, peers.sender.url)
    await peers.cordon(peers.sender)
    await peers.indexed()
    moves = await peers.right_answer(request_for(COMPLETIONS, f"{text} and so on"))
    assert (moves.peer, moves.worker) == (peers.sender.url, peers.receiver.url)
    assert moves.predicted == moves.cached >= stays.cached


@pytest.mark.parametrize("hazard", ["prompts", "samples", "logprobs"])
async def test_nothing_is_pulled_for_a_request_with_a_hazard(peers, hazard):
    text = new_text()
    await warm_the_source(peers, request_for(COMPLETIONS, text))
    await peers.cordon(peers.sender)
    fields = {
        "prompts": {"prompt": [text, text]},
        "samples": {"n": 3, "temperature": 1e-3, "top_k": 1},
        "logprobs": {"prompt_logprobs": 1},
    }
    answer = await peers.right_answer(request_for(COMPLETIONS, text, **fields[hazard]))
    assert (answer.peer, peers.receiver.transfers) == (None, [])


async def test_a_worker_that_is_down_is_no_source(peers):
    body = request_for(COMPLETIONS, new_text())
    await warm_the_source(peers, body)
    await peers.sender.stop()
    await peers.gateway.every_worker(lambda one: one["up"] == (one["url"] != peers.sender.url))
    answer = await peers.right_answer(body)
    assert (answer.peer, answer.predicted, peers.receiver.transfers) == (None, 0, [])


async def test_no_worker_is_named_as_its_own_source(peers):
    body = request_for(COMPLETIONS, new_text())
    await warm_the_source(peers, body)
    await peers.cordon(peers.receiver)
    answer = await peers.right_answer(body)
    assert (answer.peer, answer.worker, peers.sender.transfers) == (None, peers.sender.url, [])


async def test_never_means_no_pull(cluster, server):
    rules = TransferRules(pull=TransferMode.NEVER)
    peers = await TransferFleet.start(
        cluster, server("peer"), server("other-peer"), transfer_rules=rules
    )
    body = request_for(COMPLETIONS, new_text())
    await warm_the_source(peers, body)
    await peers.cordon(peers.sender)
    answer = await peers.right_answer(body)
    assert (answer.peer, answer.cached) == (None, 0)


async def test_a_peer_that_cannot_be_reached_costs_only_hits_and_is_soon_left_alone(cluster):
    workers = [await cluster.own_worker(transfers=PEER) for _ in range(2)]
    wrong_address = f",peer=127.0.0.1:{free_port()}"
    peers = await TransferFleet.start(cluster, *workers, options=(wrong_address, ""))
    await peers.cordon(peers.sender)
    sources = []
    for _ in range(3):
        body = request_for(COMPLETIONS, new_text())
        await warm_the_source(peers, body)
        sources.append((await peers.right_answer(body)).peer)
    assert sources == [peers.sender.url, peers.sender.url, None]
    # The misses were the source's fault, so they disprove nothing that the receiver holds.
    assert await peers.gateway.metric("index_corrected_blocks_total") == 0
    await peers.indexed()
    again = await peers.right_answer(body)
    assert again.predicted == again.cached > 0
