"""Telling whether two batches with one number are the same, or from two lives of an engine."""

from kvatlas._native import xxh3
from kvatlas.events.model import Batch, Cleared, Watermark


def digest_of(batch: Batch) -> int | None:
    """A payload holds a timestamp, so its digest is all but unique."""
    return xxh3(batch.frames[-1], 0) if batch.frames else batch.digest


def labels_of(batch: Batch) -> int | None:
    """A digest that a journal can also make if it never saw the payload."""
    labels = b"".join(
        b"-" if isinstance(event, Cleared) else event.labels for event in batch.events
    )
    return xxh3(labels, 0) if labels else batch.labels


def same_batch(one: Batch, other: Batch) -> bool:
    """True unless something shows them to differ."""
    for fingerprint in (digest_of, labels_of):
        if None not in (found := (fingerprint(one), fingerprint(other))):
            return found[0] == found[1]
    return True


def stub_of(batch: Batch) -> Batch:
    """All that `same_batch` needs of it."""
    return Batch(batch.seq, None, (), digest=digest_of(batch), labels=labels_of(batch))


def last_of(dump: Watermark) -> Batch:
    assert dump.seq is not None
    return Batch(dump.seq, None, (), digest=dump.digest, labels=dump.labels)
