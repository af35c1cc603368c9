"""`Predictor` works out how much of a prompt the ranks of one shape would reuse.

The native core applies the hit rule to all the ranks in one call. This module adds what needs an
engine's own hashes. It does that work once for all the ranks that hold the same of a prompt.
"""

from collections.abc import Callable, Iterator

from kvatlas._native import Chain, RankSet
from kvatlas.index.answers import Hit
from kvatlas.index.lookup import UNKNOWN_TAIL, Lookup, tail_hashes
from kvatlas.index.rank_shape import RankShape
from kvatlas.keys import vllm


class Predictor:
    """This predicts the `cached_tokens` that ranks of one shape would report.

    `on_recomputable` is called with ranks whose labels have been recomputed for the first time.
    """

    def __init__(self, shape: RankShape, on_recomputable: Callable[[RankSet], None]) -> None:
        self.shape = shape
        self._roles = shape.roles()
        self._on_recomputable = on_recomputable
        # The label-only blocks of these roles can lengthen a hit.
        self._lengthening_roles = [
            role
            for role, (group, _) in zip(self._roles.label_only, shape.label_only, strict=True)
            if group != shape.key_group and shape.is_predictable
        ]

    def predict(self, ranks: RankSet, lookup: Lookup) -> None:
        """Give each rank its hit, and say whether that is certain."""
        if self.shape.rules.compares_whole_scope and _needs_own_labels(lookup):
            ranks.predict_by_labels(lookup.query, lookup.own_labels())
            return
        ranks.predict(lookup.query)
        if not self._lengthening_roles:
            return
        holding, _ = ranks.split_by_blocks(self._lengthening_roles)
        if lookup.prompt is None:
            holding.set_certain(False)
            return
        for hit, max_blocks, alike in holding.split_by_prediction(Hit):
            on_device = hit.cached_tokens - sum(hit.loaded)
            for part, first_block, end in self._spans(alike, lookup, on_device, max_blocks):
                uncertain = self._add_label_only_blocks(part, lookup, max_blocks, first_block, end)
                uncertain.set_certain(False)

    def _spans(
        self, ranks: RankSet, lookup: Lookup, hit: int, max_blocks: int
    ) -> Iterator[tuple[RankSet, int, int]]:
        """Yield ranks with the part of the prompt in which label-only blocks could lengthen `hit`.

        The part is given as the number of its first block, and the token at which it ends.
        """
        assert lookup.prompt is not None
        size = lookup.block_size
        step = self.shape.hit_step
        unit = self.shape.match_unit
        end = min(lookup.limit, (max_blocks + 1) * size - 1) // step * step
        if end <= hit:
            return
        roles = [self._lengthening_roles]
        for (unknown,), part in ranks.split_by_keys(roles, Chain.from_keys(UNKNOWN_TAIL)):
            if 1 in unknown:
                yield part, 0, end
                continue
            tails = tail_hashes(bytes(lookup.prompt)[4 * hit : 4 * end], unit)
            for (found,), alike in part.split_by_keys(roles, Chain.from_keys(tails)):
                if 1 in found:
                    first_block = (hit + found.find(1) * unit) // size
                    last_block = (hit + found.rfind(1) * unit) // size
                    yield alike, first_block, min(end, (last_block + 1) * size)

    def _add_label_only_blocks(
        self, ranks: RankSet, lookup: Lookup, max_blocks: int, first_block: int, end: int
    ) -> RankSet:
        """Lengthen the hits after recomputing vLLM's labels. Return the ranks for which that fails.

        Each of vLLM's hash algorithms is tried in turn. If the ranks hold the prompt's first whole
        block, that block's label settles the algorithm. Otherwise any label-only block does.
        """
        shape = self.shape
        unit = shape.match_unit
        prompt = lookup.prompt
        if prompt is None or prompt.scope.adapter is not None or shape.block_spec.bigram:
            return ranks
        has_first_block = shape.key_group is not None and max_blocks > 0
        for algorithm in vllm.SERIALIZERS:
            if has_first_block:
                first_label = lookup.vllm_labels(algorithm, unit, 0, lookup.block_size)[-8:]
                confirmed, ranks = ranks.split_by_labels(self._roles.with_keys, first_label)
            else:
                labels = lookup.vllm_labels(algorithm, unit, first_block, end)
                confirmed, ranks = ranks.split_by_labels(self._roles.label_only, labels)
            if confirmed:
                labels = lookup.vllm_labels(algorithm, unit, first_block, end)
                confirmed.add_label_only_blocks(lookup.query, labels, unit, first_block)
                if not shape.labels_recomputable:
                    self._on_recomputable(confirmed)
            if not ranks:
                return ranks
        if shape.labels_recomputable and not has_first_block:
            # These ranks use one of the algorithms, and have no label-only block of the prompt.
            ranks.add_label_only_blocks(lookup.query, labels, unit, first_block)
            return ranks.empty_copy()
        return ranks


def _needs_own_labels(lookup: Lookup) -> bool:
    """Tell whether `kvatlas.cache` separates this prompt from others that have the same keys.

    It does so for media, an empty salt, and an adapter with a version.
    """
    prompt = lookup.prompt
    if prompt is None:
        return False
    if prompt.media or prompt.scope.salt == "":
        return True
    adapter = prompt.scope.adapter
    return adapter is not None and bool(adapter.version)
