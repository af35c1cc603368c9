"""Start, measure and kill the servers that a benchmark runs on loopback."""

import contextlib
import ctypes
import os
import resource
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
        env = {**os.environ, "OMP_NUM_THREADS": "1"}
        self._log = tempfile.TemporaryFile("a+", errors="replace")  # noqa: SIM115
        self._process = subprocess.Popen(self._command, stdout=self._log, stderr=self._log, env=env)
        while self._process.poll() is None and time.monotonic() < deadline:
            with socket.socket() as probe:
                if not probe.connect_ex(("127.0.0.1", self.port)):
                    return self
            time.sleep(0.05)
        log = self.log()
        self.kill()
        sys.exit(f"{' '.join(self._command)} did not start:\n{log[-2000:]}")

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()
        self._log.close()

    def require_running(self) -> None:
        if self._process.poll() is not None:
            sys.exit(f"{' '.join(self._command)} has ended by itself:\n{self.log()[-2000:]}")

    def log(self) -> str:
        """Return all that the server has printed since it was last started."""
        self._log.seek(0)
        return self._log.read()

    def children(self) -> list[int]:
        threads = Path(f"/proc/{self._process.pid}/task").glob("*/children")
        return [int(pid) for thread in threads for pid in thread.read_text().split()]

    def cpu_seconds(self) -> float:
        return cpu_seconds(self._process.pid)

    def cpu_seconds_by_process(self) -> list[float]:
        """Return the CPU time of the server's own process, and then that of each child."""
        return [self.cpu_seconds(), *map(cpu_seconds, self.children())]

    def resident_bytes(self) -> int:
        """Return the memory of the server's own process and of its children together."""
        return sum(map(resident_bytes, [self._process.pid, *self.children()]))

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


def peer_router(program: Path, worker_urls: Sequence[str], *flags: str) -> Process:
    """Return smg or vllm-router before these workers, with its policy that is aware of caches."""
    own_flags = {
        "smg": [
            "launch",
            "--policy=cache_aware",
            "--disable-tokenizer-autoload",
            "--log-level=warn",
        ],
        "vllm-router": ["--policy=kv_aware", "--kv-event-model=m", "--log-level=warning"],
    }
    ports = ["--port", "{port}", "--prometheus-port", free_port()]
    hosts = ["--host", "127.0.0.1", "--prometheus-host", "127.0.0.1"]
    command = [program, *own_flags[program.name], *flags, *hosts, *ports]
    return Process([*command, "--worker-urls", *worker_urls])


def raise_file_limit() -> None:
    """Let this process, and the servers that it starts, have thousands of connections."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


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
