"""Helpers that drive kvatlas from outside: as processes, over HTTP and through its Typer app."""

import contextlib
import http.client
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from typer.testing import CliRunner

from kvatlas.cli import app

DATA = Path(__file__).parent.parent / "data" / "released"
PATIENCE_SECONDS = 60


def read_json(name):
    return json.loads((DATA / name).read_text("utf-8"))


def wait_for(probe):
    """Call `probe` until it returns something true, and return that."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while True:
        result = probe()
        if result:
            return result
        assert time.monotonic() < deadline, "the awaited condition did not come about"
        time.sleep(0.02)


def run_command(*arguments):
    """Run a command that ends by itself, and return its standard output."""
    unset = {name: None for name in os.environ if name.startswith("KVATLAS_")}
    result = CliRunner().invoke(app, [*map(str, arguments)], env=unset, catch_exceptions=False)
    assert result.stdout, result.output
    return result.stdout


class Reply(NamedTuple):
    status: int
    headers: dict[str, str]
    text: str

    @classmethod
    def read(cls, response):
        headers = {name.lower(): value for name, value in response.getheaders()}
        return cls(response.status, headers, response.read().decode())

    def json(self):
        return json.loads(self.text)


class Port:
    """A loopback port on which a server under test listens.

    A socket that is bound but does not listen keeps the port from other processes until `release`.
    The server can still bind the port, since both sockets set SO_REUSEADDR.
    """

    def __init__(self):
        self._reservation = socket.socket()
        self._reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._reservation.bind(("127.0.0.1", 0))
        self.number = self._reservation.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.number}"

    def release(self):
        self._reservation.close()

    def send(self, method, path, body=None, *, key=None, headers=None):
        """Send one request. A body that is not bytes is sent as JSON."""
        headers = {"content-type": "application/json", **(headers or {})}
        if key is not None:
            headers["authorization"] = f"Bearer {key}"
        if body is not None and not isinstance(body, bytes):
            body = json.dumps(body).encode()
        connection = http.client.HTTPConnection("127.0.0.1", self.number, timeout=PATIENCE_SECONDS)
        with contextlib.closing(connection):
            connection.request(method, path, body, headers)
            return Reply.read(connection.getresponse())

    def get(self, path, **options):
        return self.send("GET", path, **options)

    def post(self, path, body=None, **options):
        return self.send("POST", path, body, **options)


class Server(Port):
    """A `python -m kvatlas COMMAND` process. Several can start at once before `ready` is called."""

    def __init__(self, command, *flags):
        super().__init__()
        self._arguments = [command, f"--port={self.number}", *flags]

    def __enter__(self):
        env = {name: value for name, value in os.environ.items() if not name.startswith("KVATLAS_")}
        self._log = tempfile.TemporaryFile()
        self.process = subprocess.Popen(
            [sys.executable, "-m", "kvatlas", *self._arguments],
            stdout=self._log,
            stderr=self._log,
            env={**env, "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"},
        )
        return self

    def __exit__(self, error_type, *_):
        self.process.kill()
        self.process.wait()
        self.release()
        with self._log:
            if error_type is not None:
                self._log.seek(0)
                print(*self._arguments, self._log.read().decode(errors="replace"))

    def ready(self):
        wait_for(self._is_healthy)
        return self

    def _is_healthy(self):
        assert self.process.poll() is None, f"kvatlas {self._arguments[0]} has ended"
        try:
            return self.get("/health").status == 200
        except ConnectionError:
            return False


class Gateway(Server):
    """A `kvatlas serve` process, with its admin port as `admin`."""

    def __init__(self, *flags):
        self.admin = Port()
        super().__init__("serve", f"--admin-port={self.admin.number}", *flags)

    def release(self):
        self.admin.release()
        super().release()
