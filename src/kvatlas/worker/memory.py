"""Sizes the KV cache, and holds the tensors behind its page and slot numbers."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kvatlas.cache import NO_PAGE, Copy, FullAttention, Group, RecurrentState, SlidingWindow, Step
from kvatlas.scope import Prompt
from kvatlas.worker.model.config import LayerKind, ModelConfig
from kvatlas.worker.model.language_model import LanguageModel
from kvatlas.worker.model.mamba import state_size
from kvatlas.worker.model.weights import Array

DEFAULT_BYTES = 1 << 30
# These cap the default size, since a model as small as the built-in ones has no use for more.
_DEFAULT_MAX_TOKENS = 1 << 18
_DEFAULT_MAX_SLOTS = 256
_MAX_PAGES_OR_SLOTS = 1 << 24
_FLOAT_BYTES = 4


@dataclass(frozen=True)
class CacheSizes:
    """The sizes that the operator has chosen for the KV cache."""

    block_size: int = 16
    device_bytes: int | None = None
    host_bytes: int = 0
    pages: int | None = None
    """The device pages of each attention group. This overrides what `device_bytes` would give."""


class ExportedPrefix(NamedTuple):
    """The KV cache that another engine needs to continue after `prefix`."""

    prefix: Prompt
    blocks: list[dict[int, Array]]
    """Each group's pages by block number. A recurrent group has its state under the number 0."""


def _tensor_shape(
    config: ModelConfig, kind: LayerKind, count: int, block_size: int
) -> tuple[int, ...]:
    """Return the shape of the tensor that holds `count` pages or slots for one kind of layer.

    The page axis follows the head axis, so that gathering pages gives each head's keys in order.
    """
    layers = config.layer_kinds.count(kind)
    if kind is LayerKind.MAMBA:
        return layers, count, state_size(config)
    return layers, 2, config.num_key_value_heads, count, block_size, config.head_dim


def plan_groups(model: LanguageModel, sizes: CacheSizes) -> list[Group]:
    """Return a cache group for each kind of layer, sized to fit in the memory of each tier.

    A hybrid model gives half of each tier to recurrent states.
    """
    block_size = sizes.block_size
    bytes_by_kind = {
        kind: _FLOAT_BYTES * math.prod(_tensor_shape(model.config, kind, 1, block_size))
        for kind in model.group_kinds
    }
    slot_bytes = bytes_by_kind.pop(LayerKind.MAMBA, 0)
    page_bytes = sum(bytes_by_kind.values())

    def pages_and_slots(
        total_bytes: int, max_pages: int = _MAX_PAGES_OR_SLOTS, max_slots: int = _MAX_PAGES_OR_SLOTS
    ) -> tuple[int, int]:
        state_bytes = total_bytes // 2 if page_bytes else total_bytes
        slots = min(state_bytes // slot_bytes, max_slots) if slot_bytes else 0
        pages = (total_bytes - slots * slot_bytes) // (page_bytes or 1)
        return min(pages, max_pages), slots

    if sizes.device_bytes is None:
        max_pages = math.ceil(_DEFAULT_MAX_TOKENS / block_size)
        pages, slots = pages_and_slots(DEFAULT_BYTES, max_pages, _DEFAULT_MAX_SLOTS)
    else:
        pages, slots = pages_and_slots(sizes.device_bytes)
    pages = sizes.pages or pages
    host_pages, host_slots = pages_and_slots(sizes.host_bytes)
    if not pages or (slot_bytes and not slots):
        raise ValueError("the cache has no room for one block; raise --kv-cache-memory-bytes")
    groups: list[Group] = []
    for kind in model.group_kinds:
        if kind is LayerKind.FULL:
            groups.append(FullAttention(block_size, pages, host_pages=host_pages))
        elif kind is LayerKind.WINDOW:
            window = model.config.sliding_window
            groups.append(SlidingWindow(window, block_size, pages, host_pages=host_pages))
        else:
            groups.append(RecurrentState(slots, host_slots=host_slots))
    return groups


class KvTensors:
    """Holds the keys, values and recurrent states, and runs the copies that the cache plans."""

    def __init__(self, model: LanguageModel, groups: Iterable[Group]) -> None:
        self.device: list[Array] = []
        """Each group's tensor on the device tier, which the model reads and writes."""
        self._by_page: list[list[Array]] = []
        """For each group and tier, a view of the tensor whose first axis is the page or slot."""
        for kind, group in zip(model.group_kinds, groups, strict=True):
            if isinstance(group, RecurrentState):
                counts = (group.slots, group.host_slots)
                block_size = 0
                page_axis = 1
            else:
                counts = (group.pages, group.host_pages)
                block_size = group.block_size
                page_axis = 3
            tiers = [
                np.zeros(_tensor_shape(model.config, kind, count, block_size), np.float32)
                for count in counts
            ]
            self.device.append(tiers[0])
            self._by_page.append([np.moveaxis(tier, page_axis, 0) for tier in tiers])

    @property
    def page_shapes(self) -> list[tuple[int, ...]]:
        """The shape of one page or slot of each group."""
        return [tiers[0].shape[1:] for tiers in self._by_page]

    def copy(self, copies: Iterable[Copy]) -> None:
        for copy in copies:
            tiers = self._by_page[copy.group]
            tiers[copy.target_tier][copy.targets] = tiers[copy.source_tier][copy.sources]

    def save_states(self, step: Step) -> None:
        """After a step has run, copy its recurrent states to the slots that the cache keeps."""
        for save in step.saves:
            slots = self._by_page[save.group][0]
            slots[save.slot] = slots[step.pages[save.group][0]]

    def read(self, step: Step) -> list[dict[int, Array]]:
        """Copy out the pages and states that a step starts from. Its copies must have run."""
        return [
            {
                block: tiers[0][page].copy()
                for block, page in enumerate(table.tolist())
                if page != NO_PAGE
            }
            for tiers, table in zip(self._by_page, step.pages, strict=True)
        ]

    def load(self, step: Step, export: ExportedPrefix, groups: Iterable[Group]) -> None:
        """Fill a load step's pages and states from an export.

        Pages before the step's start may be shared with other sequences, so they are not written.
        """
        for number, group in enumerate(groups):
            first = 0 if isinstance(group, RecurrentState) else step.start // group.block_size
            for block, page in enumerate(step.pages[number][first:].tolist(), first):
                if page != NO_PAGE:
                    self._by_page[number][0][page] = export.blocks[number][block]
