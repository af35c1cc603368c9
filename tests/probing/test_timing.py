import itertools
import math

import pytest

from kvatlas.probing.timing import p_faster


def test_the_p_value_is_the_share_of_orderings_that_look_as_fast():
    p_values = []
    for some in itertools.combinations(range(10), 5):
        others = [time for time in range(10) if time not in some]
        p_values.append(p_faster(some, others))
    for p_value in set(p_values):
        as_extreme = sum(other <= p_value for other in p_values)
        assert as_extreme / len(p_values) == pytest.approx(p_value)
    assert min(p_values) == 1 / math.comb(10, 5)


def test_equal_times_are_not_faster():
    assert p_faster([1.0] * 20, [1.0] * 20) == 1
