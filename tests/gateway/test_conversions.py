"""The gateway's tokens for requests that engines convert, and what it does when they are wrong."""

import json

import pytest
from aiohttp import web

from kvatlas.gateway.tokenize import loading
from kvatlas.gateway.tokenize.agreement import CONFIRMATIONS
from tests.live.prompt_cases import CASES
from tests.support import prompts
from tests.support.engine import Engine
from tests.support.net import until
from tests.support.sglang import Sglang
from tests.support.tokenizer import encode, write_tokenizer
from tests.support.trtllm import Trtllm

CHAT = "chat/completions"
MESSAGES = [{"role": "user", "content": "the quick brown fox " * 5}]
TOOLS = [{"type": "function", "function": {"name": "f", "description": "d", "parameters": {}}}]
WITH_TOOLS = {"messages": MESSAGES, "tools": TOOLS}


class RecordedPrompts:
    """Makes a stand-in use the prompts that its real engine made with one chat template."""

    def replay(self, template):
        self.renders = False
        self._by_request = {}
        self._by_tokenize_body = {}
        for path, table in prompts.recording(self.recordings)["cases"].items():
            for case in table.values():
                result = case["results"][template]
                if result is not None:
                    self._by_request[path, json.dumps(case["body"])] = result["prompt"]
                    self._by_tokenize_body[result.get("tokenize_body")] = result["prompt"]

    async def _tokenize(self, request):
        body = await request.json()
        self.tokenized.append(body)
        prompt = self._by_tokenize_body.get(prompts.digest(body))
        if prompt is None:
            raise web.HTTPBadRequest
        return web.json_response({"tokens": encode(prompt)})

    async def _generate(self, request, body):
        case = {name: value for name, value in body.items() if name not in ("model", "request_id")}
        prompt = self._by_request[request.path, json.dumps(case)]
        return await super()._generate(request, {"model": "m", "input": "", "recorded": prompt})

    def _prompts(self, body):
        return [encode(body["recorded"])]


class RecordedVllm(RecordedPrompts, Engine):
    pass


class RecordedSglang(RecordedPrompts, Sglang):
    pass


class Disagreeing(Engine):
    """A vLLM whose chats with tools are longer or shorter than some of its routes tell."""

    extra_tokens = 0
    renders_extra_tokens = False
    refuses_tools_on_tokenize = False

    async def _tokenize(self, request):
        if self.refuses_tools_on_tokenize and "tools" in await request.json():
            raise web.HTTPBadRequest
        return await super()._tokenize(request)

    async def _generate(self, request, body):
        return await super()._generate(request, {**body, "is_served": True})

    def _prompts(self, body):
        [tokens] = super()._prompts(body)
        is_true = "is_served" in body or (self.renders_extra_tokens and "mm_payload" in body)
        if "tools" not in body or not is_true:
            return [tokens]
        padded = tokens + [7] * abs(self.extra_tokens)
        return [padded[: len(tokens) + self.extra_tokens]]


async def with_local_tokenizer(cluster, engine, **settings):
    gateway = await cluster.gateway(engine, **settings)
    await gateway.every_worker(lambda worker: worker["local_tokenizer"])
    return gateway


async def outcomes(gateway, count, route=CHAT, **body):
    """Send a request several times. Give `=` for each exact hit, and `0` for no prediction."""
    marks = ""
    for _ in range(count):
        reply = await gateway.ask(route, **body)
        if reply.predicted == 0:
            marks += "0"
        else:
            marks += "=" if reply.predicted == reply.cached else "!"
    return marks


@pytest.mark.parametrize("kind", [RecordedVllm, RecordedSglang])
@pytest.mark.parametrize("template", ["chatml", "parts"])
@pytest.mark.parametrize(
    ("route", "name"),
    [
        ("messages", "claude code"),
        ("messages", "system blocks"),
        ("messages", "tool reference and text"),
        ("responses", "codex"),
        ("responses", "namespace"),
        (CHAT, "developer"),
        (CHAT, "choice none"),
    ],
)
async def test_agents_requests_are_predicted_locally(
    cluster, tmp_path, kind, template, route, name
):
    source = prompts.TEMPLATES[template].read_text()
    engine = await cluster.engine(kind=kind, root=write_tokenizer(tmp_path, chat_template=source))
    engine.replay(template)
    gateway = await with_local_tokenizer(cluster, engine)
    assert await outcomes(gateway, 6, route, **CASES[f"/v1/{route}"][name]) == "0====="
    assert await gateway.metric("tokenized_total", source="local") >= 6 - CONFIRMATIONS


