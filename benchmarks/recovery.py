"""Measure what recovering a million blocks costs each side, and how long queries wait for it."""

import argparse
import contextlib
import ctypes
import http.client
import json
import re
import socket
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import zmq

from benchmarks import fleet
from benchmarks.isolation import isolate
from benchmarks.server import wait_for_port
from benchmarks.trace import VOCABULARY

SEQUENCES = 2000
BLOCKS = 500
KVATLAS = [sys.executable, "-m", "kvatlas"]

Figures = dict[str, list[float]]
"""These are the CPU seconds, the growth in MB and the longest wait in ms, by the row's title."""


class Process:
    """An indexer or a relay, which runs until `stack` is closed."""

    def __init__(self, stack: contextlib.ExitStack, command: list[str]) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        process = stack.enter_context(subprocess.Popen([*command, f"--port={self.port}"], **quiet))
        stack.callback(process.kill)
        self._proc = Path(f"/proc/{process.pid}")
        self._clock = ctypes.c_int()
        ctypes.CDLL(None).clock_getcpuclockid(process.pid, ctypes.byref(self._clock))
        wait_for_port(process, self.port)

    def ask(self, path: str, body: object = None) -> dict:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port)) as client:
            data = json.dumps(body) if body else None
            headers = {"content-type": "application/json"}
            client.request("POST" if body else "GET", path, data, headers)
            return json.loads(client.getresponse().read() or "{}")

    def has(self, sequence: fleet.Sequence, blocks: int = BLOCKS) -> bool:
        """Tell whether a query finds the sequence's first `blocks` blocks."""
        tokens = sequence.tokens[: blocks * fleet.BLOCK_SIZE].tolist()
        answer = self.ask("/query", {"model_name": "m", "token_ids": tokens})
        return answer.get("scores") == {"1": {"0": len(tokens)}}

    def seconds(self) -> float:
        return time.clock_gettime(self._clock.value)

    def megabytes(self, name: str) -> float:
        """Return a memory figure from the process's status file, such as `VmRSS`."""
        return int(re.findall(rf"{name}:\s+(\d+)", (self._proc / "status").read_text())[0]) / 976.5

    @contextlib.contextmanager
    def measured(self, ask: Callable[[], object]) -> Iterator[list[float]]:
        """Measure the process during a `with` block, while a thread calls `ask` every 5 ms.

        When the block ends, the list gets the CPU seconds, the peak growth of memory in MB, and the
        longest call of `ask` in ms.
        """
        (self._proc / "clear_refs").write_text("5")  # This resets the peak of memory.
        seconds = self.seconds()
        resident = self.megabytes("VmRSS")
        figures = []
        waits = []
        done = threading.Event()

        def keep_asking() -> None:
            while not done.wait(0.005):
                began = time.perf_counter()
                ask()
                waits.append(time.perf_counter() - began)

        thread = threading.Thread(target=keep_asking)
        thread.start()
        try:
            yield figures
        finally:
            done.set()
            thread.join()
        figures += [self.seconds() - seconds, self.megabytes("VmHWM") - resident, max(waits) * 1e3]


class Engine:
    """A simulated engine, which publishes these payloads to its first subscriber."""

    def __init__(self, stack: contextlib.ExitStack, payloads: list[bytes]) -> None:
        self._payloads = payloads
        self._socket = stack.enter_context(zmq.Context()).socket(zmq.XPUB)
        stack.callback(self._socket.close, 0)
        self._socket.sndhwm = 0
        self._socket.rcvtimeo = 60_000
        self.address = f"tcp://127.0.0.1:{self._socket.bind_to_random_port('tcp://127.0.0.1')}"
        self.flags = [f"--workers=1={self.address}", "--block-size=16", "--model-name=m"]

    def publish(self) -> None:
        self._socket.recv()  # Wait for the subscription.
        for seq, payload in enumerate(self._payloads):
            self._socket.send_multipart([b"", seq.to_bytes(8), payload])


