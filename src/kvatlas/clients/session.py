"""The HTTP client that reaches workers."""

import io
import os
import ssl

import aiohttp

from kvatlas.clients.credentials import ANONYMOUS, Credentials

CONNECT_SECONDS = 5
KEEP_ALIVE_SECONDS = 3
"""vLLM closes idle connections after 5 s; reusing one just then would fail a request."""

_PATIENT = aiohttp.ClientTimeout(total=None, sock_connect=CONNECT_SECONDS)


def new_session(
    credentials: Credentials = ANONYMOUS, timeout: aiohttp.ClientTimeout = _PATIENT
) -> aiohttp.ClientSession:
    """It adds nothing but the credentials to a request."""
    tls = credentials.tls if credentials.authorities or credentials.server_name else True
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEP_ALIVE_SECONDS, ssl=tls),
        timeout=timeout,
        headers=credentials.headers,
        cookie_jar=aiohttp.DummyCookieJar(),
        auto_decompress=False,
        skip_auto_headers=["Accept-Encoding", "User-Agent"],
    )


def as_payload(body: bytes) -> bytes | io.BytesIO:
    """A large body is sent in pieces, so that it does not hold up the loop."""
    return body if len(body) <= 256 << 10 else io.BytesIO(body)


def describe_error(error: Exception) -> str:
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        return cannot_connect(error.certificate_error)
    if isinstance(error, aiohttp.ClientConnectorError):
        return cannot_connect(error.os_error)
    return str(error) or type(error).__name__


def cannot_connect(cause: Exception) -> str:
    if isinstance(cause, ssl.SSLCertVerificationError):
        return f"its certificate is refused ({cause.verify_message}); give kvatlas --ca-file"
    if (
        isinstance(cause, OSError)
        and not isinstance(cause, ssl.SSLError)
        and (cause.errno or 0) > 0
    ):
        return f"cannot connect: {os.strerror(cause.errno or 0)}"
    return f"cannot connect: {str(cause) or 'no answer'}"
