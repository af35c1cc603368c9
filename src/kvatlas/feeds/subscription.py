"""`Subscription` is the base of every way of receiving an engine's KV events."""

import asyncio
import logging
from collections.abc import Callable

from kvatlas.feeds.recovery import RecoveryDriver, RecoverySources
from kvatlas.feeds.throttled_log import ThrottledLog
from kvatlas.feeds.tidying import keep_tidy
from kvatlas.index import Index

_log = logging.getLogger(__name__)


class Subscription:
    """A subscription feeds one worker's events into an index until it is closed.

    It calls `on_batches` after each slice of messages, and when its connection changes.
    """

    bound = False
    """The subscription has bound the address, and the engine connects to it."""
    is_polled = False
    """The engine does not push its events, so `catch_up` has work to do."""
    drains = False
    """The subscription takes events out of the engine's queue, so no other reader gets them."""

    def __init__(
        self, index: Index, worker: str, address: str, on_batches: Callable[[], None] | None
    ) -> None:
        self.worker = index.worker(worker)
        self.address = address
        self.connected = asyncio.Event()
        self.breaks = 0
        """This counts how often the connection was lost."""
        self._on_batches = on_batches
        self._recovery_driver: RecoveryDriver | None = None
        self._warnings = ThrottledLog(_log, f"worker {worker}")
        keep_tidy(index)

    def describe(self) -> dict[str, object]:
        """Return the fields that every server's `/workers` gives for a stream."""
        status = self.worker.status()
        return {
            "connected": self.connected.is_set(),
            "last_seq": status.last_seq,
            "view": status.view,
            "reason": status.reason,
            "block_size": status.block_size,
        }

    async def catch_up(self) -> None:
        """Fetch the events of a request that has just ended, if the engine does not push them."""

    def close(self) -> None:
        if self._recovery_driver is not None:
            self._recovery_driver.close()

    def _start_recovery(self, recovery: RecoverySources | None) -> None:
        """Start fetching lost batches from the sources that the worker was added with."""
        if recovery is not None and self.worker.has_recovery_sources:
            self._recovery_driver = RecoveryDriver(self.worker, recovery, self._log_worker_warning)

    def _connection_lost(self, reason: str) -> None:
        self.breaks += 1
        self.worker.on_disconnect(reason)
        self._log_worker_warning()

    def _after_slice(self) -> None:
        if self._recovery_driver is not None and self.worker.main_stream.recovering:
            self._recovery_driver.wake()
        if self._on_batches is not None:
            self._on_batches()

    def _log_worker_warning(self) -> None:
        self._warnings.warn(self.worker.take_warning())
