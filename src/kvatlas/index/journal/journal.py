"""The newest batches of a stream, and the answers to `/kv_recover` that they and a dump allow.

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
from kvatlas.index.journal.snapshot import Snapshot
from kvatlas.index.recovery.identity import digest_of, labels_of
from kvatlas.index.worker_index import WorkerIndex
from kvatlas.keys.dynamo import SaltScheme

DEFAULT_EVENTS = 10_000


class Entry(NamedTuple):
    seq: int
    events: list[tuple[int, Hashed]]
    """With their ranks."""
    digest: int | None = None
    complete: bool = True


Dump = tuple[Watermark, Sequence[Snapshot]]


class Journal:
    def __init__(self, worker_id: int, scheme: SaltScheme, capacity: int) -> None:
        """`capacity` counts events. The newest batch is kept even if it has more."""
        self._worker_id, self._scheme, self._capacity = worker_id, scheme, capacity
        self._entries: deque[Entry] = deque()
        self._size = 0

    @property
    def newest(self) -> int | None:
        return self._entries[-1].seq if self._entries else None

    def newest_labels(self) -> int | None:
        """An engine may yet add to its newest batch, and by these a client notices that."""
        events = [event for _, event in self._entries[-1].events] if self._entries else []
        return labels_of(Batch(0, None, events))

    def append(self, entry: Entry) -> None:
        self._size += len(entry.events)
        if entry.seq == self.newest:  # an engine may tell of one batch in several calls
            entry = entry._replace(events=self._entries.pop().events + entry.events)
        elif entry.seq - 1 != self.newest:
            self._entries.clear()
            self._size = len(entry.events)
        self._entries.append(entry)
        while self._size > self._capacity and len(self._entries) > 1:
            self._size -= len(self._entries.popleft().events)

    def clear(self) -> None:
        self._entries.clear()
        self._size = 0

    def needs_dump(self, start: int | None, end: int | None) -> bool:
        if start is not None and end is not None and end < start:
            return False
        return start is None or not self._entries or start < self._entries[0].seq

    def answer(
        self, start: int | None, end: int | None, dump: Callable[[], Dump]
    ) -> Iterator[bytes]:
        """Copies what it needs at once, and makes the pieces of JSON as they are asked for."""
        if self.needs_dump(start, end):
            return self._dump(*dump())
        assert start is not None
        if end is not None and end < start:
            return iter([msgspec.json.encode({"InvalidRange": {"start_id": start, "end_id": end}})])
        oldest, newest = self._entries[0].seq, self._entries[-1].seq
        if start > newest:
            asked = {"requested_start": start, "requested_end": newest if end is None else end}
            return iter([msgspec.json.encode({"TooNew": {**asked, "newest_available": newest}})])
        entries = list(itertools.islice(self._entries, start - oldest, None))
        return self._document("Events", {"last_event_id": newest}, self._replay(entries))

    def _replay(self, entries: list[Entry]) -> Iterator[bytes]:
        for entry in entries:
            additions = b"" if entry.digest is None else b',"digest":%d' % entry.digest
            additions += b"" if entry.complete else b',"incomplete":true'
            for rank, event in entry.events:
                yield encode_event(event, self._worker_id, rank, entry.seq, additions)
                additions = b""

    def _dump(self, watermark: Watermark, snapshots: Sequence[Snapshot]) -> Iterator[bytes]:
        runs = ((snapshot.rank, run) for snapshot in snapshots for run in snapshot.runs())
        events = (encode_event(run, self._worker_id, rank, n) for n, (rank, run) in enumerate(runs))
        return self._document("TreeDump", watermark_fields(watermark), events)

    def _document(
        self, variant: str, fields: dict[str, object], events: Iterator[bytes]
    ) -> Iterator[bytes]:
        """The events come last, so that a reader knows what they are before it applies them."""
        head = msgspec.json.encode({variant: {**fields, "salt_scheme": self._scheme}})
        yield head[:-2] + b',"events":['
        for number, event in enumerate(events):
            yield b"," + event if number else event
        yield b"]}}"


class StreamJournal(Journal):
    """The journal of a worker in an index. `on_batch` hears of each batch that it gains."""

    def __init__(
        self, worker: WorkerIndex, capacity: int, on_batch: Callable[[Batch], None] | None = None
    ) -> None:
        super().__init__(0, worker.scheme, capacity)
        self._worker, self._on_batch = worker, on_batch
        worker.main.observer = self

    def applied(self, batch: Batch, events: list[Hashed], *, complete: bool) -> None:
        merged: list[Hashed] = []
        for key, run in itertools.groupby(events, _removal_key):  # vLLM removes blocks one by one
            if key is None:
                merged += run
            else:
                labels = b"".join(event.labels for event in run if isinstance(event, Removed))
                merged.append(Removed(labels, *key))
        rank = self._worker.main.rank.number
        # A batch without events still needs one, to carry its number.
        ranked = [(rank, event) for event in merged or [Removed(b"", Tier.DEVICE, 0)]]
        self.append(Entry(batch.seq, ranked, digest_of(batch), complete))
        if self._on_batch is not None:
            self._on_batch(batch)

    def forgot(self) -> None:
        self.clear()

    def recover(self, start: int | None, end: int | None) -> Iterator[bytes]:
        """An empty piece is a time to pause."""
        stream, filer = self._worker.main, self._worker.filer
        room = (yield from filer.make_room()) if self.needs_dump(start, end) else None

        def dump() -> Dump:
            watermark = stream.watermark()
            return watermark, [filer.snapshot(stream.rank, watermark, room)]

        if why := stream.blocked:
            yield msgspec.json.encode({"Error": f"the journal is not up to date: {why}"})
        else:
            yield from self.answer(start, end, dump)


def _removal_key(event: Hashed) -> tuple[Tier, int] | None:
    return (event.tier, event.group) if isinstance(event, Removed) else None
