"""After each way in which a handoff can go wrong, the text is right and the prefiller is free."""

import asyncio
import json
import logging

import pytest
from aiohttp import web

from tests.support.net import free_port, kvatlas_process, until
from tests.support.tap import is_release
from tests.support.transfers import (
    COMPLETIONS,
    TransferFleet,
    leave_during,
    new_text,
    nixl,
    request_for,
)


async def outcomes(fleet):
    record = await fleet.gateway.last_record()
    return " ".join(attempt["outcome"] for attempt in record["failed_attempts"])


@pytest.mark.parametrize("stream", [False, True])
async def test_a_failed_load_is_retried_without_the_transfer(pair, stream):
    async def fail_loads(body):
        if "kv_transfer_params" in body and not is_release(body):
            body["kv_transfer_params"].update(remote_port=free_port(), remote_engine_id="gone")

    pair.receiver.on_request = fail_loads
    answer = await pair.right_answer(request_for(COMPLETIONS, new_text(), stream=stream))
    assert (answer.prefiller, answer.worker) == (None, pair.receiver.url)
    assert ("with an error event" if stream else "with 500") in await outcomes(pair)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("policy", ["fail", "recompute"])
async def test_a_prefiller_is_killed_between_the_legs(cluster, policy, stream):
    config = f"--kv-transfer-config={json.dumps(nixl('producer'))}"
    decoder = await cluster.own_worker(transfers=nixl("consumer", kv_load_failure_policy=policy))
    with kvatlas_process("worker", "--model=tiny", "--served-model-name=m", config) as started:
        process, [prefiller], _ = started
        pair = await TransferFleet.start(cluster, prefiller, decoder)

        async def kill(answer):
            process.kill()
            await asyncio.to_thread(process.wait)

        pair.sender.on_answer = kill
        body = request_for(COMPLETIONS, new_text(), stream=stream)
        answer = await pair.ask(body)
    assert answer.text == await pair.cold_text(body)
    assert (answer.prefiller is None) == (policy == "fail")


@pytest.mark.parametrize("error", [web.HTTPTooManyRequests, web.HTTPInternalServerError, None])
async def test_the_decoder_computes_if_the_prefiller_fails(pair, error):
    async def refuse(body):
        raise error

    if error is None:
        await pair.sender.stop()
    pair.sender.on_request = refuse
    answer = await pair.right_answer(request_for(COMPLETIONS, new_text()))
    assert (answer.prefiller, answer.worker) == (None, pair.receiver.url)


async def test_a_request_that_the_decoder_rejects_frees_the_prefiller(pair):
    answer = await pair.ask(request_for(COMPLETIONS, new_text(), max_tokens=10**6))
    assert (answer.status, len(pair.sender.transfers)) == (400, 1)
    await pair.sender_is_freed()


async def test_a_request_that_never_reaches_the_decoders_engine_frees_the_prefiller(pair):
    async def be_busy(body):
        if not is_release(body):
            raise web.HTTPTooManyRequests(text="{}")

    pair.receiver.on_request = be_busy
    answer = await pair.ask(request_for(COMPLETIONS, new_text()))
    assert (answer.status, len(pair.sender.transfers)) == (429, 1)
    await pair.sender_is_freed()


async def test_a_decoder_dies_between_the_legs_and_another_frees_the_prefiller(cluster, server):
    # The other decoder is the same server under a second URL.
    pair = await TransferFleet.start(cluster, server("prefill"), server("decode"), server("decode"))

    async def end_the_decoder(answer):
        await pair.receiver.stop()

    pair.sender.on_answer = end_the_decoder
    answer = await pair.right_answer(request_for(COMPLETIONS, new_text()))
    assert (answer.prefiller, answer.worker) == (pair.sender.url, server("decode"))
    assert len(pair.sender.transfers) == 2


