"""The targets of one model pool, and what the index shows of a request on each."""

import itertools
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from kvatlas.index import Index
from kvatlas.index.hit_arrays import WorkerSelection
from kvatlas.routing.ledger import Floats
from kvatlas.routing.scoreboard import Scoreboard
from kvatlas.routing.types import NO_TRANSFERS, RoutingRequest, Target, TokenizedRequest
from kvatlas.scope import Prompt

TIER_CREDIT = (0.75, 0.25, 0.2)
"""What a cached token is worth on the host, on disk and in external storage. The device has 1."""

_TIER_DISCOUNT = 1 - np.array(TIER_CREDIT)
_REMEMBERED_MASKS = 32

Mask = NDArray[np.bool_]


class AbilityMasks(NamedTuple):
    """The fields of `Abilities`, each with an element for each target."""

    generates: Mask
    serves_alone: Mask
    hands_off: Mask
    takes_handoffs: Mask
    pulls: Mask
    is_source: Mask
    host_tier_only: Mask

    @classmethod
    def of(cls, targets: Sequence[Target]) -> "AbilityMasks":
        return cls._make(
            np.array([getattr(target.abilities, name) for target in targets], bool)
            for name in cls._fields
        )


class HitCredit(Struct):
    """What a request's hits are worth to routing, with an element for each target."""

    tokens: Floats | None
    """The cached tokens of all its prompts, with slower tiers counting for less.

    It is None in the usual case, in which these are simply the predicted tokens.
    """
    uncertain: Floats | None
    """It is 1 where the target may have more than the index shows, or None if that is nowhere."""


