"""Start, measure and kill the servers that a benchmark runs on loopback."""

import contextlib
import ctypes
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Self

_START_SECONDS = 120


def free_port() -> int:
    """Return a free port below those that the system assigns, so that a restart can reuse it."""
    while True:
        port = 20_000 + int.from_bytes(os.urandom(2)) % 12_000
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port


class Process:
    """A server that can be restarted. A free port replaces `{port}` in its command."""

    def __init__(self, command: Sequence[object]) -> None:
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self._command = [str(part).replace("{port}", str(self.port)) for part in command]

    def start(self) -> Self:
        """Start the server, and wait until it listens."""
        deadline = time.monotonic() + _START_SECONDS
        with tempfile.TemporaryFile() as log:
            env = {**os.environ, "OMP_NUM_THREADS": "1"}
            self._process = subprocess.Popen(self._command, stdout=log, stderr=log, env=env)
            while self._process.poll() is None and time.monotonic() < deadline:
                with socket.socket() as probe:
                    if not probe.connect_ex(("127.0.0.1", self.port)):
                        return self
                time.sleep(0.05)
            self.kill()
            log.seek(0)
            sys.exit(f"{' '.join(self._command)} did not start:\n{log.read().decode()[-2000:]}")

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()

    def cpu_seconds(self) -> float:
        return cpu_seconds(self._process.pid)

    def resident_bytes(self) -> int:
        return resident_bytes(self._process.pid)

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.kill()


class Gateway(Process):
    """A `kvatlas serve` process before these workers."""

    def __init__(self, workers: Sequence[Process], *flags: str) -> None:
        admin = free_port()
        self.admin = f"http://127.0.0.1:{admin}"
        named = [f"--worker={worker.url}" for worker in workers]
        super().__init__(kvatlas("serve", f"--admin-port={admin}", *named, *flags))


def kvatlas(*arguments: object) -> list[object]:
    """Return the command that runs a kvatlas server, for `Process`."""
    return [sys.executable, "-m", "kvatlas", *arguments, "--port={port}"]


def valkey() -> Process:
    program = shutil.which("valkey-server") or shutil.which("redis-server")
    if program is None:
        sys.exit("this benchmark needs valkey-server or redis-server")
    return Process([program, "--bind", "127.0.0.1", "--port", "{port}", "--save", ""])


def cpu_seconds(pid: int) -> float:
    """Return the user and system time of all the process's threads."""
    clock = ctypes.c_int()
    ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock))
    return time.clock_gettime(clock.value)


def resident_bytes(pid: int) -> int:
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