async def test_the_prefiller_serves_alone_once_no_decoder_is_left(cluster):
    workers = [await cluster.own_worker(transfers=nixl(role)) for role in ("producer", "consumer")]
    pair = await TransferFleet.start(cluster, *workers)

    async def end_the_decoder(answer):
        await pair.receiver.stop()

    pair.sender.on_answer = end_the_decoder
    answer = await pair.right_answer(request_for(COMPLETIONS, new_text()))
    assert (answer.prefiller, answer.worker) == (None, pair.sender.url)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("stage", ["first request", "first answer", "second request"])
async def test_a_client_leaves(pair, stage, stream):
    tap = pair.receiver if stage == "second request" else pair.sender
    setattr(tap, "on_answer" if stage == "first answer" else "on_request", tap.hold)
    body = request_for(COMPLETIONS, new_text(), stream=stream)
    await leave_during(pair, body, tap.held.wait())
    await pair.gateway.every_worker(lambda worker: not worker["requests_in_flight"])
    if stage != "second request":
        tap.resume.set()
    await until(lambda: any(map(is_release, pair.sender.bodies + pair.receiver.bodies)))
    await pair.sender_is_freed()
    tap.on_request = tap.on_answer = None
    await pair.right_answer(body)


async def test_a_client_leaves_during_a_long_prefill_which_is_then_aborted(pair):
    was_aborted = asyncio.Event()

    async def never_end(body):
        try:
            await pair.sender.hold(body)
        except asyncio.CancelledError:
            was_aborted.set()
            raise

    pair.sender.on_request = never_end
    await leave_during(pair, request_for(COMPLETIONS, new_text()), pair.sender.held.wait())
    await until(was_aborted.is_set, 5)
    await pair.sender_is_freed()
    assert pair.receiver.bodies == []


async def test_a_client_leaves_while_the_decoder_generates(pair):
    endless = request_for(COMPLETIONS, new_text(), max_tokens=3000, ignore_eos=True, stream=True)
    async with pair.session.post(pair.gateway.url + COMPLETIONS, json=endless) as stream:
        await stream.content.readany()
    await pair.sender_is_freed()
    assert not any(map(is_release, pair.sender.bodies + pair.receiver.bodies))


async def outlast_the_lease(pair, tap):
    """Let a held handoff go on once its lease has ended, and other prompts have its blocks."""
    await tap.held.wait()

    async def has_ended():
        return await pair.expired_leases() > pair.expired_at_start

    await until(has_ended, 60)
    pair.expired_at_start += 1
    await pair.ask_directly(pair.sender, request_for(COMPLETIONS, new_text(200)))


@pytest.mark.parametrize("stream", [False, True])
async def test_a_handoff_that_comes_after_its_lease_is_dropped(cluster, server, stream):
    pair = await TransferFleet.start(cluster, server("short-lease-prefill"), server("decode"))
    pair.sender.on_answer = pair.sender.hold
    asking = asyncio.create_task(
        pair.right_answer(request_for(COMPLETIONS, new_text(), stream=stream))
    )
    await outlast_the_lease(pair, pair.sender)
    pair.sender.resume.set()
    answer = await asking
    assert (answer.prefiller, pair.receiver.transfers) == (None, [])
    assert "lease may be nearly over" in await outcomes(pair)


@pytest.mark.parametrize("stream", [False, True])
async def test_a_second_leg_that_is_held_up_beyond_the_lease_is_given_up(cluster, server, stream):
    pair = await TransferFleet.start(cluster, server("short-lease-prefill"), server("decode"))
    pair.receiver.on_request = pair.receiver.hold
    body = request_for(COMPLETIONS, new_text(), stream=stream)
    asking = asyncio.create_task(pair.ask(body))
    await outlast_the_lease(pair, pair.receiver)
    answer = await asking
    assert (answer.text, answer.prefiller) == (await pair.cold_text(body), None)
    assert "ended before the decoder had begun" in await outcomes(pair)
    await pair.sender_is_freed()


