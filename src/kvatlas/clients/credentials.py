"""How we prove ourselves to another server, and how it does to us."""

import functools
import ssl
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Credentials:
    bearer: str | None = field(default=None, repr=False)
    authorities: str | None = None
    """A PEM file of certificates to trust, besides the system's."""
    server_name: str | None = None
    """What its certificate must name, if it is reached by an address."""

    @property
    def headers(self) -> dict[str, str]:
        return {} if self.bearer is None else {"authorization": f"Bearer {self.bearer}"}

    @property
    def tls(self) -> ssl.SSLContext:
        """Raises OSError if the authorities cannot be read."""
        return _context(self.authorities, self.server_name)


class _Context(ssl.SSLContext):
    server_name: str | None = None

    def wrap_bio(self, *buffers: Any, **options: Any) -> ssl.SSLObject:
        options["server_hostname"] = self.server_name or options.get("server_hostname")
        return super().wrap_bio(*buffers, **options)


@functools.cache
def _context(authorities: str | None, server_name: str | None) -> ssl.SSLContext:
    context = _Context(ssl.PROTOCOL_TLS_CLIENT)
    context.server_name = server_name
    context.load_default_certs()
    if authorities is not None:
        context.load_verify_locations(authorities)
    return context


ANONYMOUS = Credentials()
