"""Real servers that stop computing without dying. docs/development.md says how to run this."""

import contextlib
import itertools
import os
import re
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest

from kvatlas.api import ROUTES
from kvatlas.probing.variants import ProbeIdentity, variants_of
from tests.live.servers import call, new_text, running_gateway, two_engines, two_vllms, wait_for

PATHS = ("/v1/completions", "/v1/chat/completions", "/v1/messages", "/v1/responses")
ERROR_EVENT = re.compile(r'"error": ?\{')
PATIENCE_SECONDS = 3
SECONDS_BETWEEN_REQUESTS = 0.25
SUCCESSES_IN_A_ROW = 40
RECOVERY_SECONDS = 30


class Outcome(NamedTuple):
    sent_at: float
    worker: str | None
    """The worker that served the request, or None if the request failed."""


class ImpatientClients:
    """Sends new prompts at a steady rate, and gives each one up after a few seconds."""

    def __init__(self, gateway):
        self.gateway = gateway
        self._model = call(f"{gateway.public}/v1/models").json["data"][0]["id"]
        self._shapes = itertools.cycle(itertools.product(PATHS, (True, False)))
        self._outcomes = []
        self._stop = threading.Event()
        self._pool = ThreadPoolExecutor(32)
        self._sender = self._pool.submit(self._keep_sending)

    def close(self):
        self._stop.set()
        self._sender.result()
        self._pool.shutdown()

    def since(self, moment):
        """Return the requests that were sent after `moment`, and long enough ago to have ended."""
        settled = time.monotonic() - PATIENCE_SECONDS - 0.5
        outcomes = [one for one in list(self._outcomes) if moment < one.sent_at < settled]
        return sorted(outcomes, key=lambda one: one.sent_at)

    def seconds_until_used(self, worker):
        start = time.monotonic()

        def uses():
            return [one.sent_at for one in self.since(start) if one.worker == worker.url]

        wait_for(uses, RECOVERY_SECONDS)
        return uses()[0] - start

    def seconds_until_avoided(self, worker):
        """Return when the last failed request was sent, once the other worker serves them all."""
        start = time.monotonic()

        def is_avoided():
            latest = self.since(start)[-SUCCESSES_IN_A_ROW:]
            served_elsewhere = [one for one in latest if one.worker not in (None, worker.url)]
            return len(served_elsewhere) == SUCCESSES_IN_A_ROW

        wait_for(is_avoided, 90)
        failures = [one.sent_at - start for one in self.since(start) if one.worker is None]
        seconds = max(failures, default=0)
        problem = self.gateway.worker(worker.url)["problem"]
        print(f"\n{len(failures)} requests failed, the last sent after {seconds:.1f} s: {problem}")
        assert problem is not None
        return seconds

    def _keep_sending(self):
        while not self._stop.wait(SECONDS_BETWEEN_REQUESTS):
            self._pool.submit(self._send, *next(self._shapes))

    def _send(self, path, stream):
        sent_at = time.monotonic()
        variant = variants_of(ROUTES[path])[0]._replace(stream=stream)
        body = variant.body(ProbeIdentity(self._model), new_text(20))
        try:
            answer = call(self.gateway.public + path, body, seconds=PATIENCE_SECONDS)
            has_failed = answer.status != 200 or ERROR_EVENT.search(answer.text)
            worker = None if has_failed else answer.worker
        except OSError:
            worker = None
        self._outcomes.append(Outcome(sent_at, worker))


@contextlib.contextmanager
def traffic(request, workers):
    with (
        running_gateway(request, [worker.url for worker in workers]) as gateway,
        contextlib.closing(ImpatientClients(gateway)) as clients,
    ):
        clients.seconds_until_used(workers[0])
        yield clients


@contextlib.contextmanager
def switched_off(worker, off_path, on_path):
    assert call(worker.url + off_path, {}).status == 200
    try:
        yield
    finally:
        assert call(worker.url + on_path, {}).status == 200


@contextlib.contextmanager
def stopped(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def check_avoided_and_used_again(request, workers, fault, seconds):
    """Run traffic while the context manager `fault` holds up the first worker, and afterwards."""
    with traffic(request, workers) as clients:
        with fault:
            assert clients.seconds_until_avoided(workers[0]) <= seconds
        print(f"used again after {clients.seconds_until_used(workers[0]):.1f} s")


class TestVllm:
    @pytest.fixture(scope="class")
    @classmethod
    def workers(cls, request):
        with two_vllms(request, replay_endpoint="tcp://*:0") as workers:
            yield workers

    def test_the_probes_embedding_is_refused_and_does_no_harm(self, workers):
        check_embedding_is_refused(workers[0])

    def test_a_sleeping_worker_is_avoided(self, request, workers):
        fault = switched_off(workers[0], "/sleep?level=0", "/wake_up")
        check_avoided_and_used_again(request, workers, fault, 10)

    @pytest.mark.parametrize("path", ["/pause", "/pause?mode=keep"])
    def test_a_paused_worker_is_avoided(self, request, workers, path):
        check_avoided_and_used_again(
            request, workers, switched_off(workers[0], path, "/resume"), 30
        )

    def test_a_worker_with_a_stopped_engine_core_is_avoided(self, request, workers):
        check_avoided_and_used_again(
            request, workers, stopped(workers[0].child("VLLM::EngineCore")), 30
        )


class TestSglang:
    @pytest.fixture(scope="class")
    @classmethod
    def workers(cls, request):
        with two_engines(request, "--sglang-command") as workers:
            yield workers

    def test_the_probes_embedding_is_refused_and_does_no_harm(self, workers):
        check_embedding_is_refused(workers[0])

    def test_a_worker_with_a_stopped_scheduler_is_avoided(self, request, workers):
        check_avoided_and_used_again(
            request, workers, stopped(workers[0].child("sglang::scheduler")), 30
        )

    def test_a_worker_with_a_stopped_http_server_is_avoided(self, request, workers):
        check_avoided_and_used_again(request, workers, stopped(workers[0].process.pid), 30)

    def test_a_draining_worker_is_avoided(self, request, workers):
        """This test comes last, since the worker does not come back."""
        draining = workers[0]
        # SGLang exits once it has no request, so a long answer keeps it draining.
        body = {"text": "Hi", "sampling_params": {"max_new_tokens": 4000, "ignore_eos": True}}
        with traffic(request, workers) as clients, ThreadPoolExecutor(1) as pool:
            long_answer = pool.submit(call, f"{draining.url}/generate", body, seconds=600)
            clients.seconds_until_used(draining)
            assert not long_answer.done()
            draining.process.terminate()
            assert clients.seconds_until_avoided(draining) <= 30
            draining.kill()


def check_embedding_is_refused(worker):
    """The gateway's probe tries an embedding first, and goes on only after a plain refusal."""
    model = call(f"{worker.url}/v1/models").json["data"][0]["id"]
    refusal = call(f"{worker.url}/v1/embeddings", {"model": model, "input": "Hi"})
    print(f"\nthe embedding gets {refusal.status}: {refusal.text}")
    assert refusal.status in (400, 404, 501)
    completion = {"model": model, "prompt": "Hi", "max_tokens": 1}
    assert call(f"{worker.url}/v1/completions", completion).status == 200
