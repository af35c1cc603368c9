"""A worker's layer groups and block sizes, as its events reveal them.

Keys are made for one size of block, the *geometry*. It is that of the *dense* group: the first
whose events account for every token. Other groups' blocks get their keys from its labels.
"""

import math
from collections.abc import Callable

from msgspec.structs import replace

from kvatlas.engines.adapter import CacheRules
from kvatlas.events.model import (
    FULL_ATTENTION,
    MAMBA,
    SLIDING_WINDOW,
    TOKENS_ONLY,
    Layers,
    Stored,
    Tier,
)
from kvatlas.keys.dynamo import MAX_BLOCK_SIZE, BlockSpec

MAX_GROUPS = 64
PLAIN = Layers()
UNKNOWN = "unknown"
CHUNKED = "chunked_local_attention"
DENSE_KINDS = (FULL_ATTENTION, TOKENS_ONLY)


class Layout:
    """`report` is called after each change, with any news for an operator."""

    def __init__(
        self,
        block_size: int,
        unit: int | None,
        rules: CacheRules,
        report: Callable[[str | None], None],
    ) -> None:
        self.geometry = BlockSpec(block_size)
        self.groups: dict[int, Layers] = {}
        self.hybrid = False
        """Whether it has anything else than one group of full attention."""
        self.plain = rules.counts_copies
        """Whether stores may take the short cut."""
        self.dense: int | None = 0
        self.has_state = False
        self.obstacle: str | None = None
        """Why nothing can be predicted."""
        self.caveat: str | None = None
        """Why predictions may be too low."""
        self.unit = self.step = block_size
        """The engine hashes in steps of `unit` tokens, and hits are multiples of `step`."""
        self._stated_unit, self._report, self._rules = unit, report, rules

    def size_of(self, layers: Layers) -> int:
        return layers.block_size or self.geometry.block_size

    def chunk_of(self, event: Stored) -> int:
        """How many blocks vLLM's connector keeps as one, or 0 if the store is not of that."""
        whole = event.block_size == self.geometry.block_size
        return (max(len(event.labels) // 8, 1) if whole else 1) if event.lasting else 0

    def is_partial(self, event: Stored) -> bool:
        """Whether a store is of a prompt's tail, within a block."""
        size, whole = event.block_size, self.geometry.block_size
        return 0 < size < whole and not whole % size and self.may_be_partial(event)

    def may_be_partial(self, event: Stored) -> bool:
        return (
            self.hybrid
            and event.block_size > 0
            and event.tier is Tier.DEVICE
            and event.kind in (FULL_ATTENTION, MAMBA)
            and (self.has_state or event.group == self.dense)
            and (len(event.labels), len(event.tokens)) == (8, 4 * (event.block_size + event.bigram))
        )

    def learn_kind(self, event: Stored) -> None:
        """From a store on the device."""
        known = self.groups.get(event.group, PLAIN)
        groups = event.groups if event.groups > 1 else 0
        stated = event.group, event.kind, event.window, event.sinks
        self.learn(Layers(*stated, known.block_size, known.unit, groups))

    def learn_size(self, event: Stored, *, partial: bool) -> None:
        layers, size, usual = self.groups[event.group], event.block_size, self.geometry.block_size
        if not partial:
            # A state within one of its own blocks may lie at the end of one of the dense group's.
            if size == usual and event.kind == MAMBA and self.size_of(layers) > usual:
                return
            self.learn(replace(layers, block_size=None if size == usual else size))
        elif self.dense in (None, event.group):
            self.learn(replace(layers, unit=size))

    def learn(self, layers: Layers) -> None:
        """Groups beyond MAX_GROUPS are left out, and end all predictions."""
        known, news = self.groups.get(layers.group), None
        if layers == known or (known is not None and layers.kind == UNKNOWN):
            return
        sizes = (layers.window, layers.sinks, layers.block_size, layers.unit)
        if known is None and len(self.groups) >= MAX_GROUPS:
            layers = Layers(max(self.groups), f"more than {MAX_GROUPS} groups")
        elif any(size and size < 0 for size in sizes) or self.size_of(layers) > MAX_BLOCK_SIZE:
            layers = Layers(layers.group, "impossible sizes")
        if layers.unit and self._stated_unit not in (None, layers.unit):
            news = f"the worker's match unit is {layers.unit}, not {self._stated_unit}; using that"
            self._stated_unit = None
        self.groups = dict(sorted({**self.groups, layers.group: layers}.items()))
        self._derive(news)

    def forget_groups(self) -> None:
        self.groups, self.dense = {}, 0
        self._derive(None)

    def resize(self, geometry: BlockSpec, unit: int | None, news: str | None) -> None:
        self.geometry = geometry
        self.groups = {
            number: replace(layers, block_size=None, unit=layers.unit or unit)
            for number, layers in self.groups.items()
        }
        self._derive(news)

    def _derive(self, news: str | None) -> None:
        groups, before = self.groups.values(), self.obstacle
        self.hybrid = any(layers != PLAIN for layers in groups)
        self.plain = self._rules.counts_copies and not self.hybrid
        self.has_state = any(layers.kind == MAMBA for layers in groups)
        if groups:
            self.dense = next((one.group for one in groups if one.kind in DENSE_KINDS), None)
        if groups and self.dense is None and self._rules.only_windows:
            self.dense = max(groups, key=lambda layers: layers.window or 0).group
        sizes = [self.geometry.block_size, *map(self.size_of, groups)]
        units = [layers.unit for layers in groups if layers.unit] or [self._stated_unit or 0]
        self.unit = math.gcd(*sizes, *units)
        # As in vLLM: only a state can make hits finer than blocks, and a window can forbid it.
        finer = any(one.kind == MAMBA and self.size_of(one) > self.unit for one in groups)
        forbidden = any(
            one.kind not in (*DENSE_KINDS, MAMBA) and self.size_of(one) != self.unit
            for one in groups
        )
        self.step = self.unit if finer and not forbidden else math.lcm(*sizes)
        self.obstacle = self.caveat = None
        for layers in groups:
            name = f"layer group {layers.group}"
            if layers.kind == CHUNKED or (layers.kind == SLIDING_WINDOW and not layers.window):
                self.caveat = f"{name} does not state its reach, so it must hold the whole prefix"
            elif layers.kind == UNKNOWN:
                self.obstacle = f"{name} has not said what kind of layers it has"
            elif layers.kind not in (*DENSE_KINDS, MAMBA, SLIDING_WINDOW):
                self.obstacle = f"{name} is of a kind that we cannot predict: {layers.kind[:40]}"
        count = max((layers.groups for layers in groups), default=0)
        if not self._rules.only_windows:
            count = max(count, max(self.groups, default=-1) + 1)
        if len(groups) < count:
            self.obstacle = f"{count - len(groups)} of the {count} layer groups have stored nothing"
        changed = self.obstacle != before and len(groups) >= count
        self._report(news or (self.obstacle if changed else None))
