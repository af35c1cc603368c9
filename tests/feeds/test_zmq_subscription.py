"""These tests feed an index from a publisher over real sockets."""

import asyncio
import contextlib

import pytest

from kvatlas.feeds import zmq_receiver, zmq_subscription
from kvatlas.feeds.endpoint import Endpoint, Side
from kvatlas.feeds.zmq_subscription import ZmqSubscription
from tests.support.net import Publisher, free_port, until
from tests.support.wire import FedWorker, message, stored, tokens

T = tokens(2)


def subscribed_to(worker, address, side):
    return contextlib.closing(ZmqSubscription(worker.index, worker.name, Endpoint(address, side)))


@pytest.fixture(params=["engine binds", "engine connects"])
async def connected_worker(request):
    """Yield a worker that has stored T, with its publisher and its subscription."""
    worker = FedWorker()
    address = f"tcp://127.0.0.1:{free_port()}"
    connects = request.param == "engine connects"
    with Publisher(address, connect=connects) as publisher:  # noqa: SIM117
        with subscribed_to(worker, address, Side.EITHER) as subscription:
            assert subscription.bound == connects
            await publisher.subscribed()
            publisher.send(stored([1, 2], T))
            await until(lambda: worker.matched(T) == 8)
            yield worker, publisher, subscription


async def test_a_broken_connection_drops_the_blocks_and_a_restart_is_followed(connected_worker):
    worker, publisher, subscription = connected_worker
    # This batch is still on its way when the connection breaks.
    publisher.send(stored([3], tokens(1, 50)))
    publisher.close()
    await until(lambda: worker.status.view == "partial")
    assert (worker.status.blocks, subscription.connected.is_set()) == (0, False)
    with Publisher(publisher.address, connect=subscription.bound) as restarted:
        await restarted.subscribed()
        restarted.send(stored([1], T[:4]))
        await until(lambda: worker.matched(T) == 4)


@pytest.mark.parametrize("count", [1, 2, 4, 5, 7])
async def test_a_message_with_the_wrong_number_of_frames_does_not_cost_the_next(
    connected_worker, count
):
    worker, publisher, _ = connected_worker
    publisher.socket.send_multipart([b"junk"] * count)
    publisher.send(stored([1], T[:4]))
    await until(lambda: worker.status.last_seq == 1)
    assert worker.matched(T) == 4
    assert worker.status.counts.malformed_messages >= 1


async def test_a_short_message_is_noticed_without_one_after_it(connected_worker):
    worker, publisher, _ = connected_worker
    publisher.socket.send_multipart(message(1)[1:])
    await until(lambda: worker.status.counts.malformed_messages == 1)


async def test_a_backlog_is_applied_whole_and_lets_other_work_run(connected_worker):
    worker, publisher, _ = connected_worker
    for n in range(20_000):
        publisher.send(stored([n + 10], tokens(1, n + 10)))
    seen = set()
    while (seq := worker.status.last_seq) < 20_000:
        seen.add(seq)
        await asyncio.sleep(0)
    assert (worker.status.blocks, worker.status.view) == (20_002, "exact")
    assert len(seen) > 5


async def test_a_tcp_probe_or_another_subscriber_of_a_bound_socket_costs_nothing():
    worker = FedWorker()
    port = free_port()
    address = f"tcp://127.0.0.1:{port}"
    with subscribed_to(worker, address, Side.BIND), Publisher(address, connect=True) as publisher:
        await publisher.subscribed()
        publisher.send(stored([1, 2], T))
        for greeting in (b"", b"GET / HTTP/1.1\r\n\r\n" * 9):
            _, writer = await asyncio.open_connection("127.0.0.1", port)
            writer.write(greeting)
            writer.close()
        with subscribed_to(FedWorker(), address, Side.CONNECT):
            await asyncio.sleep(0.2)
        assert (worker.matched(T), worker.status.view) == (8, "exact")


async def test_two_engines_on_one_socket_are_not_mixed_up():
    worker = FedWorker()
    address = f"tcp://127.0.0.1:{free_port()}"
    with subscribed_to(worker, address, Side.BIND), Publisher(address, connect=True) as first:
        await first.subscribed()
        first.send(stored([1], T[:4]))
        await until(lambda: worker.matched(T))
        with Publisher(address, connect=True) as second:
            await second.subscribed()
            await until(lambda: "several engines" in (worker.status.reason or ""))
            second.send(stored([1, 2], T))
            await asyncio.sleep(0.1)
            assert worker.matched(T) == 0


async def test_the_stream_resumes_after_an_oversized_message(monkeypatch):
    monkeypatch.setattr(zmq_receiver, "MAX_MESSAGE_BYTES", 1000)
    monkeypatch.setattr(zmq_subscription, "_RECONNECT_SECONDS", 0.05)
    worker = FedWorker()
    with Publisher() as publisher, subscribed_to(worker, publisher.address, Side.CONNECT):
        await publisher.subscribed()
        publisher.send(stored(list(range(500)), tokens(500)))
        await publisher.subscribed()
        publisher.send(stored([1], T[:4]))
        await until(lambda: worker.matched(T) == 4)


async def test_an_address_that_is_taken_raises_an_error_that_says_so():
    with Publisher() as publisher, pytest.raises(OSError, match="Address already in use"):
        subscribed_to(FedWorker(), publisher.address, Side.BIND)
