"""An `Endpoint` says where a stream of events is, and which side of the connection listens."""

import re
from dataclasses import dataclass
from enum import Enum, auto
from urllib.parse import urlsplit

_TCP = re.compile(r"(\*|[\w.-]+|\[[\w:.%]+\]):([0-9]{1,5})", re.ASCII)


class Side(Enum):
    """This says what the subscriber does with an address."""

    CONNECT = auto()
    BIND = auto()
    EITHER = auto()
    """The subscriber binds the address if it is free and local, and otherwise connects to it.

    vLLM reports an address that it connects to just like an address that it has bound. This choice
    is safe only while the engine runs, since the subscriber could otherwise take the port that the
    engine is about to bind.
    """
    POLL = auto()
    """The subscriber polls the address, which is the URL of TensorRT-LLM's `/kv_cache_events`."""


@dataclass(frozen=True, slots=True)
class Endpoint:
    """This is a checked ZMQ address or URL, with the side that the subscriber takes."""

    address: str
    side: Side
    pod: str | None = None
    """On a socket that several engines connect to, this is the engine's name in the topic."""

    @classmethod
    def of_events(cls, text: str, default: Side, pod: str | None = None) -> "Endpoint":
        """Parse a ZMQ address or a URL to poll. `pod` is kept only if the subscriber binds."""
        if text.strip().lower().startswith(("http://", "https://")):
            base = base_url(check_url(text.strip())).removesuffix("/kv_cache_events")
            return cls(f"{base}/kv_cache_events", Side.POLL)
        if pod and default is Side.EITHER:
            default = Side.BIND
        endpoint = cls.parse(text, default)
        if pod and endpoint.side is Side.BIND:
            return cls(endpoint.address, Side.BIND, pod)
        return endpoint

    @classmethod
    def parse(cls, text: str, default: Side) -> "Endpoint":
        """Read `[bind:|connect:]tcp://HOST:PORT` or `ipc://PATH`. The host `*` implies `bind:`."""
        address = text.strip()
        stated = None
        for side in (Side.BIND, Side.CONNECT):
            prefix = f"{side.name.lower()}:"
            if address.lower().startswith(prefix):
                address = address[len(prefix) :]
                stated = side
        scheme, separator, rest = address.partition("://")
        if not separator:
            raise _invalid(text, "missing scheme")
        if scheme.lower() == "ipc" and rest:
            # Binding would silently replace the engine's socket file.
            return cls(f"ipc://{rest}", stated or Side.CONNECT)
        parts = _TCP.fullmatch(rest)
        if scheme.lower() != "tcp" or not parts or not 0 < int(parts[2]) < 65536:
            raise _invalid(text, "expected tcp://HOST:PORT or ipc://PATH")
        host = parts[1]
        side = stated or default
        if host == "*":
            if stated is Side.CONNECT:
                raise _invalid(text, "cannot connect to *; name the engine's host")
            side = Side.BIND
        elif side is not Side.CONNECT and host == "localhost":
            host = "127.0.0.1"  # ZMQ resolves no names when it binds.
        elif side is Side.EITHER and host == "0.0.0.0":
            host = "127.0.0.1"  # A connection to 0.0.0.0 arrives at this address.
        return cls(f"tcp://{host}:{int(parts[2])}", side)

    def of_rank(self, rank: int) -> "Endpoint":
        """Return a rank's endpoint. vLLM's data-parallel ranks publish on consecutive ports."""
        if not self.address.startswith("tcp://"):
            return self
        start, _, port = self.address.rpartition(":")
        return Endpoint(f"{start}:{int(port) + rank}", self.side, self.pod)


def check_url(url: str) -> str:
    """Return an HTTP URL unchanged, or raise ValueError if it cannot name a server."""
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        valid = False
    if not valid or not url.isprintable() or " " in url or parts.query or parts.fragment:
        raise ValueError(f"expected a URL such as http://10.0.0.5:8000, not {redact(url)!r}")
    if parts.username is not None:
        raise ValueError("a URL is shown to clients and in logs, so it cannot hold a password")
    return url


def redact(text: str) -> str:
    """Prepare an address for an error message, by hiding what may be a password or an API key."""
    return re.sub(r"(?is)(?<=//).+(?=@)|(?<=\S)[\s=].*|(?<=key).+", "...", text)


def base_url(url: str) -> str:
    """Return a server's root URL. Users often add `/v1`, as they would for an OpenAI client."""
    scheme, separator, rest = url.partition("://")
    root = f"{scheme.lower()}://{rest}" if separator else url
    return root.rstrip("/").removesuffix("/v1")


def _invalid(text: str, reason: str) -> ValueError:
    return ValueError(f"invalid ZMQ endpoint `{redact(text)}`: {reason}")
