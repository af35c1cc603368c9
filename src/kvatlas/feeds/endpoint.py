"""Where a stream of events is, and which side listens."""

import re
from dataclasses import dataclass
from enum import Enum, auto
from urllib.parse import urlsplit

_TCP = re.compile(r"(\*|[\w.-]+|\[[\w:.%]+\]):([0-9]{1,5})", re.ASCII)


class Side(Enum):
    CONNECT = auto()
    BIND = auto()
    EITHER = auto()
    """Bind if the address is free and on this machine, else connect.

    vLLM reports an address that it connects to just like one that it has bound. This is only safe
    while the engine runs, or we could take the port that it is about to bind.
    """
    POLL = auto()
    """It is the URL of TensorRT-LLM's `/kv_cache_events`."""


@dataclass(frozen=True, slots=True)
class Endpoint:
    address: str
    side: Side
    pod: str | None = None
    """Its name in the topic, on a socket that several engines connect to."""

    @classmethod
    def of_events(cls, text: str, default: Side, pod: str | None = None) -> "Endpoint":
        """Like `parse`, but it may also be a URL. A pod counts only where we bind."""
        if text.strip().lower().startswith(("http://", "https://")):
            base = base_url(check_url(text.strip())).removesuffix("/kv_cache_events")
            return cls(f"{base}/kv_cache_events", Side.POLL)
        found = cls.parse(text, Side.BIND if pod and default is Side.EITHER else default)
        return cls(found.address, found.side, pod if pod and found.side is Side.BIND else None)

    @classmethod
    def parse(cls, text: str, default: Side) -> "Endpoint":
        """Read `[bind:|connect:]tcp://HOST:PORT` or `ipc://PATH`. The host `*` implies `bind:`."""
        address, stated = text.strip(), None
        for side in (Side.BIND, Side.CONNECT):
            if address.lower().startswith(prefix := f"{side.name.lower()}:"):
                address, stated = address[len(prefix) :], side
        scheme, separator, rest = address.partition("://")
        if not separator:
            raise _invalid(text, "missing scheme")
        if scheme.lower() == "ipc" and rest:
            # Binding would silently replace the engine's socket file.
            return cls(f"ipc://{rest}", stated or Side.CONNECT)
        parts = _TCP.fullmatch(rest)
        if scheme.lower() != "tcp" or not parts or not 0 < int(parts[2]) < 65536:
            raise _invalid(text, "expected tcp://HOST:PORT or ipc://PATH")
        host, side = parts[1], stated or default
        if host == "*":
            if stated is Side.CONNECT:
                raise _invalid(text, "cannot connect to *; name the engine's host")
            side = Side.BIND
        elif side is not Side.CONNECT and host == "localhost":
            host = "127.0.0.1"  # ZMQ resolves no names when it binds
        elif side is Side.EITHER and host == "0.0.0.0":
            host = "127.0.0.1"  # where a connection to 0.0.0.0 arrives
        return cls(f"tcp://{host}:{int(parts[2])}", side)

    def of_rank(self, rank: int) -> "Endpoint":
        """vLLM's data-parallel ranks publish on consecutive ports."""
        start, _, port = self.address.rpartition(":")
        if not self.address.startswith("tcp://"):
            return self
        return Endpoint(f"{start}:{int(port) + rank}", self.side, self.pod)


def check_url(url: str) -> str:
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid or not url.isprintable() or " " in url or parts.query or parts.fragment:
        raise ValueError(f"expected a URL such as http://10.0.0.5:8000, not {redact(url)!r}")
    if parts.username is not None:
        raise ValueError("a URL is shown to clients and in logs, so it cannot hold a password")
    return url


def redact(text: str) -> str:
    """For an error: without what may be a password, or a key that has slipped in."""
    return re.sub(r"(?is)(?<=//).+(?=@)|(?<=\S)[\s=].*|(?<=key).+", "...", text)


def base_url(url: str) -> str:
    """People also give the URL that they would give an OpenAI client."""
    return url.rstrip("/").removesuffix("/v1")


def _invalid(text: str, why: str) -> ValueError:
    return ValueError(f"invalid ZMQ endpoint `{redact(text)}`: {why}")
