"""These helpers pass a worker's blocks through a journal to another index, without I/O."""

from kvatlas import Index
from kvatlas.index.journal.journal import StreamJournal
from kvatlas.index.recovery.readers import RecoverReader
from kvatlas.index.recovery.sources import RecoverySourceKind
from tests.support.wire import FedWorker


def journalled(capacity=100, scheme="deepinfra", **options):
    """Return a worker and its journal. Like a relay, the worker does not know its model's name."""
    relay = FedWorker(Index(salt_scheme=scheme), model="", **options)
    return relay, StreamJournal(relay.index.worker("w"), capacity)


def recovered(pieces, scheme="deepinfra", **options):
    """Return a worker in a new index, which has loaded the pieces of a `/kv_recover` answer."""
    client = FedWorker(Index(salt_scheme=scheme), sources=[RecoverySourceKind.RECOVER], **options)
    worker = client.index.worker("w")
    reader = RecoverReader(worker, worker.main_stream.poll(1))
    reader.feed(b"".join(pieces))
    reader.feed(b"")
    return client
