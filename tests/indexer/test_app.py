import json

import pytest
from prometheus_client.parser import text_string_to_metric_families

from kvatlas import Prompt
from kvatlas.index.journal.snapshot import MAX_RUN
from kvatlas.keys import SaltScheme, block_hashes
from tests.support.net import free_port
from tests.support.wire import PLAIN, removed, scope, stored, tokens

TOKENS = tokens(4)


async def register_and_send(indexer, *events, **fields):
    publisher = await indexer.register(**fields)
    publisher.send(*events)
    await indexer.applied(publisher)
    return publisher


async def query_instance(indexer, path="/query", **fields):
    status, answer = await indexer.post(path, model_name="m", **fields)
    assert status == 200, answer
    return answer["instances"].get("1")


async def test_an_answer_has_cached_tokens_and_the_pods_name(indexer):
    await register_and_send(
        indexer, stored([1, 2, 3, 4], TOKENS), pod_name="pod-1", engine="vllm", match_unit=4
    )
    found = await query_instance(indexer, token_ids=TOKENS)
    assert found["longest_matched"] == 16
    assert found["cached_tokens"] == 12
    assert found["pod_name"] == "pod-1"


async def test_salt_adapter_and_media_are_all_needed_for_a_hit(indexer):
    keys = [["a", ["image", 1], "s"]]
    await register_and_send(indexer, stored([1], TOKENS[:4], lora_name="a", extra_keys=keys))
    owner = {
        "lora_name": "a",
        "cache_salt": "s",
        "media": [{"id": "image", "offset": 1, "length": 2}],
    }
    assert (await query_instance(indexer, token_ids=TOKENS, **owner))["cached_tokens"] == 4
    for left_out in owner:
        assert await query_instance(indexer, token_ids=TOKENS, **{**owner, left_out: None}) is None


@pytest.mark.parametrize("scheme", SaltScheme)
async def test_hashes_may_be_signed_or_unsigned(start_indexer, scheme):
    indexer = await start_indexer(salt_scheme=scheme)
    await register_and_send(
        indexer, stored([1, 2, 3, 4], TOKENS, extra_keys=[["s"], None, None, None])
    )
    unsigned = block_hashes(Prompt(TOKENS, scope(salt="s")), 4, salt_scheme=scheme)
    signed = [value - 2**64 if value >= 2**63 else value for value in unsigned]
    assert signed != unsigned
    for hashes in (signed, unsigned):
        found = await query_instance(indexer, "/query_by_hash", block_hashes=hashes)
        assert (found["longest_matched"], found["cached_tokens"]) == (16, 12)


@pytest.mark.parametrize(
    ("body", "status", "matched"),
    [
        (
            b'\xef\xbb\xbf{\r\n "model_name" : "m",\r\n "token_ids" : [ 1, 2,\r\n3, 4 ]\r\n}\r\n',
            200,
            4,
        ),
        (b'{"x":{"token_ids":[1,2,3,4]},"token_ids":[],"model_name":"m"}', 200, 0),
        (b'{"x\\"token_ids":[9],"token_ids":[1,2,3,4],"model_name":"m"}', 200, 4),
        (b'{"token_ids":[1,2,3,4],"token_ids":[9],"model_name":"m"}', 200, 0),
        (b'{"token_ids":[1,2,3,4.0],"model_name":"m"}', 422, None),
        (b'{"token_ids":[1,2,3,04],"model_name":"m"}', 400, None),
        (
            b'{"token_ids":[1],"model_name":"m","media":[{"id":"x","offset":1,"length":1}]}',
            422,
            None,
        ),
        (b'{"token_ids":[1],"model_name":"\xff"}', 400, None),
        (b'{"x":' + b"[" * 100_000, 400, None),
    ],
    ids=range(9),
)
async def test_only_the_top_level_token_ids_count(indexer, body, status, matched):
    await register_and_send(indexer, stored([1], TOKENS[:4]))
    headers = {"content-type": "Application/JSON; charset=utf-8"}
    async with indexer.session.post("/query", data=body, headers=headers) as response:
        assert response.status == status
        if status == 200:
            assert (await response.json())["scores"].get("1", {"0": 0}) == {"0": matched}


async def test_a_listener_shows_its_position_and_its_view(indexer):
    async def listener():
        found = (await indexer.get("/workers"))[0]["listeners"]["0"]
        return found["last_seq"], found["view"]

    publisher = await indexer.register()
    assert await listener() == (None, "partial")
    publisher.send(stored([1], TOKENS[:4]))
    await indexer.applied(publisher)
    assert await listener() == (0, "exact")
    publisher.seq += 1
    publisher.send()
    await indexer.applied(publisher)
    assert await listener() == (2, "partial")
    assert await query_instance(indexer, token_ids=TOKENS) is None


