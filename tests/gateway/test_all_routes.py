"""Every route of the engines is served with its salts kept apart, or is closed on purpose."""

import asyncio
import json
import re
from pathlib import Path
from unittest.mock import Mock

import aiohttp
import pytest
from aiohttp import web

from kvatlas.api import ROUTES
from kvatlas.audit.run import AuditSettings, audit
from kvatlas.gateway.frontends.public_api import PublicApi
from kvatlas.tenants.config import Tenant, key_digest
from kvatlas.tenants.file import TenantFile, editing
from tests.support.engine import Engine, wait_for
from tests.support.net import until
from tests.support.routes import CACHE_ROUTES, EXAMPLES, TEXT
from tests.support.sglang import Sglang
from tests.support.tokenizer import encode
from tests.support.wire import DATA

PAGE = (Path(__file__).parents[2] / "docs/routes.md").read_text("utf-8")
ENGINE_ROUTES = json.loads((DATA / "engine_routes.json").read_text())
OTHER_ROUTES = [
    path for path, route in ROUTES.items() if path not in CACHE_ROUTES and route.kind != "stored"
]
SALTED_ROUTES = [path for path in OTHER_ROUTES if ROUTES[path].samples]
AUDIO = b"RIFF\r\n--x\r\n\r\n" + bytes(range(256))


class EveryRoute(Engine):
    """An engine that answers on every path, and caches the text of a request under its salt."""

    drops_salt_on = None

    @web.middleware
    async def _note(self, request, handler):
        if request.path not in OTHER_ROUTES or request.path == "/tokenize":
            return await super()._note(request, handler)
        raw = await request.read()
        self.received.append((raw, request.headers))
        await wait_for(self.before_finish)
        if ROUTES[request.path].samples:
            body = json.loads(raw)
            if request.path == self.drops_salt_on:
                body.pop("cache_salt", None)
            tokens = body.get("token_ids") or encode(
                max(re.findall('"[^"]*"', raw.decode()), key=len)
            )
            self._count(len(tokens), self._prefill(tokens, {"cache_salt": body.get("cache_salt")}))
        return web.json_response({"path": request.path, "method": request.method})


def form(model="m"):
    data = aiohttp.FormData()
    data.add_field("file", AUDIO, filename="model")
    data.add_field("model", model)
    return data


def call(gateway, path, key=None, **fields):
    route = ROUTES[path]
    options = {"headers": {"authorization": f"Bearer {key}"} if key else {}}
    if route.takes_form:
        options["data"] = form(**fields)
    elif route.method == "POST":
        options["json"] = {"model": "m", **EXAMPLES[path], **fields}
    return gateway.session.request(route.method, gateway.url + path, **options)


@pytest.fixture
def tenants(tmp_path):
    with editing(tmp_path / "tenants.json", create=True) as config:
        config.tenants |= {name: Tenant([key_digest(name)]) for name in ("alice", "bob")}
    return TenantFile(tmp_path / "tenants.json")


def documented(section):
    text = PAGE.partition(f"## {section}\n")[2].partition("\n## ")[0]
    rows = "\n".join(line for line in text.splitlines() if line.startswith("|"))
    return set(re.findall("`(/[^`]*)`", rows))


@pytest.mark.parametrize("engine", ENGINE_ROUTES)
def test_the_docs_say_of_each_route_of_an_engine_that_it_is_served_or_why_not(engine):
    paths = {re.sub(r"\{.*?}", "{id}", path) for path in ENGINE_ROUTES[engine]}
    assert paths - documented("Served routes") - documented("Closed routes") == set()


def test_the_routes_that_the_docs_call_served_are_the_gateways():
    served = {*ROUTES, *PublicApi(Mock(), 0, Mock()).handlers, "/v1/models/{id}"}
    assert documented("Served routes") == served


async def test_a_closed_route_reaches_no_worker(cluster):
    engine = await cluster.engine(kind=EveryRoute)
    gateway = await cluster.gateway(engine)
    for path in documented("Closed routes"):
        for method in "GET", "POST":
            url = gateway.url + path.replace("{id}", "x") + "?from=client"
            async with gateway.session.request(method, url, json={"model": "m"}) as response:
                assert response.status == 404, path
    assert not [path for path, _ in engine.requests if "from=client" in path]


