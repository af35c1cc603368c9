"""A new replica starts with a warm index by loading the dump of another replica."""

import asyncio
import logging
from collections.abc import Collection, Sequence

import aiohttp

from kvatlas.clients.credentials import Credentials
from kvatlas.clients.session import new_session
from kvatlas.events.model import MalformedError
from kvatlas.feeds.recovery import body_chunks
from kvatlas.feeds.subscription import Subscription
from kvatlas.feeds.time_slicing import wait_for_slice
from kvatlas.index.recovery.readers import FindWorker, PeerReader
from kvatlas.index.worker_index import WorkerIndex

TIMEOUT = aiohttp.ClientTimeout(sock_connect=2, sock_read=10)

_log = logging.getLogger(__name__)
_HANDSHAKE_SECONDS = 1.5
_PEER_LAG_SECONDS = 0.1


async def copy_from_peers(
    peers: Sequence[str],
    credentials: Credentials,
    subscribers: Collection[Subscription],
    find: FindWorker,
) -> None:
    """Load the blocks of the subscribed workers from the peers' dumps.

    Each peer supplies the workers that the peers before it lacked. A peer that fails causes only a
    warning. The subscriptions connect first, so that their buffered live batches continue the dump.
    """
    if not peers or not subscribers:
        return
    waits = [asyncio.create_task(subscriber.connected.wait()) for subscriber in subscribers]
    await asyncio.wait(waits, timeout=_HANDSHAKE_SECONDS)
    for wait in waits:
        wait.cancel()
    # A worker that is not connected is left out, since no events would keep its blocks up to date.
    connected = [subscriber.worker for subscriber in subscribers if subscriber.connected.is_set()]
    cold = {worker for worker in connected if not worker.main_stream.has_complete_history}
    async with new_session(credentials, TIMEOUT) as session:
        for peer in peers:
            if cold:
                cold -= await _copy_from_peer(session, peer, cold, find)


async def _copy_from_peer(
    session: aiohttp.ClientSession, peer: str, workers: set[WorkerIndex], find: FindWorker
) -> set[WorkerIndex]:
    """Load one peer's dump, and return those of the workers that it had."""
    fetches = {worker: worker.main_stream.expect_peer() for worker in workers}
    reader = PeerReader(fetches, find)
    cause = "its dump does not have this worker"
    try:
        # The pause lets the peer apply the batches that came before this replica subscribed.
        await asyncio.sleep(_PEER_LAG_SECONDS)
        async with session.get(f"{peer.rstrip('/')}/dump", allow_redirects=False) as response:
            async for chunk in body_chunks(response):
                await wait_for_slice()
                reader.feed(chunk)
        _log.info("copied %d of %d streams from %s", len(reader.loaded), len(workers), peer)
    except (aiohttp.ClientError, OSError, MalformedError) as error:
        cause = str(error) or type(error).__name__
        _log.warning("cannot copy the blocks of the peer %s: %s", peer, cause)
    finally:
        for worker, fetch in fetches.items():
            worker.main_stream.on_fetch_failed(fetch, cause)  # A completed fetch ignores this.
    return reader.loaded
