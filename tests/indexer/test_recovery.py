"""These tests break event streams on real sockets.

They include every stream scenario that was tried on Dynamo's indexer.
"""

import contextlib
import json

import aiohttp
import msgspec
import pytest
from aiohttp import web

from kvatlas import LocalIndexer
from kvatlas.feeds.endpoint import Endpoint, Side
from kvatlas.index.recovery import stream
from kvatlas.indexer.schema import Register
from kvatlas.relay import app as relay
from tests.support.net import free_port, until
from tests.support.wire import CLEARED, removed, stored, tokens

TOKENS = tokens(4)
OTHER_TOKENS = tokens(4, 100)
PARTS = [stored([1], TOKENS[:4]), stored([2], TOKENS[4:8], 1), stored([3, 4], TOKENS[8:], 2)]
WHOLE = stored([1, 2, 3, 4], TOKENS)
OTHER = stored([11, 12, 13, 14], OTHER_TOKENS)


@pytest.fixture(autouse=True)
def short_timeouts(monkeypatch):
    monkeypatch.setattr(stream, "IDLE_SECONDS", 0.2)
    monkeypatch.setattr(stream, "RECOVERY_TIMEOUT_SECONDS", 1.0)


@pytest.fixture
async def start_relay():
    async with contextlib.AsyncExitStack() as stack:

        async def start(engine, **settings):
            source = Endpoint(engine.address, Side.CONNECT)
            settings = {"buffer_size": 2, **settings}
            running = relay.running(
                relay.RelaySettings(source=source, host="127.0.0.1", port=0, **settings)
            )
            url = await stack.enter_async_context(running)
            await engine.subscribed()
            return url

        yield start


@pytest.fixture
async def serve():
    """Start servers that answer each GET with a function of its path and query."""
    async with contextlib.AsyncExitStack() as stack:

        async def start(answer):
            async def handle(request):
                return web.Response(text=answer(request.path, request.query))

            runner = web.ServerRunner(web.Server(handle))
            await runner.setup()
            stack.push_async_callback(runner.cleanup)
            port = free_port()
            await web.TCPSite(runner, "127.0.0.1", port).start()
            return f"http://127.0.0.1:{port}"

        yield start


@pytest.fixture(params=["replay", "replay without topic", "relay"])
async def source(request, indexer, start_relay):
    """Return an engine, and the fields that register its recovery source."""
    engine = indexer.replayer(topic=request.param != "replay without topic")
    if request.param == "relay":
        url = await start_relay(engine, replay=Endpoint(engine.replay, Side.CONNECT))
        return engine, {"recover_endpoint": url}
    return engine, {"replay_endpoint": engine.replay}


async def wait_until_exact(indexer):
    async def exact():
        return await indexer.view() == "exact"

    await until(exact)


async def test_a_gap_a_lost_last_batch_and_a_truncated_one_are_repaired(indexer, source):
    engine, fields = source
    await indexer.register(publisher=engine, **fields)
    for number, event in enumerate(PARTS):
        engine.send(event, lose=number == 1)
    await indexer.matches(TOKENS, 16)
    engine.send(removed(4, 3), lose=True)
    await indexer.matches(TOKENS, 8)
    engine.send(OTHER, lose=True)
    engine.socket.send_multipart([*engine.buffer[-1][:2], engine.buffer[-1][2][:20]])
    await indexer.matches(OTHER_TOKENS, 16)
    await indexer.matches(TOKENS, 8)
    await wait_until_exact(indexer)


async def test_a_late_joiner_learns_what_is_there_without_any_traffic(indexer, source):
    engine, fields = source
    for event in PARTS:
        engine.send(event)
    await indexer.register(publisher=engine, **fields)
    await indexer.matches(TOKENS, 16)
    await wait_until_exact(indexer)


@pytest.mark.parametrize("missed", [0, 1, 3, 5])
async def test_a_restart_is_followed_however_many_of_its_batches_are_missed(
    indexer, source, missed
):
    engine, fields = source
    await indexer.register(publisher=engine, **fields)
    for event in PARTS:
        engine.send(event)
    await indexer.matches(TOKENS, 16)
    engine.close()
    await indexer.matches(TOKENS, 0)
    engine = indexer.replayer(engine.address, engine.replay)
    for _ in range(missed):
        engine.send(stored([11], OTHER_TOKENS[:4]), lose=True)
    await engine.subscribed()
    engine.send(OTHER)
    await indexer.matches(OTHER_TOKENS, 16)
    await indexer.matches(TOKENS, 0)
    await wait_until_exact(indexer)


@pytest.mark.parametrize("events", [[OTHER], [OTHER, CLEARED, OTHER], [*[removed(9)] * 4, OTHER]])
async def test_without_a_source_a_restart_forgets_and_is_followed(indexer, events):
    engine = await indexer.register()
    for event in PARTS:
        engine.send(event)
    await indexer.matches(TOKENS, 16)
    engine.seq = 0
    for event in events:
        engine.send(event)
    await indexer.applied(engine)
    await indexer.matches(OTHER_TOKENS, 16)
    await indexer.matches(TOKENS, 0)