@pytest.mark.parametrize("kind", [RecordedVllm, RecordedSglang])
@pytest.mark.parametrize(("route", "name"), [("messages", "claude code"), ("responses", "codex")])
async def test_without_a_local_tokenizer_they_are_predicted_by_tokenize(cluster, kind, route, name):
    engine = await cluster.engine(kind=kind, root="/nowhere")
    engine.replay("chatml")
    gateway = await cluster.gateway(engine)
    assert await outcomes(gateway, 4, route, **CASES[f"/v1/{route}"][name]) == "0==="


async def sglang_with_template(cluster, path):
    engine = cluster.stopped_engine(kind=RecordedSglang)
    engine.chat_template = str(path)
    engine.replay("chatml")
    return await with_local_tokenizer(cluster, await engine.start())


async def test_the_template_that_sglang_names_is_read_as_sglang_reads_it(cluster, tmp_path):
    source = prompts.TEMPLATES["chatml"].read_text()
    escaped = source.replace("assistant\n", "assistant\\n")
    assert escaped != source
    (tmp_path / "own.jinja").write_text(escaped)
    gateway = await sglang_with_template(cluster, tmp_path / "own.jinja")
    assert await outcomes(gateway, 6, "responses", **CASES["/v1/responses"]["codex"]) == "0====="
    assert await gateway.metric("tokenized_total", source="local") >= 6 - CONFIRMATIONS


@pytest.mark.parametrize("content", [None, b"{% if", b"\xff", b" " * (2 << 20)], ids=range(4))
async def test_a_named_template_that_is_unusable_is_left_to_the_workers(
    cluster, tmp_path, caplog, content
):
    if content is not None:
        (tmp_path / "own.jinja").write_bytes(content)
    gateway = await sglang_with_template(cluster, tmp_path / "own.jinja")
    assert "cannot use the workers' chat template" in caplog.text
    assert await outcomes(gateway, 3, "responses", **CASES["/v1/responses"]["codex"]) == "0=="


@pytest.mark.parametrize("kind", [RecordedVllm, RecordedSglang])
async def test_an_unknown_template_that_refuses_a_late_system_message_is_found_out(cluster, kind):
    engine = await cluster.engine(kind=kind, root="/nowhere")
    engine.replay("parts")
    gateway = await cluster.gateway(engine)
    body = CASES["/v1/messages"]["system role after user"]
    assert await outcomes(gateway, 3, "messages", **body) == "0=="
    assert len(engine.tokenized) == 4


@pytest.mark.parametrize("extra_tokens", [-3, 3])
async def test_a_wrong_count_in_either_direction_leads_to_the_render_route(cluster, extra_tokens):
    engine = await cluster.engine(kind=Disagreeing)
    engine.extra_tokens = extra_tokens
    engine.renders_extra_tokens = True
    gateway = await with_local_tokenizer(cluster, engine)
    assert await outcomes(gateway, 5, **WITH_TOOLS) == "0===="
    assert len(engine.rendered) == 4


@pytest.mark.parametrize("extra_tokens", [-3, 3])
@pytest.mark.parametrize("missing", [(), ("renders",), ("renders", "has_tokenize")])
async def test_a_shape_is_in_doubt_while_every_source_is_wrong(cluster, extra_tokens, missing):
    engine = await cluster.engine(kind=Disagreeing)
    engine.extra_tokens = extra_tokens
    for route in missing:
        setattr(engine, route, False)
    gateway = await with_local_tokenizer(cluster, engine)
    await outcomes(gateway, 2, **WITH_TOOLS)
    assert await outcomes(gateway, 4, **WITH_TOOLS) == "0000"
    assert await outcomes(gateway, 2, messages=MESSAGES) == "=="
    engine.extra_tokens = 0
    assert await outcomes(gateway, CONFIRMATIONS + 2, **WITH_TOOLS) == "0" * CONFIRMATIONS + "=="


async def test_a_server_option_is_learned_once_for_all_shapes(cluster):
    engine = await cluster.engine(prints_tools=True)  # It hides tools that may not be called.
    engine.renders = False
    gateway = await with_local_tokenizer(cluster, engine)
    body = {**WITH_TOOLS, "tool_choice": "none"}
    assert await outcomes(gateway, 6, **body) == "0" + "0" * CONFIRMATIONS + "=="
    body["messages"] = [{"role": "system", "content": "another shape " * 4}, *MESSAGES]
    assert await outcomes(gateway, 3, **body) == "0=="


