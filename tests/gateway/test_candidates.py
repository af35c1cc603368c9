"""A worker that cannot take a request is no candidate, and a conversation stays with its cache."""

import asyncio
import json

import pytest
from aiohttp import web

from tests.support.engine import Engine
from tests.support.net import Publisher
from tests.support.routes import CHAT, TEXT
from tests.support.sglang import Sglang

RANK = "x-data-parallel-rank"


def error(status, message):
    return web.json_response({"error": {"message": message}}, status=status)


class Strict(Engine):
    """An engine that refuses a long prompt or an unknown model, in vLLM's words."""

    async def _generate(self, request, body):
        if body["model"] not in (*self.names, *self.adapters):
            return error(404, f"The model `{body['model']}` does not exist.")
        if len(self._prompts(body)[0]) + body.get("max_tokens", 1) > self.max_model_len:
            return error(
                400, f"This model's maximum context length is {self.max_model_len} tokens."
            )
        return await super()._generate(request, body)


async def short_and_long(cluster, **settings):
    engines = [cluster.stopped_engine(kind=Strict) for _ in range(2)]
    for engine, length in zip(engines, (512, 4096), strict=True):
        engine.max_model_len = length
        await engine.start()
    return await cluster.gateway(*engines, **settings), *engines


@pytest.mark.parametrize(("tokens", "max_tokens"), [(1000, 1), (512, 1), (400, 113)])
async def test_a_request_goes_only_where_it_fits_with_its_answer(cluster, tokens, max_tokens):
    gateway, short, long = await short_and_long(cluster)
    replies = [await gateway.ask(prompt=[n] * tokens, max_tokens=max_tokens) for n in range(6)]
    assert {(reply.status, reply.worker) for reply in replies} == {(200, long.url)}
    assert not short.received


async def test_a_request_that_fits_everywhere_uses_every_worker(cluster):
    gateway, short, long = await short_and_long(cluster)
    replies = [await gateway.ask(prompt=[n] * 400, max_tokens=112) for n in range(4)]
    assert {reply.worker for reply in replies} == {short.url, long.url}


async def test_a_request_that_fits_nowhere_gets_the_longest_workers_refusal(cluster):
    gateway, short, long = await short_and_long(cluster)
    reply = await gateway.ask(prompt=[1] * 5000)
    assert (reply.status, len(short.received), len(long.received)) == (400, 0, 1)
    assert "4096" in reply.body["error"]["message"]


async def test_a_prompt_of_unknown_length_moves_on_from_a_worker_that_is_too_short(cluster):
    gateway, short, long = await short_and_long(cluster)
    replies = [await gateway.ask(prompt=[n] * 1000, extra_key="unknown") for n in range(4)]
    assert {(reply.status, reply.worker) for reply in replies} == {(200, long.url)}
    assert short.received


async def test_a_mistaken_refusal_does_not_hide_that_the_right_worker_is_full(cluster):
    gateway, _, long = await short_and_long(cluster, max_worker_requests=1)
    long.before_finish = asyncio.Event()
    async with gateway.post(json={"model": "m", "prompt": [1] * 1000, "stream": True}):
        reply = await gateway.ask(prompt=[2] * 1000, extra_key="unknown")
        long.before_finish.set()
    assert reply.status == 429


@pytest.mark.parametrize("change", ["adapter", "context"])
async def test_a_refusal_corrects_what_the_gateway_believed_of_a_worker(cluster, change):
    changed, other = [await cluster.engine(kind=Strict, adapters=["a"]) for _ in range(2)]
    gateway = await cluster.gateway(changed, other, poll_seconds=1000)
    if change == "adapter":
        changed.adapters.clear()
    else:
        changed.max_model_len = 50
    replies = [await gateway.ask(model="a", prompt=[n] * 100) for n in range(6)]
    assert {(reply.status, reply.worker) for reply in replies} == {(200, other.url)}
    assert len(changed.received) == 1


async def test_a_requests_own_error_is_not_retried_whatever_it_says(cluster):
    engines = [await cluster.engine(adapters=["a"]) for _ in range(2)]

    async def refuse(request, body):
        return error(400, "bad rank of model a, beyond the maximum context length")

    for engine in engines:
        engine.answer = refuse
    gateway = await cluster.gateway(*engines)
    assert (await gateway.ask(model="a", prompt=[1] * 20)).status == 400
    assert sum(len(engine.received) for engine in engines) == 1


