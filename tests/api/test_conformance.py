"""Every entry of ROUTES must pass these tests, on its example in tests/support/routes.py."""

import json

import pytest

from kvatlas.api import ROUTES
from kvatlas.api.request import BodyError, parse_without_prompts
from tests.support import recorded
from tests.support.routes import EXAMPLES, TEXT, example

IMAGE = "aGk="
WITH_BODY = [path for path, route in ROUTES.items() if route.parser is not None]
PREDICTED = [path for path in WITH_BODY if ROUTES[path].parser is not parse_without_prompts]
SAMPLES = [
    pytest.param(route, sample, id=sample.name)
    for route in ROUTES.values()
    for sample in route.samples
]
JUNK_VALUES = [None, True, -1, 1.5, 10**30, "", "\ud83d", [], [None], [[]], [{}], {}, {"type": []}]


def parse(path, body):
    return ROUTES[path].parse_body(json.dumps(body).encode())


def test_every_example_belongs_to_a_route():
    assert EXAMPLES.keys() <= set(WITH_BODY)


@pytest.mark.parametrize("path", ROUTES)
def test_a_route_has_the_parts_that_its_kind_needs(path):
    route = ROUTES[path]
    assert (route.kind == "stored") == ("{id}" in path)
    takes_json = route.method == "POST" and route.kind != "stored" and not route.takes_form
    assert (route.parser is not None) == takes_json
    if route.uses_cache and route.is_open_to_tenants:
        assert route.samples[0].variant is None, "the first sample must be the plain request"


def test_samples_have_distinct_names():
    names = [sample.name for route in ROUTES.values() for sample in route.samples]
    assert len(names) == len(set(names))


@pytest.mark.parametrize("path", WITH_BODY)
def test_an_example_keeps_its_model_and_salt(path):
    parsed = parse(path, {**example(path), "model": "m", "cache_salt": "pepper"})
    assert (parsed.model, parsed.salt, parsed.streamed) == ("m", "pepper", False)
    if path in PREDICTED and ROUTES[path].uses_cache:
        assert TEXT in repr(parsed.inputs)
    else:
        assert parsed.inputs == []


@pytest.mark.parametrize(("route", "sample"), SAMPLES)
def test_a_sample_keeps_its_model_and_salt(route, sample):
    has_image = sample.takes_images or sample.variant == "image"
    for image in [None, IMAGE] if has_image else [None]:
        body = sample.build(TEXT, image)
        parsed = parse(route.path, {**body, "model": "m", "cache_salt": "pepper"})
        assert (parsed.model, parsed.salt) == ("m", "pepper")
        assert (TEXT in repr(parsed.inputs)) == (route.path in PREDICTED)
        assert body != sample.build("another text", image)
        assert (IMAGE in json.dumps(body)) == (image is not None)


@pytest.mark.parametrize("path", [path for path in WITH_BODY if ROUTES[path].stream])
@pytest.mark.parametrize("rest", [{}, {"cache_salt": 7}, {"user": "\ud83d"}], ids=repr)
def test_a_loose_stream_field_is_read_even_if_the_rest_is_not(path, rest):
    for value, streamed in (1, True), ("yes", True), (0, False), ("false", False):
        parsed = parse(path, {**example(path), "model": "m", "stream": value, **rest})
        assert (parsed.model, parsed.streamed) == ("m", streamed)


def accepted_loose_fields(engine, names):
    """Return a test case for each loose value of these fields that an engine accepted."""
    return [
        pytest.param(path, answer, id=f"{engine} {path} {answer['field']}={answer['value']!r}")
        for path, answers in recorded.load(engine)["loose_fields"].items()
        for answer in answers
        if answer["status"] == 200 and answer["field"] in names
    ]


COMMON_FIELDS = ["stream", "stream_options", "echo", "logprobs", "n", "add_special_tokens"]


@pytest.mark.parametrize(
    ("path", "answer"),
    accepted_loose_fields("vllm", COMMON_FIELDS) + accepted_loose_fields("sglang", COMMON_FIELDS),
)
def test_a_loose_field_that_an_engine_accepts_leaves_the_prompt_known(path, answer):
    parsed = parse(path, answer["request"])
    assert (parsed.unreadable_reason, len(parsed.inputs)) == (None, 1)
    assert parsed.streamed == answer["content_type"].startswith("text/event-stream")


@pytest.mark.parametrize(
    ("path", "answer"), accepted_loose_fields("vllm", ["echo", "logprobs", "prompt_logprobs"])
)
def test_the_cache_is_skipped_exactly_when_vllm_returns_prompt_logprobs(path, answer):
    has_prompt_logprobs = '"prompt_logprobs":[' in answer["body"]
    assert parse(path, answer["request"]).reads_cache != has_prompt_logprobs


@pytest.mark.parametrize(
    ("path", "answer"), accepted_loose_fields("vllm", ["truncate_prompt_tokens"])
)
def test_a_loose_truncation_gives_vllms_length(path, answer):
    prompt_tokens = json.loads(answer["body"])["usage"]["prompt_tokens"]
    assert parse(path, answer["request"]).truncate_to == prompt_tokens


@pytest.mark.parametrize("prompt", [[1.0, 2.0], [[1.0, 2.0]], ["1", 2], [True, 2]], ids=repr)
def test_loose_token_ids_are_token_ids(prompt):
    loose = parse("/v1/completions", {"prompt": prompt})
    assert loose.inputs == parse("/v1/completions", {"prompt": [1, 2]}).inputs


@pytest.mark.parametrize("path", WITH_BODY)
@pytest.mark.parametrize(
    "junk",
    [b"", b"{", b"[]", b"null", b'"a"', b"\xff", b'{"model":7}', b"{}x", b"[" * 100_000],
    ids=lambda junk: repr(junk[:12]),
)
def test_a_body_that_is_no_json_object_raises_body_error(path, junk):
    with pytest.raises(BodyError):
        ROUTES[path].parse_body(junk)


def with_each_part_replaced(whole, junk):
    """Yield copies of a JSON value, in each of which another field or item is `junk`."""
    if isinstance(whole, dict):
        for name, part in whole.items():
            for replacement in (junk, *with_each_part_replaced(part, junk)):
                yield {**whole, name: replacement}
    elif isinstance(whole, list):
        for at, part in enumerate(whole):
            for replacement in (junk, *with_each_part_replaced(part, junk)):
                yield [*whole[:at], replacement, *whole[at + 1 :]]


@pytest.mark.parametrize("path", WITH_BODY)
def test_junk_in_any_field_raises_nothing_and_keeps_the_model(path):
    bodies = [example(path), *(sample.build(TEXT, IMAGE) for sample in ROUTES[path].samples)]
    for body in bodies:
        for junk in JUNK_VALUES:
            for changed in with_each_part_replaced(body, junk):
                assert parse(path, {**changed, "model": "m"}).model == "m", changed
