"""With tenants, blocks take a transfer path only after its canary has passed."""

import pytest

from tests.support.tenants import tenant_file
from tests.support.transfers import CHAT, TransferFleet, new_text, request_for


async def start(cluster, server, tmp_path, sender, receiver):
    tenants, keys = tenant_file(tmp_path, "owner", "stranger")
    return await TransferFleet.start(
        cluster, server(sender), server(receiver), tenants=tenants
    ), keys


async def verdicts(fleet, path):
    """Return each worker's verdict on one kind of transfer."""
    return [
        canary["verdict"]
        for worker in await fleet.gateway.workers()
        for canary in worker["isolation"]
        if canary["entry"].endswith(f"through a {path}")
    ]


async def drop_the_salt_of_transfers(body):
    if "kv_transfer_params" in body:
        body.pop("cache_salt", None)


@pytest.mark.parametrize("stream", [False, True])
async def test_a_handoff_keeps_tenants_apart(cluster, server, tmp_path, stream):
    pair, keys = await start(cluster, server, tmp_path, "prefill", "decode")
    streaming = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    body = request_for(CHAT, new_text(), **streaming)
    answers = []
    for name in "owner", "stranger", "owner":
        answers.append(await pair.right_answer(body, CHAT, keys[name]))
    assert await verdicts(pair, "handoff") == ["isolated"] * 2
    assert {answer.prefiller for answer in answers} == {pair.sender.url}
    assert [answer.cached > 0 for answer in answers] == [False, False, True]


async def test_a_pull_keeps_tenants_apart(cluster, server, tmp_path):
    peers, keys = await start(cluster, server, tmp_path, "peer", "other-peer")
    body = request_for(CHAT, new_text())
    answers = []
    for name in "owner", "stranger", "owner":
        await peers.indexed()
        answers.append(await peers.right_answer(body, CHAT, keys[name]))
    assert await verdicts(peers, "pull") == ["isolated"] * 2
    assert [(one.cached > 0, one.peer) for one in answers] == [
        (False, None),
        (False, None),
        (True, answers[0].worker),
    ]


@pytest.mark.parametrize("faulty", ["sender", "receiver"])
async def test_a_worker_that_loses_the_salt_in_handoffs_gets_none(
    cluster, server, tmp_path, faulty
):
    pair, keys = await start(cluster, server, tmp_path, "prefill", "decode")
    getattr(pair, faulty).on_request = drop_the_salt_of_transfers
    answer = await pair.right_answer(request_for(CHAT, new_text()), CHAT, keys["owner"])
    assert (answer.prefiller, answer.worker) == (None, pair.receiver.url)
    assert "isolated" not in (await verdicts(pair, "handoff"))[faulty == "receiver"]


async def test_a_decoder_that_files_the_blocks_without_their_salt_leaks(cluster, server, tmp_path):
    pair, keys = await start(cluster, server, tmp_path, "prefill", "decode")
    pair.sender.on_request = pair.receiver.on_request = drop_the_salt_of_transfers
    answer = await pair.right_answer(request_for(CHAT, new_text()), CHAT, keys["owner"])
    assert (answer.prefiller, await verdicts(pair, "handoff")) == (None, ["leak", "leak"])


async def test_a_worker_that_loses_the_salt_in_pulls_gets_none(cluster, server, tmp_path):
    peers, keys = await start(cluster, server, tmp_path, "peer", "other-peer")
    peers.receiver.on_request = drop_the_salt_of_transfers
    body = request_for(CHAT, new_text())
    for _ in range(2):
        await peers.indexed()
        assert (await peers.right_answer(body, CHAT, keys["owner"])).peer is None
    assert "isolated" not in await verdicts(peers, "pull")
