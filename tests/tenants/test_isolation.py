import json

import pytest

from kvatlas.tenants.isolation import ForbiddenFieldError, RequestFeatures, isolate_body


def derive(purpose, given):
    return f"{purpose} of {given}"


@pytest.mark.parametrize(
    ("value", "is_streamed"),
    [(True, True), (1, True), ("yes", True), (None, False), (0.0, False), ("Off", False)],
)
def test_stream_is_read_as_the_engines_read_it(value, is_streamed):
    isolated = isolate_body(json.dumps({"stream": value}).encode(), derive)
    assert isolated.features == RequestFeatures(stream=is_streamed)
    assert json.loads(isolated.body) == {"stream": value, "cache_salt": "salt of None"}


@pytest.mark.parametrize("value", [2, "maybe", [], {}])
def test_a_stream_that_no_engine_reads_as_a_boolean_is_refused(value):
    with pytest.raises(ForbiddenFieldError, match="stream must be true or false"):
        isolate_body(json.dumps({"stream": value}).encode(), derive)
