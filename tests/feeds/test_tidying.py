"""These tests check that a server frees the memory of dropped blocks when no more events come."""

import contextlib
import gc
import weakref

import pytest

from kvatlas.feeds import tidying
from kvatlas.feeds.endpoint import Endpoint, Side
from kvatlas.feeds.zmq_subscription import ZmqSubscription
from tests.support.net import free_port, until
from tests.support.wire import FedWorker, stored, tokens

BLOCKS = 20_000


@pytest.fixture(autouse=True)
def _check_often(monkeypatch):
    monkeypatch.setattr(tidying, "CHECK_SECONDS", 0.01)


def subscribed_to(worker):
    endpoint = Endpoint(f"tcp://127.0.0.1:{free_port()}", Side.BIND)
    return contextlib.closing(ZmqSubscription(worker.index, worker.name, endpoint))


async def test_each_clear_is_followed_by_the_release_of_its_memory():
    worker = FedWorker()
    used = worker.index._table.bytes_used
    with subscribed_to(worker):
        for _ in range(2):
            worker.send(stored(list(range(BLOCKS)), tokens(BLOCKS)))
            worker.index.forget(worker.name, "a test")
            assert worker.matched(tokens(2)) == 0
            assert used() > 32 * BLOCKS
            await until(lambda: used() < BLOCKS)


async def test_an_index_without_workers_is_kept_only_until_its_memory_is_free():
    worker = FedWorker()
    with subscribed_to(worker):
        worker.send(stored(list(range(BLOCKS)), tokens(BLOCKS)))
    worker.index.remove_worker(worker.name)
    used = worker.index._table.bytes_used
    index = weakref.ref(worker.index)
    del worker
    await until(lambda: not gc.collect() and index() is None)
    assert used() < BLOCKS
