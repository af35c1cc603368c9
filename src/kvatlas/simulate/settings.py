"""What is simulated: a fleet, its engines, and what their work costs."""

from dataclasses import dataclass, replace
from enum import StrEnum

SEGMENT = 512
"""Tokens for each hash id of a trace."""


class ModelLayout(StrEnum):
    """What a model has beside its full attention."""

    FULL = "full"
    WINDOW = "window"
    MAMBA = "mamba"


@dataclass(frozen=True)
class FleetConfig:
    """What a sweep can vary."""

    workers: int = 8
    cache_tokens: int | None = 1_000_000
    """Of each worker. None is unlimited."""
    host_tokens: int | None = 0
    layout: ModelLayout = ModelLayout.FULL
    rate: float | None = None
    """Requests per second, if not the trace's own."""
    tenants: int = 1


@dataclass(frozen=True)
class EngineConfig:
    """The times are invented, and roughly those of a dense 30B model on two H100s."""

    block_size: int = 16
    batch_tokens: int = 8192
    batch_requests: int = 256
    window: int = 4096
    tokens_per_state: int = 4096
    """A `mamba` worker has a slot for each so many tokens of a tier."""
    step_seconds: float = 0.01
    prefill_rate: float = 10_000
    """Tokens per second, at the start of a prompt."""
    attention_tokens: float = 50_000
    """At this position a prompt's token costs twice as much."""
    read_rate: float = 25_000_000
    """Tokens of context that decoding reads in a second."""
    host_rate: float = 200_000
    """Tokens that come back from the host in a second."""
    event_lag: float = 0.02

    def fitted(self, layout: ModelLayout) -> "EngineConfig":
        """A hybrid's blocks are whole segments.

        It keeps a state or a window at a prompt's last boundary. A trace shows the next turn to
        share only whole segments, so with a finer boundary it would never reach that.
        """
        size = 1 if layout is ModelLayout.FULL else SEGMENT
        return replace(self, block_size=-(-self.block_size // size) * size)

    def prefill_seconds(self, start: int, end: int) -> float:
        return (end - start) * (1 + (start + end) / 2 / self.attention_tokens) / self.prefill_rate

    def decode_seconds(self, sequences: int, context: int) -> float:
        """What one token for each adds to a step. `context` is the sum of their lengths."""
        return sequences / self.prefill_rate + context / self.read_rate
