"""The A, B, A test behind a gateway. The audit's tests cover the rest of it."""

from kvatlas.api import chat
from kvatlas.probing.isolation import IsolationTest, ProbeTarget
from kvatlas.probing.prober import ProbeBudget, Prober
from kvatlas.probing.variants import ProbeIdentity, variants_of


async def test_callers_whose_tools_are_cached_on_different_workers_are_brought_together(cluster):
    gateway = await cluster.gateway(*[await cluster.own_worker() for _ in range(3)])
    prober = Prober(gateway.session, gateway.url, ProbeBudget(500, 10**6), [])
    [variant] = [one for one in variants_of(chat.ROUTE) if one.title == "chat that offers tools"]
    test = IsolationTest(ProbeTarget(prober, "m", None, 1024), variant)
    assert await test.calibrate() is None
    verdict, *_ = await test.compare_salts(ProbeIdentity("m"))
    assert verdict.outcome == "isolated", verdict.reason
