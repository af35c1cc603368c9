"""The HTTP client that reaches workers."""

import io
import os

import aiohttp

CONNECT_SECONDS = 5


def new_session() -> aiohttp.ClientSession:
    """It adds nothing of its own to a request, and sets no limit on how long an answer takes."""
    return aiohttp.ClientSession(
        # vLLM closes idle connections after 5 s; reusing one just then would fail a request.
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=3),
        timeout=aiohttp.ClientTimeout(total=None, sock_connect=CONNECT_SECONDS),
        cookie_jar=aiohttp.DummyCookieJar(),
        auto_decompress=False,
        skip_auto_headers=["Accept-Encoding", "User-Agent"],
    )


def as_payload(body: bytes) -> bytes | io.BytesIO:
    """A large body is sent in pieces, so that it does not hold up the loop."""
    return body if len(body) <= 256 << 10 else io.BytesIO(body)


def describe(error: Exception) -> str:
    if isinstance(error, aiohttp.ClientConnectorError):
        cause = error.os_error
        plain = cause.errno and cause.errno > 0 and not isinstance(error, aiohttp.ClientSSLError)
        return f"cannot connect: {os.strerror(cause.errno or 0) if plain else cause}"
    return str(error) or type(error).__name__
