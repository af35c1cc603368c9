"""A server tidies its indexes between other work, so that memory is freed when no events come."""

import asyncio
import weakref

from kvatlas.index import Index

CHECK_SECONDS = 1.0

_watched: weakref.WeakSet[Index] = weakref.WeakSet()


def keep_tidy(index: Index) -> None:
    """Tidy an index on the running event loop, until it has no workers and nothing left to free.

    The index stays alive until then, because dropping it would free all its memory in one pause.
    """
    if index not in _watched:
        _watched.add(index)
        asyncio.get_running_loop().call_later(CHECK_SECONDS, _tidy, index)


def _tidy(index: Index) -> None:
    loop = asyncio.get_running_loop()
    if index.tidy():
        loop.call_soon(_tidy, index)
    elif index.has_workers():
        loop.call_later(CHECK_SECONDS, _tidy, index)
    else:
        _watched.remove(index)
