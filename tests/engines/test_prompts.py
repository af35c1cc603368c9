"""Each engine's conversions, against the prompts that the real engines made of the requests."""

import base64
import copy
import json
import zlib
from array import array

import pytest

from kvatlas.api import ROUTES
from kvatlas.engines import ENGINES
from kvatlas.engines.prompts.rules import ServerOptions
from kvatlas.tokenization.template import ChatTemplate
from tests.live.prompt_cases import CASES, IMAGE_URL
from tests.support import prompts

RECORDED_ENGINES = ("vllm", "sglang")
SPECIAL_TOKENS = {"bos_token": "<|im_start|>", "eos_token": "<|im_end|>"}
LEFT_TO_THE_WORKER = {
    "vllm": {"chat/completions: continued answer", "responses: unfinished answer"},
    "sglang": {
        "chat/completions: continued answer",
        "chat/completions: odd schema",
        "chat/completions: nested definitions",
        "messages: odd schema",
    },
}
"""The cases for which only `/tokenize` gives the prompt."""


def label(path, name):
    return f"{path.removeprefix('/v1/')}: {name}"


SERVED = [
    pytest.param(engine, path, name, id=f"{engine} {label(path, name)}")
    for engine in RECORDED_ENGINES
    for path, table in prompts.recording(engine)["cases"].items()
    for name, case in table.items()
    if any(case["results"].values())
]


def served_results(engine, path, name):
    """Yield each template that took a case, with kvatlas's reading and the engine's result."""
    case = prompts.recording(engine)["cases"][path][name]
    for template, result in case["results"].items():
        if result is not None:
            yield template, prompts.convert(engine, template, path, case["body"]), result


@pytest.mark.parametrize(("engine", "path", "name"), SERVED)
def test_the_local_prompt_is_the_engines(engine, path, name):
    for template, chat, result in served_results(engine, path, name):
        if isinstance(chat, bytes):
            assert array("I", chat).tolist() == CASES[path][name]["input_ids"]
            assert len(chat) == 4 * result["tokens"]
        elif label(path, name) in LEFT_TO_THE_WORKER[engine]:
            assert result["tokenize_agrees"]
        else:
            assert prompts.template(template).render(chat, SPECIAL_TOKENS) == result["prompt"]


@pytest.mark.parametrize(("engine", "path", "name"), SERVED)
def test_tokenize_is_sent_nothing_that_it_converts_differently(engine, path, name):
    for _, chat, result in served_results(engine, path, name):
        rules = ENGINES[engine].prompt_rules
        body = None if isinstance(chat, bytes) else rules.tokenize_body(chat, "m")
        assert (body and prompts.digest(body)) == result.get("tokenize_body"), "record anew"
        assert result.get("tokenize_agrees") is not False


@pytest.mark.parametrize("engine", RECORDED_ENGINES)
@pytest.mark.parametrize("path", CASES)
def test_every_role_and_type_of_the_request_models_has_a_case(engine, path):
    recording = prompts.recording(engine)
    bodies = [case["body"] for case in recording["cases"][path].values()]
    assert any(recording["words"][path].values())
    for place, words in recording["words"][path].items():
        used = {word for body in bodies for word in prompts.values_at(body, place)}
        assert set(words) <= used, place


@pytest.mark.parametrize("engine", RECORDED_ENGINES)
@pytest.mark.parametrize("path", CASES)
def test_every_case_is_recorded_as_it_is_written(engine, path):
    recorded = prompts.recording(engine)["cases"][path]
    assert {name: recorded[name]["body"] for name in CASES[path]} == CASES[path]


def conversation(path, body):
    [item] = ROUTES[path].parse_body(json.dumps(body).encode()).inputs
    return getattr(item, "chat", item)


@pytest.mark.parametrize("engine", RECORDED_ENGINES)
@pytest.mark.parametrize("path", CASES)
def test_a_conversion_leaves_the_request_as_it_was(engine, path):
    rules = ENGINES[engine].prompt_rules
    options = rules.likely_options(prompts.template("parts").traits)
    for body in CASES[path].values():
        given = conversation(path, body)
        before = copy.deepcopy(given)
        rules.alternatives(given, options)
        assert given == before


def with_one_value_replaced(value):
    """Yield copies of a JSON value, each with one value inside it replaced by an odd one."""
    yield from (None, 7, "a", [], [[]], {}, {"type": []})
    keys = (
        range(len(value)) if isinstance(value, list) else value if isinstance(value, dict) else ()
    )
    for key in keys:
        for changed in with_one_value_replaced(value[key]):
            whole = copy.copy(value)
            whole[key] = changed
            yield whole


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("/v1/chat/completions", "tool reference and text"),
        ("/v1/messages", "claude code thinking"),
        ("/v1/messages", "image in a result"),
        ("/v1/responses", "codex"),
    ],
)
def test_a_malformed_request_has_a_shape_and_raises_nothing(path, name):
    shapes = set()
    for body in with_one_value_replaced(CASES[path][name]):
        if not isinstance(body, dict):
            continue
        for item in ROUTES[path].parse_body(json.dumps(body).encode()).inputs:
            shapes.add(item.shape())
            given = getattr(item, "chat", item)
            for engine in RECORDED_ENGINES if given is not None else ():
                rules = ENGINES[engine].prompt_rules
                chat = rules.convert(given, rules.likely_options(prompts.template("parts").traits))
                if chat is not None:
                    chat.media()
                    json.dumps(rules.tokenize_body(chat, "m"))
    assert len(shapes) > 5


def converted(engine, path, name, **options):
    given = conversation(path, CASES[path][name])
    return ENGINES[engine].prompt_rules.convert(given, ServerOptions(**options))


def test_vllm_moves_the_images_of_a_tool_result_to_a_user_message():
    image = {"type": "image_url", "image_url": {"url": IMAGE_URL}}
    assert converted("vllm", "/v1/messages", "image in a result").messages[2:] == [
        {"role": "tool", "tool_call_id": "c1", "content": "A picture:"},
        {"role": "user", "content": [image]},
    ]


@pytest.mark.parametrize("takes_images", [False, True])
def test_sglang_keeps_an_image_in_a_tool_output_only_for_a_vision_model(takes_images):
    chat = converted("sglang", "/v1/responses", "image in an output", takes_images=takes_images)
    assert len(chat.media()) == takes_images


def test_packed_reasoning_is_not_unpacked_without_limit():
    packed = base64.urlsafe_b64encode(zlib.compress(bytes(1 << 24))).decode()
    item = {"type": "reasoning", "encrypted_content": f"sglang-reasoning-v1.{packed}"}
    given = conversation("/v1/responses", {"input": [item]})
    assert ENGINES["sglang"].prompt_rules.convert(given, ServerOptions()) is None


@pytest.mark.parametrize(
    ("source", "loops"),
    [
        ("{% for m in messages %}{% for p in m.content[1:] %}{% endfor %}{% endfor %}", True),
        ("{% macro f(c) %}{% for p in c %}{% endfor %}{% endmacro %}{{ f(m.content) }}", True),
        ("{% macro f(content) %}{% for p in content %}{% endfor %}{% endmacro %}{{ f(x) }}", False),
        ("{% for m in messages %}{{ m.content }}{% endfor %}", False),
    ],
)
def test_a_loop_over_content_is_found_in_macros_too(source, loops):
    assert ChatTemplate(source).traits.loops_over_parts == loops
