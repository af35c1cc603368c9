"""Tenants at the gateway. The lists of routes and of scope fields come from the code."""

import asyncio
import dataclasses
import json
import logging
from unittest.mock import Mock

import pytest
from aiohttp import web

from kvatlas import Scope
from kvatlas.api import ROUTES
from kvatlas.audit.run import AuditSettings, audit
from kvatlas.gateway import canaries
from kvatlas.gateway.frontends.public_api import PublicApi
from kvatlas.tenants.config import Tenant, key_digest
from kvatlas.tenants.file import TenantFile, editing
from kvatlas.tenants.isolation import REFUSED_FIELDS
from tests.support.net import until
from tests.support.proxy import change_salt, drop_salt
from tests.support.routes import CACHE_ROUTES, CHAT, EXAMPLES, TEXT, example

# For each field of a scope, what a stranger sends who differs in it from the owner.
STRANGERS = {
    "model": ("alice", {"model": "n"}),
    "adapter": ("alice", {"model": "a"}),
    "salt": ("bob", {}),
}
ROUTED = set(PublicApi(Mock(), 0, Mock()).handlers)
PROBES = {"/health", "/ready"}
KEYS = {"alice": "key-of-alice", "bob": "key-of-bob"}


@pytest.fixture
def file(tmp_path):
    path = tmp_path / "tenants.json"
    with editing(path, create=True) as config:
        config.tenants |= {name: Tenant([key_digest(key)]) for name, key in KEYS.items()}
    return path


@pytest.fixture
async def engine(cluster):
    engine = await cluster.engine(adapters=["a"])
    engine.max_model_len = 1024
    return engine


@pytest.fixture
async def silent(cluster):
    """Return an engine without events, for which a second gateway would wait in vain."""
    engine = await cluster.engine(events=None)
    engine.max_model_len = 1024
    return engine


@pytest.fixture
async def gateway(cluster, engine, file):
    return await cluster.gateway(engine, tenants=TenantFile(file))


def bearer(name):
    return {"authorization": f"Bearer {KEYS[name]}"}


async def ask(gateway, name, path="/v1/completions", **fields):
    return await gateway.ask(path.removeprefix("/v1/"), bearer(name), **example(path) | fields)


async def send(gateway, name, data, route="chat/completions"):
    async with gateway.post(route, data=data, headers=bearer(name)) as response:
        return response.status, await response.text()


def test_every_route_and_every_field_of_a_scope_has_a_case():
    assert STRANGERS.keys() == {field.name for field in dataclasses.fields(Scope)}
    # Every other route that tenants may use reads no body, and so names nothing in a cache.
    open_routes = {path for path, route in ROUTES.items() if route.is_open_to_tenants}
    assert {ROUTES[path].uses_cache for path in open_routes - EXAMPLES.keys()} == {False}


@pytest.mark.parametrize("path", CACHE_ROUTES)
@pytest.mark.parametrize("field", STRANGERS)
async def test_the_stranger_misses_and_the_owner_still_hits(cluster, engine, file, path, field):
    other = await cluster.engine(names=["n"])
    other.max_model_len = 1024
    gateway = await cluster.gateway(engine, other, tenants=TenantFile(file))
    name, fields = STRANGERS[field]
    replies = [
        await ask(gateway, who, path, **more)
        for who, more in [("alice", {}), (name, fields), ("alice", {})]
    ]
    assert [reply.predicted for reply in replies] == [reply.cached for reply in replies]
    assert [reply.cached > 90 for reply in replies] == [False, False, True]


@pytest.mark.parametrize(
    "path", [*sorted(ROUTED - PROBES), "/v1/models/m", "/v1/responses/r", "/v1/responses/r/cancel"]
)
@pytest.mark.parametrize(
    "headers", [{}, {"authorization": "Bearer key-of-eve"}, {"authorization": "Basic key-of-bob"}]
)
async def test_no_route_lets_a_stranger_in(gateway, engine, path, headers):
    method = "GET" if path.startswith("/v1/models") or path == "/v1/responses/r" else "POST"
    method = ROUTES[path].method if path in ROUTES else method
    async with gateway.session.request(
        method, gateway.url + path, json=CHAT, headers=headers
    ) as response:
        assert (response.status, engine.received) == (401, [])


async def test_a_caller_can_divide_its_cache_but_not_enter_anothers(gateway, engine):
    await ask(gateway, "alice")
    stolen = json.loads(engine.received[-1][0])["cache_salt"]
    salts = [
        ("bob", stolen),
        ("alice", "x"),
        ("bob", "x"),
        ("alice", "X"),
        ("alice", "x"),
        ("alice", None),
    ]
    hits = [(await ask(gateway, name, cache_salt=salt)).cached > 0 for name, salt in salts]
    assert hits == [False, False, False, False, True, True]


