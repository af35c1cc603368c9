"""Scenarios that run the servers and commands, and note what a client can see of them."""

import contextlib
import http.client
import json
import socket
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from kvatlas import Prompt, Scope
from kvatlas.keys import block_hashes
from tests.released.commands import describe_commands
from tests.released.driving import (
    DATA,
    PATIENCE_SECONDS,
    Gateway,
    Reply,
    Server,
    read_json,
    run_command,
    wait_for,
)
from tests.released.facts import Facts
from tests.released.stand_in import DISCONNECT, ERROR_EVENT, HOLD, StandIn

TOKEN = "the-token"
PROMPT = list(range(100, 164))
MESSAGES = [{"role": "user", "content": "Hello."}]


def completion(model, prompt=PROMPT, **fields):
    return {"model": model, "prompt": prompt, "max_tokens": 1, **fields}


def survey_fleet(folder):
    """Run two workers, and a gateway, an indexer and two relays that follow them."""
    facts = Facts()
    with contextlib.ExitStack() as stack:
        start = stack.enter_context
        worker = start(Server("worker", "--model=tiny", "--max-model-len=512"))
        pooling = ["--runner=pooling", "--served-model-name=embedder"]
        embedder = start(Server("worker", "--model=tiny", *pooling, "--trtllm-events=v2_sha256"))
        indexer = start(Server("index"))
        relay = start(Server("relay", f"--source={worker.url}"))
        polling_relay = start(Server("relay", f"--source={embedder.url}", "--engine=trtllm"))
        stand_in = start(StandIn("two-ranks", ranks=2))
        workers = [f"--worker={one.url}" for one in (worker.ready(), stand_in)]
        polled = f"engine=trtllm,events={polling_relay.url}/kv_cache_events"
        workers.append(f"--worker={embedder.ready().url},{polled}")
        logs = [f"--request-log={folder}/requests.jsonl", f"--record-trace={folder}/trace.jsonl"]
        wait_for(lambda: polling_relay.ready().get("/status").json()["connected"])
        gateway = start(Gateway(*workers, *logs, "--max-body-bytes=10000"))

        _public_port(facts, gateway.ready())
        _request_errors(facts, gateway)
        _admin_port(facts, gateway.admin, start(StandIn("added")))
        _logs(facts, folder)
        _indexer(facts, indexer.ready(), worker)
        _relays(facts, relay.ready(), polling_relay)
        doctor = run_command("doctor", "--json", f"--worker={worker.url}")
        facts.fields("doctor --json: fields", json.loads(doctor))
        for link in json.loads(doctor)[0]["links"]:
            facts.add("doctor --json: links", f"{link['link']}: {link['state']}")
        _workers(facts, worker, embedder)
    return facts.as_json()


def _public_port(facts, gateway):
    get = partial(facts.route, "gateway", gateway, "GET")
    post = partial(facts.route, "gateway", gateway, "POST")
    get("/health")
    get("/ready")
    facts.fields("gateway: fields of /v1/models", get("/v1/models").json())
    post("/v1/completions", completion("tiny"), headers={"x-request-id": "first"})
    post("/v1/completions", completion("tiny", stream=True))
    post("/v1/completions", completion("two-ranks"))
    post("/v1/chat/completions", {"model": "tiny", "messages": MESSAGES, "max_tokens": 1})
    post("/v1/embeddings", {"model": "embedder", "input": PROMPT})
    post("/v1/messages", {"model": "two-ranks", "messages": MESSAGES, "max_tokens": 1})
    post("/v1/messages/count_tokens", {"model": "two-ranks", "messages": MESSAGES})
    response = post("/v1/responses", {"model": "two-ranks", "input": "Hello."}).json()
    get(f"/v1/responses/{response['id']}", shown="/v1/responses/ID")
    post(f"/v1/responses/{response['id']}/cancel", shown="/v1/responses/ID/cancel")


def _request_errors(facts, gateway):
    error = partial(facts.error, "gateway")
    complete = partial(gateway.post, "/v1/completions")
    error("a body that is not JSON", complete(b"{"))
    error("no model", complete({"prompt": PROMPT}))
    error("an unknown model", complete(completion("unknown")))
    error("a long body", complete(completion("tiny", "a" * 10_000)))
    error("an unknown route", gateway.get("/no/such/route"))
    error("a wrong method", gateway.get("/v1/completions"))
    error("an unknown response", gateway.get("/v1/responses/resp_unknown"))
    error("a worker that disconnects", complete(completion("two-ranks", DISCONNECT)))
    error("long headers", gateway.get("/health", headers={"x-long": "a" * 66_000}))
    error("a request that is not HTTP", _send_bytes(gateway, b"hello\r\n\r\n"))
    failing = completion("two-ranks", ERROR_EVENT, stream=True)
    complete(failing, headers={"x-request-id": "failing"})
    [record] = wait_for(lambda: gateway.admin.get("/requests?request_id=failing").json())
    facts.add("gateway: errors", f"an error event in a stream -> recorded as {record['error']}")


