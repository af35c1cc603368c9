"""The gateway before real SGLang servers. docs/development.md says how to start them.

test_health.py has the tests in which a server drains or is stopped.
"""

import json
import secrets

import pytest

from kvatlas.api import ROUTES
from kvatlas.probing.variants import ProbeIdentity, variants_of
from tests.live.conversations import check_conversations
from tests.live.servers import (
    add_tenants,
    audit,
    call,
    failed_entries,
    given_server,
    new_text,
    running_gateway,
)

SAMPLING = {"max_new_tokens": 4, "temperature": 0}
GENERATING_ROUTES = [
    "/v1/completions",
    "/v1/chat/completions",
    "/v1/responses",
    "/v1/messages",
    "/generate",
]


@pytest.fixture(scope="module")
def workers(request):
    workers = request.config.getoption("--sglang")
    if len(workers) < 2:
        pytest.skip("needs two real SGLang servers: --sglang=URL --sglang=URL")
    return workers


@pytest.fixture(scope="module")
def gateway(request, workers):
    with running_gateway(request, workers) as gateway:
        yield gateway


@pytest.fixture(scope="module")
def tenants(tmp_path_factory):
    return add_tenants(tmp_path_factory.mktemp("tenants"))


@pytest.fixture(scope="module")
def tenants_gateway(request, workers, tenants):
    with running_gateway(request, workers, f"--tenants={tenants[0]}") as gateway:
        yield gateway


def new_ids(count=100):
    return [100 + secrets.randbelow(30_000) for _ in range(count)]


def generate(gateway, **fields):
    """Call `/generate`, and return the answer with the last `meta_info` of each of its results."""
    answer = call(f"{gateway.public}/generate", {"sampling_params": SAMPLING, **fields})
    assert answer.status == 200, answer.text
    if fields.get("stream"):
        *_, last, done = answer.text.strip().split("\n\n")
        assert done == "data: [DONE]"
        return answer, [json.loads(last.removeprefix("data: "))["meta_info"]]
    results = answer.json if isinstance(answer.json, list) else [answer.json]
    return answer, [result["meta_info"] for result in results]


def test_predictions_equal_cached_tokens_and_follow_ups_stay_warm(gateway):
    """SGLang caches an answer's own tokens when it ends, so those events can trail the answer."""
    check_conversations(gateway, back_to_back=False)


@pytest.mark.parametrize("salt", [None, "a"])
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("field", "more"), [("text", new_text), ("input_ids", new_ids)])
def test_generate_is_predicted_exactly_and_stays(gateway, field, more, stream, salt):
    prompt = more()
    used = set()
    for _ in range(4):
        answer, [counts] = generate(gateway, **{field: prompt}, stream=stream, cache_salt=salt)
        assert answer.predicted == counts["cached_tokens"]
        used.add(answer.worker)
        prompt += more()
    assert answer.predicted > 200
    assert len(used) == 1


@pytest.mark.parametrize(("field", "more"), [("text", new_text), ("input_ids", new_ids)])
def test_several_prompts_are_predicted_as_the_sum_of_their_hits(gateway, field, more):
    prompts = [more() for _ in range(3)]
    first, _ = generate(gateway, **{field: prompts})
    again, counts = generate(gateway, **{field: [prompt + more() for prompt in prompts]})
    assert again.worker == first.worker
    assert again.predicted == sum(one["cached_tokens"] for one in counts) > 200


def test_several_prompts_of_a_completion_are_predicted_exactly(gateway):
    body = {"model": "m", "prompt": [new_ids() for _ in range(3)], "max_tokens": 2}
    first, again = (call(f"{gateway.public}/v1/completions", body) for _ in range(2))
    assert again.worker == first.worker
    assert again.predicted == again.json["usage"]["prompt_tokens_details"]["cached_tokens"] > 200


def test_two_samples_are_served_and_a_follow_up_stays(gateway):
    """SGLang counts its own first pass as a hit here, so the gateway predicts none."""
    prompt = new_ids()
    fields = {"input_ids": prompt, "sampling_params": {**SAMPLING, "n": 2}}
    first, counts = generate(gateway, **fields)
    assert len(counts) == 2
    again, counts = generate(gateway, **fields)
    assert again.predicted == 0 < counts[0]["cached_tokens"]
    follow_up, [counts] = generate(gateway, input_ids=prompt + new_ids())
    assert follow_up.predicted == counts["cached_tokens"] > 80
    assert first.worker == again.worker == follow_up.worker


@pytest.mark.parametrize("prefix", ["", "/v1"])
def test_tokenizing_gives_the_workers_answers(gateway, workers, prefix):
    def through_and_direct(path, **fields):
        through, direct = (
            call(url + prefix + path, {"model": "m", **fields})
            for url in (gateway.public, workers[0])
        )
        assert (through.status, through.json) == (200, direct.json)
        return through.json

    tokens = through_and_direct("/tokenize", prompt="café 灯台")["tokens"]
    assert through_and_direct("/detokenize", tokens=tokens)["text"] == "café 灯台"


def test_a_cordoned_worker_gets_no_new_requests(gateway, workers):
    prompt = new_ids()
    warm = generate(gateway, input_ids=prompt)[0].worker

    def used_workers():
        prompts = [prompt, *(new_ids() for _ in range(10))]
        return {generate(gateway, input_ids=one)[0].worker for one in prompts}

    assert call(f"{gateway.admin}/workers/cordon", {"url": warm}).status == 200
    assert used_workers() == set(workers) - {warm}
    assert call(f"{gateway.admin}/workers/cordon", {"url": warm, "cordoned": False}).status == 200
    assert used_workers() == set(workers)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", GENERATING_ROUTES)
def test_with_tenants_a_route_passes_its_canary(tenants_gateway, tenants, path, stream):
    _, (owner, stranger) = tenants
    variant = variants_of(ROUTES[path])[0]._replace(stream=stream)
    body = variant.body(ProbeIdentity("m"), new_text())
    answers = [call(tenants_gateway.public + path, body, key=k) for k in (owner, stranger, owner)]
    assert [answer.status for answer in answers] == [200] * 3, answers[0].text
    assert answers[1].predicted < 60 < answers[2].predicted


@pytest.mark.parametrize("path", ["/api/chat", "/api/generate", "/invocations"])
def test_with_tenants_a_route_without_a_canary_is_closed(tenants_gateway, tenants, path):
    answer = call(tenants_gateway.public + path, {"model": "m"}, key=tenants[1][0])
    assert (answer.status, answer.json["error"]["code"]) == (403, "route_not_isolated")


def test_the_audit_gives_no_false_alarm(workers):
    code, cells = audit(workers[0])
    print(f"\n{len(cells)} cells of {sorted({entry for entry, _, _ in cells})}")
    assert failed_entries(cells) == {}
    assert code == 0
    assert cells["/generate", True, "salt"] == "isolated"


def test_the_audit_finds_that_embeddings_lose_their_salt(request):
    code, cells = audit(given_server(request, "--sglang-embed"))
    print(f"\n{failed_entries(cells)}")
    assert (code, cells["embeddings", False, "salt"]) == (1, "leak")
