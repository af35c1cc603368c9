"""Finding workers that name the same event endpoint, of which at most one can be right.

Containers on one host may all report `tcp://*:5557`, although only one has that port.
"""

import logging

from kvatlas.fleet.worker import Worker

_log = logging.getLogger(__name__)


class SharedEvents:
    """Keeps `Worker.shares_events` up to date."""

    def __init__(self) -> None:
        self._addresses: dict[Worker, list[str]] = {}
        self._users: dict[str, list[Worker]] = {}
        """For each address, this has a worker that is up once for each of its ranks there."""

    def update(self, worker: Worker) -> list[Worker]:
        """Take in a worker's change, and return the workers whose `shares_events` has changed."""
        before = self._addresses.pop(worker, [])
        addresses = [one.address for one in worker.subscriptions] if worker.is_up else []
        if addresses:
            self._addresses[worker] = addresses
        if addresses == before:
            return []
        for address in before:
            self._users[address].remove(worker)
        for address in addresses:
            self._users.setdefault(address, []).append(worker)
        # All but the first user of an address share it both before and after this change.
        affected = [worker]
        for address in {*before, *addresses}:
            affected += self._users[address][:1]
            if not self._users[address]:
                del self._users[address]
        return [one for one in affected if self._set_flag(one)]

    def _set_flag(self, worker: Worker) -> bool:
        """Set a worker's `shares_events`, and tell whether that has changed."""
        shares_events = any(len(self._users[one]) > 1 for one in self._addresses.get(worker, ()))
        if shares_events == worker.shares_events:
            return False
        if shares_events:
            _log.warning(
                "worker %s has the same event endpoint as another, so it gets no "
                "predictions; name its own: --worker %s,events=tcp://HOST:PORT",
                worker.url,
                worker.url,
            )
        worker.shares_events = shares_events
        return True
