"""An engine-side prefix cache. It hands out page and slot numbers, and holds no tensors."""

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
