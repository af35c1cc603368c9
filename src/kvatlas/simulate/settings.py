"""The settings of a simulation: the fleet, its engines, and the cost of their work."""

import math
from dataclasses import dataclass, replace
from enum import StrEnum


class ModelLayout(StrEnum):
    """The kind of layers that a model has in addition to full attention. `FULL` has no others."""

    FULL = "full"
    WINDOW = "window"
    MAMBA = "mamba"


@dataclass(frozen=True)
class FleetConfig:
    """The settings that a sweep can vary."""

    workers: int = 8
    cache_tokens: int | None = 1_000_000
    """The size of each worker's device cache. None means unlimited."""
    host_tokens: int | None = 0
    """The size of each worker's host tier. None means unlimited."""
    layout: ModelLayout = ModelLayout.FULL
    rate: float | None = None
    """The requests per second. None keeps the trace's own rate."""
    tenants: int = 1
    prefill_workers: int = 0
    """How many of the workers are prefillers. The others then take their handoffs."""
    remote_prefill: str = "auto"
    pull: str = "never"
    """These two name the rules for handoffs and for pulls from peers."""
    link_rate: int = 200_000
    """The tokens of KV cache that a worker can send in a second, and that it can receive."""
    queue_seconds: float = 0.0
    closed_loop: bool = False
    """Each turn of a session waits for the previous answer, and then for its pause."""
    sessions: int | None = None
    """In a closed loop, so many sessions run at once. None starts each at its recorded time."""
    high_share: float = 0.0
    low_share: float = 0.0
    """These two are the shares of the sessions that get the high and the low priority."""

    @property
    def has_flow_control(self) -> bool:
        """Whether the fleet has a queue, or clients that wait or that have priorities."""
        has_priorities = self.high_share > 0 or self.low_share > 0
        return bool(self.queue_seconds or self.closed_loop or has_priorities)

    @property
    def has_transfers(self) -> bool:
        return self.prefill_workers > 0 or self.pull != "never"


@dataclass(frozen=True)
class EngineConfig:
    """The limits and costs of each simulated engine.

    The default costs are invented, with a dense 30B model on two H100s in mind.
    """

    block_size: int = 16
    batch_tokens: int = 8192
    batch_requests: int = 256
    window: int = 4096
    """The sliding window of the `window` layout, in tokens."""
    tokens_per_state: int = 4096
    """In the `mamba` layout, a tier has one state slot for this many of its tokens."""
    step_seconds: float = 0.01
    """The fixed cost of a step."""
    prefill_rate: float = 10_000
    """The tokens that are prefilled in a second, at the start of a prompt."""
    attention_tokens: float = 50_000
    """The position in a prompt at which a token costs twice as much as the first."""
    read_rate: float = 25_000_000
    """The tokens of context that decoding reads in a second."""
    host_rate: float = 200_000
    """The tokens that are loaded from the host tier in a second."""
    event_lag: float = 0.02
    """The seconds that a KV event takes to reach the index."""
    transfer_seconds: float = 0.005
    """The fixed cost of a transfer between two workers."""

    def for_layout(self, layout: ModelLayout, segment_tokens: int) -> "EngineConfig":
        """Return these settings, with a hybrid model's block size rounded up to whole segments.

        A hybrid model keeps a state or a window at a prompt's last block boundary. In a trace, the
        next turn shares only whole segments, so it would never reach a finer boundary.
        """
        if layout is ModelLayout.FULL:
            return self
        return replace(
            self, block_size=math.ceil(self.block_size / segment_tokens) * segment_tokens
        )

    def prefill_seconds(self, start: int, end: int) -> float:
        """Return the time that prefilling a prompt from `start` to `end` adds to a step."""
        mean_position = (start + end) / 2
        return (end - start) * (1 + mean_position / self.attention_tokens) / self.prefill_rate

    def decode_seconds(self, sequences: int, context: int) -> float:
        """Return the time that decoding one token for each sequence adds to a step.

        `context` is the sum of the sequences' lengths.
        """
        return sequences / self.prefill_rate + context / self.read_rate
