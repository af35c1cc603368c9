"""Sockets and processes on loopback."""

import asyncio
import contextlib
import inspect
import re
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import zmq

from tests.support.wire import message


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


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

    def __init__(self, address=None, *, connect=False):
        self._context = zmq.Context()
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
        self.socket.send_multipart(message(self.seq, *events, rank=rank))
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
