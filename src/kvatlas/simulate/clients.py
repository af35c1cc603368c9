"""The simulated clients, which decide when each request of a trace is sent."""

import heapq
import math
import random
from collections import deque
from dataclasses import dataclass, field

from kvatlas.routing.admission.limits import Priority
from kvatlas.simulate.requests import TraceRequest, mean_rate
from kvatlas.simulate.reuse import assign_sessions, assign_tenants
from kvatlas.simulate.settings import FleetConfig

_LONGEST_BACKOFF_SECONDS = 60.0


@dataclass(slots=True)
class _Session:
    unsent: deque["Turn"] = field(default_factory=deque)
    unanswered: int = 0
    began: float | None = None


@dataclass(slots=True)
class Turn:
    """One request of the trace, on its way."""

    number: int
    request: TraceRequest
    tenant: int
    priority: Priority
    session: _Session
    first_sent: float = math.inf
    last_sent: float = math.inf
    refusals: int = 0


class Clients:
    """Sends every request that fits in a cache, and sends it again until it has been answered."""

    def __init__(self, requests: list[TraceRequest], fleet: FleetConfig, max_tokens: int) -> None:
        self.session_seconds: list[float] = []
        """The time from each finished session's first request to its last answer."""
        self.last_sent = 0.0
        self._is_closed_loop = fleet.closed_loop
        rate = mean_rate(requests)
        self._stretch = rate / fleet.rate if rate and fleet.rate else 1
        self._due: list[tuple[float, int, Turn]] = []
        sessions: dict[int, _Session] = {}
        for turn in _turns(requests, fleet, sessions):
            if length_of(turn.request) <= max_tokens:
                turn.session.unsent.append(turn)
                turn.session.unanswered += 1
        self._unbegun = deque(session for session in sessions.values() if session.unsent)
        self.turns = sum(session.unanswered for session in self._unbegun)
        for _ in range(min(fleet.sessions or len(self._unbegun), len(self._unbegun))):
            unsent = self._unbegun.popleft().unsent
            for _ in range(1 if self._is_closed_loop else len(unsent)):
                turn = unsent.popleft()
                self._send_at(turn, turn.request.arrival * self._stretch)

    @property
    def next_due(self) -> float:
        return self._due[0][0] if self._due else math.inf

    def take_due(self) -> Turn:
        now, _, turn = heapq.heappop(self._due)
        self.last_sent = turn.last_sent = now
        turn.first_sent = min(turn.first_sent, now)
        if turn.session.began is None:
            turn.session.began = now
        return turn

    def refused(self, turn: Turn, retry_seconds: float, now: float) -> None:
        """Send a request again after the advised time, which doubles with each refusal."""
        backoff = retry_seconds * 2 ** min(turn.refusals, 16)
        turn.refusals += 1
        self._send_at(turn, now + min(backoff, _LONGEST_BACKOFF_SECONDS))

    def answered(self, turn: Turn, now: float) -> None:
        session = turn.session
        session.unanswered -= 1
        if session.unsent:
            following = session.unsent.popleft()
            pause = following.request.pause
            if pause is None:
                pause = following.request.arrival - turn.request.arrival
            self._send_at(following, now + pause * self._stretch)
        elif not session.unanswered:
            assert session.began is not None
            self.session_seconds.append(now - session.began)
            if self._unbegun:
                self._send_at(self._unbegun.popleft().unsent.popleft(), now)

    def _send_at(self, turn: Turn, time: float) -> None:
        heapq.heappush(self._due, (time, turn.number, turn))


def length_of(request: TraceRequest) -> int:
    """Return the tokens that a request has in the cache at its end."""
    return request.input_length + max(request.output_length - 1, 0)


def _turns(
    requests: list[TraceRequest], fleet: FleetConfig, sessions: dict[int, _Session]
) -> list[Turn]:
    """Give each request its tenant, its priority and its session, which is added to `sessions`."""
    rng = random.Random(1)
    shares = fleet.high_share, 1 - fleet.high_share - fleet.low_share, fleet.low_share
    drawn = rng.choices(list(Priority), [max(share, 0) for share in shares], k=len(requests))
    firsts = assign_sessions(requests)
    tenants = assign_tenants(firsts, fleet.tenants)
    turns = []
    for number, (request, first) in enumerate(zip(requests, firsts, strict=True)):
        session = sessions.setdefault(first, _Session())
        priority = request.priority or drawn[first]
        turns.append(Turn(number, request, tenants[number], priority, session))
    return turns