async def test_a_chat_that_tokenize_refuses_is_rendered(cluster):
    engine = await cluster.engine(kind=Disagreeing, root="/nowhere")
    engine.refuses_tools_on_tokenize = True
    gateway = await cluster.gateway(engine)
    assert await outcomes(gateway, 4, **WITH_TOOLS) == "0==="
    assert [path for path, _ in engine.requests].count("/tokenize") == 1


async def test_a_chat_that_no_route_tokenizes_is_logged(cluster, caplog):
    engine = await cluster.engine(kind=Disagreeing, root="/nowhere")
    engine.refuses_tools_on_tokenize = True
    engine.renders = False
    gateway = await cluster.gateway(engine)
    assert await outcomes(gateway, 2, **WITH_TOOLS) == "00"
    assert caplog.text.count("refuse some chats on /tokenize") == 1
    assert "--enable-scale-out" in caplog.text


async def test_a_tokenizer_that_appears_later_is_loaded(cluster, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(loading, "FIRST_RETRY_SECONDS", 0.01)
    folder = tmp_path / "late"
    gateway = await cluster.gateway(await cluster.engine(root=folder))
    await until(lambda: "no such folder" in caplog.text)
    folder.mkdir()
    write_tokenizer(folder)
    await gateway.every_worker(lambda worker: worker["local_tokenizer"])
    await outcomes(gateway, CONFIRMATIONS + 1, messages=MESSAGES)
    assert await gateway.metric("tokenized_total", source="local") == 1


async def test_a_tokenizer_that_is_not_used_is_not_claimed(cluster):
    engine = await cluster.engine()
    engine.opening = "another template "
    gateway = await with_local_tokenizer(cluster, engine)
    assert await outcomes(gateway, 2, messages=MESSAGES) == "0="
    assert [worker["local_tokenizer"] for worker in await gateway.workers()] == [False]


class DocumentedTrtllm(Trtllm):
    """A TensorRT-LLM that names no model root, and tokenizes only text, on a route of its own."""

    def add_routes(self, router):
        super().add_routes(router)
        router.add_post("/_internal/tokenize", self._tokenize_text)

    def _model_card(self, name):
        card = super()._model_card(name)
        return {field: value for field, value in card.items() if field != "root"}

    async def _tokenize_text(self, request):
        body = await request.json()
        if body.keys() != {"prompt"}:
            raise web.HTTPBadRequest
        self.tokenized.append(body)
        tokens = encode(body["prompt"], special=True)
        return web.json_response({"count": len(tokens), "tokens": tokens})


async def test_trtllm_is_asked_on_its_own_route(cluster):
    engine = await cluster.engine(kind=DocumentedTrtllm, names=["/nowhere"])
    gateway = await cluster.gateway(engine)
    assert await outcomes(gateway, 3, "completions", model="/nowhere", prompt="a" * 99) == "0=="
    assert len(engine.tokenized) == 3


async def test_the_id_of_trtllms_model_names_its_tokenizer(cluster, tokenizer_folder):
    name = str(tokenizer_folder)
    engine = await cluster.engine(kind=DocumentedTrtllm, names=[name])
    gateway = await with_local_tokenizer(cluster, engine)
    assert await outcomes(gateway, 3, model=name, messages=MESSAGES) == "0=="


class SglangWithIds(Sglang):
    def _prompts(self, body):
        return [body["input_ids"]] if "input_ids" in body else super()._prompts(body)


async def test_input_ids_replace_a_chat_only_on_sglang(cluster):
    body = {"messages": MESSAGES, "input_ids": list(range(40))}
    for kind in (SglangWithIds, Engine):
        gateway = await cluster.gateway(await cluster.engine(kind=kind))
        assert await outcomes(gateway, 3, **body) == "0=="


async def test_sglang_ignores_the_fields_for_vllms_tokenizer(cluster):
    gateway = await cluster.gateway(await cluster.engine(kind=Sglang))
    fields = {"add_special_tokens": False, "truncate_prompt_tokens": 20, "truncation_side": "left"}
    assert await outcomes(gateway, 3, "completions", prompt="a" * 99, **fields) == "0=="
