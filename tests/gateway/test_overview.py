"""The figures that the dashboard shows."""

import asyncio

from tests.support.net import until
from tests.support.tenants import tenant_file


async def test_only_a_first_token_that_was_seen_is_timed(cluster):
    gateway = await cluster.gateway(await cluster.own_worker())
    await gateway.ask(prompt="Hello", max_tokens=20)
    assert (await gateway.last_record())["first_token_seconds"] is None
    assert "p50" not in (await gateway.get("/overview"))["total"]
    await gateway.ask(prompt="Hello", max_tokens=1)
    assert await gateway.metric("first_token_seconds_count") == 1


async def test_a_tenant_is_shown_while_its_first_request_is_in_flight(cluster, tmp_path):
    tenants, keys = tenant_file(tmp_path, "north", "south")
    engine = await cluster.engine()
    gateway = await cluster.gateway(engine, tenants=tenants)
    await gateway.ask(headers=keys["north"], prompt="Hello")
    engine.before_finish = asyncio.Event()
    asking = asyncio.create_task(gateway.ask(headers=keys["south"], prompt="Hello"))
    await until(lambda: engine.in_flight)
    shown = (await gateway.get("/overview"))["tenants"]
    assert {one["name"]: one["in_flight"] for one in shown} == {"north": 0, "south": 1}
    engine.before_finish.set()
    await asking
