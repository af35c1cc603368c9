"""What a front and the coordinator say to each other.

A front parses, tokenizes and relays requests. The coordinator admits them and chooses their
workers. In one process they call each other directly. With `--processes`, the same calls cross a
socket, so every argument and result here is a plain value.
"""

from collections import Counter
from collections.abc import Sequence
from enum import Enum, auto
from typing import Any, NamedTuple, Protocol

from msgspec import Struct

from kvatlas.api.usage import TokenUsage
from kvatlas.clients.upstream import UpstreamFault
from kvatlas.engines.adapter import EngineInfo
from kvatlas.engines.models import ServedModel
from kvatlas.engines.transfers import TransferSetup
from kvatlas.fleet.settings import WorkerSpec
from kvatlas.fleet.traffic import Carrier
from kvatlas.routing.admission.limits import TenantLimits
from kvatlas.routing.types import Abilities, Rejection, TokenizedRequest, TransferKind
from kvatlas.tenants.isolation import RequestFeatures
from kvatlas.web.http import Headers


class StoredResponse(NamedTuple):
    """A response of the Responses API that the caller is allowed to read."""

    id: str
    authorization: str | None
    """The header with which workers are asked whether they have the response."""


class PoolNeeds(Struct):
    """A request as one model pool would get it."""

    tokenized: TokenizedRequest
    is_candidate: bool
    """The pool's context may be long enough, or no other pool's is."""
    is_known_to_fit: bool
    may_be_split: bool
    """The engine may embed some input in several pieces."""


class RequestNeeds(Struct):
    """Everything about a request that bears on the choice of its worker."""

    pools: list[PoolNeeds]
    shows_first_token: bool
    features: RequestFeatures
    wanted_rank: str | None
    previous_response: StoredResponse | None
    most_output_tokens: int | None = 0
    """The limit on all of its outputs together, or None if the client has set none."""
    allowed_workers: frozenset[str] | None = None
    """The URLs of the workers to which Envoy limits the choice, or None if it does not."""
    fallbacks: int = 0
    """How many further workers are wanted, to which the same request could be sent."""


class TransferOrder(Struct):
    """The worker from which the worker of an attempt gets blocks."""

    kind: TransferKind
    source: str
    """The URL of the prefiller or the peer."""
    rank: int | None
    rank_header: str | None


class LeaseState(Enum):
    """What is known of the blocks that a prefiller has pinned for a decoder."""

    PINNED = auto()
    READ = auto()
    ENDED = auto()
    """The prefiller has given up some handoff's blocks unread, and they may be these."""


class Assignment(Struct):
    """The worker to which an attempt goes."""

    worker: str
    """The worker's URL."""
    pool: int = 0
    """The position of the worker's model pool in `RequestNeeds.pools`."""
    predicted_tokens: int = 0
    rank: int | None = None
    rank_header: str | None = None
    """The value that steers the request to that rank, or None if the engine chooses."""
    has_polled_events: bool = False
    """The worker does not push its events, so `catch_up_on_events` follows its answer."""
    transfer: TransferOrder | None = None
    quota_headers: Headers = ()
    fallbacks: Sequence[str] = ()
    queue_seconds: float | None = None
    """How long the request has waited for this attempt, or None if there is no queue."""


class Ending(NamedTuple):
    """How a request has ended, as far as the workers' answers do not show it."""

    status: int | None = None
    error: str | None = None
    is_cancelled: bool = False
    """The client has left, or else `error` says why the server has cancelled the request."""
    output_events: int | None = 0
    """The events that a cancelled stream has had since its first token."""


