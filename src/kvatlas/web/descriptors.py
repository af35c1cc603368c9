"""Notices that a server is running out of file descriptors, while it can still tell clients so."""

import asyncio
import logging
import resource

from kvatlas.warn_once import WarnOnce

_USABLE_SHARE = 0.95
"""Clients get only this share of the file descriptors, so that the rest can still be told why."""
_PLENTY = 2000
_UNCHECKED_CONNECTIONS = 15
"""This many connections go unchecked after a check that has found plenty of descriptors free."""
_WARNING = WarnOnce(logging.getLogger(__name__))


class DescriptorCheck:
    """Checks the new connections of one server. A check costs about a tenth of an accept."""

    def __init__(self) -> None:
        self._skips_left = 0

    def lacks_descriptors(self, transport: asyncio.BaseTransport) -> bool:
        """Tell whether a new connection has taken one of the last file descriptors, and log that.

        The system gives out the lowest free descriptor, so its number shows how many are in use.
        """
        if self._skips_left:
            self._skips_left -= 1
            return False
        limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        sock = transport.get_extra_info("socket")
        if sock is None or limit < 0:
            return False
        usable = limit * _USABLE_SHARE - sock.fileno()
        if usable >= _PLENTY:
            self._skips_left = _UNCHECKED_CONNECTIONS
        if usable > 0:
            return False
        _WARNING.warn(
            f"clients are refused, because nearly all {limit} file descriptors are in use; "
            "raise the limit with ulimit -n"
        )
        return True
