"""Transfers when Envoy carries the request, and the gateway is its picker."""

import secrets

import pytest

from kvatlas.gateway.settings import PickerSettings
from tests.support.envoy import envoy
from tests.support.transfers import COMPLETIONS, TransferFleet, new_text, request_for

pytestmark = pytest.mark.parametrize("bodies", [True, False], ids=["bodies", "no bodies"])
STREAMING = {"stream": True, "stream_options": {"include_usage": True}}


async def behind_envoy(cluster, bodies, *workers):
    fleet = await TransferFleet.start(cluster, *workers, picker=PickerSettings())
    fleet.gateway.url = await cluster.enter(envoy(fleet.gateway.picker, bodies))
    return fleet


async def test_a_prefix_is_pulled(cluster, server, bodies):
    peers = await behind_envoy(cluster, bodies, server("peer"), server("other-peer"))
    for options in {}, STREAMING:
        body = request_for(COMPLETIONS, new_text(), cache_salt=secrets.token_hex())
        for _ in range(2):  # The second request gives vLLM time to fill its host tier.
            await peers.ask_directly(peers.sender, body)
        await peers.indexed()
        answer = await peers.right_answer(body | options)
        assert (answer.peer, answer.worker) == (peers.sender.url, peers.receiver.url)
        assert answer.predicted == answer.cached > 0


async def test_the_picker_runs_the_first_leg_of_a_handoff_itself(cluster, server, bodies):
    pair = await behind_envoy(cluster, bodies, server("prefill"), server("decode"))
    before = await pair.fetched_tokens()
    for options in {}, STREAMING:
        answer = await pair.right_answer(request_for(COMPLETIONS, new_text(), **options))
        assert (answer.prefiller, answer.worker) == (pair.sender.url, pair.receiver.url)
    assert await pair.fetched_tokens() > before
