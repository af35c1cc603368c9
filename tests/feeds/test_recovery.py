"""The checks of idle streams cost little in a large fleet, and excuse this process's faults."""

import asyncio
import contextlib
import errno
import time

import pytest
import zmq

from kvatlas.feeds import recovery
from kvatlas.feeds.endpoint import Endpoint, Side
from kvatlas.feeds.recovery import RecoveryDriver, RecoverySources
from kvatlas.feeds.zmq_subscription import ZmqSubscription
from kvatlas.index import Index
from kvatlas.index.recovery import stream
from tests.support.net import Replayer, until
from tests.support.wire import stored, tokens


def block_the_loop(seconds):
    time.sleep(seconds)


@pytest.fixture
async def followed(monkeypatch):
    """Yield an engine, the index of its stream, and the time of each replay that was asked for."""
    monkeypatch.setattr(stream, "IDLE_SECONDS", 0.05)
    monkeypatch.setattr(recovery, "_POLL_SECONDS", 0.02)
    fetched_at = []
    fetch_replay = RecoveryDriver._fetch_replay

    async def note(driver, fetch):
        fetched_at.append(time.monotonic())
        fetch.timeout = 0.5
        await fetch_replay(driver, fetch)

    monkeypatch.setattr(RecoveryDriver, "_fetch_replay", note)
    with Replayer() as engine:
        engine.send(stored([1], tokens(1)))
        sources = RecoverySources(Endpoint(engine.replay, Side.CONNECT))
        index = Index()
        index.add_worker("w", model="m", block_size=4, sources=sources.sources)
        endpoint = Endpoint(engine.address, Side.CONNECT)
        with contextlib.closing(ZmqSubscription(index, "w", endpoint, None, sources)):
            await until(lambda: index.status("w").blocks)
            yield engine, index.worker("w"), fetched_at


async def test_a_replay_that_is_late_because_the_loop_was_blocked_has_not_failed(
    followed, monkeypatch
):
    _, worker, fetched_at = followed
    wait_for_slice = recovery.wait_for_slice

    async def block_once():
        monkeypatch.setattr(recovery, "wait_for_slice", wait_for_slice)
        block_the_loop(0.6)
        await asyncio.sleep(0.6)  # Other jobs have their slices first.

    monkeypatch.setattr(recovery, "wait_for_slice", block_once)
    fetches = len(fetched_at)
    await until(lambda: len(fetched_at) > fetches + 2)
    assert (worker.counts.failed_fetches, worker.view) == (0, "exact")


async def test_a_lack_of_sockets_only_delays_the_check_of_an_idle_stream(followed, monkeypatch):
    engine, worker, _ = followed
    attempts = []

    async def lack_sockets(driver, fetch):
        attempts.append(fetch)
        raise zmq.ZMQError(errno.EMFILE)

    with monkeypatch.context() as patch:
        patch.setattr(RecoveryDriver, "_fetch_replay", lack_sockets)
        await until(lambda: len(attempts) > 3)
    engine.send(stored([2], tokens(1, 50)), lose=True)
    await until(lambda: worker.status().blocks == 2)
    assert worker.counts.failed_fetches == 0


async def test_one_of_many_idle_streams_is_checked_less_often_but_recovers_at_full_speed(
    followed, monkeypatch
):
    engine, worker, fetched_at = followed
    monkeypatch.setattr(recovery, "_STREAMS_AT_FULL_SPEED", RecoveryDriver._open_drivers / 8)
    fetches = len(fetched_at)
    await until(lambda: len(fetched_at) >= fetches + 2)
    assert fetched_at[-1] - fetched_at[-2] > 6 * stream.IDLE_SECONDS

    monkeypatch.setattr(recovery, "_STREAMS_AT_FULL_SPEED", 1e-6)
    engine.send(stored([2], tokens(1, 50)), lose=True)
    engine.send(stored([3], tokens(1, 60)))
    await until(lambda: worker.status().blocks == 3)
    assert worker.view == "exact"