async def test_a_first_leg_that_queues_for_longer_than_the_lease_is_still_used(cluster, server):
    pair = await TransferFleet.start(cluster, server("short-lease-prefill"), server("decode"))
    pair.sender.on_request = pair.sender.hold
    asking = asyncio.create_task(pair.ask(request_for(COMPLETIONS, new_text())))
    await pair.sender.held.wait()
    # Another handoff's lease, which nobody reads, shows that so much time has passed.
    unread = {"max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}}
    await pair.ask_directly(pair.sender, request_for(COMPLETIONS, new_text(), **unread))
    await outlast_the_lease(pair, pair.sender)
    pair.sender.resume.set()
    assert (await asking).prefiller == pair.sender.url


async def test_an_answer_for_another_prompt_than_the_prefillers_is_not_passed_on(pair):
    """This is what a decoder with another chat template would give."""

    async def miscount(answer):
        answer["usage"]["prompt_tokens"] -= 3
        answer["choices"][0]["text"] = "wrong"

    pair.receiver.on_answer = miscount
    answer = await pair.right_answer(request_for(COMPLETIONS, new_text()))
    assert answer.worker == pair.sender.url
    assert "the prefiller saw" in await outcomes(pair)


async def test_a_prefiller_without_a_connector_is_reported_and_no_longer_used(pair, caplog):
    async def ignore_parameters(body):
        body.pop("kv_transfer_params", None)

    pair.sender.on_request = ignore_parameters
    with caplog.at_level(logging.ERROR):
        await pair.right_answer(request_for(COMPLETIONS, new_text()))
    assert "returns no kv_transfer_params" in caplog.text
    [problem] = (await pair.gateway.get("/overview"))["problems"]
    assert pair.sender.url in problem
    pair.sender.bodies.clear()
    answer = await pair.right_answer(request_for(COMPLETIONS, new_text()))
    assert (answer.prefiller, pair.sender.bodies) == (None, [])


async def test_a_request_that_alone_brings_no_parameters_takes_no_prefiller_out(pair):
    async def ignore_parameters(body):
        if body.get("user") == "odd":
            body.pop("kv_transfer_params", None)

    pair.sender.on_request = ignore_parameters
    odd = await pair.right_answer(request_for(COMPLETIONS, new_text(), user="odd"))
    usual = await pair.right_answer(request_for(COMPLETIONS, new_text()))
    assert (odd.prefiller, usual.prefiller) == (None, pair.sender.url)


MALFORMED = [
    {"kv_transfer_params": {"do_remote_prefill": True}},
    {"kv_transfer_params": {"do_remote_prefill": 1}},
    {"kv_transfer_params": {"do_remote_prefill": True, "remote_block_ids": [[1]]}},
    {"kv_transfer_params": {"remote_kv_source": "here"}},
    {"kv_transfer_params": "yes"},
    {"vllm_xargs": {"kv_transfer_params": "yes"}},
    {"sampling_params": {"extra_args": {"kv_transfer_params": {"do_remote_prefill": True}}}},
    {
        "prompt": ["a", "b"],
        "kv_transfer_params": {
            "remote_kv_source": {"kv_request_id": "a", "remote_host": "127.0.0.1", "remote_port": 1}
        },
    },
]


async def test_malformed_parameters_are_refused_by_a_gateway_without_transfers(cluster):
    engine = await cluster.engine()
    gateway = await cluster.gateway(engine)
    for fields in MALFORMED:
        reply = await gateway.ask(**{"prompt": "a", **fields})
        assert (reply.status, reply.body["error"]["code"]) == (400, "invalid_transfer_params")
    # The engines' JSON parser takes half of a surrogate pair, and the last of two equal names.
    data = (
        rb'{"prompt":"\ud800","kv_transfer_params":null,'
        rb'"kv\u005ftransfer_params":{"do_remote_prefill":true}}'
    )
    for route in "completions", "chat/completions/batch":
        for body in data, data.replace(rb"\ud800", b"a"):
            async with gateway.post(route, data=body) as response:
                assert response.status == 400
    assert engine.received == []
