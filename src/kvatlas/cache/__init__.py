"""This package is a prefix cache for inference engines. It hands out page and slot numbers.

The engine owns the tensors. A block is a range of token positions, and a page is the memory that
holds one block for one group of layers. A slot holds the state of a group of recurrent layers. A
boundary is a position that is a multiple of the match unit, and every hit ends on a boundary.

An engine uses `PrefixCache` and one `Lease` for each sequence. Behind those two classes:

- `CacheState` is what all leases share. It has a `RadixTree` of the cached tokens, and for each
  layer group a `GroupCache`, which inserts and evicts the pages of a `GroupPool`.
- `Allocation` is what one running lease has pinned. It has a `BlockTable` for each attention group
  and a `StateSlots` for each recurrent group.
"""

from kvatlas.cache.cache import PrefixCache, Usage
from kvatlas.cache.groups import FullAttention, Group, RecurrentState, SlidingWindow
from kvatlas.cache.lease import Lease, LeaseError
from kvatlas.cache.steps import NO_PAGE, Copy, Save, Step
from kvatlas.events.model import Tier
from kvatlas.events.trtllm_encoder import TrtllmEvents

__all__ = [
    "NO_PAGE",
    "Copy",
    "FullAttention",
    "Group",
    "Lease",
    "LeaseError",
    "PrefixCache",
    "RecurrentState",
    "Save",
    "SlidingWindow",
    "Step",
    "Tier",
    "TrtllmEvents",
    "Usage",
]
