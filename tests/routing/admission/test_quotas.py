from hypothesis import given
from hypothesis import strategies as st

from kvatlas.routing.admission.limits import Quota
from kvatlas.routing.admission.quotas import QuotaBuckets, QuotaUse, seconds_until_covered

QUOTA = Quota("alice", requests_per_minute=6, tokens_per_minute=600)


def test_a_minutes_allowance_may_be_used_at_once_and_comes_back_evenly():
    buckets = QuotaBuckets()
    one = QuotaUse(1, 10)
    assert [buckets.take(QUOTA, one, 0) for _ in range(7)] == [True] * 6 + [False]
    assert seconds_until_covered(QUOTA, buckets.used(QUOTA, 0), one) == (10, 0)
    assert [buckets.take(QUOTA, one, now) for now in (9.9, 10, 10)] == [False, True, False]
    assert buckets.take(Quota("bob", 6, None), QuotaUse(1, 1e9), 10)


def test_a_refusal_takes_nothing_and_an_overdraft_must_be_paid_back():
    buckets = QuotaBuckets()
    assert not buckets.take(QUOTA, QuotaUse(1, 601), 0)
    assert buckets.used(QUOTA, 0) == (0, 0)
    buckets.add(QUOTA, QuotaUse(0, 1200), 0)
    assert [buckets.take(QUOTA, QuotaUse(1, 10), now) for now in (60, 61)] == [False, True]


@given(st.lists(st.tuples(st.floats(0, 30), st.integers(0, 700), st.floats(0, 1))))
def test_use_never_exceeds_one_allowance_plus_what_has_drained(script):
    buckets = QuotaBuckets()
    now = used = 0
    for pause, reserved, used_share in script:
        now += pause
        if buckets.take(QUOTA, QuotaUse(0, reserved), now):
            buckets.add(QUOTA, QuotaUse(0, (used_share - 1) * reserved), now)
            used += used_share * reserved
        assert used <= 600 + 10 * now + 1e-6
