"""Whether a target can take one more request without making the engine's own queue long.

A request is pending from its sending until its first token, or until the events show its prompt.
An engine that is short of slots, pages or compute starts nothing new, so its pending requests pile
up whatever the shortage is. A target therefore has room while it has fewer pending requests than
its window. That count is the gateway's own, and changes at once.

The window is learned, much like TCP's:

- While the engine reports a queue, the window is just large enough to keep a few requests in it.
- While the engine reports none, each request that starts from a full window widens it by one.
- Some requests show no start, such as a short prompt whose answer is not streamed. The engine's
  report tells how many pending requests are really running, and the window grows by that number.
  Without a recent report such requests are not counted, so that traffic goes on.
"""

import math
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field

LEAST_WINDOW = 2
IDLE_WINDOW = 4
RESERVED_WINDOW = 2
"""The highest priority may exceed a window by so many requests."""
REPORT_SECONDS = 15.0
"""A report is believed for this long."""

_RESERVED_PART = 10
"""One part in so many of a target's limit on requests is kept for the highest priority."""


@dataclass
class FullTargets:
    """The names of the targets that cannot take a request of some priority."""

    without_room: set[str] = field(default_factory=set)
    at_limit: set[str] = field(default_factory=set)
    """These targets have no room either. The router may overfill a window, but not the limit."""


@dataclass(slots=True)
class _TargetRoom:
    name: str
    requests: int = 0
    pending: int = 0
    pending_unseen: int = 0
    """The pending requests whose start will not be seen."""
    window: int = IDLE_WINDOW
    reported_at: float = -math.inf
    has_queue: bool = False
    is_settled: bool = False
    """The last report has shown a queue, or has left a full window as it was."""


@dataclass(slots=True)
class _Sent:
    legs: list[_TargetRoom]
    """The targets that have the request. It is pending on the first, which may be a prefiller."""
    shows_start: bool
    is_pending: bool = True


class Room:
    """Counts this gateway's requests on each target."""

    def __init__(self, requests_per_target: int) -> None:
        self.full = FullTargets()
        self.full_with_reserve = FullTargets()
        self._limit = requests_per_target
        self._targets: dict[str, _TargetRoom] = {}
        self._sent: dict[int, _Sent] = {}

    def send(self, request_id: int, targets: Sequence[str], shows_start: bool, now: float) -> None:
        """Count a request on the targets of its legs, in their order."""
        sent = self._sent[request_id] = _Sent([self._target(name) for name in targets], shows_start)
        _count_pending(sent, 1)
        for target in sent.legs:
            target.requests += 1
            self._judge(target, now)

    def start(self, request_id: int, is_from_events: bool, now: float) -> None:
        """Note a request's first token, or that the events show its prompt."""
        sent = self._sent.get(request_id)
        if sent is None or not sent.is_pending or (is_from_events and not sent.shows_start):
            return  # The events may have shown such a prompt before it was sent.
        target = sent.legs[0]
        keeps_up = not target.has_queue and now - target.reported_at < REPORT_SECONDS
        if keeps_up and target.pending >= target.window:
            target.window += 1
            target.is_settled = False
        _count_pending(sent, -1)
        sent.is_pending = False
        self._judge(target, now)

    def hand_off(self, request_id: int, now: float) -> None:
        """Move a request from its prefiller to its decoder."""
        sent = self._sent.get(request_id)
        if sent is None or len(sent.legs) == 1:
            return
        _count_pending(sent, -1)
        prefiller = sent.legs.pop(0)
        prefiller.requests -= 1
        _count_pending(sent, 1)
        self._judge(prefiller, now)
        self._judge(sent.legs[0], now)

    def end(self, request_id: int, now: float) -> None:
        sent = self._sent.pop(request_id)
        _count_pending(sent, -1)
        for target in sent.legs:
            target.requests -= 1
            self._judge(target, now)

    def report(self, name: str, running: int, waiting: int, now: float) -> None:
        """Take in an engine's own counts, which may lag, and may include others' requests."""
        target = self._target(name)
        started = target.requests - target.pending
        running_unseen = max(min(running - started, target.pending - waiting), 0)
        window = LEAST_WINDOW + running_unseen
        if not waiting:
            still_used = min(target.window, 2 * target.pending)
            window = max(window + running_unseen, still_used, IDLE_WINDOW)
        target.is_settled = waiting > 0 or window == target.window <= target.pending
        target.window = window
        target.has_queue = waiting > 0
        target.reported_at = now
        self._judge(target, now)

    def unsettled(self) -> Iterator[str]:
        """Yield the full targets for which a new report may well change the window."""
        for name in self.full.without_room - self.full.at_limit:
            target = self._targets[name]
            if not target.is_settled and target.reported_at > -math.inf:
                yield name

    def expire_reports(self, now: float) -> None:
        for name in list(self.full.without_room):
            target = self._targets[name]
            if now - target.reported_at >= REPORT_SECONDS:
                target.reported_at = -math.inf
                self._judge(target, now)

    def keep_only(self, names: Container[str]) -> None:
        """Forget all other targets, unless they still have requests."""
        self._targets = {
            name: target
            for name, target in self._targets.items()
            if name in names or target.requests
        }

    def _target(self, name: str) -> _TargetRoom:
        if name not in self._targets:
            self._targets[name] = _TargetRoom(name)
        return self._targets[name]

    def _judge(self, target: _TargetRoom, now: float) -> None:
        """Bring the sets of full targets up to date for one target."""
        pending = target.pending
        if now - target.reported_at >= REPORT_SECONDS:
            pending -= target.pending_unseen
        ordinary_limit = self._limit - self._limit // _RESERVED_PART
        for full, window, limit in (
            (self.full, target.window, ordinary_limit),
            (self.full_with_reserve, target.window + RESERVED_WINDOW, self._limit),
        ):
            is_at_limit = target.requests >= limit
            _set_membership(full.at_limit, target.name, is_at_limit)
            _set_membership(full.without_room, target.name, is_at_limit or pending >= window)


def _count_pending(sent: _Sent, change: int) -> None:
    if sent.is_pending:
        sent.legs[0].pending += change
        if not sent.shows_start:
            sent.legs[0].pending_unseen += change


def _set_membership(names: set[str], name: str, is_member: bool) -> None:
    if is_member:
        names.add(name)
    else:
        names.discard(name)
