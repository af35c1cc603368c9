"""How the engines differ, as far as the index must know."""

from typing import NamedTuple


class Engine(NamedTuple):
    partial_blocks: bool = False
    """Its hybrids publish a prompt's tail without the tokens before it."""
    scoped_offloads: bool = False
    """Its stores on slower tiers state the salt."""
    loads_after_device: bool = False
    """It finds its hit on the device, and only then asks the slower tiers to continue that."""
    adapter_versions: bool = False
    """It can serve several versions of an adapter at once, so a new one ends no other."""
    unusable: str | None = None
    """Why its events cannot be used, if they cannot."""


VLLM = Engine(partial_blocks=True, loads_after_device=True)
KVATLAS = Engine(scoped_offloads=True, adapter_versions=True)
ENGINES = {
    "vllm": VLLM,
    "kvatlas": KVATLAS,
    "sglang": Engine(scoped_offloads=True),
    "trtllm": Engine(
        unusable="TensorRT-LLM's events may omit the adapter and the salt, so they are not used"
    ),
}
