"""These functions tell whether two batches with one sequence number are the same batch.

If the two differ, the engine has restarted between them.
"""

from kvatlas._native import xxh3
from kvatlas.events.model import Batch, Cleared, Watermark


def payload_digest(batch: Batch) -> int | None:
    """Return a digest of the batch's payload. Its timestamp makes that practically unique."""
    return xxh3(batch.frames[-1], 0) if batch.frames else batch.digest


def labels_digest(batch: Batch) -> int | None:
    """Return a digest of the batch's labels, which a journal can compute without the payload."""
    labels = b"".join(
        b"-" if isinstance(event, Cleared) else event.labels for event in batch.events
    )
    return xxh3(labels, 0) if labels else batch.labels


def same_batch(first: Batch, second: Batch) -> bool:
    """Compare two batches by the best digest that both have. Without one, they count as equal."""
    for digest in (payload_digest, labels_digest):
        of_first = digest(first)
        of_second = digest(second)
        if of_first is not None and of_second is not None:
            return of_first == of_second
    return True


def stub_of(batch: Batch) -> Batch:
    """Return a batch without events that keeps only what `same_batch` compares."""
    return Batch(batch.seq, None, (), digest=payload_digest(batch), labels=labels_digest(batch))


def stub_of_watermark(watermark: Watermark) -> Batch:
    """Return such a stub for the last batch that a dump contains."""
    assert watermark.seq is not None
    return Batch(watermark.seq, None, (), digest=watermark.digest, labels=watermark.labels)
