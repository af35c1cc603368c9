"""One request for inference: what it says, which workers may have it, and what they are sent."""

import asyncio
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field
from typing import Any

from kvatlas.api import ROUTES
from kvatlas.api.json_edit import with_members, with_new_member
from kvatlas.api.limits import within_limits
from kvatlas.api.request import ParsedRequest
from kvatlas.gateway import responses
from kvatlas.gateway.canaries import Canaries, Lane, lanes_of
from kvatlas.gateway.planner import Choice
from kvatlas.gateway.reading import Reading
from kvatlas.gateway.target import RANK_HEADER, Target
from kvatlas.gateway.visitors import Visitor
from kvatlas.gateway.worker import Worker
from kvatlas.tenants.isolation import IsolatedBody
from kvatlas.web.http import BOM, HttpError

_INLINE_BYTES = 128 << 10


@dataclass(slots=True)
class Call:
    visitor: Visitor
    sealed: IsolatedBody
    inference: ParsedRequest
    route: str
    readings: list[Reading] = field(default_factory=list)

    @classmethod
    async def read(cls, visitor: Visitor, route: str) -> "Call":
        """Raises BodyError."""

        def read() -> Call:
            sealed = visitor.sealed()
            return cls(
                visitor, sealed, ROUTES[route].parse_body(sealed.body.removeprefix(BOM)), route
            )

        if len(body := visitor.request.body) > _INLINE_BYTES:
            return await asyncio.to_thread(within_limits, body, read)
        return within_limits(body, read)

    @property
    def adds_usage(self) -> bool:
        stream, inference = ROUTES[self.route].stream, self.inference
        wanted = inference.streamed and not inference.has_stream_options
        return wanted and stream is not None and stream.usage_is_optional

    async def eligible(
        self, workers: Sequence[Worker], failed: Container[Worker], canaries: Canaries | None
    ) -> Callable[[Target], bool]:
        """Which targets may have it. Raises HttpError if none can."""
        holder, wanted = await self._holder(workers), self.visitor.headers.get(RANK_HEADER)
        lanes: dict[Worker, list[Lane]] = {}
        for reading in self.readings if canaries else ():
            route, follows = (
                self.visitor.request.path,
                self.inference.previous_response_id is not None,
            )
            needed = lanes_of(
                reading.offer.base,
                route,
                self.sealed.traits,
                follows=follows,
                long=reading.may_be_split,
            )
            for worker in reading.offer.up():
                if worker not in failed and (holder is None or worker is holder.worker):
                    lanes[worker] = needed
        if canaries and lanes:
            await canaries.require(lanes)

        def eligible(target: Target) -> bool:
            if (worker := target.worker) in failed:
                return False
            if canaries and not (worker in lanes and canaries.trusts(worker, lanes[worker])):
                return False
            if holder is not None:
                return target.name == holder.name
            if wanted in (None, str(target.rank)):
                return True
            return all(wanted != str(other.rank) for other in worker.targets)

        return eligible

    def body_for(self, choice: Choice) -> bytes:
        """With what we need of the answer, and what depends on the worker."""
        body, inference, changes = self.sealed.body, self.inference, dict[str, Any]()
        if self.adds_usage:
            body = with_new_member(body, b'"stream_options":{"include_usage":true}')
        if self.visitor.request.path == responses.ROUTE and not inference.has_request_id:
            changes["request_id"] = responses.new_id(self.visitor, choice.target)
        if (name := choice.reading.offer.name_on(choice.worker)) not in (None, inference.model):
            changes["model"] = name
        return with_members(body, changes) if changes else body

    async def _holder(self, workers: Sequence[Worker]) -> Target | None:
        """Of the response that it follows up."""
        previous = self.inference.previous_response_id
        if previous is None or not ROUTES[self.route].stores_responses:
            return None
        holder = await responses.holder_of(previous, workers, self.visitor)
        if holder and not any(holder.worker in one.offer.workers for one in self.readings):
            message = "the worker that holds the previous response does not serve this model"
            raise HttpError(400, message, "model_not_found")
        return holder