async def test_replicas_set_the_same_salt(cluster, silent, file):
    engine = silent
    one, other = [await cluster.gateway(engine, tenants=TenantFile(file)) for _ in range(2)]
    assert [(await ask(gateway, "alice")).cached for gateway in (one, other)] == [0, 96]


@pytest.mark.parametrize(
    "extra",
    [
        b'"cache_salt":"%b","cache_salt":"%b"',
        rb'"cache\u005fsalt":"%b", "CACHE_SALT" : "%b"',
        rb'"cache_salt":"%b","user":"\ud83d %b"',
    ],
)
async def test_the_worker_gets_one_salt_and_the_rest_as_it_was(gateway, engine, extra):
    await ask(gateway, "alice", "/v1/chat/completions")
    stolen = json.loads(engine.received[-1][0])["cache_salt"].encode()
    rest = (
        b'"z": 1.50,\n "messages" :[{"role":"user","content":"%b"}], "a":{"cache_salt":"kept"}'
        % TEXT.encode()
    )
    status, answer = await send(
        gateway, "bob", b"\xef\xbb\xbf{%b,%b}" % (extra % (stolen, stolen), rest)
    )
    assert (status, json.loads(answer)["usage"]["prompt_tokens_details"]["cached_tokens"]) == (
        200,
        0,
    )
    received = engine.received[-1][0]
    names = [name.lower() for name, _ in json.loads(received, object_pairs_hook=list)]
    assert rest in received
    assert (names.count("cache_salt"), names[-1]) == (1, "cache_salt")


@pytest.mark.parametrize(
    "member",
    [
        *(b'"%b":{"a":1}' % name.encode() for name in sorted(REFUSED_FIELDS)),
        rb'"kv_transfer_params":null,"kv\u005ftransfer_params":{"a":1}',
        b'"vllm_xargs":{"kv_transfer_params":"x"}',
        b'"vllm_xargs":{"kv_cache_report_mode":"full"}',
        b'"model":"a","model":"m"',
        b'"Model":"a"',
        b'"vllm_xargs":{"session_id":"s"}',
        pytest.param(b",".join([b'"a":0'] * 300), id="many fields"),
        pytest.param(b'"input":[%b]' % b",".join([b"{}"] * 60_000), id="many parts"),
        b'"stream":2',
        b'"cache_salt":["a"]',
    ],
)
async def test_fields_that_reach_past_the_salt_are_refused(gateway, engine, member):
    status, answer = await send(gateway, "alice", b'{"messages":[],%b}' % member)
    assert (status, json.loads(answer)["error"]["code"], engine.received) == (
        400,
        "forbidden_field",
        [],
    )


async def test_a_media_id_is_the_tenants_own(gateway, engine):
    image = {"type": "image_url", "image_url": {"url": "data:"}, "uuid": "cat"}
    call = {"type": "tool_use", "text": "", "input": {"content": [{"uuid": "cat"}]}}
    for name in "alice", "bob", "alice":
        await ask(
            gateway,
            name,
            "/v1/chat/completions",
            messages=[{"role": "user", "content": [image, call]}],
        )
    bodies = [json.loads(body) for body, _ in engine.received[-3:]]
    ids = [body["messages"][0]["content"][0]["uuid"] for body in bodies]
    assert ids[0] == ids[2] != ids[1]
    assert bodies[0]["messages"][0]["content"][1] == call
    assert {body["messages"][0]["content"][0]["uuid"] for body in engine.rendered} == set(ids)


async def test_a_response_is_its_tenants_alone(gateway, engine):
    identity = (await ask(gateway, "alice", "/v1/responses")).body["id"]
    kept = engine.responses[identity]
    engine.responses["resp_other"] = []
    own = (await ask(gateway, "bob", "/v1/responses", request_id=identity, input="mine")).body["id"]
    assert own != identity
    assert engine.responses[identity] == kept
    for name, wanted, status in [
        ("bob", identity, 404),
        ("bob", "resp_other", 404),
        ("alice", identity, 200),
    ]:
        for odd in {}, {"user": "\ud83d", "top_logprobs": "x"}:
            reply = await ask(gateway, name, "/v1/responses", previous_response_id=wanted, **odd)
            assert reply.status == status
        for method, path in ("GET", wanted), ("POST", f"{wanted}/cancel"), ("DELETE", wanted):
            url = f"{gateway.url}/v1/responses/{path}"
            async with gateway.session.request(method, url, headers=bearer(name)) as response:
                assert response.status == status