async def test_every_route_gives_the_workers_answer_and_has_its_load_reserved(cluster):
    engine = await cluster.engine(kind=EveryRoute)
    gateway = await cluster.gateway(engine)
    engine.before_finish = asyncio.Event()
    paths = [path for path in OTHER_ROUTES if path != "/tokenize"]

    async def answer(path):
        async with call(gateway, path) as response:
            return await response.json(), response.headers["x-kvatlas-worker"]

    answers = asyncio.gather(*map(answer, paths))
    await gateway.every_worker(lambda worker: worker["requests_in_flight"] == len(paths))
    engine.before_finish.set()
    expected = [({"path": path, "method": ROUTES[path].method}, engine.url) for path in paths]
    assert await answers == expected
    await gateway.every_worker(lambda worker: worker["requests_in_flight"] == 0)


async def test_tokenize_goes_to_a_worker_of_its_model(cluster):
    other, wanted = await cluster.engine(names=["other"]), await cluster.engine()
    gateway = await cluster.gateway(other, wanted)
    async with call(gateway, "/tokenize", prompt="ab") as response:
        assert (await response.json())["tokens"] == encode("ab", special=True)
        assert response.headers["x-kvatlas-worker"] == wanted.url


async def test_a_route_that_one_engine_lacks_is_tried_on_the_other(cluster):
    lacking = await cluster.engine(kind=Sglang)
    having = await cluster.engine(kind=EveryRoute)
    gateway = await cluster.gateway(lacking, having)
    for _ in range(3):
        async with call(gateway, "/rerank") as response:
            assert (response.status, response.headers["x-kvatlas-worker"]) == (200, having.url)
    assert lacking.requests_for("/rerank")


async def test_a_form_is_routed_by_its_model_and_keeps_its_file(cluster):
    other = await cluster.engine(kind=EveryRoute, names=["other"])
    wanted = await cluster.engine(kind=EveryRoute)
    gateway = await cluster.gateway(other, wanted, model_aliases={"whisper-1": "m"})
    for model in "m", "whisper-1":
        async with call(gateway, "/v1/audio/transcriptions", model=model) as response:
            assert response.headers["x-kvatlas-worker"] == wanted.url
        body, headers = wanted.received[-1]
        assert headers["content-type"].startswith("multipart/form-data; boundary=")
        assert AUDIO in body
        assert b'name="model"\r\n\r\nm\r\n' in body


@pytest.mark.parametrize(
    ("content_type", "body"),
    [
        ("application/json", b"{}"),
        ("multipart/form-data", b"--x--"),
        ("multipart/form-data; boundary=x", b""),
        ("multipart/form-data; boundary=x", b"--x\r\nname: a\r\n\r\ncut short"),
        ("multipart/form-data; boundary=x", b"--x\r\nname: a\r\n\r\nb\r\n" * 300 + b"--x--"),
    ],
    ids=range(5),
)
async def test_a_malformed_form_is_named(cluster, content_type, body):
    gateway = await cluster.gateway(await cluster.engine(kind=EveryRoute))
    options = {"data": body, "headers": {"content-type": content_type}}
    async with gateway.post("audio/translations", **options) as response:
        assert (response.status, (await response.json())["error"]["code"]) == (400, "invalid_form")


async def test_ollamas_lines_are_passed_on_as_they_come(cluster):
    first_line = b'{"response":"a","done":false}\n'
    release = asyncio.Event()

    class Ollama(Engine):
        def add_routes(self, router):
            router.add_post("/api/generate", self.generate)

        async def generate(self, request):
            response = web.StreamResponse(headers={"content-type": "application/x-ndjson"})
            await response.prepare(request)
            await response.write(first_line + b'{"done":')
            await release.wait()
            await response.write(b"true}\n")
            return response

    gateway = await cluster.gateway(await cluster.engine(kind=Ollama))
    async with call(gateway, "/api/generate") as response:
        assert await response.content.readline() == first_line
        release.set()
        assert await response.read() == b'{"done":true}\n'


@pytest.mark.parametrize("path", [one for one in SALTED_ROUTES if ROUTES[one].for_tenants])
async def test_a_stranger_misses_and_the_owner_hits_unless_the_route_is_refused(
    cluster, tenants, path
):
    sound = await cluster.engine(kind=EveryRoute)
    leaky = await cluster.engine(kind=EveryRoute, names=["leaky"])
    leaky.drops_salt_on = path
    gateway = await cluster.gateway(sound, leaky, tenants=tenants)

    async def status_and_hit(key, **fields):
        before = sound.hit
        async with call(gateway, path, key, **fields) as response:
            return response.status, sound.hit > before

    await status_and_hit("alice")  # This request waits for the canary, whose hits count too.
    assert [await status_and_hit(key) for key in ("bob", "alice")] == [(200, False), (200, True)]
    assert await status_and_hit("alice", model="leaky") == (403, False)
    assert not [body for body, _ in leaky.received if TEXT.encode() in body]


