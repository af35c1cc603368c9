"""What the live tests share: starting real engines, and calling them or a gateway."""

import contextlib
import json
import os
import secrets
import shlex
import signal
import subprocess
import sys
import time
import urllib.error
import urllib.request
from email.message import Message
from typing import NamedTuple

import pytest

from tests.support.net import free_port, kvatlas_process

VLLM_EVENTS = {"enable_kv_cache_events": True, "publisher": "zmq", "endpoint": "tcp://*:0"}


class Answer(NamedTuple):
    status: int
    headers: Message
    text: str

    @property
    def json(self):
        return json.loads(self.text)

    @property
    def worker(self):
        return self.headers["x-kvatlas-worker"]

    @property
    def predicted(self):
        return int(self.headers["x-kvatlas-predicted-tokens"])


def call(url, body=None, *, key=None, seconds=120):
    """POST a JSON body, or GET if there is none. An error status is returned like any other."""
    headers = {"content-type": "application/json"}
    if key is not None:
        headers["authorization"] = f"Bearer {key}"
    data = None if body is None else json.dumps(body).encode()
    try:
        response = urllib.request.urlopen(urllib.request.Request(url, data, headers), None, seconds)
    except urllib.error.HTTPError as error:
        response = error
    with response:
        return Answer(response.status, response.headers, response.read().decode())


def wait_for(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"the condition was still false after {seconds} s"
        time.sleep(0.05)


class EngineProcess:
    """A real engine in a process group of its own. `{port}` in its command is filled in."""

    def __init__(self, command, *arguments):
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        self._command = [*shlex.split(command.replace("{port}", str(port))), *arguments]

    def start(self):
        self.process = subprocess.Popen(
            self._command,
            start_new_session=True,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )

    def wait(self):
        wait_for(self._is_healthy, 600)

    def kill(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def child(self, title):
        """Return the id of the server's process whose command line starts with `title`."""
        command = ["ps", "-A", "-ww", "-o", "pid=", "-o", "pgid=", "-o", "args="]
        rows = [line.split(None, 2) for line in subprocess.check_output(command).split(b"\n")]
        [pid] = [
            int(pid)
            for pid, group, arguments in filter(None, rows)
            if int(group) == self.process.pid and arguments.startswith(title.encode())
        ]
        return pid

    def _is_healthy(self):
        assert self.process.poll() is None, f"{shlex.join(self._command)} has exited"
        try:
            return call(f"{self.url}/health").status == 200
        except OSError:
            return False


@contextlib.contextmanager
def two_engines(request, option, *arguments):
    """Run two servers with the command that `option` gives, or skip the test without one."""
    command = request.config.getoption(option)
    if not command:
        pytest.skip(f"needs a way to start the engine: {option}=COMMAND")
    engines = [EngineProcess(command, *arguments) for _ in range(2)]
    with contextlib.ExitStack() as stack:
        for engine in engines:
            engine.start()
            stack.callback(engine.kill)
        for engine in engines:
            engine.wait()
        yield engines


def two_vllms(request, **events):
    config = json.dumps(VLLM_EVENTS | events)
    return two_engines(request, "--vllm-command", "--kv-events-config", config)


def given_server(request, option):
    """Return the first URL that `option` gives, or skip the test without one."""
    given = request.config.getoption(option)
    if not given:
        pytest.skip(f"needs a real server: {option}=URL")
    return given if isinstance(given, str) else given[0]


class RunningGateway(NamedTuple):
    public: str
    admin: str
    log: os.PathLike

    def worker(self, url):
        """Return what the admin port says about a worker."""
        return next(one for one in call(f"{self.admin}/workers").json if one["url"] == url)


@contextlib.contextmanager
def running_gateway(request, workers, *options):
    """Run a gateway with these options, and with those that pytest got as `--gateway-arg`."""
    arguments = [f"--worker={worker}" for worker in workers]
    arguments += request.config.getoption("--gateway-arg")
    with kvatlas_process("serve", "--admin-port=0", *arguments, *options) as (_, urls, log):
        yield RunningGateway(*urls, log)


def kvatlas(*arguments):
    command = [sys.executable, "-m", "kvatlas", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def add_tenants(folder):
    """Write a file with two tenants, and return it with their keys."""
    file = folder / "tenants.json"
    return file, [kvatlas("tenants", "add", name, "--file", file).stdout.strip() for name in "ab"]


def audit(url, *flags):
    """Return the audit's exit code, and each tested cell's verdict."""
    result = kvatlas("audit", url, "--json", *flags)
    verdicts = {
        (cell["entry"], cell["stream"], cell["dimension"]): cell["verdict"]
        for cell in json.loads(result.stdout)["cells"]
        if cell["verdict"] != "unsupported"
    }
    return result.returncode, verdicts


def failed_entries(cells):
    """Return each entry of an audit that has a cell that is not isolated, with that verdict."""
    return {entry: verdict for (entry, _, _), verdict in cells.items() if verdict != "isolated"}


def new_text(words=80):
    """Return a text that no cache holds, from its first token on."""
    return " ".join(secrets.token_hex(1) for _ in range(words))
