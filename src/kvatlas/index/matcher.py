"""`Matcher` predicts the hits of a whole fleet, with no Python work for each worker.

The ranks of each model are kept in sets by their shape, and the native core predicts a whole set in
one call. A worker that changes is only noted, and is moved to its new sets before the next query.
"""

from typing import NamedTuple

from kvatlas._native import Chain, FleetHits, RankSet, Table
from kvatlas.index.answers import VIEWS
from kvatlas.index.lookup import Lookup, VllmDigestCache, look_up
from kvatlas.index.predictor import Predictor
from kvatlas.index.rank_shape import RankShape, holders_by_role
from kvatlas.index.trtllm_predictor import TrtllmPredictor
from kvatlas.index.worker_index import WorkerIndex
from kvatlas.keys.dynamo import BlockSpec, SaltScheme
from kvatlas.scope import Prompt


class _PlacedRank(NamedTuple):
    """This is what a rank was like when it was put into its set."""

    id: int
    shape: RankShape
    holders: list[int]


class Matcher:
    """This keeps the ranks of an index in sets, and writes their hits for a query into `hits`."""

    def __init__(self, table: Table, scheme: SaltScheme) -> None:
        self.hits = FleetHits()
        """Each query overwrites the hits of the workers that it is matched against."""
        self._table = table
        self._scheme = scheme
        self._vllm_digests = VllmDigestCache()
        self._sets: dict[str, dict[RankShape, tuple[Predictor, RankSet]]] = {}
        """For each model and shape, this has the predictor and the ranks."""
        self._placed: dict[WorkerIndex, list[_PlacedRank]] = {}
        self._worker_of_rank: dict[int, WorkerIndex] = {}
        self._changed: set[WorkerIndex] = set()

    def add(self, worker: WorkerIndex) -> None:
        self._placed[worker] = []
        self._changed.add(worker)

    def remove(self, worker: WorkerIndex) -> None:
        self._take_out(worker)
        del self._placed[worker]
        self._changed.discard(worker)

    def note_change(self, worker: WorkerIndex) -> None:
        """Note that a worker's view, its ranks or their shapes may have changed."""
        if worker in self._placed:
            self._changed.add(worker)

    def update(self) -> None:
        """Bring the sets and the views up to date with the workers that have changed."""
        while self._changed:
            self._place(self._changed.pop())

    def predict(self, model: str, query: Prompt | Chain) -> None:
        """Predict the hits of all workers of a model."""
        if self._changed:
            self.update()
        lookups: dict[BlockSpec, Lookup] = {}
        for predictor, ranks in self._sets.get(model, {}).values():
            block_spec = predictor.shape.block_spec
            lookup = lookups.get(block_spec)
            if lookup is None:
                lookup = lookups[block_spec] = self._look_up(query, block_spec)
            predictor.predict(ranks, lookup)

    def predict_worker(self, worker: WorkerIndex, prompt: Prompt) -> None:
        """Predict the hits of one worker, at a cost that does not grow with the fleet."""
        self.update()
        lookup = self._look_up(prompt, worker.layout.block_spec)
        for rank in self._placed[worker]:
            predictor, ranks = self._sets[worker.model][rank.shape]
            alone = ranks.empty_copy()
            alone.add(rank.id, rank.holders)
            predictor.predict(alone, lookup)

    def _look_up(self, query: Prompt | Chain, block_spec: BlockSpec) -> Lookup:
        return look_up(self._table, query, block_spec, self._scheme, self._vllm_digests)

    def _place(self, worker: WorkerIndex) -> None:
        ranks = worker.visible_ranks()
        numbered = [(rank.number, rank.device) for rank in ranks]
        self.hits.set_worker(worker.id, VIEWS.index(worker.view), worker.rank_count, numbered)
        placed = [
            _PlacedRank(rank.device, worker.shape_of(rank), holders_by_role(rank)) for rank in ranks
        ]
        if placed == self._placed[worker]:
            return
        self._take_out(worker)
        self._placed[worker] = placed
        for rank in placed:
            self._set_for(worker.model, rank.shape).add(rank.id, rank.holders)
            self._worker_of_rank[rank.id] = worker

    def _set_for(self, model: str, shape: RankShape) -> RankSet:
        sets = self._sets.setdefault(model, {})
        if shape not in sets:
            predictor_class = TrtllmPredictor if shape.rules.scope_only_in_hashes else Predictor
            predictor = predictor_class(shape, self._note_recomputable)
            sets[shape] = (predictor, shape.new_rank_set(self._table, self.hits))
        return sets[shape][1]

    def _take_out(self, worker: WorkerIndex) -> None:
        for rank in self._placed[worker]:
            del self._worker_of_rank[rank.id]
            sets = self._sets[worker.model]
            _, ranks = sets[rank.shape]
            ranks.remove(rank.id)
            if not ranks:
                del sets[rank.shape]
            if not sets:
                del self._sets[worker.model]

    def _note_recomputable(self, ranks: RankSet) -> None:
        for rank_id in ranks.ids():
            worker = self._worker_of_rank[rank_id]
            worker.labels_recomputable = True
            self._changed.add(worker)
