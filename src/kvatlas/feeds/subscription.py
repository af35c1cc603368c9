"""What all ways of following an engine's events have in common."""

import asyncio
import logging
import time
from collections.abc import Callable

from kvatlas.feeds.recovery import Recoverer, RecoverySources
from kvatlas.index import Index

_log = logging.getLogger(__name__)
_WARN_SECONDS = 10.0


class Subscription:
    """Feeds `worker` in `index` until closed. `on_batches` follows each slice of messages."""

    bound = False
    """Whether the engine connects to us."""
    drains = False
    """Whether we take events that nobody else can then have."""

    def __init__(
        self, index: Index, worker: str, address: str, on_batches: Callable[[], None] | None
    ) -> None:
        self.connected, self.address = asyncio.Event(), address
        self.worker, self._name, self._on_batches = index.worker(worker), worker, on_batches
        self._recoverer: Recoverer | None = None
        self.breaks, self._quiet_until = 0, 0.0

    def describe(self) -> dict[str, object]:
        """What every server's /workers says of a stream."""
        status = self.worker.status()
        return {
            "connected": self.connected.is_set(),
            "last_seq": status.last_seq,
            "view": status.view,
            "reason": status.reason,
            "block_size": status.block_size,
        }

    async def catch_up(self) -> None:
        """The engine has just answered. Fetch its events, if they do not come by themselves."""

    def close(self) -> None:
        if self._recoverer is not None:
            self._recoverer.close()

    def _recover_from(self, recovery: RecoverySources | None) -> None:
        """`remedies` are the sources that the worker was added with."""
        if recovery is not None and self.worker.main.sources:
            self._recoverer = Recoverer(
                self.worker, recovery, lambda: self._warn(self.worker.take_news())
            )

    def _lose(self, reason: str) -> None:
        self.breaks += 1
        self.worker.disconnected(reason)
        self._warn(self.worker.take_news())

    def _after_slice(self) -> None:
        if self._recoverer is not None and self.worker.main.hopeful:
            self._recoverer.wake()
        if self._on_batches is not None:
            self._on_batches()

    def _warn(self, news: str | None) -> None:
        if news and (now := time.monotonic()) >= self._quiet_until:
            self._quiet_until = now + _WARN_SECONDS
            _log.warning("worker %s: %s", self._name, news)
