"""Where lost batches can be fetched from, and when each may be asked again."""

from collections.abc import Collection
from dataclasses import dataclass
from enum import Enum

from kvatlas.events.model import Batch, Watermark

STALL_SECONDS = 2.0
_LONGEST_STALL, _LONGEST_PAUSE = 120.0, 30.0


class Source(Enum):
    REPLAY = "the replay endpoint"
    RECOVER = "/kv_recover"
    PEER = "a peer"


@dataclass(eq=False, slots=True)
class Fetch:
    """One request to a source. Its answers count only while it is the stream's current one."""

    source: Source
    start: int | None
    """The first batch wanted. None asks for everything: a dump, or a replay from 0."""
    overlap: Batch | None = None
    """Ours of that number. If the source's is another, the engine has restarted."""
    stall: float = STALL_SECONDS
    answering: bool = False
    loading: bool = False
    """A dump is on its way in."""


@dataclass(slots=True)
class _Health:
    failures: int = 0
    retry_at: float = 0.0
    has_answered: bool = False


class Sources:
    def __init__(self, sources: Collection[Source]) -> None:
        self._all = [source for source in Source if source in sources]
        self._health = {source: _Health() for source in self._all}
        self.untried = set(sources)
        """Those that have not yet been asked for everything since the last fault."""
        self._last_dump: Watermark | None = None

    def __bool__(self) -> bool:
        return bool(self._health)

    def distrust(self, source: Source) -> None:
        """It is not about this stream, so it is not asked again until `trust_all`."""
        self._health.pop(source, None)
        self.untried.discard(source)

    def trust_all(self) -> None:
        self._health = {source: self._health.get(source) or _Health() for source in self._all}
        self.renew()

    def renew(self) -> None:
        self.untried = set(self._health)
        for health in self._health.values():
            health.retry_at = 0

    def for_catching_up(self, now: float) -> Source | None:
        """The engine's own replay never lags, so it comes first."""
        return self._ready([*self._health], now)

    def for_everything(self, now: float, *, untried_only: bool) -> Source | None:
        """A dump always reaches back far enough, so it comes first."""
        order = [*self._health][::-1]
        return self._ready([s for s in order if s in self.untried or not untried_only], now)

    def patience(self, source: Source) -> float:
        """For a fetch that nothing waits for. A large dump may be slow to begin."""
        return min(STALL_SECONDS * 2.0 ** min(self._health[source].failures, 9), _LONGEST_STALL)

    def dumped(self, source: Source, watermark: Watermark) -> None:
        """One whose exact dumps keep moving on is worth asking again."""
        if source in self._health and watermark.exact and watermark != self._last_dump:
            self.untried.add(source)
        self._last_dump = watermark

    def answered(self, source: Source) -> None:
        if source in self._health:
            self._health[source] = _Health(has_answered=True)

    def pause(self, source: Source, until: float) -> None:
        if source in self._health:
            self._health[source].retry_at = until

    def failed(self, source: Source, now: float, *, urgent: bool) -> bool:
        """Returns whether it had answered the time before."""
        if (health := self._health.get(source)) is None:
            return False
        pause = min(
            0.1 * 2.0 ** min(health.failures, 9), STALL_SECONDS if urgent else _LONGEST_PAUSE
        )
        self._health[source] = _Health(health.failures + 1, now + pause)
        return health.has_answered

    def _ready(self, order: list[Source], now: float) -> Source | None:
        ready = [source for source in order if self._health[source].retry_at <= now]
        return min(ready, key=lambda source: self._health[source].failures, default=None)
