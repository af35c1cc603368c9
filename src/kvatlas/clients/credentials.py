"""The bearer token and the TLS settings with which kvatlas connects to another server."""

import functools
import ssl
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Credentials:
    """What authenticates kvatlas to a server, and the server to kvatlas."""

    bearer: str | None = field(default=None, repr=False)
    ca_file: str | None = None
    """The path of a PEM file with certificates to trust, in addition to the system's."""
    server_name: str | None = None
    """The host name that the server's certificate must have, if the URL has an IP address."""

    @property
    def headers(self) -> dict[str, str]:
        return {} if self.bearer is None else {"authorization": f"Bearer {self.bearer}"}

    @property
    def tls(self) -> ssl.SSLContext:
        """The TLS context. Getting it raises OSError if the `authorities` file cannot be read."""
        return _tls_context(self.ca_file, self.server_name)


class _ServerNameContext(ssl.SSLContext):
    """A TLS context that verifies `server_name`, if it is set, in place of the URL's host."""

    server_name: str | None = None

    def wrap_bio(self, *buffers: Any, **options: Any) -> ssl.SSLObject:
        options["server_hostname"] = self.server_name or options.get("server_hostname")
        return super().wrap_bio(*buffers, **options)


@functools.cache
def _tls_context(ca_file: str | None, server_name: str | None) -> ssl.SSLContext:
    context = _ServerNameContext(ssl.PROTOCOL_TLS_CLIENT)
    context.server_name = server_name
    context.load_default_certs()
    if ca_file is not None:
        context.load_verify_locations(ca_file)
    return context


ANONYMOUS = Credentials()
