"""The text of `/dump`."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import msgspec

from kvatlas.events.dynamo import encode_event, watermark_fields
from kvatlas.index.worker_index import WorkerIndex
from kvatlas.keys.dynamo import SaltScheme


class Section(NamedTuple):
    title: str
    block_size: int
    scheme: SaltScheme
    workers: Iterable[tuple[int, Callable[[], WorkerIndex | None]]]
    """Each with its id. Events arrive between pieces, so one may have left by its turn."""


def dump_pieces(sections: Iterable[Section]) -> Iterator[bytes]:
    """Each worker is copied at once, when its turn comes. An empty piece is a time to pause."""
    yield b"{"
    for position, section in enumerate(sections):
        fields = {"block_size": section.block_size, "salt_scheme": section.scheme}
        head = msgspec.json.encode({section.title: fields})[1:-2]
        yield b'%b%b,"events":[' % (b"," * bool(position), head)
        streams, event_id = [], 0
        for worker_id, find in section.workers:
            if (worker := find()) is None:
                continue
            room = yield from worker.filer.make_room()
            for snapshot in worker.snapshots(room) if find() is worker else ():
                ids = {"worker_id": worker_id, "dp_rank": snapshot.rank}
                streams.append(ids | watermark_fields(snapshot.watermark))
                for run in snapshot.runs():
                    if run.block_size == section.block_size and not run.bigram:
                        run.block_size = None
                    yield b"," * bool(event_id) + encode_event(
                        run, worker_id, snapshot.rank, event_id
                    )
                    event_id += 1
        yield b'],"streams":%b}' % msgspec.json.encode(streams)
    yield b"}"
