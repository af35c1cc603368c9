"""The built-in workloads, which are invented traces that a seed determines."""

import heapq
import itertools
import math
import random
from collections.abc import Callable, Iterator
from typing import NamedTuple

from kvatlas.simulate.requests import SEGMENT_TOKENS, TraceRequest

DEFAULT_REQUESTS = 4000


class _SyntheticPrompt(NamedTuple):
    length: int
    segments: list[int]


class _SessionTurn(NamedTuple):
    pause: float
    """The seconds since the session's previous request."""
    prompt: _SyntheticPrompt
    output_length: int


class _WorkloadRandom(random.Random):
    """A random generator that also makes prompts, and gives their new segments new hash ids."""

    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        self._new_ids = itertools.count()
        self._shared_prompts: dict[int, _SyntheticPrompt] = {}

    def about(self, median: float, spread: float = 0.8) -> int:
        """Draw a log-normal number, at most three standard deviations above the median."""
        return math.ceil(median * math.exp(spread * min(self.gauss(0, 1), 3)))

    def extend(self, prompt: _SyntheticPrompt, tokens: int) -> _SyntheticPrompt:
        """Append new tokens. An incomplete segment gets a new id when it grows, as a hash would."""
        whole_segments = prompt.segments[: prompt.length // SEGMENT_TOKENS]
        length = prompt.length + tokens
        new_count = math.ceil(length / SEGMENT_TOKENS) - len(whole_segments)
        new_segments = itertools.islice(self._new_ids, new_count)
        return _SyntheticPrompt(length, [*whole_segments, *new_segments])

    def shared_prompt(self, count: int, median_length: int) -> _SyntheticPrompt:
        """Draw one of `count` prompts, of which the nth is about 1/n as popular as the first."""
        number = int((count + 1) ** self.random())
        if number not in self._shared_prompts:
            length = self.about(median_length, spread=0.5)
            self._shared_prompts[number] = self.extend(_SyntheticPrompt(0, []), length)
        return self._shared_prompts[number]


def _chat_session(rng: _WorkloadRandom) -> Iterator[_SessionTurn]:
    """A person talks to one of 10 assistants for 5 turns on average, and may paste a text."""
    prompt = rng.shared_prompt(count=10, median_length=1500)
    turns = min(1 + int(rng.expovariate(1 / 4.5)), 30)
    pause = 0
    output_length = 0
    for _ in range(turns):
        pastes_text = rng.random() < 0.15
        message_length = rng.about(3000 if pastes_text else 100)
        prompt = rng.extend(prompt, output_length + message_length)
        output_length = rng.about(300)
        yield _SessionTurn(pause, prompt, output_length)
        pause = rng.about(45)


def _agent_session(rng: _WorkloadRandom) -> Iterator[_SessionTurn]:
    """One of 4 agents calls tools about 15 times, and sometimes starts subagents on its context."""
    prompt = rng.shared_prompt(count=4, median_length=8000)
    turns = min(1 + int(rng.expovariate(1 / 15)), 50)
    pause = 0
    output_length = 0
    for _ in range(turns):
        tool_result_length = rng.about(900, spread=1)
        prompt = rng.extend(prompt, output_length + tool_result_length)
        output_length = rng.about(120)
        yield _SessionTurn(pause, prompt, output_length)
        subagents = rng.randint(2, 5) if rng.random() < 0.05 else 0
        for _ in range(subagents):
            task = rng.extend(prompt, rng.about(400))
            yield _SessionTurn(0, task, rng.about(300))
        pause = rng.about(20)


def _documents_session(rng: _WorkloadRandom) -> Iterator[_SessionTurn]:
    """A reader asks one to three separate questions about one of 2,000 long documents."""
    document = rng.shared_prompt(count=2000, median_length=16_000)
    for turn in range(rng.randint(1, 3)):
        question = rng.extend(document, rng.about(80))
        pause = rng.about(30) if turn else 0
        yield _SessionTurn(pause, question, rng.about(200))


class _Workload(NamedTuple):
    draw_session: Callable[[_WorkloadRandom], Iterator[_SessionTurn]]
    sessions_per_second: float


WORKLOADS = {
    "chat": _Workload(_chat_session, sessions_per_second=3.0),
    "agent": _Workload(_agent_session, sessions_per_second=0.5),
    "documents": _Workload(_documents_session, sessions_per_second=3.0),
}


def generate(name: str, count: int | None = None, seed: int = 0) -> list[TraceRequest]:
    """Return the first `count` requests of a workload, whose sessions start at random times."""
    workload = WORKLOADS[name]
    rng = _WorkloadRandom(seed)
    count = count or DEFAULT_REQUESTS
    requests: list[TraceRequest] = []
    pending: list[TraceRequest] = []
    session = 0
    session_start = 0.0
    while len(requests) < count:
        arrival = session_start
        for pause, prompt, output_length in workload.draw_session(rng):
            arrival += pause
            request = TraceRequest(arrival, prompt.length, output_length, prompt.segments, session)
            heapq.heappush(pending, request)
        session += 1
        session_start += rng.expovariate(workload.sessions_per_second)
        # No later session can have a request before its start, so these are in their final order.
        while pending and pending[0].arrival < session_start:
            requests.append(heapq.heappop(pending))
    return requests[:count]