@pytest.mark.parametrize("trouble", ["no replay", "too short", "silent"])
async def test_a_lost_removal_that_cannot_be_fetched_leaves_a_partial_view(indexer, trouble):
    engine = indexer.replayer(steps=1)
    engine.silent = trouble == "silent"
    fields = {} if trouble == "no replay" else {"replay_endpoint": engine.replay}
    await indexer.register(publisher=engine, **fields)
    bystander = await indexer.register(2)
    engine.send(WHOLE)
    await indexer.matches(TOKENS, 16)
    engine.send(removed(1), lose=True)
    engine.send(OTHER)
    bystander.send(WHOLE)
    await indexer.matches(TOKENS, 16, instance=2)
    await indexer.matches(OTHER_TOKENS, 16)
    await indexer.matches(TOKENS, 0)
    assert await indexer.view() == "partial"


async def test_an_engine_that_hangs_with_its_sockets_open_is_noticed(indexer):
    engine = indexer.replayer()
    engine.send(WHOLE)
    await indexer.register(publisher=engine, replay_endpoint=engine.replay)
    await indexer.matches(TOKENS, 16)
    engine.silent = True
    await indexer.matches(TOKENS, 0)
    engine.silent = False
    await indexer.matches(TOKENS, 16)


async def test_an_engines_own_journal_is_used_when_its_replay_is_too_short(indexer, serve):
    engine = indexer.replayer(steps=1)
    journal = LocalIndexer(99, 4, 1)
    for seq, event in enumerate(PARTS):
        journal.apply_stored(
            seq, event["token_ids"], event["block_hashes"], event["parent_block_hash"]
        )
        engine.send(event)
    url = await serve(lambda _, query: journal.get_events_json(*map(int, query.values())))
    await indexer.register(publisher=engine, replay_endpoint=engine.replay, recover_endpoint=url)
    await indexer.matches(TOKENS, 16)
    await wait_until_exact(indexer)


@pytest.mark.parametrize(
    "answer",
    [
        '{"Error":"off"}',
        "<html>",
        '{"TreeDump":{"events":[7]}}',
        f'{{"TreeDump":{{"events":[],"last_event_id":{2**64}}}}}',
        "{}",
    ],
)
async def test_live_events_are_still_applied_when_the_journal_is_unusable(
    indexer, serve, answer, caplog
):
    engine = indexer.publisher()
    await indexer.register(publisher=engine, recover_endpoint=await serve(lambda *_: answer))
    engine.seq = 5
    engine.send(WHOLE)
    await indexer.matches(TOKENS, 16)
    assert await indexer.view() == "partial"
    assert "/kv_recover failed" in caplog.text


async def test_a_relay_passes_on_a_repaired_stream_and_a_lost_connection(indexer, start_relay):
    engine = indexer.replayer()
    address = f"tcp://127.0.0.1:{free_port()}"
    url = await start_relay(engine, replay=Endpoint(engine.replay, Side.CONNECT), publish=address)
    await indexer.post("/register", instance_id=1, endpoint=address, model_name="m", block_size=4)

    async def flows():
        engine.send(CLEARED)
        return await indexer.view() == "exact"

    await until(flows)
    for number, event in enumerate(PARTS):
        engine.send(event, lose=number == 1)
    await indexer.matches(TOKENS, 16)
    async with aiohttp.request("GET", f"{url}/kv_recover?start=-1") as response:
        assert response.status == 400
    stepped_back = [b"", engine.seq.to_bytes(8), msgspec.msgpack.encode([-5.0, [removed(4)], 0])]
    engine.buffer.append(stepped_back)
    engine.socket.send_multipart(stepped_back)
    await indexer.matches(TOKENS, 12)
    engine.close()
    await indexer.matches(TOKENS, 0)
    async with aiohttp.request("GET", f"{url}/kv_recover") as response:
        assert "not up to date" in (await response.json())["Error"]


async def test_a_replica_takes_over_a_peers_workers_and_blocks(start_indexer):
    first = await start_indexer()
    engine = await first.register(pod_name="pod")
    engine.send(stored([1, 2, 3, 4], TOKENS, extra_keys=[["s"], None, None, None]), removed(2))
    await first.applied(engine)
    second = await start_indexer(peers=[f"http://127.0.0.1:{free_port()}", first.url])
    assert await second.view() == "exact"
    assert await second.get("/dump") == await first.get("/dump")
    body = {"endpoint": engine.address, "model_name": "m", "block_size": 4, "pod_name": "pod"}
    # An inherited listener may be registered once more, but not twice.
    assert (await second.post("/register", instance_id=1, **body))[0] == 201
    assert (await second.post("/register", instance_id=1, **body))[0] == 409
    engine.send(stored([2], TOKENS[4:8], 1))
    await second.matches(TOKENS, 16, cache_salt="s")
    await second.matches(TOKENS, 0)


async def test_a_replica_that_cannot_reach_the_engine_takes_no_blocks(start_indexer):
    first = await start_indexer()
    engine = await first.register()
    engine.send(WHOLE)
    await first.applied(engine)
    nowhere = Register(1, f"tcp://127.0.0.1:{free_port()}", "m", 4)
    second = await start_indexer(peers=[first.url], workers=[nowhere])
    await second.matches(TOKENS, 0)
    assert await second.view() == "partial"


async def test_a_dynamo_peer_gives_a_partial_start(start_indexer, serve):
    first = await start_indexer()
    engine = await first.register()
    engine.send(WHOLE)
    await first.applied(engine)
    dump = await first.get("/dump")
    del dump["m:default"]["streams"], dump["m:default"]["salt_scheme"]
    pages = {"/dump": dump, "/workers": await first.get("/workers")}
    second = await start_indexer(peers=[await serve(lambda path, _: json.dumps(pages[path]))])
    await second.matches(TOKENS, 16)
    assert await second.view() == "partial"
    engine.send(removed(4))
    await second.matches(TOKENS, 12)
