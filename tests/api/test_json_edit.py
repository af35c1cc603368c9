import json

from hypothesis import given
from hypothesis import strategies as st

from kvatlas.api.json_edit import with_members

VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text('a"\\,}'),
    lambda inner: st.lists(inner) | st.dictionaries(st.text("ab"), inner),
    max_leaves=5,
)


def test_the_rest_keeps_its_bytes():
    body = '\ufeff{ "b" : 1.50 ,\r\n "a":"é\\u00e9" }\n'.encode()
    assert with_members(body, {"c": [1]}) == body.replace(b" }", b',"c":[1] }')


def test_a_name_loses_every_member_however_it_is_spelled():
    body = rb'{"salt":"a","x":{"salt":1},"s\u0061lt":"b"}'
    assert with_members(body, {"salt": "c"}) == b'{"x":{"salt":1},"salt":"c"}'


@given(
    st.dictionaries(st.text("ab"), VALUES),
    st.dictionaries(st.text("ab"), VALUES),
    st.sampled_from([None, 1]),
)
def test_the_result_is_the_object_with_the_changes(body, changes, indent):
    kept = [pair for pair in body.items() if pair[0] not in changes]
    added = [pair for pair in changes.items() if pair[1] is not None]
    changed = with_members(json.dumps(body, indent=indent).encode(), changes)
    assert list(json.loads(changed).items()) == kept + added
