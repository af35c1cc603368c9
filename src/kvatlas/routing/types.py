"""The plain values that `Router` and `Admission` take and return."""

from enum import StrEnum
from typing import Literal

from msgspec import Struct

from kvatlas.api.fingerprints import Conversation
from kvatlas.engines.adapter import GUESSED_BLOCK_SIZE
from kvatlas.scope import Prompt


class Abilities(Struct, frozen=True, kw_only=True):
    """The parts that a target can play. By default it serves requests alone, and nothing else."""

    generates: bool = True
    """The target is meant to generate answers, which a prefiller is not."""
    serves_alone: bool = True
    hands_off: bool = False
    takes_handoffs: bool = False
    pulls: bool = False
    is_source: bool = False
    """Other targets can pull blocks from this one."""
    host_tier_only: bool = False
    """As a source, the target hands out only the blocks in its host tier."""
    skips_last_token: bool = False
    loses_window_edge: bool = False
    """These two are a prefiller's quirks, which `SequentialHandoff` describes."""


NO_TRANSFERS = Abilities()


class Target(Struct, frozen=True):
    """A place to which a request can be sent: a worker, or one of its data-parallel ranks."""

    name: str
    """The target's name, which is also its name in the index."""
    worker: str
    """The name of the worker. The ranks of one worker share it."""
    pools: frozenset[str]
    """The ids of the model pools that the target serves now. It is empty while it is down."""
    rank: int | None = None
    """The data-parallel rank, if the worker has several that requests can be steered to."""
    epoch: int = 0
    """A number that changes whenever the worker may have restarted."""
    has_events: bool = True
    """The index has this target's own events. Otherwise nothing is predicted for the target."""
    block_size: int = GUESSED_BLOCK_SIZE
    """The block size that the worker has stated, for use until its events show one."""
    is_cordoned: bool = False
    """The target takes only requests that no other can serve. It is still a source for pulls."""
    abilities: Abilities = NO_TRANSFERS
    cache_tokens: int | None = None
    """The size of the target's device cache, if the worker states it."""


class TokenizedRequest(Struct):
    """A request as the workers of one model pool will see it."""

    pool: str
    tokens: int
    """The length of all its prompts together. It is a guess if `prompts` is empty.

    A request with 0 tokens computes nothing. A full target still takes it, and it does not count as
    that target's turn.
    """
    prompts: list[Prompt] = []
    """The prompts, or an empty list if their tokens are not known."""
    predictable: bool = True
    """The engine will look up exactly these prompts in its cache."""
    tokens_in_doubt: bool = False
    """The workers have lately counted other tokens than expected for requests of this shape."""
    pooled: bool = False
    """The request is for a pooling route, where the engine chooses the rank itself."""
    reported_hit: Literal["last", "sum", "unknown"] = "last"
    """Which hit the engine reports: the last prompt's, the sum of all, or an unforeseeable one."""
    conversation: Conversation | None = None
    """The fingerprints on which the request is routed if its tokens are unknown or in doubt."""
    may_hand_off: bool = False
    may_pull: bool = False
    """These two say which kinds of transfer are safe for the request on this pool's engine."""


class RoutingRequest(Struct):
    """One attempt to find a worker for a request."""

    id: int
    """A number that no other request in flight has."""
    variants: list[TokenizedRequest]
    """The request for each model pool that may serve it. There is usually one."""
    allowed_targets: frozenset[str] | None = None
    """The only targets that may have the request, or None if all may."""
    failed_workers: frozenset[str] = frozenset()
    """The workers that have already failed this request. They are left out altogether."""
    busy_workers: frozenset[str] = frozenset()
    """The workers that have said that they are busy. They cannot win, but are still scored."""
    needs_stored_state: bool = False
    """Only the allowed targets have what the request continues, so a cordon does not apply."""
    shows_first_token: bool = False
    """The answer will promptly show when the prefill ends, so the events need not be watched."""
    handoff_targets: frozenset[str] | None = None
    """The only targets that may take part in a handoff of the request, or None if all may."""
    pull_targets: frozenset[str] | None = None
    """The only targets that may take part in a pull for the request, or None if all may."""
    closed_targets: frozenset[str] = frozenset()
    """The targets that the queue has found to be full. They are treated like busy workers."""


class WorkerScore(Struct, gc=False):
    """One target at the moment of a decision. The lowest cost won."""

    worker: str
    cost: float | None
    """The policy's cost, or None if the target was full or had just said that it was busy."""
    cached_tokens: int
    likely_tokens: int
    """The effective cached tokens, with which the policy reckoned.

    Slower tiers count for less, and prompts that are in flight or were lately sent count too.
    """
    requests: int
    queued_tokens: int
    view: str


class TransferKind(StrEnum):
    PREFILL = "prefill"
    """A prefiller computes the prompt, and hands it off to the target that generates."""
    PULL = "pull"
    """The target that generates first fetches a prefix from a peer."""


class Transfer(Struct, frozen=True):
    """The blocks that the target of a decision gets from another target."""

    kind: TransferKind
    source: Target
    tokens: int
    """The tokens that are expected to move, which leaves out those that the target has."""


class Estimate(Struct, gc=False):
    """The cheapest form of one way to serve a request."""

    transfer: TransferKind | None
    """It is None if the worker would compute the prompt itself."""
    worker: str
    source: str | None
    cost: float
    """The delay to this request and to those that it holds up, in the unit of `WorkerScore`."""
    seconds: float | None
    """The same delay as a time, or None until a prefill has been timed."""


class Decision(Struct):
    """The targets that the router has chosen. The request's load is already reserved there."""

    target: Target
    """The target that generates the answer."""
    variant: int
    """The position of the target's model pool in the request's `variants`."""
    predicted_tokens: int
    """The `cached_tokens` that the engine will report."""
    best_tokens: int
    """The longest hit that any target had."""
    scores: list[WorkerScore]
    """All targets' scores, or in a large fleet those of the winner, the warmest and the best."""
    transfer: Transfer | None = None
    estimates: list[Estimate] = []
    """The ways that were weighed, in a model pool that has transfers."""

    @property
    def prefill_target(self) -> Target:
        """The target that looks the prompt up, and computes what it lacks."""
        transfer = self.transfer
        is_handoff = transfer is not None and transfer.kind is TransferKind.PREFILL
        return transfer.source if transfer is not None and is_handoff else self.target


class Rejection(Struct, frozen=True):
    """The reason why a request cannot be served now."""

    kind: Literal["overloaded", "timed_out", "unavailable"]
    """A limit is reached, the request has waited for too long, or no worker can serve it."""
    message: str
    retry_seconds: int = 1


NO_WORKER = Rejection("unavailable", "no worker that serves this model is up, or all are cordoned")
WORKERS_FULL = Rejection("overloaded", "the workers for this request have too many in flight")


class MissCause(StrEnum):
    """Why an engine had to compute prompt tokens."""

    NEW_PROMPT = "new_prompt"
    EVICTED = "evicted"
    OTHER_SCOPE = "other_scope"
    LOST_STATE = "lost_state"
    TRADED_FOR_LOAD = "traded_for_load"
    STALE_VIEW = "stale_view"
    TOKENIZER_MISMATCH = "tokenizer_mismatch"
    NOT_REPORTED = "not_reported"
    UNPREDICTABLE = "unpredictable"


class Explanation(Struct):
    """Why a served request did not hit more of its prompt."""

    cause: MissCause | None = None
    """The main cause, or None if nothing more could have been cached."""
    missed_tokens: dict[MissCause, int] = {}
