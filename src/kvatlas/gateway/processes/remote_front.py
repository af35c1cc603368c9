"""A front in another process, as the coordinator sees it.

The front sends `(request, method, arguments, call)`. The method is one of `RequestHandle` if
`request` is a number, and one of this class if it is None. If `call` is a number, the front waits
for `(call, result)`, where the result may be an HttpError. The coordinator's own calls are sent as
`(None, method, arguments)`, and get no reply.
"""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable
from typing import Any

from kvatlas.fleet.traffic import TrafficReport
from kvatlas.gateway.coordination.coordinator import Coordinator, TrackedRequest
from kvatlas.gateway.coordination.interface import Ending, TokenizerStatus, WorkerState
from kvatlas.gateway.processes.channel import Channel
from kvatlas.web.http import HttpError, internal_error

_log = logging.getLogger(__name__)
_NO_TRAFFIC = TrafficReport()


class RemoteFront:
    """Implements `FrontLink`, and runs the front's calls on the coordinator."""

    def __init__(self, coordinator: Coordinator, on_serving: Callable[[], None]) -> None:
        self.channel = Channel(self._receive)
        self.has_served = False
        self._on_serving = on_serving
        self._coordinator = coordinator
        self._requests: dict[int, TrackedRequest] = {}
        self._refusals: dict[int, HttpError] = {}
        """The errors of calls that were not waited for, by request. Later calls raise them."""
        self._calls: dict[int, asyncio.Task[None]] = {}
        self._traffic: dict[str, TrafficReport] = {}
        self._tokenizers = TokenizerStatus(Counter(), frozenset())

    def order(self, method: str, *arguments: object) -> None:
        self.channel.send(None, method, arguments)

    def update_worker(self, state: WorkerState) -> None:
        if state.has_left:
            self._traffic.pop(state.spec.url, None)
        self.order("update_worker", state)

    def worker_joined(self, url: str) -> None:
        self.order("worker_joined", url)

    def fail_requests(self, url: str, why: str, only_unanswered: bool) -> None:
        self.order("fail_requests", url, why, only_unanswered)

    def traffic_of(self, url: str) -> TrafficReport:
        return self._traffic.get(url, _NO_TRAFFIC)

    def tokenizer_status(self) -> TokenizerStatus:
        return self._tokenizers

    def release_all(self) -> int:
        """Release and record the requests that the front had when it ended. Return their number."""
        count = len(self._requests)
        for call in list(self._calls):
            self.cancel(call)
        for number in list(self._requests):
            self.close(number, Ending(500, "internal_error"))
        return count

    # The front calls the methods from here to `_receive`.

    def serving(self) -> None:
        self.has_served = True
        self._on_serving()

    def report(self, traffic: dict[str, TrafficReport], tokenizers: TokenizerStatus) -> None:
        self._traffic.update(traffic)
        self._tokenizers = tokenizers

    def log(self, record: logging.LogRecord) -> None:
        logging.getLogger(record.name).handle(record)

    def count_refusal(self, code: str | None) -> None:
        self._coordinator.count_refusal(code)

    async def look_for_new_models(self) -> None:
        await self._coordinator.look_for_new_models()

    def open(self, number: int, request_id: str, path: str, tenant: str | None, at: float) -> None:
        self._requests[number] = self._coordinator.open(request_id, path, tenant, at)

    def close(self, number: int, ending: Ending) -> None:
        self._refusals.pop(number, None)
        self._requests.pop(number).close(ending)

    def cancel(self, call: int) -> None:
        if call in self._calls:
            self._calls.pop(call).cancel()

    def _receive(
        self, request: int | None, method: str, arguments: tuple[Any, ...], call: int | None
    ) -> None:
        if request in self._refusals:
            if call is not None:
                self.channel.send(call, self._refusals[request])
            return
        function = getattr(self if request is None else self._requests[request], method)
        if call is not None:
            self._calls[call] = asyncio.create_task(self._answer(call, function, arguments))
        elif request is None:
            function(*arguments)
        else:
            try:
                function(*arguments)
            except Exception as error:
                self._refusals[request] = _for_client(error)

    async def _answer(self, call: int, function: Any, arguments: tuple[Any, ...]) -> None:
        try:
            result = await function(*arguments)
        except Exception as error:
            result = _for_client(error)
        self._calls.pop(call, None)
        self.channel.send(call, result)


def _for_client(error: Exception) -> HttpError:
    if isinstance(error, HttpError):
        return error.with_traceback(None)
    _log.error("a request failed", exc_info=error)
    return internal_error()
