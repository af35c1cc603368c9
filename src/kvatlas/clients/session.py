"""Makes the aiohttp sessions for kvatlas's own calls, and puts their errors into words."""

import errno
import io
import os
import ssl

import aiohttp

from kvatlas.clients.credentials import ANONYMOUS, Credentials

CONNECT_SECONDS = 5
KEEP_ALIVE_SECONDS = 3
"""vLLM closes an idle connection after 5 s, and a request sent just then would fail."""

_CONNECT_TIMEOUT_ONLY = aiohttp.ClientTimeout(total=None, sock_connect=CONNECT_SECONDS)
_MAX_SINGLE_WRITE_BYTES = 256 << 10
_LOCAL_RESOURCE_ERRORS = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)


def new_session(
    credentials: Credentials = ANONYMOUS, timeout: aiohttp.ClientTimeout = _CONNECT_TIMEOUT_ONLY
) -> aiohttp.ClientSession:
    """Return a session that adds the credentials to a request, but no cookies or compression."""
    has_tls_settings = credentials.ca_file or credentials.server_name
    tls = credentials.tls if has_tls_settings else True
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEP_ALIVE_SECONDS, ssl=tls),
        timeout=timeout,
        headers=credentials.headers,
        cookie_jar=aiohttp.DummyCookieJar(),
        auto_decompress=False,
        skip_auto_headers=["Accept-Encoding", "User-Agent"],
    )


def as_payload(body: bytes) -> bytes | io.BytesIO:
    """Wrap a large body so that aiohttp sends it in pieces, and does not block the event loop."""
    return body if len(body) <= _MAX_SINGLE_WRITE_BYTES else io.BytesIO(body)


def is_out_of_resources(error: Exception) -> bool:
    """Tell whether an error shows that this process has run out of file descriptors or memory."""
    return getattr(error, "errno", None) in _LOCAL_RESOURCE_ERRORS


def describe_error(error: Exception) -> str:
    """Return a short message for an error that an aiohttp request has raised."""
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        return cannot_connect(error.certificate_error)
    if isinstance(error, aiohttp.ClientConnectorError):
        return cannot_connect(error.os_error)
    return str(error) or type(error).__name__


def cannot_connect(cause: Exception) -> str:
    """Return a short message for the error that has prevented a connection."""
    if isinstance(cause, ssl.SSLCertVerificationError):
        return f"its certificate is refused ({cause.verify_message}); give kvatlas --ca-file"
    # The numbers of TLS errors, and the negative ones of DNS errors, are not the system's.
    if isinstance(cause, OSError) and not isinstance(cause, ssl.SSLError):
        number = cause.errno or 0
        if number > 0:
            return f"cannot connect: {os.strerror(number)}"
    return f"cannot connect: {str(cause) or 'no answer'}"
