"""Programs of the system that some tests need."""

import asyncio
import contextlib
import os
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

from tests.support.net import free_port, until

ROOT = Path(__file__).parents[2]
_SEARCH_PATH = f"{ROOT}/.venv/envoy/bin:{ROOT}/build/tools/bin:{os.environ.get('PATH', '')}"
"""`make tools` installs into the first two folders."""


def program(*names):
    if (
        found := next(filter(None, (shutil.which(n, path=_SEARCH_PATH) for n in names)), None)
    ) is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"it needs {' or '.join(names)}")
    return found


@contextlib.asynccontextmanager
async def server(command, port, host="127.0.0.1", **options):
    """Run a program until the block ends. The block begins once it listens on the port."""
    with tempfile.TemporaryFile("w+") as log:
        process = await asyncio.create_subprocess_exec(
            *map(str, command), stdout=log, stderr=log, **options
        )

        def output():
            return os.pread(log.fileno(), 1 << 20, 0).decode(errors="replace")

        def listens():
            assert process.returncode is None, output()
            with socket.socket() as probe:
                return not probe.connect_ex((host, port))

        try:
            await until(listens, 60)
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                process.kill()
            await process.wait()
            print(output())


class Valkey:
    def __init__(self, *flags):
        self._program, self._flags = program("valkey-server", "redis-server"), flags
        self.port = free_port()
        self.url = f"valkey://127.0.0.1:{self.port}"

    def start(self):
        command = [self._program, "--bind", "127.0.0.1", "--port", str(self.port), "--save", ""]
        self.process = subprocess.Popen(
            [*command, *self._flags], stdout=subprocess.DEVNULL, cwd=tempfile.gettempdir()
        )
        while True:
            assert self.process.poll() is None
            with socket.socket() as probe:
                if not probe.connect_ex(("127.0.0.1", self.port)):
                    return self
            time.sleep(0.01)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()
