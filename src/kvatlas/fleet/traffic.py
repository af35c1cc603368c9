"""The clients' requests on a worker, which show that it is alive, and are failed when it is not.

The fleet carries no request itself. The gateway's fronts do, and they may be other processes.
"""

from collections.abc import Collection
from typing import NamedTuple, Protocol


class TrafficReport(NamedTuple):
    """What one front has seen of one worker."""

    outputs: int = 0
    """The chunks that the worker has streamed after their first tokens."""
    last_activity: float = 0.0
    """The monotonic time at which the worker last sent anything."""
    has_open_requests: bool = False
    """Some request is waiting for the worker, and not for a slow client."""


class Carrier(Protocol):
    """Something that carries requests to workers, which it knows by their URLs."""

    def traffic_of(self, url: str) -> TrafficReport: ...

    def fail_requests(self, url: str, why: str, only_unanswered: bool) -> None:
        """Fail the requests that wait for a worker, or those whose clients have got nothing yet."""


class Traffic:
    """One worker's requests on all carriers together."""

    def __init__(self, url: str, carriers: Collection[Carrier]) -> None:
        """`carriers` may change later."""
        self._url = url
        self._carriers = carriers

    @property
    def outputs(self) -> int:
        return sum(report.outputs for report in self._reports())

    @property
    def last_activity(self) -> float:
        return max((report.last_activity for report in self._reports()), default=0.0)

    @property
    def has_open_requests(self) -> bool:
        return any(report.has_open_requests for report in self._reports())

    def fail_waiting(self, why: str) -> None:
        """Fail every request that is waiting for the worker, and not for a slow client."""
        for carrier in self._carriers:
            carrier.fail_requests(self._url, why, only_unanswered=False)

    def fail_unanswered(self, why: str) -> None:
        """Fail the requests of which the client has been sent nothing, so that they are retried."""
        for carrier in self._carriers:
            carrier.fail_requests(self._url, why, only_unanswered=True)

    def _reports(self) -> list[TrafficReport]:
        return [carrier.traffic_of(self._url) for carrier in self._carriers]
