"""These are the values that the index returns for queries and status requests."""

from collections.abc import Mapping
from enum import StrEnum

from msgspec import Struct


class View(StrEnum):
    """A view says how completely the index knows a worker's cache."""

    EXACT = "exact"
    """The index knows every block that the worker holds."""
    PARTIAL = "partial"
    """The worker may hold more blocks than the index reports."""
    RECOVERING = "recovering"
    """Lost events are being fetched, and the index reports no hits until they have arrived."""


VIEWS = (View.EXACT, View.PARTIAL, View.RECOVERING)
"""The native core knows a view by its position here. Only an exact view has the number 0."""


class Hit(Struct, frozen=True, gc=False):
    """A hit says how many tokens of a prompt one data-parallel rank has cached."""

    cached_tokens: int
    """The engine would report this number, by its own rule."""
    device: int
    """This counts the tokens of the prompt's leading whole blocks that are on the device."""
    host: int
    """This is `device` plus the tokens of the blocks that continue the prefix in host memory."""
    disk: int
    """This is `host` plus the tokens that continue the prefix on disk, then in external storage."""
    loaded: tuple[int, int, int] = (0, 0, 0)
    """These parts of `cached_tokens` must be loaded from the host, disk and external storage."""


class Match(Struct, frozen=True, gc=False):
    """A match says how many tokens of a prompt one worker has cached on its best rank."""

    cached_tokens: int
    """The engine would report this number as `cached_tokens`."""
    longest_matched: int
    """This counts the tokens of the leading whole blocks on any tier, even the last token."""
    view: View
    """This is the worker's view, or `partial` if only this match is uncertain."""
    ranks: Mapping[int, Hit]
    """This has the hit of each rank, and leaves out ranks that hold nothing of the prompt."""


class Counts(Struct, gc=False):
    """These counters describe what a worker's event streams have delivered so far."""

    batches: int = 0
    stored_blocks: int = 0
    removed_blocks: int = 0
    skipped_blocks: int = 0
    """The engine stored these blocks, but the index did not know their parent or their scope."""
    unknown_events: int = 0
    unconfirmed_batches: int = 0
    """The block hashes in these batches imply a scope that the events do not state."""
    malformed_messages: int = 0
    gaps: int = 0
    restarts: int = 0
    recoveries: int = 0
    """This counts how often a source brought the view up to date after a fault or a late join."""
    failed_fetches: int = 0
    corrected_blocks: int = 0
    """The index removed these blocks because the engine reported a miss for them."""


class Status(Struct, frozen=True):
    """A status describes the state of one worker in the index."""

    view: View
    reason: str | None
    """This says why the view is not exact."""
    last_seq: int | None
    """This is the sequence number of the newest batch that was applied."""
    block_size: int
    """The size in the worker's events overrides the size that the worker was added with."""
    blocks: int
    counts: Counts
