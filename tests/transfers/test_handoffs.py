"""A prefiller and a decoder give one worker's answers, whatever the request asks for."""

import secrets

import msgspec
import pytest

from kvatlas.gateway.observability.format import format_record
from kvatlas.gateway.observability.record import RequestRecord
from kvatlas.routing.transfers.rules import TransferMode, TransferRules
from tests.support.net import until
from tests.support.transfers import CHAT, COMPLETIONS, TransferFleet, new_text, request_for

ROUTES = [COMPLETIONS, CHAT, "/v1/responses", "/v1/messages"]
WITH_USAGE = {"stream": True, "stream_options": {"include_usage": True}}


async def test_roles_are_discovered(pair):
    assert [one["role"] for one in await pair.gateway.workers()] == ["prefill", "decode"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", ROUTES)
async def test_blocks_move_and_a_cold_request_reports_no_hit(pair, path, stream):
    streaming = WITH_USAGE if path in (COMPLETIONS, CHAT) else {"stream": True}
    body = request_for(
        path, new_text(), cache_salt=secrets.token_hex(), **streaming if stream else {}
    )
    before = await pair.fetched_tokens()
    cold = await pair.right_answer(body, path)
    assert (cold.prefiller, cold.worker) == (pair.sender.url, pair.receiver.url)
    assert cold.predicted == cold.cached == 0

    async def have_moved():
        return await pair.fetched_tokens() > before + 60

    await until(have_moved)
    await pair.indexed()
    warm = await pair.right_answer(body, path)
    assert warm.predicted == warm.cached > 0


async def test_a_prefiller_that_omits_its_hit_does_not_make_the_prompt_seem_cached(pair):
    async def omit(answer):
        del answer["kv_transfer_params"]["remote_prefill_cached_tokens"]

    pair.sender.on_answer = omit
    answer = await pair.right_answer(request_for(COMPLETIONS, new_text(), **WITH_USAGE))
    assert (answer.prefiller, answer.cached) == (pair.sender.url, 0)


@pytest.mark.parametrize(
    ("path", "limits"),
    [
        (COMPLETIONS, {"max_tokens": 9, "min_tokens": 5}),
        (CHAT, {"max_tokens": 9, "min_tokens": 5}),
        (CHAT, {"max_tokens": 9, "max_completion_tokens": 7}),
        ("/v1/responses", {"max_output_tokens": 9}),
        ("/v1/messages", {"max_tokens": 9}),
    ],
)
async def test_the_legs_differ_only_in_the_output_limits_of_the_first(pair, path, limits):
    generated = []

    async def count(answer):
        usage = answer["usage"]
        generated.append(usage.get("completion_tokens") or usage["output_tokens"])

    pair.sender.on_answer = count
    body = request_for(path, new_text(), cache_salt="a", **limits)
    await pair.right_answer(body, path)
    [first], [second] = pair.sender.transfers, pair.receiver.transfers
    assert generated == [1]
    assert body.items() <= second.items()
    assert {name: value for name, value in body.items() if name not in limits}.items() <= (
        first.items()
    )
    assert first["kv_transfer_params"] == {"do_remote_decode": True}


async def test_the_decoder_files_the_blocks_under_the_salt(pair):
    body = request_for(COMPLETIONS, new_text())
    await pair.right_answer({**body, "cache_salt": "owner"})
    assert (await pair.ask_directly(pair.receiver, body)).cached == 0
    assert (await pair.ask_directly(pair.receiver, {**body, "cache_salt": "owner"})).cached > 0


@pytest.mark.parametrize(
    "hazard",
    [
        {"prompt": ["a first prompt " * 10, "a second prompt " * 10]},
        {"n": 3, "temperature": 1e-3, "seed": 1, "top_k": 1},
        {"n": "3", "temperature": 1e-3, "seed": 1, "top_k": 1},
        {"prompt_logprobs": 1},
        {"echo": True, "logprobs": 1},
        {"truncate_prompt_tokens": -1},
    ],
    ids=str,
)
async def test_nothing_is_transferred_for_a_request_with_a_hazard(pair, hazard):
    answer = await pair.right_answer(request_for(COMPLETIONS, new_text(), **hazard))
    assert (answer.prefiller, answer.worker) == (None, pair.receiver.url)
    assert pair.sender.bodies == pair.receiver.transfers == []


@pytest.mark.parametrize(
    "fields",
    [
        {"kv_transfer_params": {"do_remote_decode": True}},
        {"kv_transfer_params": {"prompt_token_ids": [1, 2]}},
        {"bootstrap_room": 7},
    ],
    ids=str,
)
async def test_a_clients_own_transfer_fields_are_refused(pair, fields):
    answer = await pair.ask(request_for(COMPLETIONS, "a", **fields))
    assert (answer.status, answer.error["code"]) == (400, "forbidden_field")
    assert pair.sender.bodies == pair.receiver.bodies == []


async def test_a_decoders_own_parameters_never_reach_the_next_turns_prefiller(pair):
    """With `bidirectional_kv_xfer`, a rewritten history would then be answered from old blocks."""

    async def add_parameters(answer):
        answer["kv_transfer_params"] = {"do_remote_decode": True, "remote_block_ids": [[1]]}

    pair.receiver.on_answer = add_parameters
    text = new_text()
    first = await pair.right_answer(request_for(COMPLETIONS, text))
    await pair.right_answer(request_for(COMPLETIONS, f"{text} and another history"))
    sent = [body["kv_transfer_params"] for body in pair.sender.transfers]
    assert sent == [{"do_remote_decode": True}] * 2
    echoed = {"kv_transfer_params": first.events[0]["kv_transfer_params"]}
    assert (await pair.ask(request_for(COMPLETIONS, text, **echoed))).status == 400


async def test_without_remote_prefill_the_decoder_computes_and_clients_may_transfer(
    cluster, server
):
    rules = TransferRules(remote_prefill=TransferMode.NEVER)
    pair = await TransferFleet.start(
        cluster, server("prefill"), server("decode"), transfer_rules=rules
    )
    answer = await pair.right_answer(request_for(COMPLETIONS, new_text(), kv_transfer_params={}))
    assert (answer.prefiller, answer.worker) == (None, pair.receiver.url)
    own = {"kv_transfer_params": {"do_remote_decode": False, "remote_host": None}}
    assert (await pair.ask(request_for(COMPLETIONS, "a", **own))).status == 200
    assert pair.sender.bodies == []


async def test_auto_keeps_a_long_prefill_away_from_a_decoder_that_is_busy(cluster, server):
    pair = await TransferFleet.start(
        cluster, server("prefill"), server("decode"), transfer_rules=TransferRules()
    )
    assert (await pair.right_answer(request_for(COMPLETIONS, new_text()))).prefiller is None
    endless = request_for(COMPLETIONS, "a", max_tokens=4000, ignore_eos=True, stream=True)
    async with pair.session.post(pair.gateway.url + COMPLETIONS, json=endless) as stream:
        await stream.content.readany()
        long = await pair.ask(request_for(COMPLETIONS, new_text(600)))
        short = await pair.ask(request_for(COMPLETIONS, "Hi"))
    assert (long.prefiller, short.prefiller) == (pair.sender.url, None)


async def test_a_record_shows_both_legs_and_the_ways_that_were_weighed(pair):
    await pair.right_answer(request_for(COMPLETIONS, new_text()))
    record = msgspec.convert(await pair.gateway.last_record(), RequestRecord)
    assert (record.prefill_worker, record.worker) == (pair.sender.url, pair.receiver.url)
    assert record.transferred_tokens == record.prompt_tokens
    assert 0 < record.prefill_seconds < record.seconds
    text = format_record(record)
    assert f"prefill on {pair.sender.url}, which ended at" in text
    assert f"decode on {pair.receiver.url}, which fetched {record.prompt_tokens} tokens" in text
    assert "* remote prefill" in text
    assert "  compute locally" in text
    assert await pair.gateway.metric("transfers_total", kind="prefill", outcome="served") == 1


async def test_a_front_in_another_process_hands_off_and_frees_the_prefiller(cluster, server):
    pair = await TransferFleet.start(cluster, server("prefill"), server("decode"), processes=2)
    for stream in False, True:
        answer = await pair.right_answer(request_for(COMPLETIONS, new_text(), stream=stream))
        assert answer.prefiller == pair.sender.url
    refused = await pair.ask(request_for(COMPLETIONS, new_text(), max_tokens=10**6))
    assert refused.status == 400
    await pair.sender_is_freed()
