"""The less common routes, through a gateway before a real vLLM server and straight at the server.

docs/development.md says how to start the servers.
"""

import contextlib
from typing import NamedTuple

import pytest

from kvatlas.api import ROUTES
from tests.live.servers import (
    add_tenants,
    audit,
    call,
    failed_entries,
    given_server,
    running_gateway,
)

QUESTION = [{"role": "user", "content": "When is the tide high?"}]
PAIRS = {"query": "When is the tide high?", "documents": ["At noon.", "Gulls eat fish."]}
SCORED = {"text_1": "When is the tide high?", "text_2": ["At noon.", "Gulls eat fish."]}
GREEDY = {"max_tokens": 4, "temperature": 0}
VARYING_FIELDS = ("id", "request_id", "created", "prompt_tokens_details")


class Case(NamedTuple):
    option: str
    """The option that names a server with this route."""
    path: str
    fields: dict | None
    for_tenants: bool = True
    may_fail: bool = False
    """The server itself may refuse the request, and the gateway must then pass that on."""


CASES = [
    Case("--worker", "/v1/chat/completions/batch", {"messages": [QUESTION, QUESTION], **GREEDY}),
    Case("--worker", "/generative_scoring", {"query": "A", "items": ["b"], "label_token_ids": [9]}),
    Case(
        "--worker",
        "/inference/v1/generate",
        {"token_ids": [100, 200, 300], "sampling_params": GREEDY},
        for_tenants=False,
    ),
    Case("--worker", "/tokenize", {"prompt": "café 灯台"}),
    Case("--worker", "/tokenize", {"messages": QUESTION}),
    Case("--worker", "/detokenize", {"tokens": [100, 200, 300]}),
    Case("--worker", "/version", None),
    Case("--worker", "/v1/responses/input_tokens", {"input": "When?"}, may_fail=True),
    Case("--worker", "/v1/chat/completions/render", {"messages": QUESTION}, for_tenants=False),
    Case("--worker", "/invocations", {"messages": QUESTION, **GREEDY}, for_tenants=False),
    *(Case("--embed", path, PAIRS) for path in ("/rerank", "/v1/rerank", "/v2/rerank")),
    *(Case("--embed", path, SCORED) for path in ("/score", "/v1/score")),
    # vLLM refuses this route on a server that splits long inputs.
    Case("--embed", "/pooling", {"input": "At noon."}, may_fail=True),
    # vLLM takes no salt on this route, so its canary fails.
    Case("--embed", "/v2/embed", {"texts": ["At noon."]}, for_tenants=False),
]
each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.path)


@pytest.fixture(scope="module")
def gateway_for(request):
    """Give a function that returns a gateway, which it starts once for each set of arguments."""
    gateways = {}
    with contextlib.ExitStack() as stack:

        def gateway_for(worker, *options):
            if (worker, options) not in gateways:
                gateway = running_gateway(request, [worker], *options)
                gateways[worker, options] = stack.enter_context(gateway)
            return gateways[worker, options]

        yield gateway_for


@pytest.fixture(scope="module")
def tenants(tmp_path_factory):
    return add_tenants(tmp_path_factory.mktemp("tenants"))


def ask(url, case, key=None):
    body = None if case.fields is None else {"model": "m", **case.fields}
    return call(url + case.path, body, key=key)


def comparable(value):
    """Return decoded JSON without what differs between two answers to the same request."""
    if isinstance(value, dict):
        return {name: comparable(one) for name, one in value.items() if name not in VARYING_FIELDS}
    if isinstance(value, list):
        return [comparable(one) for one in value]
    return value


def check_same_answer(through_gateway, worker, case):
    direct = ask(worker, case)
    assert direct.status == 200 or case.may_fail, direct.text
    assert through_gateway.status == direct.status, through_gateway.text
    assert comparable(through_gateway.json) == comparable(direct.json)


@each_case
def test_the_gateway_returns_the_workers_answer(request, gateway_for, case):
    worker = given_server(request, case.option)
    check_same_answer(ask(gateway_for(worker).public, case), worker, case)


@each_case
def test_with_tenants_a_route_is_served_or_closed(request, gateway_for, tenants, case):
    worker = given_server(request, case.option)
    file, keys = tenants
    answer = ask(gateway_for(worker, f"--tenants={file}").public, case, keys[0])
    if not case.for_tenants:
        assert (answer.status, answer.json["error"]["code"]) == (403, "route_not_isolated")
    elif ROUTES[case.path].uses_cache and ask(worker, case).status != 200:
        assert (answer.status, answer.json["error"]["code"]) == (404, "route_not_served")
    else:
        check_same_answer(answer, worker, case)


@pytest.mark.parametrize(
    ("option", "entries"),
    [
        ("--worker", {"chat batch", "/generative_scoring", "/inference/v1/generate"}),
        ("--embed", {"/v2/rerank, query", "/score, document", "/v2/embed"}),
    ],
)
def test_the_audit_gives_no_false_alarm(request, option, entries):
    code, cells = audit(given_server(request, option))
    tested = {entry for entry, _, _ in cells}
    print(f"\n{len(cells)} cells of {sorted(tested)}")
    leaking = tested & {"/v2/embed"}
    assert failed_entries(cells) == dict.fromkeys(leaking, "leak")
    assert code == (1 if leaking else 0)
    assert tested >= entries
