"""A journal keeps the newest batches of a stream, and answers `/kv_recover` from them or a dump.

Every event of a batch has the batch's number as its `event_id`, so that a client can go on with the
live stream after `last_event_id`. A batch is kept whole or not at all, and there are no holes.
"""

import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import msgspec

from kvatlas.events.dynamo import encode_event, watermark_fields
from kvatlas.events.model import Batch, Hashed, Removed, Tier, Watermark
from kvatlas.index.journal.snapshot import RankSnapshot
from kvatlas.index.recovery.batch_identity import labels_digest, payload_digest
from kvatlas.index.worker_index import WorkerIndex
from kvatlas.keys.dynamo import SaltScheme

DEFAULT_EVENTS = 10_000
"""A journal keeps this many events unless it is told otherwise."""


class JournalEntry(NamedTuple):
    """An entry is one batch in a journal."""

    seq: int
    events: list[tuple[int, Hashed]]
    """Each event is paired with its data-parallel rank."""
    digest: int | None = None
    """This is the digest of the batch's payload, if the journal saw the message."""
    complete: bool = True
    """This is false if stores were left out because their prefix was unknown."""


Dump = tuple[Watermark, Sequence[RankSnapshot]]


class Journal:
    """This keeps up to `capacity` events, but keeps the newest batch even if that has more."""

    def __init__(self, worker_id: int, scheme: SaltScheme, capacity: int) -> None:
        self._worker_id = worker_id
        self._scheme = scheme
        self._capacity = capacity
        self._entries: deque[JournalEntry] = deque()
        self._event_count = 0

    @property
    def newest_seq(self) -> int | None:
        return self._entries[-1].seq if self._entries else None

    def newest_labels_digest(self) -> int | None:
        """Return a digest of the labels in the newest batch.

        An engine may still add events to that batch, and a client notices that by the digest.
        """
        events = [event for _, event in self._entries[-1].events] if self._entries else []
        return labels_digest(Batch(0, None, events))

    def append(self, entry: JournalEntry) -> None:
        """Add a batch, or more events of the newest batch. A gap discards all earlier batches."""
        self._event_count += len(entry.events)
        if entry.seq == self.newest_seq:
            entry = entry._replace(events=self._entries.pop().events + entry.events)
        elif entry.seq - 1 != self.newest_seq:
            self._entries.clear()
            self._event_count = len(entry.events)
        self._entries.append(entry)
        while self._event_count > self._capacity and len(self._entries) > 1:
            self._event_count -= len(self._entries.popleft().events)

    def clear(self) -> None:
        self._entries.clear()
        self._event_count = 0

    def needs_dump(self, start: int | None, end: int | None) -> bool:
        """Tell whether a request for this range of batches is answered with a dump."""
        if start is not None and end is not None and end < start:
            return False
        return start is None or not self._entries or start < self._entries[0].seq

    def answer(
        self, start: int | None, end: int | None, take_dump: Callable[[], Dump]
    ) -> Iterator[bytes]:
        """Return the pieces of the JSON answer to `/kv_recover`.

        The events are copied at once, and each piece is encoded only when it is asked for.
        """
        if self.needs_dump(start, end):
            return self._dump_pieces(*take_dump())
        assert start is not None
        if end is not None and end < start:
            return iter([msgspec.json.encode({"InvalidRange": {"start_id": start, "end_id": end}})])
        oldest = self._entries[0].seq
        newest = self._entries[-1].seq
        if start > newest:
            too_new = {
                "requested_start": start,
                "requested_end": newest if end is None else end,
                "newest_available": newest,
            }
            return iter([msgspec.json.encode({"TooNew": too_new})])
        entries = list(itertools.islice(self._entries, start - oldest, None))
        return self._pieces("Events", {"last_event_id": newest}, self._encode_entries(entries))

    def _encode_entries(self, entries: list[JournalEntry]) -> Iterator[bytes]:
        for entry in entries:
            # The fields that describe a whole batch go on its first event.
            batch_fields = b""
            if entry.digest is not None:
                batch_fields += b',"digest":%d' % entry.digest
            if not entry.complete:
                batch_fields += b',"incomplete":true'
            for rank, event in entry.events:
                yield encode_event(event, self._worker_id, rank, entry.seq, batch_fields)
                batch_fields = b""

    def _dump_pieces(
        self, watermark: Watermark, snapshots: Sequence[RankSnapshot]
    ) -> Iterator[bytes]:
        runs = ((snapshot.rank, run) for snapshot in snapshots for run in snapshot.runs())
        events = (
            encode_event(run, self._worker_id, rank, event_id)
            for event_id, (rank, run) in enumerate(runs)
        )
        return self._pieces("TreeDump", watermark_fields(watermark), events)

    def _pieces(
        self, variant: str, fields: dict[str, object], events: Iterator[bytes]
    ) -> Iterator[bytes]:
        """Yield an answer with its events last, so that a reader can apply them as they arrive."""
        head = msgspec.json.encode({variant: {**fields, "salt_scheme": self._scheme}})
        yield head[:-2] + b',"events":['
        for number, event in enumerate(events):
            yield b"," + event if number else event
        yield b"]}}"


class StreamJournal(Journal):
    """This journal observes the main stream of a worker in an index.

    It calls `on_batch` with each batch that it adds.
    """

    def __init__(
        self, worker: WorkerIndex, capacity: int, on_batch: Callable[[Batch], None] | None = None
    ) -> None:
        super().__init__(0, worker.scheme, capacity)
        self._stream = worker.main_stream
        self._blocks = worker.blocks
        self._on_batch = on_batch
        self._stream.observer = self

    def on_batch_applied(self, batch: Batch, events: list[Hashed], *, complete: bool) -> None:
        merged = _merge_removals(events)
        if not merged:
            # A batch without events still needs one event to carry its number.
            merged.append(Removed(b"", Tier.DEVICE, 0))
        rank = self._stream.rank.number
        ranked = [(rank, event) for event in merged]
        self.append(JournalEntry(batch.seq, ranked, payload_digest(batch), complete))
        if self._on_batch is not None:
            self._on_batch(batch)

    def on_blocks_dropped(self) -> None:
        self.clear()

    def recover(self, start: int | None, end: int | None) -> Iterator[bytes]:
        """Yield the answer to `/kv_recover` in pieces."""
        stream = self._stream

        def take_dump() -> Dump:
            watermark = stream.watermark()
            return watermark, [self._blocks.snapshot(stream.rank, watermark)]

        if stream.blocked_reason:
            error = f"the journal is not up to date: {stream.blocked_reason}"
            yield msgspec.json.encode({"Error": error})
        else:
            yield from self.answer(start, end, take_dump)


def _merge_removals(events: list[Hashed]) -> list[Hashed]:
    """Join consecutive removals from one group and tier, since vLLM removes blocks one by one."""
    merged: list[Hashed] = []
    for key, consecutive in itertools.groupby(events, _removal_key):
        if key is None:
            merged += consecutive
        else:
            labels = b"".join(event.labels for event in consecutive if isinstance(event, Removed))
            merged.append(Removed(labels, *key))
    return merged


def _removal_key(event: Hashed) -> tuple[Tier, int] | None:
    return (event.tier, event.group) if isinstance(event, Removed) else None
