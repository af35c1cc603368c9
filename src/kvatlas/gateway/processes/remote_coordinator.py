"""The coordinator, as a front in another process calls it.

A call that returns nothing is only queued. So a small request waits for the coordinator just once,
when its worker is chosen, and any refusal by admission arrives then.
"""

import asyncio
import itertools
import time
from collections.abc import Callable
from typing import Any

from kvatlas.api.usage import TokenUsage
from kvatlas.clients.upstream import UpstreamFault
from kvatlas.gateway.coordination.interface import (
    Assignment,
    Ending,
    LeaseState,
    RequestNeeds,
    StoredResponse,
)
from kvatlas.gateway.processes.channel import Channel
from kvatlas.routing.admission.limits import TenantLimits
from kvatlas.routing.types import Rejection
from kvatlas.web.http import HttpError

_LARGEST_UNCONFIRMED_BODY = 32 << 10
"""Tokenizing a larger body costs far more than asking first whether the request is admitted."""
_CAUTION_SECONDS = 1.0
"""For this long after a refusal, small requests ask first too."""


class RemoteCoordinator:
    """Implements `CoordinatorLink`. `remote_front` describes the messages."""

    def __init__(self, on_order: Callable[[str, tuple[Any, ...]], None]) -> None:
        """`on_order` gets the name and the arguments of each call that the coordinator makes."""
        self.channel = Channel(self._receive)
        self.cautious_until = 0.0
        self._on_order = on_order
        self._loop = asyncio.get_running_loop()
        self._numbers = itertools.count()
        self._replies: dict[int, asyncio.Future[Any]] = {}

    def open(self, request_id: str, path: str, tenant: str | None, at: float) -> "RemoteRequest":
        number = next(self._numbers)
        self.tell("open", number, request_id, path, tenant, at)
        return RemoteRequest(self, number)

    def count_refusal(self, code: str | None) -> None:
        self.tell("count_refusal", code)

    async def look_for_new_models(self) -> None:
        await self.ask(None, "look_for_new_models")

    def tell(self, method: str, *arguments: object) -> None:
        self.channel.send(None, method, arguments, None)

    async def ask(self, request: int | None, method: str, *arguments: object) -> Any:
        call = next(self._numbers)
        self._replies[call] = self._loop.create_future()
        self.channel.send(request, method, arguments, call)
        try:
            return await self._replies[call]
        except asyncio.CancelledError:
            self.tell("cancel", call)
            raise
        finally:
            del self._replies[call]

    def _receive(self, call: int | None, *content: Any) -> None:
        if call is None:
            # A reply takes effect in the next turn of the loop, so an order must wait for that too.
            # Otherwise a worker could be forgotten before an earlier assignment to it was read.
            self._loop.call_soon(self._on_order, *content)
            return
        reply = self._replies.get(call)
        if reply is None or reply.done():
            return
        [result] = content
        if isinstance(result, HttpError):
            self.cautious_until = time.monotonic() + _CAUTION_SECONDS
            reply.set_exception(result)
        else:
            reply.set_result(result)


class RemoteRequest:
    """Implements `RequestHandle`."""

    _body_bytes = 0

    def __init__(self, coordinator: RemoteCoordinator, number: int) -> None:
        self._coordinator = coordinator
        self._number = number

    def admit(self, tenant: TenantLimits, body_bytes: int) -> None:
        self._body_bytes = body_bytes
        self._tell("admit", tenant, body_bytes)

    def assign_model(self, pools: list[str], model: str) -> None:
        self._tell("assign_model", pools, model)

    async def confirm_admission(self) -> None:
        is_cautious = time.monotonic() < self._coordinator.cautious_until
        if is_cautious or self._body_bytes > _LARGEST_UNCONFIRMED_BODY:
            await self._coordinator.ask(self._number, "confirm_admission")

    async def choose_worker(
        self, needs: RequestNeeds, failed: frozenset[str], busy: frozenset[str]
    ) -> Assignment | Rejection:
        choice: Assignment | Rejection = await self._coordinator.ask(
            self._number, "choose_worker", needs, failed, busy
        )
        return choice

    async def locate(self, response: StoredResponse) -> Assignment | None:
        holder: Assignment | None = await self._coordinator.ask(self._number, "locate", response)
        return holder

    async def served_by(self, url: str | None) -> bool:
        is_allowed: bool = await self._coordinator.ask(self._number, "served_by", url)
        return is_allowed

    def first_token(self) -> None:
        self._tell("first_token")

    async def check_worker(self) -> str | None:
        problem: str | None = await self._coordinator.ask(self._number, "check_worker")
        return problem

    def unanswered(self, fault: UpstreamFault, message: str) -> None:
        self._tell("unanswered", fault, message)

    def served(self, usage: TokenUsage | None, output_events: int | None) -> None:
        self._tell("served", usage, output_events)

    def answered(self, status: int, error: str | None, is_error: bool) -> None:
        self._tell("answered", status, error, is_error)

    async def workers_to_avoid(self, status: int, text: bytes) -> frozenset[str] | None:
        workers: frozenset[str] | None = await self._coordinator.ask(
            self._number, "workers_to_avoid", status, text
        )
        return workers

    def retrying(self, reason: str) -> None:
        self._tell("retrying", reason)

    async def catch_up_on_events(self) -> None:
        await self._coordinator.ask(self._number, "catch_up_on_events")

    async def prefilled(self, usage: TokenUsage | None) -> float | None:
        ended_at: float | None = await self._coordinator.ask(self._number, "prefilled", usage)
        return ended_at

    def prefiller_unanswered(self, fault: UpstreamFault, message: str) -> None:
        self._tell("prefiller_unanswered", fault, message)

    async def check_prefiller(self) -> None:
        await self._coordinator.ask(self._number, "check_prefiller")

    async def check_prefiller_parameters(self) -> None:
        await self._coordinator.ask(self._number, "check_prefiller_parameters")

    async def lease_state(self, ends_at: float) -> LeaseState:
        state: LeaseState = await self._coordinator.ask(self._number, "lease_state", ends_at)
        return state

    def transfer_failed(self) -> None:
        self._tell("transfer_failed")

    def transfer_dropped(self, reason: str) -> None:
        self._tell("transfer_dropped", reason)

    def close(self, ending: Ending) -> None:
        self._coordinator.tell("close", self._number, ending)
        # The client may send its next request to another front as soon as it has its answer.
        self._coordinator.channel.flush()

    def _tell(self, method: str, *arguments: object) -> None:
        self._coordinator.channel.send(self._number, method, arguments, None)
