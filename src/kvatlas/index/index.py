"""The index of a fleet."""

from collections.abc import Collection, Container, Iterable, Sequence

from kvatlas._native import Chain, Table
from kvatlas.engines import DEFAULT_ENGINE, engine_named
from kvatlas.index.answers import Match, Status, View
from kvatlas.index.lookup import Digests, Lookup
from kvatlas.index.recovery.sources import Source
from kvatlas.index.worker_index import WorkerIndex
from kvatlas.keys.dynamo import BlockSpec, SaltScheme, check_block_size, hash_chain, prompt_chain
from kvatlas.scope import Prompt


class _Workers(dict[str, WorkerIndex]):
    def __missing__(self, worker: str) -> WorkerIndex:
        raise KeyError(f"worker {worker!r} is not in the index; call add_worker first")


class _Matches(dict[str, Match]):
    """Lists the workers of the prompt's model. Any other worker can be looked up, and misses."""

    __slots__ = ("known",)
    known: Container[str]

    def __missing__(self, worker: str) -> Match:
        if worker not in self.known:
            raise KeyError(worker)
        return Match(0, 0, View.EXACT, {})


class Index:
    """What each worker has in its prefix cache, and for whom.

    It does no I/O: give it each worker's messages in the order of their arrival. It may
    under-report, and then says so, but does not report a block that the events have not shown to
    be there. Use it from one thread at a time.
    """

    def __init__(self, *, salt_scheme: SaltScheme | str = SaltScheme.DEEPINFRA) -> None:
        self._scheme = SaltScheme(salt_scheme)
        self._table = Table()
        self.version = 0
        """It rises when a worker comes, goes, or changes its view or layout; not stable."""
        self._workers, self._digests = _Workers(), Digests()
        self._by_model: dict[str, dict[str, WorkerIndex]] = {}

    def add_worker(
        self,
        worker: str,
        *,
        model: str,
        block_size: int,
        engine: str = DEFAULT_ENGINE.name,
        match_unit: int | None = None,
        rank: int = 0,
        sources: Collection[Source] = (),
    ) -> None:
        """Begin to follow a worker. `rank` is for batches that do not state their own.

        `match_unit` is a hybrid's finer step. Events override it, and the block size too.
        `sources` is for our servers, which fetch what is lost; it is not a stable interface.
        """
        if worker in self._workers:
            raise ValueError(f"worker {worker!r} is already in the index")
        adapter = engine_named(engine)
        check_block_size(block_size)
        if match_unit is not None and (match_unit < 1 or block_size % match_unit):
            raise ValueError(f"match_unit {match_unit} does not divide the block size {block_size}")
        state = WorkerIndex(
            self._table,
            self._scheme,
            model,
            block_size,
            match_unit,
            adapter,
            rank,
            sources,
            self._count_change,
        )
        self._workers[worker] = self._by_model.setdefault(model, {})[worker] = state

    def remove_worker(self, worker: str) -> None:
        state = self._workers[worker]
        state.close()
        self._count_change()
        del self._workers[worker], self._by_model[state.model][worker]
        if not self._by_model[state.model]:
            del self._by_model[state.model]

    def feed(self, worker: str, frames: Sequence[bytes]) -> str | None:
        """Apply one ZMQ message, as received. For TensorRT-LLM's JSON, an answer is the one frame.

        A malformed message raises nothing: it counts as a lost batch. Returns a sentence for the
        log if the message showed a problem, and otherwise None.
        """
        return self._workers[worker].feed(frames)

    def forget(self, worker: str, reason: str) -> None:
        """Drop a worker's blocks because messages may be lost, as when a connection broke."""
        self._workers[worker].disconnected(reason)

    def forget_adapter(self, worker: str, name: str) -> None:
        """Drop an adapter's blocks, because the worker has loaded other weights under its name."""
        self._workers[worker].drop_adapter(name)

    def match(self, prompt: Prompt) -> dict[str, Match]:
        """What each worker of the prompt's model has of it. Changes nothing."""
        if not isinstance(prompt, Prompt):
            raise TypeError(f"expected Prompt(tokens, scope), not {type(prompt).__name__}")
        return self._match(prompt.scope.model, prompt)

    def match_hashes(self, hashes: Iterable[int], *, model: str) -> dict[str, Match]:
        """Like `match`, from `kvatlas.keys.block_hashes`.

        The prompt may end with its last whole block, so `cached_tokens` leaves that one out.
        """
        return self._match(model, hash_chain(hashes, model))

    def status(self, worker: str) -> Status:
        return self._workers[worker].status()

    def worker(self, worker: str) -> WorkerIndex:
        """For recovery, journals and dumps; not a stable interface."""
        return self._workers[worker]

    def has_worker(self, worker: str) -> bool:
        return worker in self._workers

    def _count_change(self) -> None:
        self.version += 1

    def _match(self, model: str, query: Prompt | Chain) -> _Matches:
        matches = _Matches()
        matches.known = self._workers
        lookups: dict[BlockSpec, Lookup] = {}
        geometry = None
        for name, worker in self._by_model.get(model, {}).items():
            if worker.layout.geometry != geometry:
                geometry = worker.layout.geometry
                if geometry not in lookups:
                    lookups[geometry] = self.look_up(query, geometry)
                lookup = lookups[geometry]
                leading, shared = lookup.leading, lookup.shared
            if worker.simple is None:
                matches[name] = worker.match(lookup)
                continue
            # In a large fleet most workers have the same few lengths, so they share an answer.
            holder, kind = worker.simple
            key = leading[holder], kind
            if (match := shared.get(key)) is None:
                match = shared[key] = worker.simple_match(lookup, leading[holder])
            matches[name] = match
        return matches

    def look_up(self, query: Prompt | Chain, geometry: BlockSpec) -> Lookup:
        """Hash a query for workers with one block spec; not a stable interface."""
        size, prompt = geometry.block_size, query if isinstance(query, Prompt) else None
        if isinstance(query, Prompt):
            # The engine always computes the last token, to get its logits.
            chain = prompt_chain(query, geometry, self._scheme)
            limit = max(len(query) - 1 - (geometry.bigram and not geometry.lookahead), 0)
        else:
            chain, limit = query, max(len(query) - 1, 0) * size
        return Lookup(
            chain, self._table.leading(chain), size, limit, prompt, self._scheme, {}, self._digests
        )
