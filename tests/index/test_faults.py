"""These tests run the seeded fault simulation. KVATLAS_FAULTS sets the number of faults."""

import os

import pytest

from kvatlas.index.recovery import stream
from tests.support.faults import FAULTS, SETUPS, simulate

FAULTS_EACH = -(-int(os.environ.get("KVATLAS_FAULTS", 3000)) // len(SETUPS))


@pytest.mark.parametrize("setup", SETUPS)
def test_the_index_recovers_where_it_can_and_never_over_reports(setup):
    assert simulate(setup, 0, FAULTS_EACH).keys() == set(FAULTS)


def test_the_simulation_notices_if_restarts_are_not_looked_for(monkeypatch):
    monkeypatch.setattr(stream, "same_batch", lambda *_: True)
    with pytest.raises(AssertionError):
        simulate("replay", 0, 500)
