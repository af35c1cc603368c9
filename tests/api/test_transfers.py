import json

import pytest

from kvatlas.api import ROUTES
from kvatlas.api.transfers import Hazard, inspect_for_transfers, limited_to_one_token

LIMITED_ROUTES = [route for route in ROUTES.values() if route.one_token is not None]
CHAT = {"messages": [{"role": "user", "content": "a"}]}


def hazards(path, **fields):
    body = json.dumps(fields).encode()
    return inspect_for_transfers(ROUTES[path], ROUTES[path].parse_body(body), body).hazards


@pytest.mark.parametrize("route", LIMITED_ROUTES, ids=lambda route: route.path)
def test_the_first_leg_has_the_limit_of_each_routes_own_sample_and_the_same_prompt(route):
    sample = route.samples[0].build("a b", None)
    text = (
        json.dumps(sample).replace('tokens": 1', 'tokens": 77').replace('tokens": 3', 'tokens": 77')
    )
    assert "77" in text
    body = b'{"cache_salt":"s","x":1.50,"stream":true,"stream_options":{},' + text[1:].encode()
    first = limited_to_one_token(route, body, {"more": 1})
    assert first.startswith(b'{"cache_salt":"s","x":1.50,')
    assert b"77" not in first
    assert b"stream_options" not in first
    assert json.loads(first).items() >= {"stream": False, "more": 1}.items()
    prompt_fields = sample.keys() - route.one_token.keys()
    assert {name: json.loads(first)[name] for name in prompt_fields}.items() <= sample.items()


@pytest.mark.parametrize(
    ("path", "fields", "hazard"),
    [
        ("/v1/completions", {"prompt": ["a", "b"]}, Hazard.SEVERAL_PROMPTS),
        ("/v1/completions", {"prompt_embeds": ["a", "b"]}, Hazard.SEVERAL_PROMPTS),
        ("/v1/completions", {"prompt": "a", "best_of": 2}, Hazard.SEVERAL_SAMPLES),
        ("/v1/chat/completions", {**CHAT, "n": 2, "max_tokens": "x"}, Hazard.SEVERAL_SAMPLES),
        ("/v1/chat/completions", {**CHAT, "use_beam_search": "yes"}, Hazard.SEVERAL_SAMPLES),
        ("/v1/chat/completions", {**CHAT, "prompt_logprobs": 0}, Hazard.PROMPT_LOGPROBS),
        ("/v1/responses", {"input": "a", "truncation": "auto"}, Hazard.TRUNCATION),
        ("/v1/responses", {"input": "a", "background": True}, Hazard.STORED_STATE),
        ("/v1/responses", {"input": "a", "previous_response_id": "r"}, Hazard.STORED_STATE),
        ("/inference/v1/generate", {"sampling_params": {"n": 2}}, Hazard.SEVERAL_SAMPLES),
        ("/v1/chat/completions/batch", {}, Hazard.UNKNOWN_LIMITS),
    ],
)
def test_a_hazard_is_found(path, fields, hazard):
    assert hazards(path, **fields) == {hazard}


def test_ordinary_requests_have_no_hazard():
    assert not hazards("/v1/completions", prompt=["a"], n=1.0, logprobs=2, prompt_logprobs=None)
    assert not hazards("/v1/responses", input="a", truncation="disabled", background=False)


def test_sglangs_logprobs_are_a_hazard_only_if_they_cover_the_prompt():
    request = {"text": "a", "return_logprob": True}
    assert Hazard.PROMPT_LOGPROBS not in hazards("/generate", **request)
    assert Hazard.PROMPT_LOGPROBS in hazards("/generate", **request, logprob_start_len=0)