def _until(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + 300
    while not condition():
        if time.monotonic() > deadline:
            sys.exit("the blocks never arrived")
        time.sleep(0.02)


def _check(index: Process, sequences: list[fleet.Sequence]) -> None:
    if not all(map(index.has, sequences[::10])):
        sys.exit("a recovered sequence is missing")


def _from_relay(sequences: list[fleet.Sequence], payloads: list[bytes]) -> Figures:
    """Measure a relay and an indexer while the indexer recovers from the relay."""
    with contextlib.ExitStack() as stack:
        engine = Engine(stack, payloads)
        relay = Process(stack, [*KVATLAS, "relay", f"--source={engine.address}"])
        index = Process(stack, [*KVATLAS, "index"])
        engine.publish()
        _until(lambda: relay.ask("/status")["blocks"] == SEQUENCES * BLOCKS)
        worker = {"instance_id": 1, "endpoint": engine.address, "model_name": "m", "block_size": 16}
        with (
            relay.measured(lambda: relay.ask("/status")) as serving,
            index.measured(lambda: index.has(sequences[0], 1)) as loading,
        ):
            index.ask("/register", {**worker, "recover_endpoint": relay.url})
            _until(lambda: index.has(sequences[-1], 1))
        _check(index, sequences)
    return {"kvatlas relay serves /kv_recover": serving, "kvatlas index loads it": loading}


def _from_peer(
    name: str, command: list[str], sequences: list[fleet.Sequence], payloads: list[bytes]
) -> Figures:
    """Measure two indexers while the second starts from the dump of the first."""
    with contextlib.ExitStack() as stack:
        engine = Engine(stack, payloads)
        first = Process(stack, [*command, *engine.flags])
        # The cost of an empty start is later taken off the figures of the second indexer.
        started = first.seconds()
        resident = first.megabytes("VmRSS")
        engine.publish()
        _until(lambda: first.has(sequences[-1]))
        with first.measured(lambda: first.has(sequences[0], 1)) as serving:
            second = Process(stack, [*command, *engine.flags, f"--peers={first.url}"])
            for sequence in sequences[::10]:  # Dynamo answers before it has loaded them all.
                _until(partial(second.has, sequence, 1))
        loading = [second.seconds() - started, second.megabytes("VmHWM") - resident]
        _check(second, sequences)
    return {f"{name} serves /dump": serving, f"{name} starts with --peers": loading}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.recovery", description=__doc__)
    parser.add_argument("--dynamo-python", required=True, help="a Python that has Dynamo installed")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--no-isolation", action="store_true", help="let Dynamo listen everywhere")
    args = parser.parse_args()
    if not args.no_isolation:
        isolate()
    shape = SEQUENCES, BLOCKS * fleet.BLOCK_SIZE
    rows = np.random.default_rng(0).integers(VOCABULARY, size=shape, dtype=np.uint32)
    sequences = [fleet.sequence_of(tokens) for tokens in rows]
    payloads = [fleet.payload([fleet.stored(each, range(BLOCKS))]) for each in sequences]
    rounds = [
        _from_relay(sequences, payloads)
        | _from_peer("kvatlas index", [*KVATLAS, "index"], sequences, payloads)
        | _from_peer("Dynamo", [args.dynamo_python, "-m", "dynamo.indexer"], sequences, payloads)
        for _ in range(max(args.rounds, 1))
    ]
    print("| Median (worst) | CPU s | Peak growth, MB | Longest wait, ms |\n|---|---|---|---|")
    for title in rounds[0]:
        columns = zip(*(figures[title] for figures in rounds), strict=True)
        cells = [
            f"{statistics.median(values):,.{digits}f} ({max(values):,.{digits}f})"
            for values, digits in zip(columns, (2, 0, 0), strict=False)
        ]
        print(f"| {title} | {' | '.join([*cells, ''][:3])} |")


if __name__ == "__main__":
    main()
