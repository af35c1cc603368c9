"""The workers' addresses in the form `IP:PORT`, which is the only one that Envoy takes."""

import asyncio
import socket
import time
from collections.abc import Collection
from urllib.parse import urlsplit
from weakref import WeakKeyDictionary

from kvatlas.clients.upstream import UpstreamError, UpstreamFault
from kvatlas.gateway.fleet_copy import FleetCopy, WorkerCopy

_LOOKUP_SECONDS = 30.0
"""The address of a worker that has a host name is looked up again after this long."""


class Addresses:
    def __init__(self, fleet: FleetCopy) -> None:
        self._fleet = fleet
        self._known: WeakKeyDictionary[WorkerCopy, tuple[str, float]] = WeakKeyDictionary()

    async def of(self, worker: WorkerCopy) -> str:
        """Return a worker's address, or raise UpstreamError."""
        address, expires_at = self._known.get(worker, ("", 0.0))
        if time.monotonic() < expires_at:
            return address
        url = urlsplit(worker.base_url)
        port = url.port or (443 if url.scheme == "https" else 80)
        try:
            loop = asyncio.get_running_loop()
            found = await loop.getaddrinfo(url.hostname, port, type=socket.SOCK_STREAM)
        except OSError as error:
            message = f"its name cannot be resolved: {error}"
            raise UpstreamError(UpstreamFault.CONNECT_FAILED, message) from None
        family, *_, (host, *_) = min(found, key=lambda one: one[0] != socket.AF_INET)
        address = f"{host}:{port}" if family == socket.AF_INET else f"[{host}]:{port}"
        self._known[worker] = address, time.monotonic() + _LOOKUP_SECONDS
        return address

    async def workers_at(self, addresses: Collection[str]) -> frozenset[str]:
        """Return the URLs of the workers that are up at these addresses, which may lack ports."""
        wanted = frozenset(addresses)
        urls = []
        for worker in [one for one in self._fleet.workers.values() if one.is_up]:
            try:
                address = await self.of(worker)
            except UpstreamError:
                continue
            if address in wanted or address.rpartition(":")[0].strip("[]") in wanted:
                urls.append(worker.url)
        return frozenset(urls)
