"""A lease is one sequence's use of the cache, from its hit to its last generated token.

    0 ........ computed ........ planned ........ verified tokens | drafts and expected tokens

Steps may run past the verified tokens. Only tokens that are both committed and verified are
published, which means that other leases can hit them.
"""

from array import array
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Self

from kvatlas._native import pack_tokens
from kvatlas.cache.allocation import Allocation, SuspendedPages, pages_of_hit
from kvatlas.cache.cache_state import CacheState
from kvatlas.cache.groups import check_integer
from kvatlas.cache.steps import Step
from kvatlas.cache.token_sequence import TokenSequence
from kvatlas.keys.own import scope_digest
from kvatlas.scope import Prompt

if TYPE_CHECKING:
    from typing_extensions import Buffer

_MAX_EXPECTED_TOKENS = 1 << 20


class LeaseError(ValueError):
    """A lease's methods were called out of order. The call that raised this changed nothing."""


class Lease:
    """A lease plans a sequence's steps, and holds its pages until it is closed or suspended.

    Get a lease from `PrefixCache.open`.
    """

    def __init__(
        self,
        cache: CacheState,
        prompt: Prompt,
        eviction_class: int,
        reuse: bool,
        on_close: Callable[["Lease"], None],
    ) -> None:
        self._cache = cache
        self._eviction_class = eviction_class
        self._reuse = reuse
        self._on_close = on_close
        self._scope = prompt.scope
        self._sequence = TokenSequence(prompt)
        self._prompt_length = len(prompt)
        self._unverified: list[int | None] = []
        """These tokens follow the verified ones. A draft is its id, and an expected token None."""
        self._reuse_points = {cache.last_boundary(len(prompt))}
        """Other requests are likely to resume from these positions."""
        self._computed = self._planned = 0
        self._publishing = True
        self._closed = False
        self._allocation: Allocation | None = None
        """The lease has an allocation only while it is running."""
        self._suspended_pages: SuspendedPages | None = None
        self._start_running()
        self._cached_tokens = self._computed

    @property
    def cached_tokens(self) -> int:
        """This many tokens of the prompt were reused when the lease was opened."""
        return self._cached_tokens

    @property
    def computed(self) -> int:
        """This many tokens were reused or are covered by committed steps."""
        return self._computed

    @property
    def unplanned(self) -> int:
        """This many tokens, including drafts and expected tokens, are not in any step yet."""
        return self._sequence.length + len(self._unverified) - self._planned

    @property
    def suspended(self) -> bool:
        return self._allocation is None and not self._closed

    def plan(self, budget: int) -> Step | None:
        """Return the next step, of at most `budget` tokens, or None if there are no pages for it.

        Earlier steps may still be in flight. The engine runs and commits a lease's steps in order.
        """
        allocation = self._require_running()
        cache = self._cache
        start = self._planned
        end = start + min(check_integer("budget", budget, 1), self.unplanned)
        if end == start:
            raise LeaseError("every token is planned already; append, expect or draft more first")
        optional_saves: list[int] = []
        if not cache.only_full_attention:
            for table in allocation.tables:
                if table.group.window is not None:
                    end = min(end, max(table.window_step_limit(), start + 1))
            if self._publishing:
                optional_saves = self._positions_worth_saving(allocation, start, end)
            if optional_saves and cache.steps_end_at_saves:
                end = optional_saves[0]
                optional_saves = [end]
        # A rollback may return to the state before any draft, so each draft needs a state slot.
        verified = self._sequence.length
        drafts = [
            position
            for position in range(max(start, verified), end)
            if self._unverified[position - verified] is not None
        ]
        if drafts:
            for state in allocation.states:
                without_slot = state.unsaved(drafts)[max(state.spare_slots(), 0) :]
                if without_slot and without_slot[0] > start:
                    end = without_slot[0]
                    drafts = [position for position in drafts if position < end]
                    optional_saves = [position for position in optional_saves if position <= end]
        step = allocation.plan(start, end, drafts, optional_saves, load=False)
        if step is not None:
            self._planned = end
        return step

    def plan_load(self, end: int) -> Step | None:
        """Return a step up to `end` whose pages and state the engine fills from outside.

        The result is None if there are no pages for the step.
        """
        allocation = self._require_running()
        start = self._planned
        end = check_integer("end", end, 0)
        if not start < end <= self._sequence.length:
            raise ValueError(
                f"a load must end after the {start} tokens that are planned or cached, and within "
                f"the lease's {self._sequence.length} tokens, not at {end}"
            )
        optional_saves = [end] if self._publishing and end % self._cache.unit == 0 else []
        step = allocation.plan(start, end, [], optional_saves, load=True)
        if step is not None:
            self._planned = end
            self._reuse_points.update(optional_saves)
        return step

    def commit(self, step: Step) -> None:
        """Record that the step has run, so that other leases can reuse its pages and states."""
        allocation = self._require_running()
        pending_steps = allocation.pending_steps
        if not pending_steps or pending_steps[0].step is not step:
            if not isinstance(step, Step):
                raise TypeError(f"expected a Step, not {type(step).__name__}")
            if any(pending.step is step for pending in pending_steps):
                raise LeaseError("steps must be committed in the order in which they were planned")
            raise LeaseError("this step is committed already, or abandoned, or another lease's")
        if pending_steps[0].offload_round > self._cache.offload_round:
            raise LeaseError("run the cache's take_offloads() between planning and running a step")
        allocation.commit()
        self._computed = step.end
        self._publish()

    def append(self, tokens: "int | Iterable[int] | Buffer") -> None:
        """Add one or more verified tokens.

        A token confirms an equal draft. The first token that differs from its draft rolls back
        that draft and everything after it.
        """
        self._require_open()
        packed = pack_tokens([tokens] if _is_scalar(tokens) else tokens)  # type: ignore[list-item, arg-type]
        if self._unverified:
            pairs = zip(array("I", packed), self._unverified, strict=False)
            for index, (token, draft) in enumerate(pairs):
                if draft is not None and draft != token:
                    self._truncate_unverified(index)
                    break
            del self._unverified[: len(packed) // 4]
        self._sequence.extend(packed)
        self._publish()

    def expect(self, count: int = 1) -> None:
        """Let steps cover tokens that the device is still sampling. Pass them to `append` later."""
        self._require_running()
        self._unverified += [None] * check_integer("count", count, 0, _MAX_EXPECTED_TOKENS)

    def draft(self, tokens: "Iterable[int] | Buffer") -> None:
        """Let steps cover speculative tokens, which may yet be rejected."""
        self._require_running()
        self._unverified += array("I", pack_tokens(tokens))

    def rollback(self) -> None:
        """Drop the drafts that `append` has not confirmed, and everything that follows them."""
        self._require_running()
        for index, token in enumerate(self._unverified):
            if token is not None:
                self._truncate_unverified(index)
                break
        self._publish()

    def stop_committing(self) -> None:
        """Stop adding this lease's pages to the cache. Steps are still planned and committed."""
        self._require_open()
        self._publishing = False

    def suspend(self) -> None:
        """Unpin the lease's pages, and abandon its unverified tokens and its steps in flight."""
        self._require_open()
        if self._allocation is not None:
            self._stop_running(self._allocation, closing=False)

    def resume(self) -> bool:
        """Continue a suspended lease from as many tokens as have survived; see `computed`.

        The result is False if the cache is saturated, and the lease then stays suspended.
        """
        self._require_open()
        if self._allocation is None and not self._cache.saturated():
            self._start_running()
        return self._allocation is not None

    def close(self) -> None:
        """End the lease, and abandon its steps in flight. The device must no longer run them."""
        if self._closed:
            return
        if self._allocation is not None:
            self._stop_running(self._allocation, closing=True)
        self._drop_suspended_pages()
        self._closed = True
        self._on_close(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        if self._closed:
            status = "closed"
        elif self.suspended:
            status = "suspended"
        else:
            status = "running"
        return f"<Lease, {status}: {self._computed} of {self._sequence.length} tokens computed>"

    def _require_open(self) -> None:
        if self._closed:
            raise LeaseError("the lease is closed")

    def _require_running(self) -> Allocation:
        if self._allocation is None:
            self._require_open()
            raise LeaseError("the lease is suspended; resume it first")
        return self._allocation

    def _positions_worth_saving(self, allocation: Allocation, start: int, end: int) -> list[int]:
        """Return the positions after `start` and up to `end` at which to save recurrent states.

        Those are the reuse points, and the last boundary that generation crosses. This method also
        adds the position at which the prompt diverges from a cached sequence to the reuse points.
        Sliding windows need that reuse point too, so models without states call this as well.
        """
        cache = self._cache
        prompt_boundary = cache.last_boundary(self._prompt_length)
        if start < prompt_boundary:
            shared = cache.tree.match(allocation.prefix, self._sequence, prompt_boundary)
            if shared.position > start and shared.has_continuation():
                self._reuse_points.add(shared.position)
        if not allocation.states:
            return []
        verified = self._sequence.length
        candidates = {*self._reuse_points, cache.last_boundary(verified)}
        crossed = end - end % cache.unit
        # If a draft follows the boundary, the step saves that state anyway and need not stop there.
        expected_follows = (
            verified <= crossed < end and self._unverified[crossed - verified] is None
        )
        if crossed >= self._prompt_length and (crossed == end or expected_follows):
            candidates.add(crossed)
        return sorted(position for position in candidates if start < position <= end)

    def _truncate_unverified(self, count: int) -> None:
        """Keep only the first `count` unverified tokens, and undo what was computed after them."""
        position = self._sequence.length + count
        if position < self._planned:
            allocation = self._require_running()
            if allocation.pending_steps:
                raise LeaseError("commit the steps in flight before rolling their drafts back")
            allocation.rewind(position)
            self._computed = self._planned = position
        del self._unverified[count:]

    def _publish(self, *, closing: bool = False) -> None:
        """Cache the tokens that are both computed and verified, if the lease is running."""
        if self._allocation is None:
            return
        sequence = self._sequence
        final_tokens = min(self._computed, sequence.length)
        draft_follows = bool(self._unverified) and self._unverified[0] is not None
        self._allocation.publish(
            sequence if self._publishing else None,
            final_tokens,
            self._reuse_points,
            may_roll_back=draft_follows and final_tokens == sequence.length,
            closing=closing,
        )

    def _start_running(self) -> None:
        """Pin the longest prefix to be had: the hit, or what the lease had when suspended."""
        cache = self._cache
        limit = cache.last_boundary(self._sequence.length)
        if not self._reuse:
            # Even without reuse, a resumed lease may hit as many tokens as it had computed.
            limit = min(limit, self._computed - self._computed % cache.unit)
        root = cache.tree.get_or_add_root(scope_digest(self._scope), self._scope)
        match = cache.match(root, self._sequence, limit)
        initial = None
        suspended = self._suspended_pages
        if suspended is not None and suspended.position > match.hit:
            boundary = suspended.position - suspended.position % cache.unit
            full_match = match if boundary <= limit else cache.match(root, self._sequence, boundary)
            initial = suspended.restore(cache, full_match)
            prefix = full_match.prefix.back_to(min(full_match.prefix.position, boundary))
        if initial is None:
            initial = pages_of_hit(cache, match)
            prefix = match.prefix.back_to(match.hit)
            if match.hit <= self._prompt_length:
                self._reuse_points.add(match.hit)
        self._allocation = Allocation(cache, self._eviction_class, prefix, initial)
        self._computed = self._planned = initial.position
        self._drop_suspended_pages()

    def _stop_running(self, allocation: Allocation, *, closing: bool) -> None:
        """Release the allocation, after publishing or keeping what can still be of use.

        With steps in flight, the contents of the unpublished pages are unknown, so none is kept.
        """
        if not allocation.pending_steps:
            if self._unverified:
                self.rollback()
            if closing:
                self._publish(closing=True)
            elif 0 < self._computed <= self._sequence.length:
                self._suspended_pages = allocation.suspended_pages(self._computed)
        allocation.release()
        self._allocation = None
        self._unverified = []
        self._computed = self._planned = min(self._computed, self._sequence.length)

    def _drop_suspended_pages(self) -> None:
        if self._suspended_pages is not None:
            self._suspended_pages.close_handles(self._cache)
            self._suspended_pages = None


def _is_scalar(value: object) -> bool:
    """Return whether the value is a single token: an int, or an array with no dimensions."""
    return isinstance(value, int) or getattr(value, "ndim", None) == 0
