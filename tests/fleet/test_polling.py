"""Clients cannot raise the cost of polls, and the gateway's own troubles never eject a worker."""

import asyncio
import errno
import os
import socket
import time

import pytest
from aiohttp import web

from kvatlas.clients import engine as engine_client
from kvatlas.fleet import health, membership, polling, progress, schedule
from kvatlas.routing.router import Router
from tests.fleet.test_progress import Pausable, states_become
from tests.support.net import until


async def polled_again(engine, count):
    polls = engine.polls
    await until(lambda: engine.polls >= polls + count)


def block_the_loop(seconds):
    time.sleep(seconds)


def lack_descriptors(*_, **__):
    raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))


@pytest.mark.parametrize(("size", "early_polls"), [(1, 4), (3, 2)])
async def test_a_client_that_loops_on_a_wrong_model_causes_only_a_few_polls(
    cluster, monkeypatch, size, early_polls
):
    monkeypatch.setattr(polling, "POLL_WAIT_SECONDS", 0.05)
    engines = [await cluster.engine() for _ in range(size)]
    gateway = await cluster.gateway(*engines, poll_seconds=600)
    for _ in range(15):
        assert (await gateway.ask(model="typo", prompt="a")).status == 404
    await until(lambda: min(engine.polls for engine in engines) > early_polls)
    assert [engine.polls for engine in engines] == [1 + early_polls] * size


async def test_a_new_adapter_is_found_although_another_client_has_used_up_the_early_polls(cluster):
    engine = await cluster.engine()
    gateway = await cluster.gateway(engine, await cluster.engine(), poll_seconds=0.2)
    for _ in range(3):
        assert (await gateway.ask(model="typo", prompt="a")).status == 404
    engine.adapters.append("fresh")
    assert (await gateway.ask(model="fresh", prompt="a")).status == 200


async def test_requests_that_keep_failing_cause_only_a_few_health_checks(cluster, monkeypatch):
    monkeypatch.setattr(health, "_CHECKS_AT_ONCE", 2)
    monkeypatch.setattr(health, "_SECONDS_BETWEEN_CHECKS", 600)
    engine = await cluster.engine()
    gateway = await cluster.gateway(engine, poll_seconds=600)

    async def fail(request, body):
        return web.json_response({}, status=500)

    engine.answer = fail
    assert {(await gateway.ask(prompt=[n])).status for n in range(8)} == {500}
    assert engine.requests_for("/health") == 2


@pytest.mark.parametrize("fault", ["asleep", "frozen", "dead"])
async def test_a_fault_in_a_large_fleet_is_noticed_without_waiting_for_the_rotation(
    cluster, monkeypatch, fault
):
    monkeypatch.setattr(progress, "PROBE_SECONDS", 0.1)
    monkeypatch.setattr(progress, "SUSPICIOUS_SILENCE_SECONDS", 0.1)
    rotate = schedule._rotate
    # Only the queue of workers to ask about turns, as in a fleet so large that no other turn comes.
    monkeypatch.setattr(schedule, "POLLS_PER_ROUND", 1)
    monkeypatch.setattr(schedule.PollSchedule, "_share_of", lambda _, count: 2 * count)
    monkeypatch.setattr(schedule, "_rotate", lambda queue, n: rotate(queue, n) if n > 2 else [])
    faulty, other = [await cluster.engine(kind=Pausable) for _ in range(2)]
    gateway = await cluster.gateway(faulty, other)
    if fault == "dead":
        await faulty.stop()
    else:
        faulty.awake = int(fault != "asleep")
        faulty.before_prefill = asyncio.Event()
        request = asyncio.create_task(gateway.ask(prompt=[1]))
    await states_become(gateway, False, True)
    assert other.polls == 1 or fault == "asleep"
    if fault != "dead":
        faulty.before_prefill.set()
        assert (await request).status == 200


async def test_polls_that_a_busy_loop_delays_do_not_time_out(cluster, monkeypatch, caplog):
    engine = await cluster.engine()
    await cluster.gateway(engine)
    monkeypatch.setattr(engine_client, "_CALL_SECONDS", 0.1)
    polls = engine.polls
    while engine.polls < polls + 5 and "is down" not in caplog.text:
        block_the_loop(0.04)  # A poll takes several iterations of the loop.
        await asyncio.sleep(0)
    assert "is down" not in caplog.text


async def test_a_lack_of_file_descriptors_ejects_no_worker(cluster, monkeypatch, caplog):
    engine = await cluster.engine()
    gateway = await cluster.gateway(engine)
    assert (await gateway.workers())[0]["up"]
    attempts = []

    def connect(*_, **__):
        attempts.append(None)
        lack_descriptors()

    with monkeypatch.context() as patch:
        patch.setattr(asyncio.get_running_loop(), "create_connection", connect)
        patch.setattr(engine_client.ConnectionPool, "_take_idle", lambda _: None)
        await until(lambda: len(attempts) > 8)
    await polled_again(engine, 1)
    assert "is down" not in caplog.text


async def test_a_lack_of_file_descriptors_is_not_read_as_an_empty_dns_name(monkeypatch):
    def no_such_name(*_, **__):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr(socket, "getaddrinfo", no_such_name)
    assert await membership.resolve("http://workers.invalid") == []
    with monkeypatch.context() as patch:
        patch.setattr(socket, "socket", lack_descriptors)
        with pytest.raises(ValueError, match="Too many open files"):
            await membership.resolve("http://workers.invalid")


async def test_one_workers_change_touches_no_other_workers_targets(cluster, monkeypatch):
    flapping, *others = [await cluster.engine() for _ in range(3)]
    gateway = await cluster.gateway(flapping, *others)
    touched = set()
    replace = Router._replace_targets

    def note(router, worker, targets):
        touched.add(worker)
        return replace(router, worker, targets)

    monkeypatch.setattr(Router, "_replace_targets", note)
    flapping.health = 503
    await states_become(gateway, False, True, True)
    flapping.health = 200
    await states_become(gateway, True, True, True)
    assert touched == {flapping.url}
    assert (await gateway.ask(prompt=[1])).worker == flapping.url
