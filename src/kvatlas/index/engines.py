"""How the engines differ, as far as the index must know."""

from typing import NamedTuple

from kvatlas.events.sglang import SglangDecoder
from kvatlas.events.trtllm import TrtllmDecoder
from kvatlas.events.vllm import VllmDecoder


class Engine(NamedTuple):
    decoder: type[VllmDecoder] = VllmDecoder
    partial_blocks: bool = False
    """Its hybrids publish a prompt's tail without the tokens before it."""
    short_blocks: bool = False
    """It publishes a sequence's last block with the tokens that it has."""
    counts_copies: bool = True
    """If not, one removal undoes any number of stores."""
    only_windows: bool = False
    """Every group is a window, under any number, and publishes all its blocks with their tokens."""
    scoped_offloads: bool = False
    """Its stores on slower tiers show their scope."""
    loads_after_device: bool = False
    """It finds its hit on the device, and only then asks the slower tiers to continue that."""
    adapter_versions: bool = False
    """It can serve several versions of an adapter at once, so a new one ends no other."""


VLLM = Engine(partial_blocks=True, loads_after_device=True)
KVATLAS = Engine(scoped_offloads=True, adapter_versions=True)
TRTLLM = Engine(
    TrtllmDecoder, short_blocks=True, counts_copies=False, only_windows=True, scoped_offloads=True
)
ENGINES = {
    "vllm": VLLM,
    "sglang": Engine(SglangDecoder, scoped_offloads=True),
    "trtllm": TRTLLM,
    "kvatlas": KVATLAS,
}
