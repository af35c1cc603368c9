"""This test sends requests that were recorded with Dynamo's indexer, and compares the answers."""

import io
import json

from prometheus_client.parser import text_string_to_metric_families

from kvatlas.keys import SaltScheme
from tests.support.wire import load_json

CAPTURE = load_json("dynamo/http.json.gz")
ADDITIONS = {"cached_tokens", "pod_name", "connected", "last_seq", "view", "reason"}
ADDITIONS |= {"replay_endpoint", "recover_endpoint", "engine", "bound"}
# kvatlas answers these requests with another status on purpose.
CHANGED_STATUSES = {"19-error-query-by-hash-unsigned": 200, "33-register-block-size-zero": 400}


def without_additions(value):
    if isinstance(value, list):
        return sorted(map(without_additions, value), key=lambda v: json.dumps(v, sort_keys=True))
    if not isinstance(value, dict):
        return value
    dropped = ADDITIONS | ({"block_size"} if "last_seq" in value else set())
    return {key: without_additions(item) for key, item in value.items() if key not in dropped}


def dumped_blocks(dump):
    """Return a dump's blocks as a set, since the order and the length of its events may vary."""
    found = set()
    for name, group in dump.items():
        for event in group["events"]:
            inner = event["event"]
            where = name, group["block_size"], event["worker_id"], inner["dp_rank"]
            tier = event["storage_tier"], event["residency_domain"]
            parent = inner["data"]["stored"]["parent_hash"]
            for block in inner["data"]["stored"]["blocks"]:
                found.add((where, tier, parent, *block.items()))
                parent = block["block_hash"]
    return found


def series(text):
    return {
        (sample.name, *sorted(sample.labels))
        for family in text_string_to_metric_families(text)
        for sample in family.samples
        if sample.name.startswith("dynamo_kvindexer")
    }


async def test_every_recorded_request_gets_dynamos_answer(start_indexer):
    indexer = await start_indexer(salt_scheme=SaltScheme.DYNAMO)
    ports = {(1, 0): 5557, (1, 1): 5558, (2, 0): 5559, (3, 0): 5560}
    publishers = {listener: indexer.publisher() for listener in ports}
    text = json.dumps(CAPTURE)
    for listener, port in ports.items():
        text = text.replace(f'tcp://127.0.0.1:{port}"', f'{publishers[listener].address}"')
    exchanges = json.loads(text)
    events = exchanges.pop("00-events-fed")["messages"]
    assert len(exchanges) == 46

    for name, exchange in exchanges.items():
        if name == "08-workers":
            for publisher in publishers.values():
                await publisher.subscribed()
            for sent in events:
                publisher = publishers[sent["instance_id"], sent["dp_rank"]]
                payload = bytes.fromhex(sent["msgpack_hex"])
                publisher.socket.send_multipart([b"", sent["seq"].to_bytes(8), payload])
                publisher.seq += 1
            await indexer.applied(*publishers.values())

        request, expected = exchange["request"], exchange["response"]
        body = request.get("body", "")
        if name == "28-error-body-too-large":
            body = {"model_name": "m", "token_ids": [100_000] * 1_198_400}
        async with indexer.session.request(
            request["method"],
            request["path"],
            data=io.BytesIO((body if isinstance(body, str) else json.dumps(body)).encode()),
            headers={"content-type": request.get("content_type", "")},
        ) as response:
            answer = await response.text()
        assert response.status == CHANGED_STATUSES.get(name, expected["status"]), (name, answer)
        if name in CHANGED_STATUSES:
            continue
        if name == "38-metrics":
            assert series(answer) == series(expected["body"])
            continue
        assert response.headers.get("content-type") == expected["content_type"], name
        if name.endswith("-dump"):
            assert dumped_blocks(json.loads(answer)) == dumped_blocks(expected["body"])
        elif expected["content_type"] == "application/json":
            assert without_additions(json.loads(answer)) == without_additions(expected["body"]), (
                name
            )
        else:  # The wording after the colon depends on the JSON library.
            assert answer.partition(": ")[0] == expected["body"].partition(": ")[0], name
