"""Telling whether two batches with one number are the same, or from two lives of an engine."""

from kvatlas._native import xxh3
from kvatlas.events.model import Batch, Cleared


def digest_of(batch: Batch) -> int | None:
    """A payload holds a timestamp, so its digest is all but unique."""
    return xxh3(batch.frames[-1], 0) if batch.frames else batch.digest


def same_batch(one: Batch, other: Batch) -> bool:
    """Where a journal never saw the payload, only the labels can be compared."""
    digests = digest_of(one), digest_of(other)
    if None not in digests:
        return digests[0] == digests[1]
    labels = _labels(one), _labels(other)
    return labels[0] == labels[1] or not all(labels)


def _labels(batch: Batch) -> bytes:
    return b"".join(b"-" if isinstance(event, Cleared) else event.labels for event in batch.events)
