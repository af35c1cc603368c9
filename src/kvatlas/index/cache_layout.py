"""A `CacheLayout` describes a worker's layer groups and block sizes, as its events reveal them.

The index computes keys for one block spec, which is that of the *key group*. The key group is the
first layer group whose events carry every token. A block of another group takes its key from the
key group's block with the same label.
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
DEFAULT_LAYERS = Layers()
"""This is the only group of a model that is not hybrid: group 0, with full attention."""
UNKNOWN_KIND = "unknown"
KEY_GROUP_KINDS = (FULL_ATTENTION, TOKENS_ONLY)
"""The events of these kinds of groups carry every token."""

_CHUNKED_LOCAL_ATTENTION = "chunked_local_attention"

Report = Callable[[str | None], None]
"""This is called whenever a worker's view may have changed, with a warning for the log or None."""


class CacheLayout:
    """This learns a worker's layer groups from its events, and calls `report` after each change."""

    def __init__(
        self, block_size: int, match_unit: int | None, rules: CacheRules, report: Report
    ) -> None:
        self.block_spec = BlockSpec(block_size)
        self.groups: dict[int, Layers] = {}
        self.hybrid = False
        """The worker has something other than a single group of full attention."""
        self.allows_fast_path = rules.counts_copies
        """A store on the device may be hashed and inserted without consulting the layout."""
        self.key_group: int | None = 0
        self.has_mamba = False
        self.problem: str | None = None
        """This says why no hit can be predicted."""
        self.partial_reason: str | None = None
        """This says why predictions may be too low."""
        self.match_unit = block_size
        """The engine hashes a prompt in steps of this many tokens."""
        self.hit_step = block_size
        """Every hit is a multiple of this many tokens."""
        self._stated_unit = match_unit
        self._rules = rules
        self._report = report

    def block_size_of(self, layers: Layers) -> int:
        return layers.block_size or self.block_spec.block_size

    def chunk_blocks_of(self, event: Stored) -> int:
        """Return how many blocks vLLM's connector keeps as one chunk, or 0 for other stores."""
        if not event.lasting:
            return 0
        if event.block_size != self.block_spec.block_size:
            return 1
        return max(len(event.labels) // 8, 1)

    def is_partial_block(self, event: Stored) -> bool:
        """Tell whether a store is of a prompt's tail, which ends within a block."""
        size = event.block_size
        whole = self.block_spec.block_size
        return 0 < size < whole and whole % size == 0 and self.may_be_partial_block(event)

    def may_be_partial_block(self, event: Stored) -> bool:
        """Tell whether a store has the form of a partial block, whatever the block size is."""
        return (
            self.hybrid
            and event.block_size > 0
            and event.tier is Tier.DEVICE
            and event.kind in (FULL_ATTENTION, MAMBA)
            and (self.has_mamba or event.group == self.key_group)
            and len(event.labels) == 8
            and len(event.tokens) == 4 * (event.block_size + event.bigram)
        )

    def learn_kind(self, event: Stored) -> None:
        """Learn a group's kind, window and sinks from a store that states them."""
        known = self.groups.get(event.group, DEFAULT_LAYERS)
        count = event.groups if event.groups > 1 else 0
        size = known.block_size
        self.learn(
            Layers(event.group, event.kind, event.window, event.sinks, size, known.unit, count)
        )

    def learn_size(self, event: Stored, *, partial: bool) -> None:
        """Learn a group's block size from a whole block, or its match unit from a partial block."""
        layers = self.groups[event.group]
        size = event.block_size
        usual = self.block_spec.block_size
        if partial:
            if self.key_group in (None, event.group):
                self.learn(replace(layers, unit=size))
            return
        # A Mamba group with larger blocks may also save a state where a key group's block ends.
        if size == usual and event.kind == MAMBA and self.block_size_of(layers) > usual:
            return
        self.learn(replace(layers, block_size=None if size == usual else size))

    def learn(self, layers: Layers) -> None:
        """Add or update a group. A group beyond MAX_GROUPS is left out, and ends predictions."""
        known = self.groups.get(layers.group)
        if layers == known or (known is not None and layers.kind == UNKNOWN_KIND):
            return
        # An unusable group is recorded with its fault as its kind, which `problem` then quotes.
        if known is None and len(self.groups) >= MAX_GROUPS:
            layers = Layers(max(self.groups), f"more than {MAX_GROUPS} groups")
        elif self._has_impossible_sizes(layers):
            layers = Layers(layers.group, "impossible sizes")
        warning = None
        if layers.unit and self._stated_unit not in (None, layers.unit):
            warning = (
                f"the worker's match unit is {layers.unit}, not {self._stated_unit}; using that"
            )
            self._stated_unit = None
        self.groups = dict(sorted({**self.groups, layers.group: layers}.items()))
        self._update(warning)

    def forget_groups(self) -> None:
        self.groups = {}
        self.key_group = 0
        self._update(None)

    def resize(self, block_spec: BlockSpec, match_unit: int | None, warning: str | None) -> None:
        """Switch to another block spec. Groups that have no match unit yet get `match_unit`."""
        self.block_spec = block_spec
        self.groups = {
            number: replace(layers, block_size=None, unit=layers.unit or match_unit)
            for number, layers in self.groups.items()
        }
        self._update(warning)

    def _has_impossible_sizes(self, layers: Layers) -> bool:
        sizes = (layers.window, layers.sinks, layers.block_size, layers.unit)
        negative = any(size is not None and size < 0 for size in sizes)
        return negative or self.block_size_of(layers) > MAX_BLOCK_SIZE

    def _update(self, warning: str | None) -> None:
        """Derive every other attribute from the groups and the block spec, and then report."""
        groups = self.groups.values()
        self.hybrid = any(layers != DEFAULT_LAYERS for layers in groups)
        self.allows_fast_path = self._rules.counts_copies and not self.hybrid
        self.has_mamba = any(layers.kind == MAMBA for layers in groups)
        if groups:
            self.key_group = self._choose_key_group()
        self._update_steps()

        previous_problem = self.problem
        self._check_kinds()
        expected = self._expected_group_count()
        if len(groups) < expected:
            # The other groups usually follow at once, so this problem is not worth a warning.
            missing = expected - len(groups)
            self.problem = f"{missing} of the {expected} layer groups have stored nothing"
        elif warning is None and self.problem != previous_problem:
            warning = self.problem
        self._report(warning)

    def _choose_key_group(self) -> int | None:
        groups = self.groups.values()
        for layers in groups:
            if layers.kind in KEY_GROUP_KINDS:
                return layers.group
        if self._rules.only_windows:
            return max(groups, key=lambda layers: layers.window or 0).group
        return None

    def _update_steps(self) -> None:
        groups = self.groups.values()
        sizes = [self.block_spec.block_size, *map(self.block_size_of, groups)]
        units = [layers.unit for layers in groups if layers.unit] or [self._stated_unit or 0]
        unit = math.gcd(*sizes, *units)
        # As in vLLM, only a Mamba group makes hits finer than blocks, and a window can forbid it.
        finer = any(layers.kind == MAMBA and self.block_size_of(layers) > unit for layers in groups)
        forbidden = any(
            layers.kind not in (*KEY_GROUP_KINDS, MAMBA) and self.block_size_of(layers) != unit
            for layers in groups
        )
        self.match_unit = unit
        self.hit_step = unit if finer and not forbidden else math.lcm(*sizes)

    def _check_kinds(self) -> None:
        """Set `problem` and `partial_reason` from the kinds of the groups."""
        self.problem = None
        self.partial_reason = None
        for layers in self.groups.values():
            name = f"layer group {layers.group}"
            window_unknown = layers.kind == SLIDING_WINDOW and not layers.window
            if window_unknown or layers.kind == _CHUNKED_LOCAL_ATTENTION:
                self.partial_reason = (
                    f"{name} does not state its window, so it must hold the whole prefix"
                )
            elif layers.kind == UNKNOWN_KIND:
                self.problem = f"{name} has not said what kind of layers it has"
            elif layers.kind not in (*KEY_GROUP_KINDS, MAMBA, SLIDING_WINDOW):
                self.problem = (
                    f"{name} is of a kind that the index cannot predict: {layers.kind[:40]}"
                )

    def _expected_group_count(self) -> int:
        """Return how many groups the model has, as its events state or its numbering implies."""
        stated = max((layers.groups for layers in self.groups.values()), default=0)
        if self._rules.only_windows:
            return stated
        return max(stated, max(self.groups, default=-1) + 1)
