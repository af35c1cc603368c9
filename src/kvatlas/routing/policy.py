"""What a routing rule sees, and what it answers."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from kvatlas.routing.ledger import Load
from kvatlas.scope import Prompt


class Candidate(NamedTuple):
    worker: str
    tokens: int
    """Of all the request's prompts."""
    cached: int
    """How many of them the worker is known, or remembered, to have."""
    prompt: Prompt | None
    """The request's longest, if its tokens are known."""


class Option(NamedTuple):
    candidate: Candidate
    load: Load
    known: int
    """Its cached tokens, or those of a prompt in flight there if they are more."""


class Policy(Protocol):
    def costs(self, options: Sequence[Option], now: float) -> Sequence[float]:
        """One for each. The lowest wins."""
