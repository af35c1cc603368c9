"""What a routing rule sees, and what it answers."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from kvatlas.routing.hints import Hints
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
    requests: int
    """In flight there, whoever sent them."""
    hints: Hints


Policy = Callable[[Sequence[Option], float], Sequence[float]]
"""From the options and the time to a cost for each. The lowest wins."""
