"""What an engine has said about its cache and its events."""

from collections.abc import Sequence
from typing import NamedTuple

GUESSED_BLOCK_SIZE = 16
"""For an engine that has not said. Its first store corrects it."""


class EventSource(NamedTuple):
    rank: int
    endpoint: str
    """A ZMQ address, or a URL to poll."""
    listens: bool = True
    """Whether the engine is sure to have bound it. It may otherwise connect to it."""
    replay: str | None = None
    recover: str | None = None


class Facts(NamedTuple):
    engine: str = "vllm"
    sources: Sequence[EventSource] = ()
    block_size: int = GUESSED_BLOCK_SIZE
    match_unit: int | None = None
    ranks: int = 1
    tokenizer: str | None = None
    """Where it has that from, if its list of models does not tell."""
    omits_misses: bool = False
    """Its answers have `cached_tokens`, except where that is 0."""
