"""SGLang's handoff, on stand-ins. tests/live/test_sglang_pair.py does the same on real servers."""

import asyncio
import json

import pytest
from aiohttp import web

from tests.support.net import until
from tests.support.sglang import SglangPart
from tests.support.tenants import tenant_file

PROMPT = "x" * 100


@pytest.fixture
async def parts(cluster):
    rooms = {}
    servers = [cluster.stopped_engine(kind=SglangPart) for _ in range(2)]
    for server, mode in zip(servers, ["prefill", "decode"], strict=True):
        server.mode = mode
        server.rooms = rooms
        await server.start()
    return servers


async def test_both_legs_get_one_body_with_a_new_room(cluster, parts):
    prefiller, decoder = parts
    gateway = await cluster.gateway(*parts)
    hijack = {"x-override-bootstrap-room": "1"}
    replies = [await gateway.ask(prompt=PROMPT, max_tokens=5, headers=hijack) for _ in range(2)]
    assert [(one.worker, one.predicted, one.cached) for one in replies] == [
        (decoder.url, 0, 0),
        (decoder.url, 96, 96),
    ]
    firsts, seconds = ([json.loads(raw) for raw, _ in one.received] for one in parts)
    assert firsts == seconds
    assert len({body["bootstrap_room"] for body in firsts}) == 2
    assert (firsts[0]["bootstrap_host"], firsts[0]["bootstrap_port"]) == ("127.0.0.1", 8123)
    assert not any(hijack.keys() & dict(headers).keys() for _, headers in prefiller.received)


@pytest.mark.parametrize("failing", [0, 1])
async def test_if_one_leg_fails_the_other_is_ended_and_the_client_is_told(cluster, parts, failing):
    other = parts[1 - failing]

    async def fail(request, body):
        await until(lambda: other.in_flight)
        raise web.HTTPInternalServerError

    parts[failing].answer = fail
    gateway = await cluster.gateway(*parts)
    async with asyncio.timeout(5):
        reply = await gateway.ask(prompt=PROMPT)
    assert (reply.status, reply.body["error"]["code"]) == (502, "transfer_failed")
    await until(lambda: not other.in_flight)
    assert other.cancelled


async def test_another_prefiller_takes_over_from_one_that_has_died(cluster, parts):
    spare = cluster.stopped_engine(kind=SglangPart)
    spare.mode = "prefill"
    spare.rooms = parts[0].rooms
    gateway = await cluster.gateway(*parts, await spare.start(), poll_seconds=60)
    await parts[0].stop()
    for _ in range(2):
        assert (await gateway.ask(prompt=PROMPT)).status == 200
    assert len(spare.received) == 2


async def test_a_client_that_leaves_ends_both_legs(cluster, parts):
    parts[0].before_prefill = asyncio.Event()
    gateway = await cluster.gateway(*parts)
    asking = asyncio.create_task(gateway.ask(prompt=PROMPT))
    await until(lambda: all(one.in_flight for one in parts))
    asking.cancel()
    await until(lambda: all(one.cancelled for one in parts))


async def test_what_the_pair_cannot_do_is_refused_unless_a_single_server_can(cluster, parts):
    reply = await (await cluster.gateway(*parts)).ask(prompt=PROMPT, n=2)
    assert (reply.status, reply.body["error"]["code"]) == (400, "not_supported")
    assert "n above 1" in reply.body["error"]["message"]
    single = await cluster.engine(kind=SglangPart)
    reply = await (await cluster.gateway(*parts, single)).ask(prompt=PROMPT, n=2)
    assert (reply.status, reply.worker) == (200, single.url)


@pytest.mark.parametrize("loses_salt", [False, True])
async def test_tenants_are_served_only_if_the_pair_keeps_salts_apart(
    cluster, parts, tmp_path, loses_salt
):
    parts[0].loses_salt = loses_salt
    tenants, keys = tenant_file(tmp_path, "owner", "stranger")
    gateway = await cluster.gateway(*parts, tenants=tenants)
    names = "owner", "stranger", "owner"
    replies = [await gateway.ask(prompt=PROMPT, headers=keys[name]) for name in names]
    if loses_salt:
        assert {one.body["error"]["code"] for one in replies} == {"route_not_isolated"}
    else:
        assert [one.cached for one in replies] == [0, 0, 96]
