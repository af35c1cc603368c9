"""The expected values are those of Pydantic's lax mode, with which the engines read requests."""

import pytest

from kvatlas.api.loose_types import loose_bool, loose_int


@pytest.mark.parametrize(
    ("expected", "values"),
    [
        (True, [True, 1, 1.0, "1", "true", "TRUE", "t", "yes", "Y", "on"]),
        (False, [False, 0, 0.0, "0", "false", "False", "f", "no", "n", "off"]),
        (None, [None]),
    ],
)
def test_a_boolean_may_be_a_number_or_a_word(expected, values):
    for value in values:
        assert loose_bool(value, "stream") is expected, value


@pytest.mark.parametrize("value", [2, -1, 0.5, "", "1.0", " true", "null", [], [1], {}], ids=repr)
def test_other_values_are_not_booleans(value):
    with pytest.raises(ValueError, match="stream must be true or false"):
        loose_bool(value, "stream")


@pytest.mark.parametrize(
    ("expected", "values"),
    [
        (20, [20, 20.0, "20", "20.0", " 20 ", "+20", "2_0"]),
        (-1, [-1, -1.0, "-1"]),
        (1, [True]),
        (0, [False, "0"]),
    ],
)
def test_an_integer_may_be_a_whole_float_or_digits(expected, values):
    for value in values:
        number = loose_int(value, "n")
        assert (type(number), number) == (int, expected), value


def test_a_null_integer_is_none():
    assert loose_int(None, "n") is None


@pytest.mark.parametrize(
    "value", [20.5, float("inf"), float("nan"), "", "20.5", "1e3", "true", "_1", [], {}], ids=repr
)
def test_other_values_are_not_integers(value):
    with pytest.raises(ValueError, match="n must be a whole number"):
        loose_int(value, "n")
