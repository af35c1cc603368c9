"""Sockets and processes on loopback."""

import asyncio
import contextlib
import inspect
import itertools
import os
import re
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from pathlib import Path

import zmq

from tests.support.wire import message

# Below the ports that the system hands out, and apart from those of the other test processes.
# Test runs that share a machine start at different ports, as do the processes of one run.
_FIRST_PORT = 10_000 + 2000 * (int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]) % 10)
_PORTS = itertools.islice(
    itertools.cycle(range(_FIRST_PORT, _FIRST_PORT + 2000)), os.getpid() * 379 % 2000, None
)


def free_port():
    while True:
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port := next(_PORTS)))
            return port


async def until(condition, seconds=10):
    """Wait for `condition()`, which may be a coroutine, to be true."""
    deadline = time.monotonic() + seconds
    while True:
        result = condition()
        if result := await result if inspect.isawaitable(result) else result:
            return result
        assert time.monotonic() < deadline, f"still false: {inspect.getsource(condition)}"
        await asyncio.sleep(0.01)


class Publisher:
    """A ZMQ publisher that can tell when someone has subscribed."""

    def __init__(self, address=None, *, connect=False, topic="kv"):
        self._context, self.topic = zmq.Context(), topic.encode()
        self.socket = self._context.socket(zmq.XPUB)
        self.socket.sndhwm = 0
        self.socket.xpub_verbose = 1
        if connect:
            self.socket.connect(address)
        else:
            self.socket.bind(address or "tcp://127.0.0.1:*")
        self.address = address or self.socket.last_endpoint.decode()
        self.seq = 0

    async def subscribed(self):
        await until(lambda: self.socket.poll(0) and self.socket.recv() == b"\x01")

    def send(self, *events, rank=0):
        self.socket.poll(0)  # takes in new subscriptions
        self.socket.send_multipart([self.topic, *message(self.seq, *events, rank=rank)[1:]])
        self.seq += 1

    def close(self):
        self._context.destroy(linger=200)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


@contextlib.contextmanager
def kvatlas_process(*arguments):
    """Run a server on a free port. Gives the process, the URLs that it logged, and its log."""
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        command = [sys.executable, "-m", "kvatlas", *arguments, "--port", "0"]
        with log.open("w") as output, subprocess.Popen(command, stderr=output) as process:
            try:
                deadline = time.monotonic() + 30
                while not (ready := re.search(r"INFO kvatlas .*\n", log.read_text())):
                    assert process.poll() is None, log.read_text()
                    assert time.monotonic() < deadline, log.read_text()
                    time.sleep(0.02)
                yield process, re.findall(r"http://[0-9.]+:[0-9]+", ready[0]), log
            finally:
                process.terminate()


class Replayer(Publisher):
    """A publisher that keeps its batches, and replays them from a thread."""

    def __init__(self, address=None, replay=None, *, steps=None, topic=True):
        super().__init__(address)
        self.buffer, self.silent, self._topic = deque(maxlen=steps), False, topic
        self._router, self._closing = self._context.socket(zmq.ROUTER), threading.Event()
        self._router.bind(replay or "tcp://127.0.0.1:*")
        self.replay = self._router.last_endpoint.decode()
        self._thread = threading.Thread(target=self._serve)
        self._thread.start()

    def send(self, *events, lose=False):
        self.buffer.append(frames := message(self.seq, *events))
        self.seq += 1
        self.socket.poll(0)
        if not lose:
            self.socket.send_multipart(frames)

    def close(self):
        self._closing.set()
        self._thread.join()
        super().close()

    def _serve(self):
        while not self._closing.is_set():
            if self._router.poll(20):
                client, _, start = self._router.recv_multipart()
                replies = [frames for frames in list(self.buffer) if frames[1] >= start]
                for frames in () if self.silent else [*replies, [b"", b"\xff" * 8, b""]]:
                    self._router.send_multipart([client, b"", *frames[not self._topic :]])