async def test_keys_salts_and_prompts_stay_out_of_workers_logs_and_metrics(gateway, engine, caplog):
    caplog.set_level(logging.DEBUG, "kvatlas")
    key = KEYS["alice"]
    headers = {"x-api-key": key, "cookie": key, "x-request-id": key, "x-session-id": key}
    paths = ["/v1/messages/count_tokens", *CACHE_ROUTES]
    for path in paths:
        body = EXAMPLES[path]
        url = f"{gateway.url}{path}?beta=true&api_key={key}"
        async with gateway.session.post(
            url, json={**body, "cache_salt": "own-salt"}, headers=headers
        ) as response:
            assert (response.status, response.headers["x-request-id"]) == (200, key)
    salt = json.loads(engine.received[-1][0])["cache_salt"]
    shown = caplog.text
    assert key not in repr(engine.requests)
    for page in "metrics", "workers", "dump":
        async with gateway.session.get(f"{gateway.admin}/{page}") as response:
            shown += await response.text()
    assert f'tenant="alice"}} {len(paths)}' in shown
    assert not any(secret in shown for secret in (key, salt, "own-salt", "quick brown"))


async def test_a_tenant_sees_and_uses_only_its_models(cluster, engine, file):
    with editing(file) as config:
        config.tenants["alice"].adapters = []
        config.tenants["bob"].models = ["m"]
    gateway = await cluster.gateway(
        engine, await cluster.engine(names=["n"]), tenants=TenantFile(file)
    )
    for name, allowed in [("alice", ["m", "n"]), ("bob", ["m", "a"])]:
        async with gateway.session.get(
            f"{gateway.url}/v1/models", headers=bearer(name)
        ) as response:
            assert [model["id"] for model in (await response.json())["data"]] == allowed
        for model in "m", "n", "a", "m:a":
            expected = 200 if model[-1] in allowed else 404
            assert (await ask(gateway, name, model=model)).status == expected
            count = await ask(gateway, name, "/v1/messages/count_tokens", model=model)
            assert count.status == expected


async def test_a_limit_holds_back_only_its_tenant_and_follows_the_file(gateway, engine, file):
    await ask(gateway, "alice")
    with editing(file) as config:
        config.tenants["alice"].max_in_flight = 1
        config.tenants["carol"] = Tenant([key_digest("new")])
    assert (await gateway.ask(headers={"x-api-key": "new"}, prompt="a")).status == 200
    engine.before_finish = asyncio.Event()
    held = [asyncio.create_task(ask(gateway, name)) for name in ("alice", "bob", "bob")]
    await until(lambda: engine.in_flight == 3)
    assert (await ask(gateway, "alice")).status == 429
    engine.before_finish.set()
    assert [reply.status for reply in await asyncio.gather(*held)] == [200] * 3
    assert (await ask(gateway, "alice")).status == 200
    with editing(file) as config:
        del config.tenants["alice"]

    async def refused():
        return (await ask(gateway, "alice")).status == 401

    await until(refused)


@pytest.mark.parametrize("path", CACHE_ROUTES)
async def test_a_route_that_drops_the_salt_is_refused_for_that_worker(cluster, silent, file, path):
    engine = silent
    leaky = await cluster.proxy(engine, fault=drop_salt(lambda route, _: route == path))
    gateway = await cluster.gateway(leaky.url, tenants=TenantFile(file))
    replies = {route: await ask(gateway, "alice", route, user="a tenant") for route in CACHE_ROUTES}
    statuses = {route: reply.status for route, reply in replies.items()}
    assert statuses == dict.fromkeys(CACHE_ROUTES, 200) | {path: 403}
    assert "shares its cache" in replies[path].body["error"]["message"]
    assert sum(b"a tenant" in body for body, _ in engine.received) == len(CACHE_ROUTES) - 1
    assert await gateway.metric("canaries", verdict="leak") >= 1

    sound = await cluster.engine()
    sound.max_model_len = 1024
    both = await cluster.gateway(leaky.url, sound, tenants=TenantFile(file))
    assert {(await ask(both, "alice", path, cache_salt=str(n))).worker for n in range(4)} == {
        sound.url
    }