class RequestHandle(Protocol):
    """The coordinator's side of one request. Any method may raise HttpError to refuse it.

    A refusal by `admit` or `assign_model` may instead be raised by the next call that is awaited.
    """

    def admit(self, tenant: TenantLimits, body_bytes: int) -> None:
        """Apply the limits that need no knowledge of the body."""

    def assign_model(self, pools: list[str], model: str) -> None:
        """Apply the capacity of the workers in these model pools."""

    async def confirm_admission(self) -> None:
        """Wait for any refusal so far, if that is cheaper than work which may be wasted."""

    async def choose_worker(
        self, needs: RequestNeeds, failed: frozenset[str], busy: frozenset[str]
    ) -> Assignment | Rejection:
        """Begin an attempt, once the quota, the canaries and the queue allow it."""

    async def locate(self, response: StoredResponse) -> Assignment | None:
        """Begin an attempt on the worker that has stored a response, if one has."""

    async def served_by(self, url: str | None) -> bool:
        """Move the attempt to the worker that has got it in place of the chosen one.

        `url` is None for a worker that is not known. Tell whether its answer may be passed on.
        """

    def first_token(self) -> None:
        """Note that the attempt's prefill has ended."""

    async def check_worker(self) -> str | None:
        """Check the worker after an error answer, and return the reason if it is dead."""

    def unanswered(self, fault: UpstreamFault, message: str) -> None:
        """End an attempt that got no answer."""

    def served(self, usage: TokenUsage | None, output_events: int | None) -> None:
        """End an attempt in which the worker has run the model, and learn from its usage."""

    def answered(self, status: int, error: str | None, is_error: bool) -> None:
        """End an attempt that got any other answer. `is_error` says the worker may be at fault."""

    async def workers_to_avoid(self, status: int, text: bytes) -> frozenset[str] | None:
        """Judge the last worker's refusal, as `refusals.workers_to_avoid` does."""

    def retrying(self, reason: str) -> None:
        """Record why the last worker's answer is not passed on."""

    async def catch_up_on_events(self) -> None:
        """Fetch the last worker's events now, before the client can send its next turn."""

    # The methods from here to `close` are for an attempt with a transfer.

    async def prefilled(self, usage: TokenUsage | None) -> float | None:
        """End the first leg. Return the earliest monotonic time at which it can have ended.

        The result is None if the engine is known to hand off a prompt of that length wrongly.
        """

    def prefiller_unanswered(self, fault: UpstreamFault, message: str) -> None:
        """Note that the first leg got no answer."""

    async def check_prefiller(self) -> None:
        """Check the prefiller's health after an error answer."""

    async def check_prefiller_parameters(self) -> None:
        """Test a prefiller that has returned no parameters, and stop using it if it fails."""

    async def lease_state(self, ends_at: float) -> LeaseState:
        """Tell what has become of the blocks whose lease may end at this monotonic time."""

    def transfer_failed(self) -> None:
        """Count a failure against both workers, so that they get fewer transfers."""

    def transfer_dropped(self, reason: str) -> None:
        """End an attempt whose transfer has not worked."""

    def close(self, ending: Ending) -> None:
        """Release all that the request holds, and record it."""


class CoordinatorLink(Protocol):
    """The coordinator, as a front sees it."""

    def open(self, request_id: str, path: str, tenant: str | None, at: float) -> RequestHandle:
        """Take up a request on the route with this path. `at` is in seconds since the epoch."""

    def count_refusal(self, code: str | None) -> None:
        """Count an error with which the gateway itself has answered."""

    async def look_for_new_models(self) -> None:
        """Poll, since a client asks for a model that may have been loaded just now."""


class WorkerState(NamedTuple):
    """The part of a worker's state of which each front keeps a copy."""

    spec: WorkerSpec
    engine: str
    info: EngineInfo
    models: dict[ServedModel, dict[str, Any]]
    base_model: ServedModel | None
    is_up: bool
    has_left: bool
    transfers: TransferSetup
    abilities: Abilities


class TokenizerStatus(NamedTuple):
    """What the admin port shows of tokenizing."""

    counts: Counter[tuple[str, str]]
    """The number of prompts by their model and by who tokenized them."""
    local_models: frozenset[tuple[ServedModel, str]]
    """The models, each with its engine's name, for which the gateway's own tokenizer is in use."""


class FrontLink(Carrier, Protocol):
    """A front, as the coordinator sees it."""

    def update_worker(self, state: WorkerState) -> None: ...

    def worker_joined(self, url: str) -> None:
        """Note that a worker has come up, perhaps with other flags than before."""

    def tokenizer_status(self) -> TokenizerStatus: ...
