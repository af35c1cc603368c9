"""Everything that is worked out about a request once, before any worker is chosen."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from msgspec import UNSET

from kvatlas.api import multipart
from kvatlas.api.fingerprints import fingerprint
from kvatlas.api.json_edit import with_members, with_new_member
from kvatlas.api.limits import within_limits
from kvatlas.api.loose_types import loose_bool
from kvatlas.api.request import BodyError, ParsedRequest
from kvatlas.api.route import Route
from kvatlas.engines.transfers import ConcurrentHandoff
from kvatlas.fleet.models import ModelPool, ModelServer
from kvatlas.fleet.rank_header import RANK_HEADER
from kvatlas.gateway.auth import Caller
from kvatlas.gateway.coordination.interface import (
    CoordinatorLink,
    PoolNeeds,
    RequestHandle,
    RequestNeeds,
)
from kvatlas.gateway.errors import unavailable
from kvatlas.gateway.fleet_copy import FleetCopy
from kvatlas.gateway.stored_responses import new_response_id, readable_response
from kvatlas.gateway.tokenize.request_tokenizer import PoolRequest, RequestTokenizer
from kvatlas.gateway.transfers.permission import allow_safe_transfers, refuse_malformed_params
from kvatlas.tenants.isolation import ForbiddenFieldError, IsolatedBody, RequestFeatures
from kvatlas.web.http import BOM, HttpError, Request

_MAX_INLINE_PARSE_BYTES = 128 << 10

_Parsed = tuple[IsolatedBody, ParsedRequest]


@dataclass(slots=True)
class PreparedRequest:
    route: Route
    caller: Caller
    isolated: IsolatedBody
    parsed: ParsedRequest
    by_pool: list[PoolRequest]
    """The tokenized request for each model pool that may serve it."""
    sees_answer: bool = True
    """The front end will see the answer's body."""

    @property
    def previous_response_id(self) -> str | None:
        """The stored response that the request continues. A token count can continue one too."""
        may_continue = self.route.stores_responses or self.route.kind == "utility"
        return self.parsed.previous_response_id if may_continue else None

    @property
    def needs_usage_option(self) -> bool:
        """Whether the gateway asks for the usage that the stream would not have otherwise.

        A client's own stream options are left alone, unless it is a tenant, whose use is counted.
        """
        stream = self.route.stream
        if not (stream and stream.usage_is_optional and self.parsed.streamed and self.sees_answer):
            return False
        options = self.parsed.stream_options
        if options is UNSET or self.caller.tenant is None:
            return options is UNSET
        return options is None or (isinstance(options, dict) and not _asks_for_usage(options))

    @property
    def shows_first_token(self) -> bool:
        """Whether a token will promptly follow the prefill. A tool parser may hold tokens back."""
        if not (self.parsed.streamed and self.sees_answer):
            return False
        return self.isolated.body.find(b'"tools"') < 0

    def fits(self, pool_request: PoolRequest) -> bool:
        """Tell whether a pool's context may hold the longest prompt, with room for the answer."""
        max_length = pool_request.pool.base_model.max_model_len
        room = max(self.parsed.max_output_tokens, 1) if self.route.kind == "generate" else 0
        return max_length is None or pool_request.longest_prompt + room <= max_length

    def needs(self) -> RequestNeeds:
        """Return what the coordinator must know. Raise HttpError if the caller may not ask this."""
        fits = [self.fits(pool_request) for pool_request in self.by_pool]
        are_candidates = fits
        if not any(fits):
            # The longest pools get the request, so that an engine refuses or cuts it.
            lengths = [one.pool.base_model.max_model_len or 0 for one in self.by_pool]
            are_candidates = [length == max(lengths) for length in lengths]
        pools = [
            PoolNeeds(one.tokenized, is_candidate, fit and one.longest_prompt > 0, one.may_be_split)
            for one, is_candidate, fit in zip(self.by_pool, are_candidates, fits, strict=True)
        ]
        previous_id = self.previous_response_id
        return RequestNeeds(
            pools,
            self.shows_first_token,
            self.isolated.features,
            self.caller.worker_headers.get(RANK_HEADER),
            None if previous_id is None else readable_response(previous_id, self.caller),
            self._most_output_tokens(),
        )

    def _most_output_tokens(self) -> int | None:
        parsed = self.parsed
        if self.route.kind != "generate":
            return 0
        answers = max(parsed.samples, 1) * max(len(parsed.inputs), 1)
        return parsed.max_output_tokens * answers if parsed.max_output_tokens > 0 else None

    def forgo_transfers(self) -> None:
        """Have later attempts make no transfer, unless their workers cannot serve alone."""
        for one in self.by_pool:
            one.tokenized.may_pull = False
            one.tokenized.may_hand_off &= isinstance(one.pool.engine.handoff, ConcurrentHandoff)

    def drop_body(self) -> None:
        """Free the body, and all copies of its text and tokens that only an attempt needs."""
        self.isolated.body = b""
        self.parsed.inputs = []
        for pool_request in self.by_pool:
            for item in pool_request.inputs:
                item.tokens = b""

    def body_for(self, pool: ModelPool, worker: ModelServer, rank: int | None) -> bytes:
        """Return the body to send to this target.

        It asks for usage in streams, sets the response id, and names the LoRA adapter in the form
        that the engine expects.
        """
        body = self.isolated.body
        changes: dict[str, Any] = {}
        if self.needs_usage_option:
            options = self.parsed.stream_options
            if options is UNSET:
                body = with_new_member(body, b'"stream_options":{"include_usage":true}')
            else:
                changes["stream_options"] = {**(options or {}), "include_usage": True}
        if self.route.stores_responses and not self.parsed.has_request_id:
            changes["request_id"] = new_response_id(self.caller, worker.base_url, rank)
        if pool.adapter is not None:
            model = worker.engine.lora_model_name(pool.base_model.id, pool.adapter.name)
            if self.route.takes_form:
                return multipart.with_model(body, self.caller.worker_headers["content-type"], model)
            if self.route.lora_field != "model":
                changes[self.route.lora_field] = pool.adapter.name
            elif model != self.parsed.model:
                changes["model"] = model
        return with_members(body, changes) if changes else body


