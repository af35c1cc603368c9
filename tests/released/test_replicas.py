"""A replica and a released one understand each other, as they must during a rolling upgrade."""

import itertools

import msgspec
import pytest
import redis

from tests.released import meanings
from tests.released.driving import Gateway, read_json, wait_for
from tests.released.stand_in import HOLD, StandIn
from tests.released.surveys import completion
from tests.support.programs import Valkey

RELEASED = read_json("replicas.expected.json")


@pytest.fixture
def server_url():
    with Valkey() as server:
        yield f"redis://127.0.0.1:{server.port}"


def test_a_replica_sends_the_released_messages_on_the_released_channel(server_url):
    current = meanings.replicas(server_url)
    # A released replica ignores fields that it does not know.
    message = current["first message"]
    current["first message"] = {name: message.get(name) for name in RELEASED["first message"]}
    assert current == RELEASED


def test_a_replica_books_the_work_in_a_released_replicas_messages(server_url):
    channel = RELEASED["channel of database 3"]
    number, (_, tokens, uncached, keys) = RELEASED["began"]
    seqs = itertools.count()
    with (
        StandIn("m") as engine,
        Gateway(f"--worker={engine.url}", f"--shared-state={server_url}/3") as gateway,
        redis.Redis.from_url(server_url) as client,
    ):
        gateway.ready()
        wait_for(lambda: client.pubsub_numsub(channel)[0][1])

        def publish(**fields):
            message = {**RELEASED["first message"], "whole": False, "asks": False, **fields}
            message.update(replica="released", seq=next(seqs))
            client.publish(channel, msgspec.msgpack.encode(message))

        def has_load(requests, queued_tokens):
            publish()  # The work of a silent replica is released, so this one stays audible.
            [worker] = gateway.admin.get("/workers").json()
            load = worker["requests_in_flight"], worker["queued_tokens"]
            return load == (requests, queued_tokens)

        work = [engine.url, tokens, uncached, bytes.fromhex(keys)]
        publish(whole=True, began=[[number, work]])
        wait_for(lambda: has_load(1, uncached))

        # The keys stand for the prompt HOLD, so a longer prompt is credited with all of it.
        gateway.post("/v1/completions", completion("m", [*HOLD, 9]))
        [record] = wait_for(lambda: gateway.admin.get("/requests").json())
        assert record["scores"][0]["likely_tokens"] == len(HOLD)

        publish(prefilled=[number])
        wait_for(lambda: has_load(1, 0))
        publish(ended=[number])
        wait_for(lambda: has_load(0, 0))
