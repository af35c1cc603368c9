"""Handing a stream the answer to its fetch from `/kv_recover`, or a peer's dump, as it arrives."""

from collections.abc import Callable, Mapping
from typing import Any, TypeGuard

from kvatlas.events.dynamo_reader import MAX_ID, Entry, Field, SectionReader, read_watermark
from kvatlas.events.model import Batch, Hashed, MalformedError, Run, Watermark
from kvatlas.index.recovery.sources import Fetch
from kvatlas.index.worker_index import WorkerIndex


def _check_scheme(worker: WorkerIndex, fields: Mapping[str, Any]) -> None:
    """Salted blocks would be there under keys that no query has."""
    if (scheme := fields.get("salt_scheme", worker.scheme)) != worker.scheme:
        raise MalformedError(f"its --salt-scheme is {str(scheme)[:20]}, and ours {worker.scheme}")


class RecoverReader:
    def __init__(self, worker: WorkerIndex, fetch: Fetch) -> None:
        self._worker, self._stream, self._fetch = worker, worker.main, fetch
        self._reader = SectionReader()
        self._variant = ""
        self._fields: dict[str, Any] = {}
        self._batch: Batch | None = None
        self._events: list[Hashed] = []
        self._dumping = False

    def feed(self, chunk: bytes) -> bool:
        """The empty chunk is the end. Returns whether more is wanted. Raises MalformedError."""
        stream, fetch = self._stream, self._fetch
        for item in self._reader.feed(chunk):
            if not stream.heard(fetch):
                return False
            self._variant = item.section
            if isinstance(item, Entry) and not self._worker.takes_journal_of(item.rank):
                raise MalformedError(f"it is the journal of another rank, {item.rank}")
            if isinstance(item, Field):
                self._field(item)
            elif item.section == "TreeDump":
                self._begin_dump()
                stream.dumped(fetch, [item.event])
            elif item.section == "Events":
                self._replayed(item)
        if not chunk:
            self._end()
        return stream.heard(fetch)

    def _field(self, field: Field) -> None:
        self._fields[field.name] = field.value
        if field.name == "events":
            _check_scheme(self._worker, self._fields)

    def _begin_dump(self) -> None:
        if not self._dumping:
            self._dumping = True
            self._stream.dump_begins(self._fetch, read_watermark(self._fields))

    def _replayed(self, entry: Entry) -> None:
        if self._batch is None or self._batch.seq != entry.event_id:
            self._flush()
            self._events = []
            self._batch = Batch(
                entry.event_id, None, self._events, digest=entry.digest, incomplete=entry.incomplete
            )
        self._events.append(entry.event)

    def _flush(self) -> None:
        if self._batch is not None:
            self._stream.replayed(self._fetch, self._batch)

    def _end(self) -> None:
        stream, fetch, variant, fields = self._stream, self._fetch, self._variant, self._fields
        last, too_new = fields.get("last_event_id"), fields.get("newest_available")
        if variant == "TooNew" and _is_id(too_new):
            stream.too_new(fetch, too_new)
        elif variant == "Events" and "events" in fields:
            self._flush()
            stream.ended(fetch)
        elif variant == "TreeDump" and "events" in fields and _is_id(last):
            # Other journals also say 0 before their first event.
            watermark = read_watermark(fields) or Watermark(last if last or self._dumping else -1)
            if watermark.seq == -1:
                stream.ended(fetch)
            else:
                self._begin_dump()
                stream.dump_ends(fetch, watermark)
        else:
            detail = fields.get("") or fields.get("message") or "nothing that we can use"
            raise MalformedError(f"it answered {variant[:40]!r}, with {str(detail)[:200]!r}")


def _is_id(value: object) -> TypeGuard[int]:
    return isinstance(value, int) and 0 <= value <= MAX_ID


class PeerReader:
    """`find` gives the worker for a section, a worker id and a rank, if we follow it."""

    def __init__(
        self,
        fetches: Mapping[WorkerIndex, Fetch],
        find: Callable[[str, int, int], WorkerIndex | None],
    ) -> None:
        self.loaded: set[WorkerIndex] = set()
        self._fetches, self._find = fetches, find
        self._reader = SectionReader()
        self._begun: dict[WorkerIndex, int] = {}
        self._watermarks: dict[WorkerIndex, Watermark] = {}
        self._fields: dict[str, dict[str, Any]] = {}

    def feed(self, chunk: bytes) -> None:
        """The empty chunk is the end. Raises MalformedError."""
        for item in self._reader.feed(chunk):
            fields = self._fields.setdefault(item.section, {})
            if isinstance(item, Entry):
                if worker := self._begin(item.section, item.worker_id, item.rank):
                    if isinstance(item.event, Run) and isinstance(fields.get("block_size"), int):
                        item.event.block_size = item.event.block_size or fields["block_size"]
                    worker.main.dumped(self._fetches[worker], [item.event])
            elif item.name == "streams" and isinstance(item.value, list):
                self._streams(item.section, item.value)
            else:
                fields[item.name] = item.value
        if not chunk:
            # Dynamo's dump does not say where in their streams its workers are.
            unknown = Watermark(None, since=None, exact=False)
            for worker in self._begun:
                worker.main.dump_ends(self._fetches[worker], self._watermarks.get(worker, unknown))
                self.loaded.add(worker)

    def _streams(self, section: str, streams: list[Any]) -> None:
        for stream in streams:
            if (watermark := read_watermark(stream)) is not None:
                ids = stream.get("worker_id"), stream.get("dp_rank")
                if all(isinstance(n, int) for n in ids) and (worker := self._begin(section, *ids)):
                    self._watermarks[worker] = watermark

    def _begin(self, section: str, worker_id: int, rank: int) -> WorkerIndex | None:
        worker = self._find(section, worker_id, rank)
        if worker is None or worker not in self._fetches:
            return None
        if worker not in self._begun:
            _check_scheme(worker, self._fields[section])
            self._begun[worker] = rank
            worker.main.dump_begins(self._fetches[worker], None)
        return worker if self._begun[worker] == rank else None
