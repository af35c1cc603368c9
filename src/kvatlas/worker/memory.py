"""The tensors behind the cache's page and slot numbers."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kvatlas.cache import NO_PAGE, Copy, FullAttention, Group, RecurrentState, SlidingWindow, Step
from kvatlas.scope import Prompt
from kvatlas.worker.model.config import Config, Mixer
from kvatlas.worker.model.mamba import state_size
from kvatlas.worker.model.network import Network
from kvatlas.worker.model.weights import Array

DEFAULT_BYTES = 1 << 30
_DEFAULT_TOKENS, _DEFAULT_SLOTS = 1 << 18, 256
"""More than these is of no use to a model as small as the built-in ones."""
_MAX_COUNT = 1 << 24


@dataclass(frozen=True)
class Sizes:
    block_size: int = 16
    device_bytes: int | None = None
    host_bytes: int = 0
    pages: int | None = None
    """Of each attention group, whatever `device_bytes` says."""


class Export(NamedTuple):
    """What another engine needs to go on after `prefix`."""

    prefix: Prompt
    blocks: list[dict[int, Array]]
    """For each group, pages by their block's number, or the state under 0."""


def _shape(config: Config, kind: Mixer, count: int, block_size: int) -> tuple[int, ...]:
    """Pages are not the first axis, so that gathering a head's gives its keys in order."""
    layers = config.mixers.count(kind)
    if kind is Mixer.MAMBA:
        return layers, count, state_size(config)
    return layers, 2, config.num_key_value_heads, count, block_size, config.head_dim


def plan_groups(network: Network, sizes: Sizes) -> list[Group]:
    """A hybrid gives half of each tier to states."""
    config, block = network.config, sizes.block_size
    each = {kind: 4 * math.prod(_shape(config, kind, 1, block)) for kind in network.groups}
    slot = each.pop(Mixer.MAMBA, 0)

    def divide(total: int, most_pages: int, most_slots: int) -> tuple[int, int]:
        slots = min(total // (2 if each else 1) // slot, most_slots) if slot else 0
        return min((total - slots * slot) // (sum(each.values()) or 1), most_pages), slots

    if sizes.device_bytes is None:
        pages, slots = divide(DEFAULT_BYTES, -(-_DEFAULT_TOKENS // block), _DEFAULT_SLOTS)
    else:
        pages, slots = divide(sizes.device_bytes, _MAX_COUNT, _MAX_COUNT)
    pages = sizes.pages or pages
    host_pages, host_slots = divide(sizes.host_bytes, _MAX_COUNT, _MAX_COUNT)
    if not pages or (slot and not slots):
        raise ValueError("the cache has no room for one block; raise --kv-cache-memory-bytes")
    groups: list[Group] = []
    for kind in network.groups:
        if kind is Mixer.FULL:
            groups.append(FullAttention(block, pages, host_pages=host_pages))
        elif kind is Mixer.WINDOW:
            groups.append(SlidingWindow(config.sliding_window, block, pages, host_pages=host_pages))
        else:
            groups.append(RecurrentState(slots, host_slots=host_slots))
    return groups


class Memory:
    def __init__(self, network: Network, groups: Iterable[Group]) -> None:
        self.device: list[Array] = []
        self._by_page: list[list[Array]] = []
        """For each group and tier, a view with the pages first."""
        for kind, group in zip(network.groups, groups, strict=True):
            if isinstance(group, RecurrentState):
                counts, block, axis = (group.slots, group.host_slots), 0, 1
            else:
                counts, block, axis = (group.pages, group.host_pages), group.block_size, 3
            tiers = [np.zeros(_shape(network.config, kind, n, block), np.float32) for n in counts]
            self.device.append(tiers[0])
            self._by_page.append([np.moveaxis(tier, axis, 0) for tier in tiers])

    def copy(self, copies: Iterable[Copy]) -> None:
        for copy in copies:
            tiers = self._by_page[copy.group]
            tiers[copy.target_tier][copy.targets] = tiers[copy.source_tier][copy.sources]

    def save(self, step: Step) -> None:
        for save in step.saves:
            slots = self._by_page[save.group][0]
            slots[save.slot] = slots[step.pages[save.group][0]]

    def read(self, step: Step) -> list[dict[int, Array]]:
        """What a step would start from, once its copies have run."""
        return [
            {n: tiers[0][page].copy() for n, page in enumerate(table.tolist()) if page != NO_PAGE}
            for tiers, table in zip(self._by_page, step.pages, strict=True)
        ]

    def fill(self, step: Step, export: Export, groups: Iterable[Group]) -> None:
        """Carry out a load. Pages before its start may be shared, and are left alone."""
        for number, group in enumerate(groups):
            first = 0 if isinstance(group, RecurrentState) else step.start // group.block_size
            for block, page in enumerate(step.pages[number][first:].tolist(), first):
                if page != NO_PAGE:
                    self._by_page[number][0][page] = export.blocks[number][block]