class TwoRanks(Engine):
    """A node that lists two ranks, and takes the numbers in `accepted` in its rank header."""

    listed = (2, 3)
    accepted = ("0", "1")

    async def start(self):
        await super().start()
        self.second_publisher = Publisher()
        addresses = self.publisher.address, self.second_publisher.address
        sources = {n: {"endpoint": one} for n, one in zip(self.listed, addresses, strict=True)}
        self.sources = lambda: web.json_response(sources)
        return self

    async def stop(self):
        self.second_publisher.close()
        await super().stop()

    async def _generate(self, request, body):
        if request.headers.get(RANK) not in (None, *self.accepted):
            return error(400, f"data_parallel_rank {request.headers[RANK]} is out of range [0, 2).")
        return await super()._generate(request, body)


async def ranks_used(gateway, engine):
    """Send four requests, and return the rank that each was given and the header that said so."""
    used = set()
    for number in range(4):
        async with gateway.post(json={"prompt": [number]}) as response:
            assert response.status == 200
            used.add((response.headers.get("x-kvatlas-rank"), engine.received[-1][1].get(RANK)))
    return used


@pytest.mark.parametrize("accepted", [("0", "1"), ("2", "3")])
async def test_a_node_gets_its_ranks_in_the_numbering_that_it_takes(cluster, accepted):
    engine = cluster.stopped_engine(kind=TwoRanks)
    engine.accepted = accepted
    gateway = await cluster.gateway(await engine.start())
    assert await ranks_used(gateway, engine) == set(zip("23", accepted, strict=True))


async def test_an_error_that_the_rank_header_caused_is_not_passed_on(cluster):
    engine = cluster.stopped_engine(kind=TwoRanks)
    engine.listed = (0, 1)
    engine.accepted = ()
    gateway = await cluster.gateway(await engine.start())
    assert await ranks_used(gateway, engine) == {(None, None)}


async def test_a_rank_header_check_that_gets_503_is_not_repeated_at_once(cluster):
    engine = cluster.stopped_engine(kind=TwoRanks)
    engine.listed = (0, 1)
    gateway = await cluster.gateway(await engine.start(), poll_seconds=60)

    async def refuse(request, body):
        return error(503, "busy") if body.get("input") == "Hi" else error(400, "bad rank")

    engine.answer = refuse
    assert {(await gateway.ask(prompt=[n])).status for n in range(4)} == {400}
    assert engine.requests_for("/v1/embeddings") == 1


async def test_cordoning_ignores_the_schemes_case_and_names_workers_for_a_wrong_url(cluster):
    engine = await cluster.engine()
    gateway = await cluster.gateway(*(f"{engine.url}/{path}" for path in "abcd"), engine)
    assert await cordon(gateway, url=engine.url.replace("http", "HTTP")) == 200
    wrong = {"url": f"{engine.url}/dd"}
    async with gateway.session.post(f"{gateway.admin}/workers/cordon", json=wrong) as response:
        named = f"{engine.url}/d, {engine.url}/a, {engine.url}/b and 2 more"
        assert (await response.json())["error"].endswith(f"/dd; the gateway has {named}")


async def cordon(gateway, **body):
    async with gateway.session.post(f"{gateway.admin}/workers/cordon", json=body) as response:
        return response.status


async def test_a_cordoned_worker_finishes_and_keeps_its_responses_but_gets_nothing_new(cluster):
    engine, other = await cluster.engine(), await cluster.engine()
    gateway = await cluster.gateway(engine, other)
    assert await cordon(gateway, url=other.url) == 200
    stored = (await gateway.ask("responses", input=TEXT)).body["id"]
    assert await cordon(gateway, url=f"{other.url}/v1/", cordoned=False) == 200
    engine.before_finish = asyncio.Event()
    running = asyncio.create_task(gateway.ask("responses", input=TEXT))
    await gateway.every_worker(lambda one: one["requests_in_flight"] == (one["url"] == engine.url))

    assert await cordon(gateway, url=engine.url) == 200
    assert [(one["up"], one["cordoned"]) for one in await gateway.workers()] == [
        (True, True),
        (True, False),
    ]
    assert (await gateway.ask("responses", input=TEXT)).worker == other.url
    engine.before_finish.set()
    assert (await running).status == 200
    follow_up = await gateway.ask("responses", input="more", previous_response_id=stored)
    assert (follow_up.status, follow_up.worker) == (200, engine.url)
    async with gateway.session.get(f"{gateway.url}/v1/responses/{stored}") as response:
        assert response.status == 200
    await cordon(gateway, url=other.url)
    assert (await gateway.ask(prompt="a")).status == 503


async def test_a_worker_from_a_file_stays_cordoned_when_its_options_change(cluster, tmp_path):
    engine = await cluster.engine()
    (tmp_path / "workers").write_text(engine.url)
    gateway = await cluster.gateway(workers_file=tmp_path / "workers")
    assert await cordon(gateway, url=engine.url) == 200
    (tmp_path / "workers").write_text(f"{engine.url},engine=kvatlas")
    await gateway.every_worker(lambda one: one["engine"] == "kvatlas" and one["up"])
    assert await gateway.metric("worker_cordoned") == 1
    bad_orders = {"url": "http://127.0.0.1:1"}, {}, {"url": engine.url, "cordoned": "no"}
    assert [await cordon(gateway, **body) for body in bad_orders] == [404, 400, 400]