@pytest.mark.parametrize(
    ("when", "path", "fields"),
    [
        (lambda _, body: body.get("stream"), "/v1/completions", {"stream": True}),
        (lambda _, body: "tools" in body, "/v1/chat/completions", {"tools": [{}], "TOOLS": None}),
        (
            lambda _, body: "tools" in body,
            "/v1/chat/completions",
            {"messages": [{"tool_calls": [1]}]},
        ),
        (
            lambda _, body: "image_url" in str(body),
            "/v1/chat/completions",
            {"messages": [{"content": [{"image_url": {}}]}]},
        ),
        *(
            (lambda _, body: "tools" in body and "tool_choice" not in body, path, {"tools": [{}]})
            for path in ("/v1/chat/completions", "/v1/responses", "/v1/messages")
        ),
        (lambda _, body: len(body.get("input", "")) > 1024, "/v1/embeddings", {"input": TEXT * 11}),
        (
            lambda _, body: len(body.get("input", "")) > 1024,
            "/v1/embeddings",
            {"input": TEXT * 11, "echo": "x"},
        ),
    ],
)
async def test_only_the_variant_that_leaks_is_refused(cluster, engine, file, when, path, fields):
    proxy = await cluster.proxy(engine, fault=drop_salt(when))
    gateway = await cluster.gateway(proxy.url, tenants=TenantFile(file))
    assert [(await ask(gateway, "alice", path, **more)).status for more in (fields, {})] == [
        403,
        200,
    ]


async def test_embeddings_are_refused_if_only_those_of_a_chat_leak(cluster, engine, file):
    proxy = await cluster.proxy(engine, fault=drop_salt(lambda _, body: "messages" in body))
    gateway = await cluster.gateway(proxy.url, tenants=TenantFile(file))
    reply = await ask(gateway, "alice", "/v1/embeddings")
    assert reply.status == 403
    assert "embeddings of a chat, where it shares" in reply.body["error"]["message"]


async def test_a_worker_that_takes_no_salt_or_cuts_it_is_refused(cluster, silent, file):
    engine = silent
    for fault, says in [
        (change_salt(lambda salt: salt[:32]), "shares"),
        (change_salt(refuse), "takes no salt"),
    ]:
        gateway = await cluster.gateway(
            (await cluster.proxy(engine, fault=fault)).url, tenants=TenantFile(file)
        )
        assert says in (await ask(gateway, "alice")).body["error"]["message"]


def refuse(_):
    raise web.HTTPBadRequest


@pytest.mark.parametrize("allow", [False, True])
async def test_the_operator_chooses_what_an_inconclusive_canary_gets(
    cluster, engine, file, allow, monkeypatch
):
    monkeypatch.setattr(canaries, "RETRY_SECONDS", 0)
    engine.caches = False
    gateway = await cluster.gateway(engine, tenants=TenantFile(file), allow_inconclusive=allow)
    assert (await ask(gateway, "alice")).status == (200 if allow else 503)
    assert "caching may be off" in (await gateway.workers())[0]["isolation"][0]["reason"]
    engine.caches = True
    assert (await ask(gateway, "alice")).status == 200


async def test_a_restarted_worker_must_earn_trust_again(cluster, engine, file):
    gateway = await cluster.gateway(engine, tenants=TenantFile(file))
    assert (await ask(gateway, "alice")).status == 200
    await engine.stop()
    engine.answer = lambda request, body: engine._generate(request, {**body, "cache_salt": None})
    await engine.start()
    await gateway.every_worker(lambda worker: worker["up"] and not worker["isolation"])
    assert (await send(gateway, "alice", '{"prompt":"a"}', "completions"))[0] == 403


async def test_a_restart_in_the_middle_of_a_canary_only_repeats_it(cluster, engine, file, caplog):
    caplog.set_level(logging.INFO, "kvatlas")
    gateway = await cluster.gateway(engine, tenants=TenantFile(file))
    engine.before_prefill = asyncio.Event()
    reply = asyncio.create_task(send(gateway, "alice", '{"prompt":"a"}', "completions"))
    await until(lambda: engine.in_flight)
    engine.health = 503
    await until(lambda: "is down" in caplog.text)
    engine.health = 200
    await until(lambda: caplog.text.count("serves m") == 2)
    engine.before_prefill.set()
    assert (await reply)[0] == 200


@pytest.mark.parametrize("own_worker", [True, False], ids=["kvatlas worker", "every route"])
async def test_the_gateway_passes_the_audit(cluster, engine, file, own_worker):
    worker = await cluster.own_worker(max_model_len=1024) if own_worker else engine
    gateway = await cluster.gateway(worker, tenants=TenantFile(file))
    report = await audit(AuditSettings(gateway.url, list(KEYS.values())))
    isolated = [cell.dimension for cell in report.cells if cell.verdict.outcome == "isolated"]
    assert report.exit_code == 0, report.as_text()
    assert isolated.count("key") == isolated.count("key+salt") == (8 if own_worker else 25)