class RequestPreparer:
    """Sets a tenant's salt, parses the body, finds the model, admits the request and tokenizes."""

    def __init__(
        self, coordinator: CoordinatorLink, fleet: FleetCopy, tokenizer: RequestTokenizer
    ) -> None:
        self._fleet = fleet
        self._coordinator = coordinator
        self._tokenizer = tokenizer

    async def prepare(
        self, handle: RequestHandle, route: Route, caller: Caller, request: Request
    ) -> PreparedRequest:
        """Prepare a request that has passed `handle.admit`, or raise HttpError."""
        caller.require_route(route)
        if len(request.body) > _MAX_INLINE_PARSE_BYTES:
            isolated, parsed = await asyncio.to_thread(self._parse, route, caller, request.body)
        else:
            isolated, parsed = self._parse(route, caller, request.body)
        if parsed.transfer_params is not None or parsed.transfer_problem is not None:
            refuse_malformed_params(route, parsed)
        pools = self._pools(route, parsed.model, caller)
        if not pools:
            pools = await self._find_pools_again(route, parsed.model, caller)
        if route.uses_cache:
            # A request for which there is no room is refused before the work of tokenizing it.
            handle.assign_model([pool.id for pool in pools], pools[0].base_model.id)
            await handle.confirm_admission()
        size = len(isolated.body)
        by_pool = [
            await self._tokenizer.tokenize(route, parsed, pool, size, caller.authorization)
            for pool in pools
        ]
        if route.uses_cache:
            has_senders = False
            for pool_request in by_pool:
                _add_routing_facts(pool_request, route, parsed, isolated.body, request.headers)
                has_senders |= bool(pool_request.pool.senders)
            if has_senders:
                allow_safe_transfers(route, parsed, isolated.body, by_pool)
        return PreparedRequest(route, caller, isolated, parsed, by_pool)

    def _parse(self, route: Route, caller: Caller, body: bytes) -> _Parsed:
        """Parse a body, and replace an alias in it by its model. This may run in a thread."""
        try:
            if route.takes_form:
                return self._parse_form(caller.worker_headers["content-type"], body)
            if route.parser is None:
                return IsolatedBody(b"", RequestFeatures()), ParsedRequest(model=None)
            return within_limits(body, lambda: self._parse_json(route, caller, body))
        except ForbiddenFieldError as error:
            raise HttpError(400, str(error), "forbidden_field") from None
        except BodyError as error:
            code = "invalid_form" if route.takes_form else "invalid_json"
            raise HttpError(400, str(error), code) from None

    def _parse_json(self, route: Route, caller: Caller, body: bytes) -> _Parsed:
        isolated = caller.isolate(body)
        parsed = route.parse_body(isolated.body.removeprefix(BOM))
        model = self._fleet.models.aliased_model(parsed.model)
        if model is None:
            return isolated, parsed
        body = with_members(isolated.body, {"model": model})
        return IsolatedBody(body, isolated.features), route.parse_body(body.removeprefix(BOM))

    def _parse_form(self, content_type: str, body: bytes) -> _Parsed:
        name = multipart.model_of(body, content_type)
        model = self._fleet.models.aliased_model(name)
        if model is not None:
            body = multipart.with_model(body, content_type, model)
        return IsolatedBody(body, RequestFeatures()), ParsedRequest(model=model or name)

    def _pools(self, route: Route, name: str | None, caller: Caller) -> list[ModelPool]:
        if route.method == "GET":
            return self._fleet.models.all_available(caller.may_use)
        return self._fleet.models.available(name, caller.may_use)

    async def _find_pools_again(
        self, route: Route, name: str | None, caller: Caller
    ) -> list[ModelPool]:
        """Poll, since an adapter may have been loaded just now. Raise HttpError if it was not."""
        fleet = self._fleet
        await self._coordinator.look_for_new_models()
        if pools := self._pools(route, name, caller):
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


def _asks_for_usage(stream_options: dict[str, Any]) -> bool:
    try:
        return bool(loose_bool(stream_options.get("include_usage"), "include_usage"))
    except ValueError:
        return True  # The engine will refuse the value.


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
    if parsed.reads_cache and not route.takes_form:
        pool_request.set_conversation(fingerprint(body, parsed, headers, pool.scope(parsed.salt)))
    if parsed.samples > 1:
        # The samples reuse each other's blocks, in an order that only the engine knows.
        tokenized.reported_hit = "unknown"
    elif route.kind == "pool" or pool.engine.sums_batch_hits:
        tokenized.reported_hit = "sum"
