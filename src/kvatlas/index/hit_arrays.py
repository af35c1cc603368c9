"""The hits of many workers as arrays, which is the form in which the router needs them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvatlas._native import write_plain_hits
from kvatlas.index.answers import View
from kvatlas.index.index import Index
from kvatlas.index.worker_index import WorkerIndex
from kvatlas.keys.dynamo import BlockSpec
from kvatlas.scope import Prompt

VIEWS = (View.EXACT, View.PARTIAL, View.RECOVERING)
"""The views by their number in an array of hits. Only an exact view has the number 0."""

HIT_ROWS = 3
"""An array of hits has the rows `cached_tokens`, `longest_matched` and the view's number."""

_PARTIAL = VIEWS.index(View.PARTIAL)
_NO_HOLDER = -1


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
        self._version = -1
        # The native core handles the workers that have one rank, one layer group and one tier.
        # These arrays have a row for each worker, with its position, its holder and its view.
        self._simple: dict[BlockSpec, NDArray[np.int64]] = {}
        self._without_blocks = self._unknown = _as_rows([])
        self._others: list[tuple[int, WorkerIndex]] = []
        self._all_exact = False

    def match(self, prompt: Prompt | None, hits: NDArray[np.float64]) -> HitDetails:
        """Write a column for each worker into `hits`. Without a prompt, only the views are set."""
        if self._version != self._index.version:
            self._regroup()
        if prompt is None:
            write_plain_hits([], self._without_blocks, 0, 0, hits)
            return HitDetails(False, None)
        if len(self._unknown):
            write_plain_hits([], self._unknown, 0, 0, hits)
        for block_spec, workers in self._simple.items():
            lookup = self._index.look_up(prompt, block_spec)
            size = lookup.block_size
            write_plain_hits(lookup.leading, workers, size, lookup.limit // size * size, hits)
        if not self._others:
            return HitDetails(self._all_exact, None)
        return self._match_others(prompt, hits)

    def _match_others(self, prompt: Prompt, hits: NDArray[np.float64]) -> HitDetails:
        all_exact = self._all_exact
        loaded = None
        lookups = {}
        for position, worker in self._others:
            block_spec = worker.layout.block_spec
            if block_spec not in lookups:
                lookups[block_spec] = self._index.look_up(prompt, block_spec)
            hit, view = worker.hit_on_any_rank(lookups[block_spec])
            all_exact = all_exact and view is View.EXACT
            tokens = (0, 0) if hit is None else (hit.cached_tokens, hit.disk)
            hits[:, position] = (*tokens, VIEWS.index(view))
            if hit is not None and any(hit.loaded):
                if loaded is None:
                    loaded = np.zeros((len(self._names), len(hit.loaded)))
                loaded[position] = hit.loaded
        return HitDetails(all_exact, loaded)

    def _regroup(self) -> None:
        self._version = self._index.version
        self._others = []
        simple: dict[BlockSpec, list[tuple[int, int, int]]] = {}
        unknown = []
        without_blocks = []
        for position, name in enumerate(self._names):
            if name is None or not self._index.has_worker(name):
                unknown.append((position, _NO_HOLDER, _PARTIAL))
                continue
            worker = self._index.worker(name)
            view = VIEWS.index(worker.view)
            without_blocks.append((position, _NO_HOLDER, view))
            if worker.simple is None:
                self._others.append((position, worker))
            else:
                holder, _ = worker.simple
                simple.setdefault(worker.layout.block_spec, []).append((position, holder, view))
        self._simple = {block_spec: _as_rows(rows) for block_spec, rows in simple.items()}
        self._unknown = _as_rows(unknown)
        self._without_blocks = _as_rows(without_blocks + unknown)
        self._all_exact = not self._without_blocks[:, 2].any()


def _as_rows(rows: list[tuple[int, int, int]]) -> NDArray[np.int64]:
    return np.array(rows, np.int64).reshape(-1, 3)
