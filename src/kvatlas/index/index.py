"""`Index` is the entry point: it takes the messages of a fleet's workers, and answers queries."""

import operator
from collections.abc import Collection, Container, Iterable, Sequence

from kvatlas._native import Chain, Table
from kvatlas.engines import DEFAULT_ENGINE, engine_named
from kvatlas.index.answers import VIEWS, Hit, Match, Status, View
from kvatlas.index.matcher import Matcher
from kvatlas.index.recovery.sources import RecoverySourceKind
from kvatlas.index.worker_index import WorkerIndex
from kvatlas.keys.dynamo import SaltScheme, check_block_size, hash_chain
from kvatlas.scope import Prompt

_TIDY_BLOCKS = 1024
"""One call of `Index.tidy` does as much work as the removal of this many blocks would."""


class _WorkersByName(dict[str, WorkerIndex]):
    """This dictionary explains the remedy when a worker is missing."""

    def __missing__(self, worker: str) -> WorkerIndex:
        raise KeyError(f"worker {worker!r} is not in the index; call add_worker first")


class _Matches(dict[str, Match]):
    """This dictionary lists the matches of the workers that serve the prompt's model.

    A worker of another model is not listed, but looking it up gives a miss instead of an error.
    """

    __slots__ = ("all_workers",)
    all_workers: Container[str]

    def __missing__(self, worker: str) -> Match:
        if worker not in self.all_workers:
            raise KeyError(worker)
        return Match(0, 0, View.EXACT, {})


class Index:
    """An index knows which blocks each worker has in its prefix cache, and under which scope.

    The index does no I/O, so the caller feeds it each worker's messages in the order of their
    arrival. It never reports a block that the events have not shown to be there. It may report too
    few, and then its view says so. Use an index from one thread at a time.
    """

    def __init__(self, *, salt_scheme: SaltScheme | str = SaltScheme.DEEPINFRA) -> None:
        self._scheme = SaltScheme(salt_scheme)
        self._table = Table()
        self._workers = _WorkersByName()
        self._ids_by_model: dict[str, dict[str, int]] = {}
        self.matcher = Matcher(self._table, self._scheme)
        """This gives the hits in the native core's own form. It is not a stable interface."""
        self.membership = 0
        """This rises when a worker is added or removed. It is not a stable interface."""

    def add_worker(
        self,
        worker: str,
        *,
        model: str,
        block_size: int,
        engine: str = DEFAULT_ENGINE.name,
        match_unit: int | None = None,
        rank: int = 0,
        sources: Collection[RecoverySourceKind] = (),
    ) -> None:
        """Add a worker, so that its messages can be fed.

        `rank` is the data-parallel rank of batches that do not state their own. `match_unit` is
        the step in which a hybrid model matches prefixes, if that is finer than a block. The
        worker's events override both the match unit and the block size.

        `sources` is for the servers of kvatlas, which fetch lost batches. It is not a stable
        interface.
        """
        if worker in self._workers:
            raise ValueError(f"worker {worker!r} is already in the index")
        adapter = engine_named(engine)
        check_block_size(block_size)
        if match_unit is not None and (match_unit < 1 or block_size % match_unit):
            raise ValueError(f"match_unit {match_unit} does not divide the block size {block_size}")
        if not -(1 << 63) <= operator.index(rank) < 1 << 63:
            raise ValueError(f"rank must fit in 64 bits, not {rank}")
        worker_index = WorkerIndex(
            self._table,
            self._scheme,
            model=model,
            block_size=block_size,
            match_unit=match_unit,
            engine=adapter,
            rank=rank,
            sources=sources,
            on_change=self.matcher.note_change,
        )
        self._workers[worker] = worker_index
        self._ids_by_model.setdefault(model, {})[worker] = worker_index.id
        self.matcher.add(worker_index)
        self.membership += 1

    def remove_worker(self, worker: str) -> None:
        worker_index = self._workers[worker]
        self.matcher.remove(worker_index)
        worker_index.close()
        self.membership += 1
        del self._workers[worker]
        same_model = self._ids_by_model[worker_index.model]
        del same_model[worker]
        if not same_model:
            del self._ids_by_model[worker_index.model]

    def feed(self, worker: str, frames: Sequence[bytes]) -> str | None:
        """Apply one ZMQ message, as it was received.

        Pass a JSON answer of TensorRT-LLM as the only frame. A malformed message raises nothing,
        and counts as a lost batch. Return a sentence for the log if the message showed a problem,
        and otherwise None.
        """
        return self._workers[worker].feed(frames)

    def forget(self, worker: str, reason: str) -> None:
        """Drop a worker's blocks because messages may be lost, as when a connection broke."""
        self._workers[worker].on_disconnect(reason)

    def forget_adapter(self, worker: str, name: str) -> None:
        """Drop an adapter's blocks, because the worker has loaded other weights under its name."""
        self._workers[worker].drop_adapter(name)

    def tidy(self) -> bool:
        """Do about a millisecond of freeing memory, and return whether there was any to do.

        The blocks of a cleared or removed worker are gone at once, but their memory is freed in
        steps. `feed` takes those steps too, so this is needed only while no events arrive.
        """
        return self._table.tidy(_TIDY_BLOCKS)

    def match(self, prompt: Prompt) -> dict[str, Match]:
        """Return how much of a prompt each worker of its model has cached. Nothing is changed."""
        if not isinstance(prompt, Prompt):
            raise TypeError(f"expected Prompt(tokens, scope), not {type(prompt).__name__}")
        return self._match(prompt.scope.model, prompt)

    def match_hashes(self, hashes: Iterable[int], *, model: str) -> dict[str, Match]:
        """Match a prompt that is given as the result of `kvatlas.keys.block_hashes`.

        The prompt may end with its last whole block, so `cached_tokens` leaves that block out.
        """
        return self._match(model, hash_chain(hashes, model))

    def status(self, worker: str) -> Status:
        return self._workers[worker].status()

    def worker(self, worker: str) -> WorkerIndex:
        """Return one worker's part of the index. This is not a stable interface."""
        return self._workers[worker]

    def has_workers(self) -> bool:
        return bool(self._workers)

    def has_worker(self, worker: str) -> bool:
        return worker in self._workers

    def match_worker(self, worker: str, prompt: Prompt) -> Match:
        """Match a prompt against one worker only. This is not a stable interface."""
        worker_index = self._workers[worker]
        self.matcher.predict_worker(worker_index, prompt)
        return self._latest_matches({worker: worker_index.id})[worker]

    def _match(self, model: str, query: Prompt | Chain) -> _Matches:
        self.matcher.predict(model, query)
        return self._latest_matches(self._ids_by_model.get(model, {}))

    def _latest_matches(self, ids: dict[str, int]) -> _Matches:
        matches = _Matches()
        matches.all_workers = self._workers
        self.matcher.hits.fill_matches(ids, matches, Match, Hit, VIEWS)
        return matches
