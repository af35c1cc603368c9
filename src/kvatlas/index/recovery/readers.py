"""These readers parse an answer of `/kv_recover` or `/dump` as it arrives, and feed the streams."""

from collections.abc import Callable, Mapping
from typing import Any, TypeGuard

from kvatlas.events.dynamo_reader import MAX_ID, Field, SectionEvent, SectionReader, read_watermark
from kvatlas.events.model import Batch, Hashed, MalformedError, Run, Watermark
from kvatlas.index.recovery.sources import Fetch
from kvatlas.index.worker_index import WorkerIndex

FindWorker = Callable[[str, int, int], WorkerIndex | None]
"""This takes the section, worker id and rank in a dump, and returns that worker if it is known."""


def _check_salt_scheme(worker: WorkerIndex, fields: Mapping[str, Any]) -> None:
    """Refuse an answer with another salt scheme, whose salted blocks no query could find."""
    scheme = fields.get("salt_scheme", worker.scheme)
    if scheme != worker.scheme:
        raise MalformedError(
            f"its --salt-scheme is {str(scheme)[:20]}, but this index uses {worker.scheme}"
        )


def _is_event_id(value: object) -> TypeGuard[int]:
    return isinstance(value, int) and 0 <= value <= MAX_ID


class RecoverReader:
    """This passes the answer to one `/kv_recover` fetch to a worker's main stream."""

    def __init__(self, worker: WorkerIndex, fetch: Fetch) -> None:
        self._worker = worker
        self._stream = worker.main_stream
        self._fetch = fetch
        self._reader = SectionReader()
        self._variant = ""
        """This is the answer's only key, such as `Events` or `TreeDump`."""
        self._fields: dict[str, Any] = {}
        self._batch: Batch | None = None
        """This batch is being collected, and `_events` is its list of events."""
        self._events: list[Hashed] = []
        self._dump_started = False

    def feed(self, chunk: bytes) -> bool:
        """Read a chunk of the body, and return whether the stream wants more.

        An empty chunk marks the end. An answer that cannot be used raises MalformedError.
        """
        stream = self._stream
        for item in self._reader.feed(chunk):
            if not stream.on_fetch_progress(self._fetch):
                return False
            self._variant = item.section
            if isinstance(item, Field):
                self._read_field(item)
            elif not self._worker.accepts_journal_of(item.rank):
                raise MalformedError(f"it is the journal of another rank, {item.rank}")
            elif item.section == "TreeDump":
                self._start_dump()
                stream.on_dump_events(self._fetch, [item.event])
            elif item.section == "Events":
                self._read_replayed_event(item)
        if not chunk:
            self._finish()
        return stream.on_fetch_progress(self._fetch)

    def _read_field(self, field: Field) -> None:
        self._fields[field.name] = field.value
        if field.name == "events":
            _check_salt_scheme(self._worker, self._fields)

    def _start_dump(self) -> None:
        if not self._dump_started:
            self._dump_started = True
            self._stream.on_dump_start(self._fetch, read_watermark(self._fields))

    def _read_replayed_event(self, item: SectionEvent) -> None:
        """Add an event to its batch. Consecutive events with the same id form one batch."""
        if self._batch is None or self._batch.seq != item.event_id:
            self._flush_batch()
            self._events = []
            self._batch = Batch(
                item.event_id, None, self._events, digest=item.digest, incomplete=item.incomplete
            )
        self._events.append(item.event)

    def _flush_batch(self) -> None:
        if self._batch is not None:
            self._stream.on_replayed_batch(self._fetch, self._batch)

    def _finish(self) -> None:
        variant = self._variant
        fields = self._fields
        last_event_id = fields.get("last_event_id")
        newest_available = fields.get("newest_available")
        if variant == "TooNew" and _is_event_id(newest_available):
            self._stream.on_too_new(self._fetch, newest_available)
        elif variant == "Events" and "events" in fields:
            self._flush_batch()
            self._stream.on_replay_end(self._fetch)
        elif variant == "TreeDump" and "events" in fields and _is_event_id(last_event_id):
            self._finish_dump(last_event_id)
        else:
            detail = fields.get("") or fields.get("message") or "nothing usable"
            raise MalformedError(f"it answered {variant[:40]!r}, with {str(detail)[:200]!r}")

    def _finish_dump(self, last_event_id: int) -> None:
        watermark = read_watermark(self._fields)
        if watermark is None:
            # Other journals state no watermark, and give the id 0 even before their first event.
            has_events = last_event_id > 0 or self._dump_started
            watermark = Watermark(last_event_id if has_events else -1)
        if watermark.seq == -1:
            self._stream.on_replay_end(self._fetch)
        else:
            self._start_dump()
            self._stream.on_dump_end(self._fetch, watermark)


class PeerReader:
    """This passes a peer's `/dump` to the main stream of each worker that has a fetch for it."""

    def __init__(self, fetches: Mapping[WorkerIndex, Fetch], find: FindWorker) -> None:
        self.loaded: set[WorkerIndex] = set()
        """The dump was complete, and it had these workers."""
        self._fetches = fetches
        self._find = find
        self._reader = SectionReader()
        self._started_ranks: dict[WorkerIndex, int] = {}
        self._watermarks: dict[WorkerIndex, Watermark] = {}
        self._fields_by_section: dict[str, dict[str, Any]] = {}

    def feed(self, chunk: bytes) -> None:
        """Read a chunk of the body, or raise MalformedError. An empty chunk marks the end."""
        for item in self._reader.feed(chunk):
            fields = self._fields_by_section.setdefault(item.section, {})
            if isinstance(item, SectionEvent):
                self._read_event(item, fields.get("block_size"))
            elif item.name == "streams" and isinstance(item.value, list):
                self._read_watermarks(item.section, item.value)
            else:
                fields[item.name] = item.value
        if not chunk:
            self._finish()

    def _read_event(self, item: SectionEvent, section_block_size: object) -> None:
        worker = self._start_worker(item.section, item.worker_id, item.rank)
        if worker is None:
            return
        event = item.event
        if isinstance(event, Run) and not event.block_size and isinstance(section_block_size, int):
            event.block_size = section_block_size
        worker.main_stream.on_dump_events(self._fetches[worker], [event])

    def _read_watermarks(self, section: str, streams: list[Any]) -> None:
        for stream in streams:
            watermark = read_watermark(stream)
            if watermark is None:
                continue
            worker_id = stream.get("worker_id")
            rank = stream.get("dp_rank")
            if isinstance(worker_id, int) and isinstance(rank, int):
                worker = self._start_worker(section, worker_id, rank)
                if worker is not None:
                    self._watermarks[worker] = watermark

    def _start_worker(self, section: str, worker_id: int, rank: int) -> WorkerIndex | None:
        """Return the worker that wants this part of the dump, and start its dump if necessary.

        A worker takes only the first of its ranks that appears in the dump.
        """
        worker = self._find(section, worker_id, rank)
        if worker is None or worker not in self._fetches:
            return None
        if worker not in self._started_ranks:
            _check_salt_scheme(worker, self._fields_by_section[section])
            self._started_ranks[worker] = rank
            worker.main_stream.on_dump_start(self._fetches[worker], None)
        return worker if self._started_ranks[worker] == rank else None

    def _finish(self) -> None:
        # Dynamo's dump does not say how far each worker's stream had come.
        unknown = Watermark(None, since=None, exact=False)
        for worker in self._started_ranks:
            watermark = self._watermarks.get(worker, unknown)
            worker.main_stream.on_dump_end(self._fetches[worker], watermark)
            self.loaded.add(worker)
