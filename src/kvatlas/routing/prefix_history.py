"""Which prefixes have been sent before, under which scope, and to which target.

The index knows only what is cached now. `SendHistory` has a fixed table of keys,
which are taken at prefix lengths that are at most a quarter apart. A new key overwrites whichever
one has its place in the table. The history only explains misses, and never steers a request.
"""

from collections.abc import Callable, Mapping

from kvatlas._native import PrefixHistory, SampledPrefixes
from kvatlas.index import View
from kvatlas.index.worker_index import WorkerIndex
from kvatlas.routing.miss_causes import PriorSend
from kvatlas.routing.types import Decision, MissCause, Target, TokenizedRequest
from kvatlas.scope import Prompt

_U64 = (1 << 64) - 1

_STAMP_FIELD_BITS = 21
_STAMP_FIELD = (1 << _STAMP_FIELD_BITS) - 1


def sample_prefixes(prompt: Prompt) -> SampledPrefixes:
    """Return the keys under which the history records a prompt and looks it up."""
    media = [(item.offset, hash(item) & _U64) for item in prompt.media]
    return SampledPrefixes(bytes(prompt), hash(prompt.scope) & _U64, media)


class SendHistory:
    """Remembers which target was sent each prefix, and tells what has become of the prefix."""

    def __init__(
        self, by_slot: Mapping[int, Target], index_of: Callable[[Target], WorkerIndex | None]
    ) -> None:
        """`by_slot` has the present targets, and changes with them."""
        self._history = PrefixHistory()
        self._by_slot = by_slot
        self._index_of = index_of

    def record(self, prior: PriorSend, target: Target, slot: int, drops: int) -> None:
        """Stamp a prompt with its target's slot, that target's cache lifetime, and its removals."""
        stamp = slot
        for field in self._cache_lifetime(target), drops:
            stamp = stamp << _STAMP_FIELD_BITS | field & _STAMP_FIELD
        self._history.record(prior.prefixes, stamp)

    def prior_send(self, request: TokenizedRequest, decision: Decision) -> PriorSend | None:
        """Consult the history now, since others may send the same prompt before the answer."""
        if len(request.prompts) != 1:
            return None
        prefixes = sample_prefixes(request.prompts[0])
        sent_tokens, stamp, tokens_in_any_scope = self._history.find(prefixes)
        cause = MissCause.EVICTED
        if sent_tokens > decision.best_tokens:
            cause = self._why_prefix_is_gone(stamp, request.pool, decision.prefill_target)
        return PriorSend(prefixes, sent_tokens, cause, tokens_in_any_scope)

    def _why_prefix_is_gone(self, stamp: int, pool: str, chosen: Target) -> MissCause:
        holder = self._by_slot.get(stamp >> 2 * _STAMP_FIELD_BITS)
        lifetime = stamp >> _STAMP_FIELD_BITS & _STAMP_FIELD
        if holder is None or pool not in holder.pools or self._cache_lifetime(holder) != lifetime:
            return MissCause.LOST_STATE
        worker_index = self._index_of(holder)
        if worker_index is not None and worker_index.view is View.EXACT:
            has_evicted = worker_index.drops() & _STAMP_FIELD != stamp & _STAMP_FIELD
            return MissCause.EVICTED if has_evicted else MissCause.STALE_VIEW
        # Without events to go by, only a miss on that very target shows an eviction.
        return MissCause.EVICTED if holder.name == chosen.name else MissCause.STALE_VIEW

    def _cache_lifetime(self, target: Target) -> int:
        """Return a number that changes whenever the target may have lost its whole cache."""
        worker_index = self._index_of(target)
        resets = 0 if worker_index is None else worker_index.resets
        return hash((target.name, target.epoch, resets)) & _STAMP_FIELD