def _send_bytes(port, data):
    with socket.create_connection(("127.0.0.1", port.number), PATIENCE_SECONDS) as connection:
        connection.sendall(data)
        with contextlib.closing(http.client.HTTPResponse(connection)) as response:
            response.begin()
            return Reply.read(response)


def _admin_port(facts, admin, spare_worker):
    route = partial(facts.route, "admin port", admin)
    for path in "/", "/dashboard.js", "/dashboard.css", "/health", "/dump":
        route("GET", path)
    for path in "/overview", "/workers", "/requests":
        facts.fields(f"admin port: fields of {path}", route("GET", path).json())
    for name in "request_id", "tenant", "worker", "model", "cause", "status", "limit":
        route("GET", f"/requests?{name}=1", shown=f"/requests?{name}=")
    facts.metrics("gateway", route("GET", "/metrics").text)
    added = route("POST", "/workers", {"url": spare_worker.url, "engine": "vllm"})
    facts.fields("admin port: fields of POST /workers", added.json())
    route("DELETE", f"/workers?url={spare_worker.url}")
    error = partial(facts.error, "admin port")
    error("a worker without a URL", admin.post("/workers", {}))
    error("an unknown worker", admin.send("DELETE", f"/workers?url={spare_worker.url}"))
    error("an unknown route", admin.get("/no/such/route"))
    explained = run_command("explain", "first", "--json", f"--admin={admin.url}")
    facts.fields("explain --json: fields", json.loads(explained))


def _logs(facts, folder):
    for flag, name in ("--request-log", "requests.jsonl"), ("--record-trace", "trace.jsonl"):
        wait_for(lambda path=folder / name: "\n" in path.read_text())
        first_line = (folder / name).read_text().splitlines()[0]
        facts.fields(f"gateway: fields of {flag}", json.loads(first_line))


def _indexer(facts, indexer, worker):
    get = partial(facts.route, "indexer", indexer, "GET")
    post = partial(facts.route, "indexer", indexer, "POST")
    source = worker.get("/kv_event_sources").json()["0"]
    instance = {"instance_id": 1, "model_name": "tiny"}
    registration = {
        **instance,
        "block_size": 16,
        "endpoint": source["endpoint"].replace("*", "127.0.0.1"),
        "recover_endpoint": f"{worker.url}/kv_recover",
    }
    post("/register", registration)
    query = {"model_name": "tiny", "token_ids": PROMPT}
    wait_for(lambda: indexer.post("/query", query).json()["instances"])
    facts.fields("indexer: fields of /query", post("/query", query).json())
    hashes = block_hashes(Prompt(PROMPT, Scope("tiny", None, None)), 16)
    by_hash = post("/query_by_hash", {"model_name": "tiny", "block_hashes": hashes})
    facts.fields("indexer: fields of /query_by_hash", by_hash.json())
    for path in "/workers", "/dump":
        facts.fields(f"indexer: fields of {path}", get(path).json())
    post("/register_peer", {"url": indexer.url})
    get("/peers")
    post("/deregister_peer", {"url": indexer.url})
    post("/reopen_logs")
    get("/health")
    error = partial(facts.error, "indexer")
    error("a second registration", indexer.post("/register", registration))
    error("an unknown model", indexer.post("/query", {**query, "model_name": "unknown"}))
    error("a body that is not JSON", indexer.post("/query", b"{"))
    error("a missing field", indexer.post("/query", {}))
    error("an unknown route", indexer.get("/no/such/route"))
    error("a wrong method", indexer.get("/query"))
    facts.metrics("indexer", get("/metrics").text)
    post("/unregister", instance)


def _relays(facts, relay, polling_relay):
    get = partial(facts.route, "relay", relay, "GET")
    wait_for(lambda: relay.get("/status").json().get("blocks"))
    get("/health")
    facts.fields("relay: fields of /status", get("/status").json())
    facts.fields("relay: fields of /kv_recover", get("/kv_recover").json())
    facts.metrics("relay", get("/metrics").text)
    facts.route("relay", polling_relay, "POST", "/kv_cache_events?after=")
    facts.error("relay", "polling a relay of ZMQ events", relay.post("/kv_cache_events"))


