"""The hits of many workers as arrays, which is the form in which the router needs them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvatlas.index.answers import View
from kvatlas.index.index import Index
from kvatlas.index.worker_index import WorkerIndex
from kvatlas.keys.dynamo import BlockSpec
from kvatlas.scope import Prompt

VIEWS = (View.EXACT, View.PARTIAL, View.RECOVERING)
"""The views by their number in `HitArrays.views`. Only an exact view has the number 0."""

_PARTIAL = VIEWS.index(View.PARTIAL)


class HitArrays(NamedTuple):
    """What each selected worker has of one prompt, in tokens. Do not change the arrays."""

    cached_tokens: NDArray[np.float64]
    longest_matched: NDArray[np.float64]
    loaded: NDArray[np.float64] | None
    """For each worker, a row like `Hit.loaded`. It is None if no hit needs a slower tier."""
    views: NDArray[np.int8]


class _SimpleWorkers(NamedTuple):
    """Workers that have one rank, one layer group and one tier, and that share a block spec."""

    block_spec: BlockSpec
    positions: NDArray[np.intp]
    holders: NDArray[np.intp]


class WorkerSelection:
    """A fixed list of workers of one model, which is matched against many prompts.

    A name that is None, or is not in the index, stands for a worker whose cache is unknown. If a
    worker chooses among several ranks itself, only the hit that all its ranks have is reported.
    """

    def __init__(self, index: Index, names: Sequence[str | None]) -> None:
        self._index = index
        self._names = names
        self._version = -1
        self._simple: list[_SimpleWorkers] = []
        self._others: list[tuple[int, WorkerIndex]] = []
        self._views = np.empty(0, np.int8)

    def views(self) -> NDArray[np.int8]:
        self._regroup_if_changed()
        return self._views

    def match(self, prompt: Prompt) -> HitArrays:
        self._regroup_if_changed()
        count = len(self._names)
        if len(self._simple) == 1 and len(self._simple[0].positions) == count:
            return HitArrays(*self._match_simple(prompt, self._simple[0]), None, self._views)
        cached = np.zeros(count)
        longest = np.zeros(count)
        for workers in self._simple:
            positions = workers.positions
            cached[positions], longest[positions] = self._match_simple(prompt, workers)
        loaded = None
        views = self._views.copy()
        lookups = {}
        for position, worker in self._others:
            block_spec = worker.layout.block_spec
            if block_spec not in lookups:
                lookups[block_spec] = self._index.look_up(prompt, block_spec)
            hit, view = worker.hit_on_any_rank(lookups[block_spec])
            views[position] = VIEWS.index(view)
            if hit is None:
                continue
            cached[position] = hit.cached_tokens
            longest[position] = hit.disk
            if any(hit.loaded):
                if loaded is None:
                    loaded = np.zeros((count, len(hit.loaded)))
                loaded[position] = hit.loaded
        return HitArrays(cached, longest, loaded, views)

    def _match_simple(
        self, prompt: Prompt, workers: _SimpleWorkers
    ) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Return the cached and the matched tokens, by the same rule as `plain_hit`."""
        lookup = self._index.look_up(prompt, workers.block_spec)
        size = float(lookup.block_size)
        matched = np.array(lookup.leading, np.float64)[workers.holders] * size
        return np.minimum(matched, lookup.limit // size * size), matched

    def _regroup_if_changed(self) -> None:
        if self._version == self._index.version:
            return
        self._version = self._index.version
        self._views = np.full(len(self._names), _PARTIAL, np.int8)
        self._others = []
        simple: dict[BlockSpec, list[tuple[int, int]]] = {}
        for position, name in enumerate(self._names):
            if name is None or not self._index.has_worker(name):
                continue
            worker = self._index.worker(name)
            self._views[position] = VIEWS.index(worker.view)
            if worker.simple is None:
                self._others.append((position, worker))
            else:
                holder, _ = worker.simple
                simple.setdefault(worker.layout.block_spec, []).append((position, holder))
        self._simple = [
            _SimpleWorkers(block_spec, *np.array(pairs, np.intp).T.copy())
            for block_spec, pairs in simple.items()
        ]
