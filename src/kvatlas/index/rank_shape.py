"""A `RankShape` is all that decides a rank's hit, apart from the blocks that the rank holds."""

from typing import NamedTuple

from msgspec import Struct

from kvatlas._native import FleetHits, RankSet, Table
from kvatlas.engines.adapter import CacheRules
from kvatlas.events.model import FULL_ATTENTION, MAMBA, TOKENS_ONLY, Layers, Tier
from kvatlas.index.cache_layout import DEFAULT_LAYERS, CacheLayout
from kvatlas.index.rank import GroupTier, Rank
from kvatlas.keys.dynamo import BlockSpec

_LONGER_THAN_ANY_PROMPT = 1 << 43


class Roles(NamedTuple):
    """These are the positions of each kind of holder among a rank's holders."""

    keyed: range
    label_only: range
    with_keys: list[int]
    """These holders can give a label's key. They include the holders of recent evictions."""


class RankShape(Struct, frozen=True, gc=False):
    """Ranks of one shape have equal hits if they hold the same blocks.

    The fields without a description are copied from `CacheLayout` and `Rank`.
    """

    rules: CacheRules
    block_spec: BlockSpec
    groups: tuple[Layers, ...]
    hybrid: bool
    key_group: int | None
    is_predictable: bool
    """The layout has no problem that rules out predictions."""
    match_unit: int
    hit_step: int
    keyed: tuple[GroupTier, ...]
    """The rank has a holder of keyed blocks for each of these."""
    label_only: tuple[GroupTier, ...]
    """The rank has a holder of label-only blocks for each of these."""
    evicted_holders: int
    chunk_blocks: int
    kept_through_clear: bool
    labels_recomputable: bool
    """A label that the index recomputed has matched one of the worker's at least once."""

    @classmethod
    def of(
        cls, rank: Rank, layout: CacheLayout, rules: CacheRules, labels_recomputable: bool
    ) -> "RankShape":
        return cls(
            rules,
            layout.block_spec,
            tuple(layout.groups.values()),
            layout.hybrid,
            layout.key_group,
            not layout.problem,
            layout.match_unit,
            layout.hit_step,
            tuple(rank.holders),
            tuple(rank.label_only_holders),
            len(rank.evicted_holders),
            rank.chunk_blocks,
            rank.kept_through_clear,
            labels_recomputable,
        )

    def roles(self) -> Roles:
        """Return the positions in the list that `holders_by_role` makes for such a rank."""
        keyed = range(len(self.keyed))
        label_only = range(keyed.stop, keyed.stop + len(self.label_only))
        evicted = range(label_only.stop, label_only.stop + self.evicted_holders)
        return Roles(keyed, label_only, [*keyed, *evicted])

    def new_rank_set(self, table: Table, hits: FleetHits) -> RankSet:
        """Return an empty set for ranks of this shape, which writes its predictions to `hits`."""
        groups = []
        if self.is_predictable:
            groups = [one for one in self.groups or [DEFAULT_LAYERS] if one.kind != TOKENS_ONLY]
        positions = {layers.group: position for position, layers in enumerate(groups)}
        roles = [
            *((positions.get(group), tier, group == self.key_group) for group, tier in self.keyed),
            *((positions.get(group), tier, False) for group, tier in self.label_only),
            *[(None, Tier.DEVICE, False)] * self.evicted_holders,
        ]
        return RankSet(
            table,
            hits,
            groups=[self._describe(layers) for layers in groups],
            roles=roles,
            block_size=self.block_spec.block_size,
            hit_step=_capped(self.hit_step) if self.is_predictable else 1,
            chunk_blocks=_capped(self.chunk_blocks),
            hybrid=self.hybrid,
            is_predictable=self.is_predictable,
            has_key_group=self.key_group is not None,
            has_label_only=bool(self.label_only),
            loads_after_device=self.rules.loads_after_device,
            kept_through_clear=self.kept_through_clear,
        )

    def _describe(self, layers: Layers) -> tuple[bool, bool, int, int, int]:
        """Return the fields of a `LayerGroup` in native/hit_rule.hpp."""
        return (
            layers.kind == FULL_ATTENTION,
            layers.kind == MAMBA,
            layers.block_size or self.block_spec.block_size,
            _capped(layers.window or 0),
            _capped(layers.sinks),
        )


def holders_by_role(rank: Rank) -> list[int]:
    """Return a rank's holders in the order in which its shape describes them."""
    return [*rank.holders.values(), *rank.label_only_holders.values(), *rank.evicted_holders]


def _capped(size: int) -> int:
    """Return a size that the native core can compute with. Events may state any number."""
    return min(size, _LONGER_THAN_ANY_PROMPT)
