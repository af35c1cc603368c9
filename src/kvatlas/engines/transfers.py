"""How engines move KV cache between workers: their roles, and the fields that ask for a transfer.

In a handoff, a prefiller computes the prompt and a decoder generates the answer. In a pull, one
worker fetches a prefix from a peer and does the rest itself. docs/transfers.md describes both.
"""

from collections.abc import Callable
from enum import StrEnum
from typing import Any, NamedTuple

from msgspec import Struct

from kvatlas.api.route import Route
from kvatlas.api.transfers import Hazard

Fields = dict[str, Any]
"""Members that are added to a request's JSON body."""

DEFAULT_LEASE_SECONDS = 30.0


class Role(StrEnum):
    PREFILL = "prefill"
    DECODE = "decode"
    BOTH = "both"


class PeerAddress(NamedTuple):
    """The address at which a worker's first rank hands its blocks to other workers."""

    host: str
    port: int

    def of_rank(self, rank: int | None) -> "PeerAddress":
        return PeerAddress(self.host, self.port + (rank or 0))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class TransferSetup(Struct, frozen=True, kw_only=True):
    """The transfers that one running server has been set up for."""

    role: Role = Role.BOTH
    has_handoffs: bool | None = None
    """The server can take part in handoffs. It is None if the server does not show that."""
    lease_seconds: float = DEFAULT_LEASE_SECONDS
    """How long a prefiller keeps a prompt's blocks for a decoder that has not asked for them."""
    bootstrap: PeerAddress | None = None
    """Where decoders meet this prefiller, if both legs of a handoff are sent at once."""
    pulls: bool = False
    peer: PeerAddress | None = None


class SequentialHandoff(Struct, frozen=True, kw_only=True):
    """A protocol in which the prefiller's answer tells the decoder where the blocks are.

    Both kinds of worker can also serve a request alone.
    """

    prefill_fields: Fields
    decode_fields: Callable[[bytes], Fields | None]
    """Reads the prefiller's answer. It returns None if the answer has no usable parameters."""
    release_request: Callable[[Fields], tuple[Route, Fields]]
    """Gives the request that makes a decoder free the blocks of a handoff without reading them."""
    prefiller_releases: bool = False
    """The prefiller itself also takes that request."""
    skips_last_token: bool = False
    """If a model has recurrent state, the prefiller looks up the prompt without its last token."""
    loses_window_edge: bool = False
    """The prefiller frees a block that has just left a sliding window, before handing off.

    The decoder computes the prompt's last token again, still needs that block, and reads another.
    """
    safe_hazards: frozenset[Hazard] = frozenset()


class ConcurrentHandoff(Struct, frozen=True, kw_only=True):
    """A protocol in which both workers get the same body at once, and then find each other.

    Neither kind of worker can serve a request alone.
    """

    fields: Callable[[PeerAddress, int | None], Fields]
    """Gives new fields for both legs, from the prefiller's bootstrap address and its rank."""
    rank_field: str
    """The field that steers the first leg to that rank. On another rank it would wait in vain."""
    overriding_headers: tuple[str, ...] = ()
    """The headers with which a client could replace those fields."""
    safe_hazards: frozenset[Hazard] = frozenset()


HandoffProtocol = SequentialHandoff | ConcurrentHandoff


class PullProtocol(Struct, frozen=True, kw_only=True):
    fields: Callable[[PeerAddress], Fields]
    """Gives new fields that make a worker pull from the peer at this address."""
    host_tier_only: bool
    """A peer hands out only the blocks in its host tier."""
    safe_hazards: frozenset[Hazard] = frozenset()
