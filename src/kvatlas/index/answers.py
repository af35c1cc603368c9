"""The values that the index gives out."""

from collections.abc import Mapping
from enum import StrEnum

from msgspec import Struct


class View(StrEnum):
    """How much the index knows of a worker's cache."""

    EXACT = "exact"
    PARTIAL = "partial"
    """The worker may hold more than the index says."""
    RECOVERING = "recovering"
    """Lost events are being fetched. Until they are here, nothing is reported."""


class Hit(Struct, frozen=True, gc=False):
    """What one data-parallel rank has of a prompt, in tokens."""

    cached_tokens: int
    """What the engine would report, by its own rule."""
    device: int
    """The leading whole blocks on the device."""
    host: int
    """`device`, continued in host memory."""
    disk: int
    """`host`, continued on disk and then in external storage."""
    loaded: tuple[int, int, int] = (0, 0, 0)
    """How many of `cached_tokens` must come from the host, from disk and from external storage."""


class Match(Struct, frozen=True, gc=False):
    """What one worker has of a prompt, in tokens, on its best rank."""

    cached_tokens: int
    """What the engine would report as `cached_tokens`."""
    longest_matched: int
    """The leading whole blocks on any tier, even if they include the last token."""
    view: View
    """The worker's, or `partial` if just this answer is in doubt."""
    ranks: Mapping[int, Hit]
    """Only those that have something."""


class Counts(Struct, gc=False):
    """What a worker's stream has brought so far."""

    batches: int = 0
    stored_blocks: int = 0
    removed_blocks: int = 0
    skipped_blocks: int = 0
    """Stored by the engine, but not filed: their parent or their scope was unknown."""
    unknown_events: int = 0
    unconfirmed_batches: int = 0
    """With hashes that show a scope which the events do not state."""
    malformed_messages: int = 0
    gaps: int = 0
    restarts: int = 0
    recoveries: int = 0
    """Times that a source has brought the view up to date after a fault or a late join."""
    failed_fetches: int = 0
    corrected_blocks: int = 0
    """Taken out because the engine reported a miss."""


class Status(Struct, frozen=True):
    """The state of one worker in the index."""

    view: View
    reason: str | None
    """Why the view is not exact."""
    last_seq: int | None
    """The newest batch applied."""
    block_size: int
    """As the worker's events have it, which overrides the size that it was added with."""
    blocks: int
    counts: Counts
