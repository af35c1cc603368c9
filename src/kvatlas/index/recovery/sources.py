"""This file names the sources of lost batches, and decides which source to ask and when."""

from collections.abc import Collection
from dataclasses import dataclass
from enum import Enum

from kvatlas.events.model import Batch, Watermark

FETCH_TIMEOUT_SECONDS = 2.0

_MAX_BACKGROUND_TIMEOUT_SECONDS = 120.0
_FIRST_BACKOFF_SECONDS = 0.1
_MAX_BACKOFF_SECONDS = 30.0
_MAX_DOUBLINGS = 9


class RecoverySourceKind(Enum):
    """These are the places that can supply lost batches. Messages quote the values."""

    REPLAY = "the replay endpoint"
    RECOVER = "/kv_recover"
    PEER = "a peer"


@dataclass(eq=False, slots=True)
class Fetch:
    """A fetch is one request to a source. A stream ignores answers to fetches that it abandoned."""

    source: RecoverySourceKind
    start: int | None
    """This is the first batch wanted. None asks for a full sync: a dump, or a replay from 0."""
    overlap: Batch | None = None
    """The stream applied this batch at `start`. If the source's differs, the engine restarted."""
    timeout: float = FETCH_TIMEOUT_SECONDS
    """The fetch fails if the source is silent for this many seconds."""
    answering: bool = False
    """The first batch of the answer has arrived and was accepted."""
    loading_dump: bool = False
    """A dump has begun to arrive, and has not ended."""


@dataclass(slots=True)
class _SourceState:
    failures: int = 0
    retry_at: float = 0.0
    answered_last_time: bool = False


class SourceSelector:
    """This chooses among one stream's recovery sources, and backs off from sources that fail.

    A selector is true if the stream has a source that it trusts.
    """

    def __init__(self, sources: Collection[RecoverySourceKind]) -> None:
        self._all = [source for source in RecoverySourceKind if source in sources]
        self._trusted = {source: _SourceState() for source in self._all}
        self.untried = set(sources)
        """These sources have not answered a full sync since the last fault."""
        self._last_dump: Watermark | None = None

    def __bool__(self) -> bool:
        return bool(self._trusted)

    def distrust(self, source: RecoverySourceKind) -> None:
        """Stop asking a source that describes some other stream, until `trust_all` is called."""
        self._trusted.pop(source, None)
        self.untried.discard(source)

    def trust_all(self) -> None:
        self._trusted = {source: self._trusted.get(source, _SourceState()) for source in self._all}
        self.retry_all()

    def retry_all(self) -> None:
        """Let every trusted source be asked again at once, also for a full sync."""
        self.untried = set(self._trusted)
        for state in self._trusted.values():
            state.retry_at = 0

    def for_catching_up(self, now: float) -> RecoverySourceKind | None:
        """Choose a source of recent batches. The engine's replay never lags, so it is preferred."""
        return self._best_ready([*self._trusted], now)

    def for_full_sync(self, now: float, *, untried_only: bool) -> RecoverySourceKind | None:
        """Choose a source of all blocks. A dump reaches back furthest, so it is preferred."""
        sources = [*reversed(self._trusted)]
        if untried_only:
            sources = [source for source in sources if source in self.untried]
        return self._best_ready(sources, now)

    def background_timeout(self, source: RecoverySourceKind) -> float:
        """Return the timeout for a fetch that nothing waits for.

        The timeout doubles with each failure, since a large dump may be slow to begin.
        """
        doublings = min(self._trusted[source].failures, _MAX_DOUBLINGS)
        return min(FETCH_TIMEOUT_SECONDS * 2.0**doublings, _MAX_BACKGROUND_TIMEOUT_SECONDS)

    def record_dump(self, source: RecoverySourceKind, watermark: Watermark) -> None:
        """Note a dump. A source whose exact dumps keep advancing is worth asking again."""
        if source in self._trusted and watermark.exact and watermark != self._last_dump:
            self.untried.add(source)
        self._last_dump = watermark

    def record_answer(self, source: RecoverySourceKind) -> None:
        if source in self._trusted:
            self._trusted[source] = _SourceState(answered_last_time=True)

    def pause(self, source: RecoverySourceKind, until: float) -> None:
        if source in self._trusted:
            self._trusted[source].retry_at = until

    def record_failure(self, source: RecoverySourceKind, now: float, *, urgent: bool) -> bool:
        """Back off from a source, and return whether it had answered the fetch before this one."""
        state = self._trusted.get(source)
        if state is None:
            return False
        backoff = _FIRST_BACKOFF_SECONDS * 2.0 ** min(state.failures, _MAX_DOUBLINGS)
        backoff = min(backoff, FETCH_TIMEOUT_SECONDS if urgent else _MAX_BACKOFF_SECONDS)
        self._trusted[source] = _SourceState(failures=state.failures + 1, retry_at=now + backoff)
        return state.answered_last_time

    def _best_ready(
        self, sources: list[RecoverySourceKind], now: float
    ) -> RecoverySourceKind | None:
        """Return the first source with the fewest failures, of those that may be asked now."""
        ready = [source for source in sources if self._trusted[source].retry_at <= now]
        return min(ready, key=lambda source: self._trusted[source].failures, default=None)
