"""This file writes the JSON body of `/dump`, which has the blocks of every worker."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import msgspec

from kvatlas.events.dynamo import encode_event, watermark_fields
from kvatlas.index.worker_index import WorkerIndex
from kvatlas.keys.dynamo import SaltScheme


class DumpSection(NamedTuple):
    """A section is one top-level key of a dump, and has the workers of one model and group."""

    title: str
    block_size: int
    scheme: SaltScheme
    workers: Iterable[tuple[int, Callable[[], WorkerIndex | None]]]
    """Each worker has an id and a getter, which returns None if it was removed during the dump."""


def dump_pieces(sections: Iterable[DumpSection]) -> Iterator[bytes]:
    """Yield the body of a dump in pieces, with each worker as it is when the dump reaches it."""
    yield b"{"
    for position, section in enumerate(sections):
        if position:
            yield b","
        yield from _section_pieces(section)
    yield b"}"


def _section_pieces(section: DumpSection) -> Iterator[bytes]:
    fields = {"block_size": section.block_size, "salt_scheme": section.scheme}
    # The slice drops the outer braces, and leaves the section's own object open.
    head = msgspec.json.encode({section.title: fields})[1:-2]
    yield head + b',"events":['
    streams = []
    event_id = 0
    for worker_id, get_worker in section.workers:
        worker = get_worker()
        if worker is None:
            continue
        for snapshot in worker.snapshots():
            ids = {"worker_id": worker_id, "dp_rank": snapshot.rank}
            streams.append(ids | watermark_fields(snapshot.watermark))
            for run in snapshot.runs():
                if run.block_size == section.block_size and not run.bigram:
                    run.block_size = None
                event = encode_event(run, worker_id, snapshot.rank, event_id)
                yield b"," + event if event_id else event
                event_id += 1
    yield b'],"streams":%b}' % msgspec.json.encode(streams)
