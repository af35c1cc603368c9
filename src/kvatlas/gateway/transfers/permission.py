"""Which transfers a request's body allows, and which bodies are refused."""

from collections.abc import Sequence

from kvatlas.api.request import ParsedRequest
from kvatlas.api.route import Route
from kvatlas.api.transfers import Hazard, inspect_for_transfers
from kvatlas.engines.transfers import ConcurrentHandoff, HandoffProtocol, PullProtocol
from kvatlas.fleet.models import ModelPool
from kvatlas.gateway.tokenize.request_tokenizer import PoolRequest
from kvatlas.web.http import HttpError


def refuse_malformed_params(route: Route, parsed: ParsedRequest) -> None:
    """Raise HttpError if a client's `kv_transfer_params` could kill an engine."""
    if parsed.transfer_problem is not None:
        raise HttpError(400, parsed.transfer_problem, "invalid_transfer_params")
    params = parsed.transfer_params
    is_batch = route.takes_batches and len(parsed.inputs) != 1
    if params is not None and params.names_one_prompt and is_batch:
        message = "these kv_transfer_params are for exactly one prompt"
        raise HttpError(400, message, "invalid_transfer_params")


def allow_safe_transfers(
    route: Route, parsed: ParsedRequest, body: bytes, by_pool: Sequence[PoolRequest]
) -> None:
    """Mark the transfers that are safe in each pool. Call this if some pool has `senders`.

    HttpError is raised for a request that has its own transfer fields, or that cannot be served.
    """
    hazards = frozenset([Hazard.UNKNOWN_LIMITS])
    if route.parser is not None:
        own_fields, hazards = inspect_for_transfers(route, parsed, body)
        if own_fields:
            message = f"{own_fields[0]} is set by the gateway, which moves this model's KV cache"
            raise HttpError(400, message, "forbidden_field")
    is_transferable = route.kind == "generate" and route.parser is not None
    for one in by_pool:
        one.tokenized.may_hand_off = is_transferable and _is_safe(one.pool.engine.handoff, hazards)
        one.tokenized.may_pull = is_transferable and _is_safe(one.pool.engine.pull, hazards)
    if all(_needs_handoff(one.pool) and not one.tokenized.may_hand_off for one in by_pool):
        protocol = by_pool[0].pool.engine.handoff
        assert protocol is not None
        cause = min(hazards - protocol.safe_hazards, default=Hazard.UNKNOWN_LIMITS)
        message = f"this model's separate prefill and decode workers do not support {cause}"
        raise HttpError(400, message, "not_supported")


def _is_safe(protocol: HandoffProtocol | PullProtocol | None, hazards: frozenset[Hazard]) -> bool:
    return protocol is not None and hazards <= protocol.safe_hazards


def _needs_handoff(pool: ModelPool) -> bool:
    """Tell whether none of a pool's workers could serve a request alone."""
    if not isinstance(pool.engine.handoff, ConcurrentHandoff):
        return False
    return not any(worker.abilities.serves_alone for worker in pool.workers)