class Lenient(Engine):
    """An engine that takes any request on its chat routes, and tells nobody its tokens."""

    def _prompts(self, body):
        return [list(json.dumps([body.get("tools"), body["messages"]]).encode())]


@pytest.mark.parametrize("route", ["chat/completions", "messages", "responses"])
async def test_conversations_with_invented_shapes_stay_on_their_workers(cluster, route):
    engines = [await cluster.engine(kind=Lenient) for _ in range(2)]
    for engine in engines:
        engine.renders = engine.has_tokenize = False
    gateway = await cluster.gateway(*engines)
    tools = [{"type": "hologram", "spec": TEXT}]
    histories = [[] for _ in range(3)]
    workers = [set() for _ in histories]
    for turn in range(4):
        for number, history in enumerate(histories):
            history.append({"role": "oracle", "content": [{"type": "omen", "omen": [number] * 30}]})
            field = "input" if route == "responses" else "messages"
            reply = await gateway.ask(
                route, tools=tools, cache_salt=str(number), **{field: history}
            )
            assert (reply.status, reply.predicted) == (200, 0), turn
            workers[number].add(reply.worker)
    assert [len(used) for used in workers] == [1, 1, 1]
    assert len(set.union(*workers)) == 2


async def test_a_long_shared_prefix_does_not_hide_a_conversations_own_turns(cluster):
    class SkipsPrefill(Engine):
        def _prompts(self, body):
            return [[1]]

    engines = [cluster.stopped_engine(kind=SkipsPrefill) for _ in range(2)]
    for engine in engines:
        engine.renders = engine.has_tokenize = False
        engine.max_model_len = 1 << 17
        await engine.start()
    gateway = await cluster.gateway(*engines)
    image = {"type": "vision", "data": "iVBORw0K" * 20_000}
    shared = [{"role": "oracle", "content": ["a shared prefix " * 4096, image]}]

    def ask(*turns):
        return gateway.ask("chat/completions", messages=[*shared, *turns])

    turn = {"role": "oracle", "content": "one's own words " * 25}
    own = (await ask(turn)).worker
    await cordon(gateway, url=own)
    await ask()
    await cordon(gateway, url=own, cordoned=False)
    assert (await ask(turn, {"role": "oracle", "content": "more"})).worker == own
    scores = (await gateway.last_record())["scores"]
    likely = sorted(score["likely_tokens"] for score in scores)
    assert likely[0] == pytest.approx((65536 + 4096) / 4, rel=0.001)
    assert likely[1] - likely[0] == pytest.approx(400 / 4, abs=1)


async def test_a_session_header_keeps_requests_that_share_no_text_together(cluster):
    engines = [await cluster.engine() for _ in range(2)]
    gateway = await cluster.gateway(*engines)

    async def workers(headers):
        asks = (gateway.ask(headers=headers, prompt=f"{n} {TEXT}", extra_key="k") for n in range(4))
        return {(await ask).worker for ask in asks}

    assert len(await workers({"x-session-id": "s"})) == 1


async def test_an_answer_without_a_hit_count_disproves_no_hit(cluster):
    class NeverReports(Sglang):
        def _usage_on(self, route, usage):
            return usage._replace(cached=None)

    gateway = await cluster.gateway(await cluster.engine(kind=NeverReports))
    replies = [await gateway.ask("messages", **CHAT) for _ in range(3)]
    assert [reply.predicted for reply in replies] == [0, 112, 112]
    assert (await gateway.last_record())["cause"] == "not_reported"


async def test_several_samples_are_predicted_nothing_but_go_to_their_cache(cluster):
    gateway = await cluster.gateway(await cluster.engine(), await cluster.engine())
    first = await gateway.ask(prompt=TEXT)
    replies = [await gateway.ask(prompt=TEXT, n=3) for _ in range(2)]
    assert {(reply.worker, reply.predicted) for reply in replies} == {(first.worker, 0)}


@pytest.mark.parametrize(("kind", "predicted"), [(Engine, 32), (Sglang, 64 + 32)])
async def test_several_prompts_are_predicted_by_their_engines_rule(cluster, kind, predicted):
    gateway = await cluster.gateway(await cluster.engine(kind=kind))
    prompts = [[1] * 70, [2] * 40]
    await gateway.ask(prompt=prompts)
    assert (await gateway.ask(prompt=prompts)).predicted == predicted