async def test_the_rank_in_a_batch_overrides_the_registered_one(indexer):
    publisher = await indexer.register()
    publisher.send(stored([1], TOKENS[:4]), rank=2)
    await indexer.applied(publisher)
    assert (await query_instance(indexer, token_ids=TOKENS))["dp"] == {"2": 4}


async def test_the_indexer_can_be_the_side_that_binds(indexer):
    address = f"tcp://127.0.0.1:{free_port()}"
    body = {"instance_id": 1, "model_name": "m", "block_size": 4}
    assert (await indexer.post("/register", endpoint=f"bind:{address}", **body))[0] == 201
    publisher = indexer.publisher(address, connect=True)
    await publisher.subscribed()
    publisher.send(stored([1], TOKENS[:4]))
    await indexer.applied(publisher)
    assert (await query_instance(indexer, token_ids=TOKENS))["gpu"] == 4


@pytest.mark.parametrize(
    ("fields", "status", "says"),
    [
        ({"engine": "tgi"}, 400, "engine must be one of"),
        ({"replay_endpoint": "nope"}, 400, "invalid ZMQ endpoint"),
        ({"endpoint": "bind:tcp://no-such-interface:1"}, 400, "cannot open"),
        ({"instance_id": 2**64}, 422, "64 bits"),
        ({"dp_rank": -1}, 422, "dp_rank"),
    ],
)
async def test_a_refused_registration_leaves_nothing(indexer, fields, status, says):
    body = {"instance_id": 1, "endpoint": indexer.publisher().address, "model_name": "m"}
    refusal = await indexer.post("/register", **{**body, "block_size": 8, **fields})
    assert refusal[0] == status
    assert says in str(refusal[1])
    await indexer.register()


async def test_a_dump_has_copies_and_the_descendants_of_a_removed_block(indexer):
    await register_and_send(
        indexer, stored([1, 2, 3, 4], TOKENS), stored([1], TOKENS[:4]), removed(2)
    )
    events = (await indexer.get("/dump"))["m:default"]["events"]
    runs = {run["parent_hash"]: run for run in (e["event"]["data"]["stored"] for e in events)}
    hashes = block_hashes(Prompt(TOKENS, PLAIN), 4)
    assert {
        parent: [(b["block_hash"], b["tokens_hash"], b.get("copies")) for b in run["blocks"]]
        for parent, run in runs.items()
    } == {None: [(1, hashes[0], 2)], 2: [(3, hashes[2], None), (4, hashes[3], None)]}


async def test_a_dump_says_when_a_workers_blocks_have_another_size(indexer):
    await register_and_send(indexer, stored([1], TOKENS, block_size=16))
    group = (await indexer.get("/dump"))["m:default"]
    [event] = group["events"]
    assert (group["block_size"], event["event"]["data"]["stored"]["block_size"]) == (4, 16)


async def test_a_long_dump_has_parents_before_children(indexer):
    count = 3 * MAX_RUN
    await register_and_send(
        indexer, stored([*range(count)], tokens(count)), stored([-1], TOKENS[:4], parent=5)
    )
    seen = {None}
    for event in (await indexer.get("/dump"))["m:default"]["events"]:
        run = event["event"]["data"]["stored"]
        assert run["parent_hash"] in seen
        seen.update(block["block_hash"] for block in run["blocks"])
    assert len(seen) == count + 2


async def test_names_stay_text_in_metrics_and_dumps(indexer):
    model = 'a"b\\\n{c}'
    await register_and_send(indexer, stored([1], TOKENS[:4]), model_name=model)
    assert list(await indexer.get("/dump")) == [f"{model}:default"]
    async with indexer.session.get("/metrics") as response:
        families = {f.name: f for f in text_string_to_metric_families(await response.text())}
    [sample] = families["kvatlas_index_blocks"].samples
    assert (sample.labels["model"], sample.value) == (model, 1)


async def test_the_access_log_follows_rotation(start_indexer, tmp_path):
    path = tmp_path / "access.log"
    indexer = await start_indexer(access_log=path, trace_id_header="X-Trace")
    indexer.session.headers["x-trace"] = "abc"
    await indexer.post("/query", model_name="m", token_ids=[1])
    rotated = path.rename(tmp_path / "old.log")
    await indexer.post("/reopen_logs")
    [old] = map(json.loads, rotated.read_text().splitlines())
    [new] = map(json.loads, path.read_text().splitlines())
    assert list(old) == ["ts", "trace_id", "method", "path", "model", "status", "duration_ms"]
    assert list(old.values())[1:-1] == ["abc", "POST", "/query", "m", 404]
    assert (new["path"], new["model"]) == ("/reopen_logs", "-")
