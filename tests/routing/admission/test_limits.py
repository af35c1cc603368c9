import itertools

from hypothesis import given
from hypothesis import strategies as st

from kvatlas.routing.admission.admission import Admission
from kvatlas.routing.admission.limits import NO_TENANT, Limits, TenantLimits
from tests.support.routing import POOL, RoutedFleet

ALICE = TenantLimits("alice", has_rivals=True)
BOB = TenantLimits("bob", has_rivals=True)
_IDS = itertools.count()


def new_admission(**limits):
    return Admission(Limits(**limits), RoutedFleet("a").router)


def flood(admission, tenant, body_bytes=0):
    """Offer requests until one is rejected, and return the ids of those that were admitted."""
    return list(itertools.takewhile(lambda n: not admission.offer(n, tenant, body_bytes), _IDS))


def test_the_gateways_limit_holds_until_a_request_is_released():
    admission = new_admission(requests=3)
    admitted = flood(admission, NO_TENANT)
    assert len(admitted) == 3
    admission.release(admitted[0], 0)
    admission.release(admitted[0], 0)
    assert len(flood(admission, NO_TENANT)) == 1


def test_bodies_are_limited_in_bytes():
    assert len(flood(new_admission(body_bytes=1000), NO_TENANT, 300)) == 3


def test_a_tenants_own_limit_is_named_and_binds_nobody_else():
    admission = new_admission(requests=100)
    limited = TenantLimits("alice", max_in_flight=2, has_rivals=True)
    assert len(flood(admission, limited)) == 2
    assert "only 2 requests" in admission.offer(-1, limited, 0).message
    assert admission.offer(-2, BOB, 0) is None


def test_a_tenant_leaves_a_fifth_to_its_rivals_and_nothing_if_it_has_none():
    admission = new_admission(requests=100)
    assert (len(flood(admission, ALICE)), len(flood(admission, BOB))) == (80, 16)
    assert len(flood(new_admission(requests=100), TenantLimits("alice"))) == 100


def test_tenants_that_both_ask_for_too_much_end_up_with_equal_shares():
    admission = new_admission(requests=90)
    held = flood(admission, ALICE)
    for _ in range(500):
        admission.release(held.pop(0), 0)
        held += flood(admission, BOB) + flood(admission, ALICE)
    assert abs(admission.in_flight("alice") - admission.in_flight("bob")) <= 4


def test_a_models_workers_are_shared_like_the_gateway():
    fleet = RoutedFleet("a", limit=5)
    admission = Admission(Limits(), fleet.router)

    def is_assigned(tenant, model, free_places):
        fleet.router.report_load("a", 5 - free_places, 0)
        request_id = next(_IDS)
        admission.offer(request_id, tenant, 0)
        return admission.assign_model(request_id, model, [POOL], 0) is None

    assert [is_assigned(ALICE, "m", 5 - taken) for taken in range(5)] == [*[True] * 4, False]
    assert is_assigned(BOB, "m", 1)
    assert is_assigned(ALICE, "other", 1)
    assert not is_assigned(NO_TENANT, "m", 0)


_TENANTS = [ALICE, BOB, TenantLimits("carol", 2, True)]


@given(st.lists(st.tuples(st.integers(0, 15), st.sampled_from(_TENANTS), st.integers(0, 400))))
def test_no_limit_is_exceeded_and_nothing_leaks_whatever_the_order(script):
    admission = new_admission(requests=6, body_bytes=1000)
    held = {}
    for request_id, tenant, size in script:
        if held.pop(request_id, None):
            admission.release(request_id, 0)
        elif admission.offer(request_id, tenant, size) is None:
            admission.assign_model(request_id, "m", [POOL], 0)
            held[request_id] = (tenant, size)
        assert len(admission) == len(held) <= 6
        assert sum(size for _, size in held.values()) <= 1000
        assert admission.in_flight("carol") <= 2
    for request_id in held:
        admission.release(request_id, 0)
    assert len(flood(admission, ALICE, 100)) == 5
    assert admission.offer(-1, BOB, 0) is None
    assert admission.assign_model(-1, "m", [POOL], 0) is None
