"""Taking a worker's blocks through a journal, without I/O."""

from kvatlas import Index
from kvatlas.index.journal.journal import StreamJournal
from kvatlas.index.recovery.readers import RecoverReader
from kvatlas.index.recovery.sources import RecoverySourceKind
from tests.support.wire import Fed


def journalled(capacity=100, scheme="deepinfra", **options):
    """A relay does not know the model's name."""
    relay = Fed(Index(salt_scheme=scheme), model="", **options)
    return relay, StreamJournal(relay.index.worker("w"), capacity)


def recovered(text, scheme="deepinfra", **options):
    follower = Fed(Index(salt_scheme=scheme), sources=[RecoverySourceKind.RECOVER], **options)
    worker = follower.index.worker("w")
    reader = RecoverReader(worker, worker.main_stream.poll(1))
    reader.feed(b"".join(text))
    reader.feed(b"")
    return follower
