"""One indexer process, driven through ZMQ and HTTP as any client would. Both get the same."""

import contextlib
import http.client
import socket
import subprocess
import time
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np
import zmq

from benchmarks import fleet, processes
from benchmarks.fleet import BLOCK_SIZE, WORKERS, Fleet, Sequence
from benchmarks.trace import VOCABULARY

_PATIENCE_SECONDS = 120


class WrongAnswerError(Exception):
    pass


class Server:
    def __init__(self, pid: int, port: int, context: zmq.Context) -> None:
        self._pid = pid
        self._http = http.client.HTTPConnection("127.0.0.1", port, timeout=_PATIENCE_SECONDS)
        self._sent = [0] * WORKERS
        self._markers = 0
        self._publishers = [self._register(worker, context) for worker in range(WORKERS)]
        self._wait_until_applied()  # so that the first use of every path is not measured

    def cpu_seconds(self) -> float:
        return processes.cpu_seconds(self._pid)

    def resident_bytes(self) -> int:
        return processes.resident_bytes(self._pid)

    def ingest(self, messages: list[tuple[int, bytes]], pace: int | None = None) -> float:
        """Returns the CPU seconds used. With a `pace`, no more messages than that ever queue."""
        started = self.cpu_seconds()
        for number, (worker, payload) in enumerate(messages, 1):
            self._publish(worker, payload)
            if pace and number % pace == 0:
                self._wait_until_applied(0.001)
        self._wait_until_applied()
        return self.cpu_seconds() - started

    def query_all(self, sequences: list[Sequence], truth: Fleet) -> float:
        """Checks every answer, and returns the CPU seconds used."""
        bodies = [_query(sequence) for sequence in sequences]
        started = self.cpu_seconds()
        answers = [self._post("/query", body) for body in bodies]
        seconds = self.cpu_seconds() - started
        for number, (sequence, answer) in enumerate(zip(sequences, answers, strict=True)):
            got = {int(worker): ranks["0"] for worker, ranks in answer["scores"].items()}
            expected = {worker: n * BLOCK_SIZE for worker, n in truth.matched(sequence).items()}
            if got != expected:
                raise WrongAnswerError(f"request {number} matched {got}, not {expected}")
        return seconds

    def _register(self, worker: int, context: zmq.Context) -> zmq.Socket:
        publisher = context.socket(zmq.XPUB)
        publisher.sndhwm, publisher.rcvtimeo = 0, 30_000
        port = publisher.bind_to_random_port("tcp://127.0.0.1")
        body = {
            "instance_id": worker,
            "endpoint": f"tcp://127.0.0.1:{port}",
            "model_name": "m",
            "block_size": BLOCK_SIZE,
        }
        self._post("/register", msgspec.json.encode(body))
        publisher.recv()  # the subscription
        return publisher

    def _post(self, path: str, body: bytes) -> Any:
        self._http.request("POST", path, body, {"Content-Type": "application/json"})
        response = self._http.getresponse()
        if response.status >= 300:
            raise WrongAnswerError(f"{path} answered {response.status}: {response.read()!r}")
        return msgspec.json.decode(response.read())

    def _publish(self, worker: int, payload: bytes) -> None:
        send = self._publishers[worker].send
        send(b"", _MORE)
        send(self._sent[worker].to_bytes(8), _MORE)
        send(payload)
        self._sent[worker] += 1

    def _wait_until_applied(self, poll_seconds: float = 0.05) -> None:
        """Each worker stores one block that no request has, and we ask until all of them show."""
        self._markers += 1
        marker = fleet.sequence_of(np.full(BLOCK_SIZE, VOCABULARY + self._markers, np.uint32))
        for worker in range(WORKERS):
            self._publish(worker, fleet.payload([fleet.stored(marker, range(1))]))
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while len(self._post("/query", _query(marker))["scores"]) < WORKERS:
            if time.monotonic() > deadline:
                raise WrongAnswerError("the last events were never applied")
            time.sleep(poll_seconds)


_MORE = int(zmq.SNDMORE)


def _query(sequence: Sequence) -> bytes:
    return msgspec.json.encode({"model_name": "m", "token_ids": sequence.tokens.tolist()})


@contextlib.contextmanager
def started(command: list[str]) -> Iterator[Server]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    context = zmq.Context()
    with subprocess.Popen([*command, "--port", str(port)], **quiet) as process:
        try:
            wait_for_port(process, port)
            yield Server(process.pid, port, context)
        finally:
            process.kill()
            context.destroy(linger=0)


def wait_for_port(process: subprocess.Popen[bytes], port: int) -> None:
    deadline = time.monotonic() + 60
    while process.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
            return
        time.sleep(0.05)
    raise OSError(f"{process.args} did not start")
