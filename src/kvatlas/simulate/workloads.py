"""Built-in workloads. They are invented, seeded, and have the form of a trace."""

import heapq
import itertools
import math
import random
from collections.abc import Callable, Iterator
from typing import NamedTuple

from kvatlas.simulate.settings import SEGMENT
from kvatlas.simulate.trace import TraceRequest

DEFAULT_REQUESTS = 4000


class _Text(NamedTuple):
    length: int
    segments: list[int]


class _Turn(NamedTuple):
    pause: float
    """Since the session's previous request."""
    prompt: _Text
    output_length: int


class _Author(random.Random):
    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        self._fresh = itertools.count()
        self._shared: dict[int, _Text] = {}

    def about(self, median: float, spread: float = 0.8) -> int:
        """Log-normal, cut off at three standard deviations."""
        return math.ceil(median * math.exp(spread * min(self.gauss(0, 1), 3)))

    def extend(self, text: _Text, tokens: int) -> _Text:
        """An unfinished segment gets a new id when it grows, as a hash would."""
        whole, length = text.segments[: text.length // SEGMENT], text.length + tokens
        added = itertools.islice(self._fresh, -(-length // SEGMENT) - len(whole))
        return _Text(length, [*whole, *added])

    def shared(self, count: int, median: int) -> _Text:
        """One of `count` texts, of which the nth is about 1/n as popular as the first."""
        number = int((count + 1) ** self.random())
        if number not in self._shared:
            self._shared[number] = self.extend(_Text(0, []), self.about(median, 0.5))
        return self._shared[number]


def _chat(author: _Author) -> Iterator[_Turn]:
    """People talk to one of 10 assistants, for 5 turns on average, and sometimes paste a text."""
    text, pause, answer = author.shared(10, 1500), 0, 0
    for _ in range(min(1 + int(author.expovariate(1 / 4.5)), 30)):
        text = author.extend(text, answer + author.about(3000 if author.random() < 0.15 else 100))
        yield _Turn(pause, text, answer := author.about(300))
        pause = author.about(45)


def _agent(author: _Author) -> Iterator[_Turn]:
    """One of 4 agents calls tools about 15 times, and sometimes starts helpers on its context."""
    text, pause, answer = author.shared(4, 8000), 0, 0
    for _ in range(min(1 + int(author.expovariate(1 / 15)), 50)):
        text = author.extend(text, answer + author.about(900, 1))
        yield _Turn(pause, text, answer := author.about(120))
        for _ in range(author.randint(2, 5) if author.random() < 0.05 else 0):
            yield _Turn(0, author.extend(text, author.about(400)), author.about(300))
        pause = author.about(20)


def _documents(author: _Author) -> Iterator[_Turn]:
    """A reader asks one to three separate questions about one of 2,000 long documents."""
    text = author.shared(2000, 16_000)
    for turn in range(author.randint(1, 3)):
        question = author.extend(text, author.about(80))
        yield _Turn(author.about(30) if turn else 0, question, author.about(200))


WORKLOADS: dict[str, tuple[Callable[[_Author], Iterator[_Turn]], float]] = {
    "chat": (_chat, 3.0),
    "agent": (_agent, 0.5),
    "documents": (_documents, 3.0),
}
"""Each one's sessions, and how many begin in a second."""


def generate(name: str, count: int | None = None, seed: int = 0) -> list[TraceRequest]:
    (session, rate), author = WORKLOADS[name], _Author(seed)
    count, begins, numbers = count or DEFAULT_REQUESTS, 0.0, itertools.count()
    requests: list[TraceRequest] = []
    due: list[TraceRequest] = []
    while len(requests) < count:
        at, number = begins, next(numbers)
        for pause, prompt, answer in session(author):
            at += pause
            heapq.heappush(due, TraceRequest(at, prompt.length, answer, prompt.segments, number))
        begins += author.expovariate(rate)
        while due and due[0].at < begins:
            requests.append(heapq.heappop(due))
    return requests[:count]