def _workers(facts, worker, embedder):
    def call(server, method, path, body=None):
        reply = facts.route("worker", server, method, path, body)
        facts.fields(f"worker: fields of {path.partition('?')[0]}", reply.json())

    for path in "/v1/models", "/kv_event_sources", "/kv_recover":
        call(worker, "GET", path)
    for query in "start=0", "start=1000000", "start=1&end=0":
        call(worker, "GET", f"/kv_recover?{query}")
    call(worker, "POST", "/v1/completions", completion("tiny"))
    call(worker, "POST", "/v1/chat/completions", {"messages": MESSAGES, "max_tokens": 1})
    call(worker, "POST", "/tokenize", {"prompt": "Hello."})
    call(worker, "POST", "/reset_prefix_cache")
    call(embedder, "POST", "/v1/embeddings", {"input": PROMPT})
    call(embedder, "GET", "/server_info")
    facts.route("worker", embedder, "POST", "/kv_cache_events")
    facts.route("worker", worker, "GET", "/health")
    facts.metrics("worker", facts.route("worker", worker, "GET", "/metrics").text)
    error = partial(facts.error, "worker")
    complete = partial(worker.post, "/v1/completions")
    error("a body that is not JSON", complete(b"{"))
    error("an unknown model", complete(completion("unknown")))
    error("a long prompt", complete(completion("tiny", [5] * 600)))
    error("an unsupported field", complete(completion("tiny", suffix="a")))
    error("an unknown route", worker.get("/no/such/route"))
    error("a wrong method", worker.get("/v1/completions"))


def survey_tenants(_folder):
    """Run a gateway with the released tenant file, before a sound, a leaky and a cold engine."""
    facts = Facts()
    keys = read_json("tenants.expected.json")["keys"]
    with contextlib.ExitStack() as stack:
        engines = [stack.enter_context(StandIn(name)) for name in ("sound", "leaky", "uncached")]
        flags = [f"--worker={engine.url}" for engine in engines]
        flags += [f"--tenants={DATA / 'tenants.json'}", f"--token={TOKEN}"]
        gateway = stack.enter_context(Gateway(*flags)).ready()
        error = partial(facts.error, "gateway with tenants")
        complete = partial(gateway.post, "/v1/completions", key=keys["alice"])

        for _ in range(2):
            complete(completion("sound"))
        by_header = gateway.get("/v1/models", headers={"x-api-key": keys["alice"]})
        facts.add("gateway with tenants: routes", f"a key in x-api-key -> {by_header.status}")
        error("a wrong key", complete(completion("sound"), key="wrong"))
        error("a forbidden field", complete(completion("sound", lora_path="a")))
        error("a leaky worker", complete(completion("leaky")))
        error("a worker without a cache", complete(completion("uncached")))
        chat = {"model": "sound", "messages": MESSAGES}
        error("a route that it lacks", gateway.post("/v1/chat/completions", chat, key=keys["bob"]))
        error("the admin port without its token", gateway.admin.get("/workers"))

        admin = partial(gateway.admin.get, key=TOKEN)
        for path in "/overview", "/workers":
            facts.fields(f"gateway with tenants: fields of {path}", admin(path).json())
        facts.metrics("gateway with tenants", admin("/metrics").text)
    return facts.as_json()


def survey_faults(_folder):
    """Let a gateway meet overload, a silent worker, a dead worker and its own shutdown."""
    facts = Facts()
    error = partial(facts.error, "gateway under faults")
    with contextlib.ExitStack() as stack:
        pool = stack.enter_context(ThreadPoolExecutor())
        slow, dying = (stack.enter_context(StandIn(name)) for name in ("slow", "dying"))
        flags = [f"--worker={slow.url}", f"--worker={dying.url}"]
        impatient = stack.enter_context(Gateway(*flags, "--worker-timeout=0.3"))
        small = stack.enter_context(Gateway(flags[0], "--max-in-flight=1", "--drain-seconds=0"))

        held = pool.submit(small.ready().post, "/v1/completions", completion("slow", HOLD))
        slow.held.get(timeout=PATIENCE_SECONDS)
        error("overload", small.post("/v1/completions", completion("slow")))
        small.process.terminate()
        error("shutdown", held.result())

        complete = partial(impatient.ready().post, "/v1/completions")
        error("a silent worker", complete(completion("slow", HOLD)))
        dying.is_dead = True
        wait_for(lambda: complete(completion("dying")).status == 503)
        error("a dead worker", complete(completion("dying")))
    return facts.as_json()


def survey_reports(_folder):
    """Run `audit` on a leaky engine, and `simulate` on the released trace."""
    facts = Facts()
    with StandIn("leaky") as engine:
        audit = json.loads(run_command("audit", engine.url, "--json"))
    facts.fields("audit --json: fields", audit)
    facts.add("audit --json: values", f"verdict: {audit['verdict']}")
    for cell in audit["cells"]:
        facts.add("audit --json: values", f"entry: {cell['entry']} on {cell['route']}")
        for name in "dimension", "verdict", "signal":
            facts.add("audit --json: values", f"{name} of a cell: {cell[name]}")

    simulation = json.loads(run_command("simulate", DATA / "trace.jsonl", "--json", "--workers=2"))
    for result in simulation, *simulation["points"]:
        for policy in result["policies"]:
            facts.add("simulate --json: policies", policy)
        result["policies"] = {"POLICY": result["policies"]["kvatlas"]}
    facts.fields("simulate --json: fields", simulation)
    return facts.as_json()


SURVEYS = {
    "commands": lambda _folder: describe_commands(),
    "fleet": survey_fleet,
    "tenants": survey_tenants,
    "faults": survey_faults,
    "reports": survey_reports,
}
