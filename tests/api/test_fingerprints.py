import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvatlas.api.fingerprints import MAX_PARTS, SESSION_HEADERS, fingerprint
from kvatlas.api.request import parse_without_prompts
from tests.support.wire import scope

JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text('ab"\\:,]} é'),
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(["a", '":', "type"]), inner),
    max_leaves=12,
)


def conversation(body, headers=None, model="m", **dump_options):
    data = json.dumps(body, **dump_options).encode()
    parsed = parse_without_prompts(data, 1)
    return fingerprint(data, parsed, headers or {}, scope(model=model, salt=parsed.salt))


def keys(body, **options):
    return memoryview(conversation(body, **options).keys).cast("Q").tolist()


def leaves(value):
    """Return what a fingerprint should cover, by the slow and obvious way."""
    if isinstance(value, dict):
        return leaves([inner for name, inner in value.items() if name != "type"])
    if isinstance(value, list):
        return [leaf for inner in value for leaf in leaves(inner)]
    return [] if value is None or value == "" else [json.dumps(value)]


@given(st.lists(JSON, max_size=5), st.sampled_from([None, 0, 2]))
def test_a_key_covers_the_values_of_its_part_and_of_those_before(messages, indent):
    flattened = [[json.loads(leaf) for leaf in leaves(one)] for one in messages if leaves(one)]
    found = keys({"other": messages, "messages": messages}, indent=indent)
    assert found == keys({"messages": flattened})
    assert len(set(found)) == len(flattened)
    assert keys({"messages": flattened[:2]}) == found[:2]


def test_parts_are_in_the_order_of_the_prompt_and_a_change_spoils_all_later_ones():
    body = {"messages": ["a", "b"], "system": "s", "tools": [{"name": "t"}, {"name": "u"}]}
    original = keys(body)
    for kept, change in enumerate(
        [{"tools": body["tools"][::-1]}, {"system": "z"}, {"messages": ["z", "b"]}]
    ):
        changed = keys(body | change)
        assert (changed[:kept], set(changed[kept:]) & set(original)) == (original[:kept], set())


def test_claude_codes_next_turn_continues_its_last_one():
    def system(billing):
        header = {"type": "text", "text": f"x-anthropic-billing-header: {billing}"}
        return [header, {"type": "text", "text": "Be brief."}]

    marked = {"type": "text", "text": "Hello.", "cache_control": {"type": "ephemeral", "ttl": "1h"}}
    first = keys({"system": system(1), "messages": [{"role": "user", "content": [marked]}]})
    history = [{"role": "user", "content": "Hello."}, {"role": "assistant", "content": "Hi."}]
    assert keys({"system": system(2), "messages": history})[:2] == first


def test_the_parts_beyond_the_limit_count_as_one():
    many = {"input": [1] * 100_000}
    assert keys(many)[:-1] == keys({"input": [1] * (MAX_PARTS - 1)})
    assert keys(many)[-1] != keys({"input": [1] * 99_999})[-1]
    assert memoryview(conversation(many).ends).cast("Q").tolist() == [*range(1, MAX_PARTS), 100_000]


@pytest.mark.parametrize(
    ("content", "size"),
    [
        ("data:image/png;base64," + "iVBORw0K+/" * 10_000, 4096),
        ({"source": {"data": "iVBORw0K+/" * 10_000}}, 4096),
        ("some words " * 10_000, 110_000),
        ("data: " * 10_000, 60_000),
        ("灯台" * 10_000, len(r"\u706f\u53f0") * 10_000),
    ],
    ids=range(5),
)
def test_inline_media_count_as_a_short_text(content, size):
    assert conversation({"messages": [{"content": content}]}).text_bytes == size


def test_a_longer_text_prompt_continues_a_shorter_one():
    assert keys({"prompt": "a" * 3000})[:3] == keys({"prompt": "a" * 2000})[:3] != []


@pytest.mark.parametrize(
    "other", [{"cache_salt": "b"}, {"cache_salt": ["a"]}, {"extra_key": "k"}, {"lora_path": "l"}]
)
def test_nothing_matches_across_scopes(other):
    body = {"messages": ["hello"], "cache_salt": "a", "prompt_cache_key": "s"}
    owner = conversation(body)
    assert conversation(body) == owner
    for stranger in conversation(body | other), conversation(body, model="other"):
        assert stranger.keys != owner.keys
        assert stranger.session != owner.session


def test_a_session_is_named_in_the_body_or_in_any_of_the_usual_headers():
    named = conversation({"prompt_cache_key": "s"}).session
    assert {conversation({}, {name: "s"}).session for name in SESSION_HEADERS} == {named}
    assert conversation({}).session is None
    assert conversation({"prompt_cache_key": "t"}).session not in (None, named)
