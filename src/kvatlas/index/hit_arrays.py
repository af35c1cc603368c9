"""The hits of many workers as arrays, which is the form in which the router needs them."""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvatlas.index.answers import VIEWS
from kvatlas.index.index import Index
from kvatlas.scope import Prompt

__all__ = ["HIT_ROWS", "VIEWS", "HitDetails", "WorkerSelection"]

HIT_ROWS = 3
"""An array of hits has the rows `cached_tokens`, `longest_matched` and the view's number."""

_SLOWER_TIERS = 3
_UNKNOWN_WORKER = -1


class HitDetails(NamedTuple):
    """What an array of hits leaves out."""

    all_exact: bool
    """Every worker's answer is exact."""
    loaded: NDArray[np.float64] | None
    """For each worker, a row like `Hit.loaded`. It is None if no hit needs a slower tier."""


class WorkerSelection:
    """A fixed list of workers of one model, which is matched against many prompts.

    A name that is None, or is not in the index, stands for a worker whose cache is unknown. If a
    worker chooses among several ranks itself, only the hit that all its ranks have is reported.
    """

    def __init__(self, index: Index, names: Sequence[str | None]) -> None:
        self._index = index
        self._names = names
        self._membership = -1
        self._ids = b""
        self._models: set[str] = set()

    def match(self, prompt: Prompt | None, hits: NDArray[np.float64]) -> HitDetails:
        """Write a column for each worker into `hits`. Without a prompt, only the views are set."""
        if self._membership != self._index.membership:
            self._find_workers()
        matcher = self._index.matcher
        if prompt is None:
            matcher.update()
            matcher.hits.write_views(self._ids, hits)
            return HitDetails(False, None)
        for model in self._models:
            matcher.predict(model, prompt)
        all_exact, any_loaded = matcher.hits.write_hits(self._ids, hits)
        if not any_loaded:
            return HitDetails(all_exact, None)
        loaded = np.empty((len(self._names), _SLOWER_TIERS))
        matcher.hits.write_loaded(self._ids, loaded)
        return HitDetails(all_exact, loaded)

    def match_with_host_tiers(
        self, prompt: Prompt, hits: NDArray[np.float64], host_tier_hits: NDArray[np.float64]
    ) -> HitDetails:
        """Like `match`, but also write the hit that a peer could pull from each host tier."""
        fleet_hits = self._index.matcher.hits
        fleet_hits.wants_host_tier_hits = True
        try:
            details = self.match(prompt, hits)
        finally:
            fleet_hits.wants_host_tier_hits = False
        fleet_hits.write_host_tier_hits(self._ids, host_tier_hits)
        return details

    def _find_workers(self) -> None:
        index = self._index
        self._membership = index.membership
        workers = [
            index.worker(name) if name is not None and index.has_worker(name) else None
            for name in self._names
        ]
        ids = [_UNKNOWN_WORKER if worker is None else worker.id for worker in workers]
        self._ids = array("q", ids).tobytes()
        self._models = {worker.model for worker in workers if worker is not None}
