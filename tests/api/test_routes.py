import contextlib
import json
from array import array

import pytest

from kvatlas.api import ROUTES
from kvatlas.api.inputs import TextInput
from kvatlas.api.request import MAX_INPUTS, BodyError
from tests.support.routes import CACHE_ROUTES

HELLO = [{"role": "user", "content": "hello"}]
EXAMPLES = {
    "/v1/completions": {"prompt": "hello"},
    "/v1/chat/completions": {"messages": HELLO},
    "/v1/embeddings": {"input": "hello"},
    "/v1/responses": {"input": "hello"},
    "/v1/messages": {"messages": HELLO},
}


def read(route, **body):
    return ROUTES[f"/v1/{route}"].parse_body(json.dumps(body, indent=1).encode())


def ids(*tokens):
    return array("I", tokens).tobytes()


@pytest.mark.parametrize("route", CACHE_ROUTES)
def test_every_route_keeps_the_model_and_the_salt(route):
    inference = ROUTES[route].parse_body(
        json.dumps({**EXAMPLES[route], "model": "a", "cache_salt": "s"}).encode()
    )
    assert (inference.model, inference.salt, len(inference.inputs)) == ("a", "s", 1)


def test_keys_are_read_as_the_engine_reads_them():
    body = rb'{"prompt":"x","cache_salt":"first","cache\u005fsalt":"last"}'
    assert ROUTES["/v1/completions"].parse_body(body).salt == "last"


@pytest.mark.parametrize(("route", "field"), [("completions", "prompt"), ("embeddings", "input")])
@pytest.mark.parametrize(
    ("given", "inputs"),
    [
        ("a", [TextInput("a", True)]),
        (["a", "b"], [TextInput("a", True), TextInput("b", True)]),
        ([1, 2], [ids(1, 2)]),
        ([[1, 2], [3]], [ids(1, 2), ids(3)]),
        ([-1], []),
        ({"a": 1}, []),
        (None, []),
        (["a"] * (MAX_INPUTS + 1), []),
    ],
)
def test_prompts_come_as_text_or_ids_alone_or_in_a_list(route, field, given, inputs):
    assert read(route, **{field: given}).inputs == inputs


@pytest.mark.parametrize(
    "body",
    [
        {"messages": [{"content": "no role"}]},
        {"messages": []},
        {"messages": "hello"},
        {"messages": [{"role": "user", "content": "half a pair: \ud83d"}]},
        {"messages": HELLO, "cache_salt": 7},
        {"messages": HELLO, "kv_transfer_params": {"prompt_token_ids": [1]}},
    ],
)
def test_what_cannot_be_followed_is_left_to_the_engine(body):
    inference = read("chat/completions", model="a", **body)
    assert (inference.model, inference.inputs) == ("a", [])


def test_no_depth_of_nesting_raises_anything_else():
    for depth in range(3, 1100):
        body = b'{"prompt":%s%s}' % (b"[" * depth, b"]" * depth)
        with contextlib.suppress(BodyError):
            assert ROUTES["/v1/completions"].parse_body(body).inputs == []


def test_prompt_embeddings_are_not_tokens():
    assert read("completions", prompt="a", prompt_embeds="AAAA").inputs == []


@pytest.mark.parametrize(
    ("route", "fields", "reads"),
    [
        ("completions", {"prompt_logprobs": 0}, False),
        ("completions", {"echo": True, "logprobs": 0}, False),
        ("completions", {"echo": True}, True),
        ("completions", {"logprobs": 2}, True),
        ("chat/completions", {"echo": True}, False),
        ("chat/completions", {"logprobs": True}, True),
    ],
)
def test_logprobs_of_the_prompt_bypass_the_cache(route, fields, reads):
    assert read(route, prompt="a", messages=HELLO, **fields).reads_cache == reads


def test_tokenize_is_told_what_only_the_chat_route_would_do():
    messages = [{"role": "assistant", "content": "a", "reasoning_content": "because"}]
    [chat] = read(
        "chat/completions", messages=messages, reasoning_effort="none", documents=[]
    ).inputs
    body = chat.tokenize_body()
    assert body["messages"][0]["reasoning"] == "because"
    assert body["chat_template_kwargs"] == {
        "documents": [],
        "reasoning_effort": "none",
        "enable_thinking": False,
    }


def test_the_samples_of_responses_have_a_limit_that_sglangs_rust_front_end_takes():
    limits = {one.build("a", None)["max_output_tokens"] for one in ROUTES["/v1/responses"].samples}
    assert limits == {3}


def test_only_a_chat_that_generates_gets_a_generation_prompt():
    assert read("chat/completions", messages=HELLO).inputs[0].add_generation_prompt
    assert not read("embeddings", messages=HELLO).inputs[0].add_generation_prompt


@pytest.mark.parametrize(
    ("body", "says"),
    [
        (b"", "not valid JSON"),
        (b'{"model":"a",}', "not valid JSON"),
        (b'{"model":"\xff"}', "not valid JSON"),
        (b'{"seed":NaN}', "NaN is not a JSON number"),
        (b"[]", "a JSON object"),
        (b'{"model":7}', "model is a string"),
        (b'{"tools":' + b"[" * 100_000, "nested too deeply"),
    ],
    ids=range(7),
)
def test_an_unusable_body_is_named(body, says):
    with pytest.raises(BodyError, match=says):
        ROUTES["/v1/completions"].parse_body(body)
