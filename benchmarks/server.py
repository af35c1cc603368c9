"""Drive an indexer process through ZMQ and HTTP, in the same way for kvatlas and Dynamo."""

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

_TIMEOUT_SECONDS = 120
_MORE = int(zmq.SNDMORE)


class WrongAnswerError(Exception):
    """A measured server has failed, or has given a wrong answer."""


class Server:
    """A running indexer, with a registered publisher for each simulated worker."""

    def __init__(self, pid: int, port: int, context: zmq.Context, workers: int) -> None:
        self._pid = pid
        self._http = http.client.HTTPConnection("127.0.0.1", port, timeout=_TIMEOUT_SECONDS)
        self._sent = [0] * workers
        self._markers = 0
        self._publishers = [self._register(worker, context) for worker in range(workers)]
        # This warms up every code path, so that its first use is not measured.
        self._wait_until_applied()

    def cpu_seconds(self) -> float:
        return processes.cpu_seconds(self._pid)

    def resident_bytes(self) -> int:
        return processes.resident_bytes(self._pid)

    def ingest(self, messages: list[tuple[int, bytes]], pace: int | None = None) -> float:
        """Publish the messages, and return the CPU seconds used. At most `pace` messages queue."""
        started = self.cpu_seconds()
        for number, (worker, payload) in enumerate(messages, 1):
            self._publish(worker, payload)
            if pace and number % pace == 0:
                self._wait_until_applied(0.001)
        self._wait_until_applied()
        return self.cpu_seconds() - started

    def query(
        self, sequences: list[Sequence], *, reconnect: bool = False
    ) -> tuple[list[Any], float]:
        """Query each sequence, and return the answers and the CPU seconds used.

        With `reconnect`, each query has a connection of its own.
        """
        bodies = [_query(sequence) for sequence in sequences]
        answers = []
        started = self.cpu_seconds()
        for body in bodies:
            if reconnect:
                self._http.close()
            answers.append(self._post("/query", body))
        return answers, self.cpu_seconds() - started

    def query_all(self, sequences: list[Sequence], truth: Fleet) -> float:
        """Query each sequence and check the answer. Return the CPU seconds used."""
        answers, seconds = self.query(sequences)
        for number, (sequence, answer) in enumerate(zip(sequences, answers, strict=True)):
            got = {int(worker): ranks["0"] for worker, ranks in answer["scores"].items()}
            expected = {worker: n * BLOCK_SIZE for worker, n in truth.matched(sequence).items()}
            if got != expected:
                raise WrongAnswerError(f"request {number} matched {got}, not {expected}")
        return seconds

    def _register(self, worker: int, context: zmq.Context) -> zmq.Socket:
        publisher = context.socket(zmq.XPUB)
        publisher.sndhwm = 0
        publisher.rcvtimeo = 30_000
        port = publisher.bind_to_random_port("tcp://127.0.0.1")
        body = {
            "instance_id": worker,
            "endpoint": f"tcp://127.0.0.1:{port}",
            "model_name": "m",
            "block_size": BLOCK_SIZE,
        }
        self._post("/register", msgspec.json.encode(body))
        publisher.recv()  # Wait for the subscription.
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
        """Have each worker store a block that no request has, and query until all have it."""
        self._markers += 1
        marker = fleet.sequence_of(np.full(BLOCK_SIZE, VOCABULARY + self._markers, np.uint32))
        for worker in range(len(self._publishers)):
            self._publish(worker, fleet.payload([fleet.stored(marker, range(1))]))
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        while len(self._post("/query", _query(marker))["scores"]) < len(self._publishers):
            if time.monotonic() > deadline:
                raise WrongAnswerError("the last events were never applied")
            time.sleep(poll_seconds)


def _query(sequence: Sequence) -> bytes:
    return msgspec.json.encode({"model_name": "m", "token_ids": sequence.tokens.tolist()})


@contextlib.contextmanager
def started(command: list[str], workers: int = WORKERS) -> Iterator[Server]:
    """Run an indexer on a free port for the length of a `with` block."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    context = zmq.Context()
    context.max_sockets = max(context.max_sockets, workers)
    with subprocess.Popen([*command, "--port", str(port)], **quiet) as process:
        try:
            wait_for_port(process, port)
            yield Server(process.pid, port, context, workers)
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