async def test_tenants_get_no_route_that_cannot_keep_them_apart(cluster, tenants):
    engine = await cluster.engine(kind=EveryRoute)
    gateway = await cluster.gateway(engine, tenants=tenants)
    rows = [row for row in PAGE.splitlines() if "| Closed, since" in row]
    closed = {path for row in rows for path in re.findall("`(/[^`]*)`", row)}
    assert closed == {path for path, route in ROUTES.items() if not route.is_open_to_tenants}
    for path in closed:
        async with call(gateway, path, "alice") as response:
            assert (await response.json())["error"]["code"] == "route_not_isolated"
    assert not engine.received


async def test_a_count_that_continues_a_response_reaches_its_worker_only_for_its_owner(
    cluster, tenants
):
    engines = [await cluster.engine(kind=EveryRoute) for _ in range(2)]
    gateway = await cluster.gateway(*engines, tenants=tenants)
    stored = await gateway.ask("responses", {"authorization": "Bearer alice"}, input=TEXT)

    async def count(key):
        fields = {"previous_response_id": stored.body["id"]}
        async with call(gateway, "/v1/responses/input_tokens", key, **fields) as response:
            return response.status, response.headers.get("x-kvatlas-worker")

    assert [await count("alice") for _ in range(2)] == [(200, stored.worker)] * 2
    assert await count("bob") == (404, None)


async def test_the_audit_finds_a_salt_that_only_rerank_drops(cluster):
    engine = await cluster.engine(kind=EveryRoute)
    engine.max_model_len = 1024
    engine.drops_salt_on = "/v1/rerank"
    report = await audit(AuditSettings(engine.url), lambda line: None)
    salt_cells = [cell for cell in report.cells if cell.dimension == "salt"]
    outcomes = {cell.variant.route.path: cell.verdict.outcome for cell in salt_cells}
    assert {path: outcomes[path] for path in SALTED_ROUTES} == {
        **dict.fromkeys(SALTED_ROUTES, "isolated"),
        "/v1/rerank": "leak",
    }


async def test_tenants_see_no_paths_and_cannot_set_a_priority_or_name_an_image(cluster, tenants):
    engine = await cluster.engine(kind=EveryRoute)
    gateway = await cluster.gateway(engine, tenants=tenants)
    for path in "/v1/models", "/v1/models/m":
        headers = {"authorization": "Bearer alice"}
        async with gateway.session.get(gateway.url + path, headers=headers) as response:
            assert response.status == 200
            assert engine.root not in await response.text()
    image = {"type": "image_url", "image_url": {"url": "data:"}, "uuid": "bobs-image"}
    fields = {"priority": -100, "documents": [{"content": [image]}]}
    async with call(gateway, "/rerank", "alice", **fields) as response:
        assert response.status == 200
    await until(lambda: TEXT.encode() in engine.received[-1][0])
    assert not re.search(b"priority|bobs-image", engine.received[-1][0])


async def test_an_alias_shares_its_models_cache_and_never_hides_a_served_name(cluster):
    engine = await cluster.engine()
    haiku = await cluster.engine(names=["claude-haiku"])
    gateway = await cluster.gateway(engine, haiku, model_aliases={"claude-*": "m", "best": "m"})
    chat = EXAMPLES["/v1/messages"]
    replies = [await gateway.ask("messages", model=name, **chat) for name in ("claude-x", "best")]
    assert [(reply.predicted, reply.cached) for reply in replies] == [(0, 0), (112, 112)]
    assert {json.loads(body)["model"] for body, _ in engine.received} == {"m"}
    assert (await gateway.ask("messages", model="claude-haiku", **chat)).worker == haiku.url
    assert (await gateway.ask("messages", model="gpt", **chat)).status == 404
    async with gateway.session.get(f"{gateway.url}/v1/models") as response:
        assert [one["id"] for one in (await response.json())["data"]] == [
            "m",
            "claude-haiku",
            "best",
        ]
