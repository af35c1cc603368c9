"""Starting warm from another replica's dump."""

import asyncio
import logging
from collections.abc import Callable, Collection, Sequence

import aiohttp

from kvatlas.clients.credentials import Credentials
from kvatlas.clients.session import new_session
from kvatlas.events.model import MalformedError
from kvatlas.feeds.recovery import chunks
from kvatlas.feeds.subscription import Subscription
from kvatlas.feeds.time_slicing import turn
from kvatlas.index.recovery.readers import PeerReader
from kvatlas.index.worker_index import WorkerIndex

TIMEOUT = aiohttp.ClientTimeout(sock_connect=2, sock_read=10)

_log = logging.getLogger(__name__)
_HANDSHAKE_SECONDS, _LAG_SECONDS = 1.5, 0.1


async def copy_from_peers(
    peers: Sequence[str],
    credentials: Credentials,
    subscribers: Collection[Subscription],
    find: Callable[[str, int, int], WorkerIndex | None],
) -> None:
    """Each peer is asked for what those before it lacked. One that fails costs only a warning.

    We subscribe first, so that the live batches that are held meanwhile continue the dump.
    """
    if not peers or not subscribers:
        return
    waits = [asyncio.create_task(subscriber.connected.wait()) for subscriber in subscribers]
    await asyncio.wait(waits, timeout=_HANDSHAKE_SECONDS)
    for wait in waits:
        wait.cancel()
    # Blocks that no stream keeps up to date would go stale.
    followed = [subscriber.worker for subscriber in subscribers if subscriber.connected.is_set()]
    cold = {worker for worker in followed if worker.main.last is None or worker.main.rank.doubt}
    async with new_session(credentials, TIMEOUT) as session:
        for peer in peers:
            if cold:
                cold -= await _copy(session, peer, cold, find)


async def _copy(
    session: aiohttp.ClientSession,
    peer: str,
    workers: set[WorkerIndex],
    find: Callable[[str, int, int], WorkerIndex | None],
) -> set[WorkerIndex]:
    fetches = {worker: worker.main.expect_peer() for worker in workers}
    reader, why = PeerReader(fetches, find), "its dump does not have this worker"
    try:
        await asyncio.sleep(_LAG_SECONDS)  # so that the peer has what came before we subscribed
        async with session.get(f"{peer.rstrip('/')}/dump", allow_redirects=False) as response:
            async for chunk in chunks(response):
                await turn()
                reader.feed(chunk)
        _log.info("copied %d of %d streams from %s", len(reader.loaded), len(workers), peer)
    except (aiohttp.ClientError, OSError, MalformedError) as error:
        why = str(error) or type(error).__name__
        _log.warning("cannot copy the blocks of the peer %s: %s", peer, why)
    finally:
        for worker, fetch in fetches.items():
            worker.main.failed(fetch, why)  # does nothing once it has ended
    return reader.loaded
