"""Open the released files with the installed kvatlas, and say what it takes them to mean.

The release itself ran these functions to write the `*.expected.json` files.
"""

import contextlib
import json
import tomllib
from concurrent.futures import ThreadPoolExecutor

import msgspec
import redis

from tests.released.commands import parse_configuration
from tests.released.driving import DATA, PATIENCE_SECONDS, Gateway, run_command, wait_for
from tests.released.facts import Facts
from tests.released.stand_in import HOLD, StandIn
from tests.released.surveys import completion

QUERIES = {
    "plain": completion("m", list(range(100, 180))),
    "stored three times and removed once": completion("m", list(range(500, 540))),
    "salted, by its owner": completion("m", list(range(200, 240)), cache_salt="owner"),
    "salted, by a stranger": completion("m", list(range(200, 240)), cache_salt="stranger"),
    "of an adapter": completion("sql", list(range(300, 340))),
    "of an adapter, on the base model": completion("m", list(range(300, 340))),
    "offloaded before a clear": completion("m", list(range(400, 440))),
}


def configuration():
    path = DATA / "kvatlas.toml"
    tables = tomllib.loads(path.read_text("utf-8"))
    commands = [name for name, table in tables.items() if isinstance(table, dict)]
    return {command: parse_configuration(command, path) for command in commands}


def trace():
    result = json.loads(run_command("simulate", DATA / "trace.jsonl", "--json", "--policy=kvatlas"))
    return {
        name: round(result[name], 6) for name in ("requests", "input_tokens", "rate", "ceiling")
    }


def tenants(keys, response_id=None):
    """Return what a worker receives for each tenant, and what each tenant may do.

    `response_id` is that of a response which the release stored for alice.
    """
    with contextlib.ExitStack() as stack:
        pool = stack.enter_context(ThreadPoolExecutor())
        engine = stack.enter_context(StandIn("sound", adapters=["sql", "other"]))
        another = stack.enter_context(StandIn("another"))
        flags = [f"--worker={engine.url}", f"--worker={another.url}"]
        gateway = stack.enter_context(Gateway(*flags, f"--tenants={DATA / 'tenants.json'}")).ready()
        if response_id is None:
            body = {"model": "sound", "input": "Hello."}
            response_id = gateway.post("/v1/responses", body, key=keys["alice"]).json()["id"]
        engine.pages[f"/v1/responses/{response_id}"] = lambda _: {"id": response_id}

        meaning = {"keys": keys, "response_id": response_id}
        for name, key in keys.items():
            models = gateway.get("/v1/models", key=key).json()["data"]
            meaning[name] = {
                **_derived_values(gateway, engine, key),
                "models": sorted(model["id"] for model in models),
                "status for the response": gateway.get(
                    f"/v1/responses/{response_id}", key=key
                ).status,
            }
            held = pool.submit(gateway.post, "/v1/completions", completion("sound", HOLD), key=key)
            release = engine.held.get(timeout=PATIENCE_SECONDS)
            second = gateway.post("/v1/completions", completion("sound"), key=key)
            meaning[name]["status for a second request at once"] = second.status
            release.set()
            held.result()
    return meaning


def _derived_values(gateway, engine, key):
    def received(**fields):
        body = completion("sound", **fields)
        reply = gateway.post("/v1/completions", body, key=key, headers={"x-request-id": "one"})
        assert reply.status == 200, reply.text
        return engine.requests[-1]

    headers, plain = received()
    _, with_own_values = received(cache_salt="own", session_id="own")
    return {
        "salt": plain["cache_salt"],
        "salt for the cache_salt 'own'": with_own_values["cache_salt"],
        "session_id for 'own'": with_own_values["session_id"],
        "x-request-id for 'one'": headers["x-request-id"],
    }


def predictions(gateway):
    """Return the hit that a gateway predicts for each of QUERIES, without changing its index."""
    found = {}
    for name, body in QUERIES.items():
        # The stand-in refuses streams, so no reported miss corrects the index.
        reply = gateway.post("/v1/completions", {**body, "stream": True})
        found[name] = int(reply.headers["x-kvatlas-predicted-tokens"])
    return found


def replicas(server_url):
    """Return the channel on which a replica speaks, and its messages about one request."""
    facts = Facts()
    with contextlib.ExitStack() as stack:
        pool = stack.enter_context(ThreadPoolExecutor())
        client = stack.enter_context(redis.Redis.from_url(server_url))
        subscription = stack.enter_context(client.pubsub())
        subscription.psubscribe("*")
        assert subscription.get_message(timeout=PATIENCE_SECONDS)["type"] == "psubscribe"
        engine = stack.enter_context(StandIn("m"))
        flags = [f"--worker={engine.url}", f"--shared-state={server_url}/3"]
        gateway = stack.enter_context(Gateway(*flags)).ready()

        def next_message():
            item = subscription.get_message(timeout=PATIENCE_SECONDS)
            return item["channel"].decode(), msgspec.msgpack.decode(item["data"])

        channel, greeting = next_message()
        held = pool.submit(gateway.post, "/v1/completions", completion("m", HOLD))
        [[number, work]] = wait_for(lambda: next_message()[1]["began"])
        engine.held.get(timeout=PATIENCE_SECONDS).set()
        held.result()
        [ended] = wait_for(lambda: next_message()[1]["ended"])
        facts.metrics("gateway", gateway.admin.get("/metrics").text)
    worker, tokens, uncached, keys = work
    return {
        "channel of database 3": channel,
        "first message": {**greeting, "replica": type(greeting["replica"]).__name__},
        "began": [number, [worker.replace(engine.url, "URL"), tokens, uncached, keys.hex()]],
        "ended": ended,
        "metrics": [
            line
            for line in facts.as_json()["gateway: metrics"]
            if line.startswith(("kvatlas_replicas{", "kvatlas_shared_state_up{"))
        ],
    }
