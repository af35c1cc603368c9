"""Everything that is worked out about a request once, before any worker is chosen."""

import asyncio
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from kvatlas.api.fingerprints import fingerprint
from kvatlas.api.inputs import ChatInput, RenderInput
from kvatlas.api.json_edit import with_members, with_new_member
from kvatlas.api.limits import within_limits
from kvatlas.api.request import BodyError, ParsedRequest
from kvatlas.api.route import Route
from kvatlas.fleet.fleet import Fleet
from kvatlas.fleet.models import ModelPool
from kvatlas.fleet.worker import Worker
from kvatlas.gateway.auth import Caller
from kvatlas.gateway.errors import rejected, unavailable
from kvatlas.gateway.stored_responses import new_response_id
from kvatlas.gateway.tokenize.request_tokenizer import PoolRequest, RequestTokenizer
from kvatlas.routing.admission import Admission
from kvatlas.routing.router import Router
from kvatlas.tenants.isolation import ForbiddenFieldError, IsolatedBody
from kvatlas.web.http import BOM, HttpError, Request

_MAX_INLINE_PARSE_BYTES = 128 << 10


@dataclass(slots=True)
class PreparedRequest:
    route: Route
    caller: Caller
    isolated: IsolatedBody
    parsed: ParsedRequest
    by_pool: list[PoolRequest]
    """The tokenized request for each model pool that may serve it."""

    @property
    def previous_response_id(self) -> str | None:
        return self.parsed.previous_response_id if self.route.stores_responses else None

    @property
    def needs_usage_option(self) -> bool:
        """Whether the stream would have no usage unless the gateway asks for it."""
        stream = self.route.stream
        is_optional = stream is not None and stream.usage_is_optional
        return is_optional and self.parsed.streamed and not self.parsed.has_stream_options

    @property
    def shows_first_token(self) -> bool:
        """Whether a token will promptly follow the prefill. A tool parser may hold tokens back."""
        if not self.parsed.streamed:
            return False
        for item in self.parsed.inputs:
            chat = item.chat if isinstance(item, RenderInput) else item
            if isinstance(chat, ChatInput) and chat.tools:
                return False
        return True

    def body_for(self, pool: ModelPool, worker: Worker, rank: int | None) -> bytes:
        """Return the body to send to this target.

        It asks for usage in streams, sets the response id, and names the LoRA adapter in the form
        that the engine expects.
        """
        body = self.isolated.body
        if self.needs_usage_option:
            body = with_new_member(body, b'"stream_options":{"include_usage":true}')
        changes: dict[str, Any] = {}
        if self.route.stores_responses and not self.parsed.has_request_id:
            changes["request_id"] = new_response_id(self.caller, worker, rank)
        if pool.adapter is not None:
            model = worker.engine.lora_model_name(pool.base_model.id, pool.adapter.name)
            if model != self.parsed.model:
                changes["model"] = model
        return with_members(body, changes) if changes else body


class RequestPreparer:
    """Sets a tenant's salt, parses the body, finds the model, admits the request and tokenizes."""

    def __init__(
        self, fleet: Fleet, admission: Admission, router: Router, tokenizer: RequestTokenizer
    ) -> None:
        self._fleet = fleet
        self._admission = admission
        self._router = router
        self._tokenizer = tokenizer

    async def prepare(
        self, request_id: int, route: Route, caller: Caller, request: Request
    ) -> PreparedRequest:
        """Prepare a request that `Admission.offer` has admitted, or raise HttpError."""
        body = request.body
        if len(body) > _MAX_INLINE_PARSE_BYTES:
            isolated, parsed = await asyncio.to_thread(_parse, route, caller, body)
        else:
            isolated, parsed = _parse(route, caller, body)
        pools = self._fleet.models.available(parsed.model, caller.may_use)
        if not pools:
            pools = await self._find_pools_again(parsed.model, caller)
        # A request for which there is no room is refused before the work of tokenizing it.
        free_places = self._router.free_places([pool.id for pool in pools], time.monotonic())
        rejection = self._admission.assign_model(request_id, pools[0].base_model.id, free_places)
        if rejection is not None:
            raise rejected(rejection)
        size = len(isolated.body)
        by_pool = [
            await self._tokenizer.tokenize(route, parsed, pool, size, caller.authorization)
            for pool in pools
        ]
        for pool_request in by_pool if route.uses_cache else ():
            _add_routing_facts(pool_request, route, parsed, isolated.body, request.headers)
        return PreparedRequest(route, caller, isolated, parsed, by_pool)

    async def _find_pools_again(self, name: str | None, caller: Caller) -> list[ModelPool]:
        """Poll, since an adapter may have been loaded just now. Raise HttpError if it was not."""
        fleet = self._fleet
        await fleet.poll_now()
        if pools := fleet.models.available(name, caller.may_use):
            return pools
        name = name or ""
        is_known = any(caller.may_use(name, pool) for pool in fleet.models.named(name))
        if is_known or not fleet.has_worker_up():
            raise unavailable()
        entries = fleet.models.entries(fleet.workers.values(), caller.may_use)
        choices = ", ".join(entry["id"] for entry in entries) or "none"
        if not name:
            raise HttpError(400, f"model is required; choose one of: {choices}", "model_required")
        message = f"the model `{name[:200]}` does not exist; choose one of: {choices}"
        raise HttpError(404, message, "model_not_found")


def _add_routing_facts(
    pool_request: PoolRequest,
    route: Route,
    parsed: ParsedRequest,
    body: bytes,
    headers: Mapping[str, str],
) -> None:
    """Add a request's fingerprints, and the rule by which the pool's engine will report its hit."""
    pool = pool_request.pool
    tokenized = pool_request.tokenized
    if parsed.reads_cache:
        tokenized.conversation = fingerprint(body, parsed, headers, pool.scope(parsed.salt))
    if parsed.samples > 1:
        # The samples reuse each other's blocks, in an order that only the engine knows.
        tokenized.reported_hit = "unknown"
    elif route.kind == "pool" or pool.engine.sums_batch_hits:
        tokenized.reported_hit = "sum"


def _parse(route: Route, caller: Caller, body: bytes) -> tuple[IsolatedBody, ParsedRequest]:
    def parse() -> tuple[IsolatedBody, ParsedRequest]:
        isolated = caller.isolate(body)
        return isolated, route.parse_body(isolated.body.removeprefix(BOM))

    try:
        return within_limits(body, parse)
    except ForbiddenFieldError as error:
        raise HttpError(400, str(error), "forbidden_field") from None
    except BodyError as error:
        raise HttpError(400, str(error), "invalid_json") from None