class PoolTargets:
    """The targets that serve one model pool. The ranks of a worker must be next to each other."""

    def __init__(self, targets: Sequence[Target], slots: Sequence[int], index: Index) -> None:
        self.slots = np.array(slots, np.int64)
        self.board = Scoreboard(targets)
        """The scoreboard, which each request overwrites."""
        names = [target.name if target.has_events else None for target in targets]
        self._selection = WorkerSelection(index, names)
        self._is_cordoned = np.array([target.is_cordoned for target in targets], bool)
        self._has_cordoned = bool(self._is_cordoned.any())
        self._by_name = {target.name: [position] for position, target in enumerate(targets)}
        self._allowed_masks: dict[frozenset[str], Mask] = {}
        self._by_worker: dict[str, list[int]] = {}
        for position, target in enumerate(targets):
            self._by_worker.setdefault(target.worker, []).append(position)
        self._first_ranks = np.array([ranks[0] for ranks in self._by_worker.values()], np.intp)
        self._rank_counts = np.array([len(ranks) for ranks in self._by_worker.values()], np.intp)
        self.has_transfers = any(target.abilities != NO_TRANSFERS for target in targets)
        self.offers: Floats = np.zeros(len(targets))
        """The hit that a pull from each target would give the latest request, or 0."""
        self._targets = targets
        self._has_sources = self.has_transfers and bool(self.abilities.is_source.any())

    @cached_property
    def abilities(self) -> AbilityMasks:
        return AbilityMasks.of(self._targets)

    @cached_property
    def cache_tokens(self) -> Floats:
        """The size of each target's device cache, which is infinite where it is not known."""
        return np.array([target.cache_tokens or np.inf for target in self._targets], float)

    def look_up(self, request: TokenizedRequest) -> HitCredit:
        """Write a request's hits on the scoreboard."""
        board = self.board
        if self._has_sources:
            self.offers[:] = 0
        if not (request.prompts and request.predictable):
            self._selection.match(None, board.hits)
            return HitCredit(None, np.ones(len(self.slots)))
        engine_chooses_rank = request.pooled and len(self._by_worker) < len(self.slots)
        if len(request.prompts) == 1 and request.reported_hit != "unknown":
            return self._look_up_prompt(request.prompts[0], engine_chooses_rank)
        predicted, credited, uncertain = np.zeros((3, len(self.slots)))
        for prompt in request.prompts:
            credit = self._look_up_prompt(prompt, engine_chooses_rank)
            predicted += board.predicted
            credited += board.predicted if credit.tokens is None else credit.tokens
            if credit.uncertain is not None:
                np.maximum(uncertain, credit.uncertain, out=uncertain)
        if request.reported_hit == "sum":
            board.predicted[:] = predicted
        elif request.reported_hit == "unknown":
            board.predicted[:] = 0
        return HitCredit(credited, uncertain)

    def warmest(self, request: TokenizedRequest) -> tuple[int, frozenset[str]]:
        """Return a request's longest hit, and the names of the targets that have that hit."""
        self.look_up(request)
        hit = int(self.board.predicted.max(initial=0))
        has_hit = self.board.predicted >= max(hit, 1)
        return hit, frozenset(itertools.compress(self._by_name, has_hit.tobytes()))

    def excludes_some(self, request: RoutingRequest) -> bool:
        """Return False if every target is sure to be eligible."""
        if self._has_cordoned or request.failed_workers:
            return True
        allowed = request.allowed_targets
        return allowed is not None and not self._allowed_mask(allowed).all()

    def eligible(self, request: RoutingRequest) -> Mask:
        """Return True for each target that is allowed, not cordoned, and has not failed."""
        eligible = ~self.failed(request)
        if not request.needs_stored_state:
            eligible &= ~self._is_cordoned
        if request.allowed_targets is not None:
            eligible &= self._allowed_mask(request.allowed_targets)
        return eligible

    def busy(self, request: RoutingRequest) -> Mask:
        busy = self._mask(self._by_worker, request.busy_workers)
        if request.closed_targets:
            busy |= self._mask(self._by_name, request.closed_targets)
        return busy

    def failed(self, request: RoutingRequest) -> Mask:
        return self._mask(self._by_worker, request.failed_workers)

    def mask_of(self, names: frozenset[str] | None) -> Mask:
        """Return True for the targets with these names, or for all targets if there is no set."""
        return np.ones(len(self.slots), bool) if names is None else self._allowed_mask(names)

    def position_of(self, target: str) -> int | None:
        return self._by_name[target][0] if target in self._by_name else None

    def _allowed_mask(self, names: frozenset[str]) -> Mask:
        """Return the mask of some targets. Many requests in a row share one set of names."""
        if names not in self._allowed_masks:
            if len(self._allowed_masks) >= _REMEMBERED_MASKS:
                self._allowed_masks.clear()
            self._allowed_masks[names] = self._mask(self._by_name, names)
        return self._allowed_masks[names]

    def _mask(self, positions: dict[str, list[int]], names: Collection[str]) -> Mask:
        mask = np.zeros(len(self.slots), bool)
        mask[[position for name in names for position in positions.get(name, ())]] = True
        return mask

    def _look_up_prompt(self, prompt: Prompt, engine_chooses_rank: bool) -> HitCredit:
        board = self.board
        if self._has_sources:
            offers = self.offers
            all_exact, loaded = self._selection.match_with_host_tiers(prompt, board.hits, offers)
            np.copyto(offers, board.predicted, where=~self.abilities.host_tier_only)
        else:
            all_exact, loaded = self._selection.match(prompt, board.hits)
        credited = None
        if loaded is not None:
            credited = board.predicted - np.floor((loaded * _TIER_DISCOUNT).sum(axis=1))
        if not engine_chooses_rank:
            return HitCredit(credited, None if all_exact else np.minimum(board.views, 1.0))
        # Only what every rank of a worker has is certain.
        for row in board.predicted, board.longest_matched, credited:
            if row is not None:
                least = np.minimum.reduceat(row, self._first_ranks)
                row[:] = np.repeat(least, self._rank_counts)
        has_several_ranks = np.repeat(self._rank_counts > 1, self._rank_counts)
        return HitCredit(credited, np.minimum(board.views + has_several_ranks, 1.0))
