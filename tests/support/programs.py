"""Programs of the system that some tests need."""

import os
import shutil
import socket
import subprocess
import tempfile
import time

import pytest

from tests.support.net import free_port


def program(*names):
    if (found := next(filter(None, map(shutil.which, names)), None)) is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"it needs {' or '.join(names)}")
    return found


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
