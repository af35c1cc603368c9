"""One sequence's use of the cache.

    0 ........ computed ........ planned ........ verified tokens | drafts and expected tokens

Steps may run past the verified tokens, but only what is both committed and verified is published.
"""

from array import array
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Self

from kvatlas._native import pack_tokens
from kvatlas.cache.content import Content
from kvatlas.cache.groups import whole
from kvatlas.cache.holding import Deposit, Holding, prefix_of_hit
from kvatlas.cache.inventory import Inventory
from kvatlas.cache.steps import Step
from kvatlas.keys.own import scope_digest
from kvatlas.scope import Prompt

if TYPE_CHECKING:
    from typing_extensions import Buffer


class LeaseError(ValueError):
    """A lease was used out of order. Nothing has changed."""


class Lease:
    """Made by `PrefixCache.open`. It holds its pages until it is closed or suspended."""

    def __init__(
        self,
        inventory: Inventory,
        prompt: Prompt,
        rank: int,
        reuse: bool,
        on_close: Callable[["Lease"], None],
    ) -> None:
        self._inventory, self._rank, self._reuse, self._on_close = inventory, rank, reuse, on_close
        self._scope, self._content = prompt.scope, Content(prompt)
        self._prompt_length = len(prompt)
        self._unverified: list[int | None] = []
        self._marks = {inventory.last_boundary(len(prompt))}
        """The positions from which other requests are likely to resume."""
        self._computed = self._planned = 0
        self._committing, self._closed = True, False
        self._holding: Holding | None = None
        self._deposit: Deposit | None = None
        self._attach()
        self._cached_tokens = self._computed

    @property
    def cached_tokens(self) -> int:
        """How many tokens of the prompt were reused when it was opened."""
        return self._cached_tokens

    @property
    def computed(self) -> int:
        """How many tokens were reused, or are covered by committed steps."""
        return self._computed

    @property
    def unplanned(self) -> int:
        """How many tokens, drafts included, no step covers yet."""
        return self._content.length + len(self._unverified) - self._planned

    @property
    def suspended(self) -> bool:
        return self._holding is None and not self._closed

    def plan(self, budget: int) -> Step | None:
        """The next step, of at most `budget` tokens, or None if there are no pages for it.

        Earlier steps may still be in flight. The engine runs and commits a lease's steps in order.
        """
        holding, inventory, start = self._running(), self._inventory, self._planned
        end = start + min(whole("budget", budget, 1), self.unplanned)
        if end == start:
            raise LeaseError("every token is planned already; append, expect or draft more first")
        wanted: list[int] = []
        if not inventory.resumes_anywhere:
            for table in holding.tables:
                if table.store.window is not None:
                    end = min(end, max(table.furthest(), start + 1))
            if self._committing:
                wanted = self._worth_saving(holding, start, end)
            if wanted and inventory.stops_to_save:
                end, wanted = wanted[0], wanted[:1]
        verified = self._content.length
        drafts = [
            position
            for position in range(max(start, verified), end)
            if self._unverified[position - verified] is not None
        ]
        for state in holding.states if drafts else ():  # each draft needs a slot
            if (left := state.unsaved(drafts)[max(state.spare(), 0) :]) and left[0] > start:
                end = left[0]
                drafts, wanted = [p for p in drafts if p < end], [p for p in wanted if p <= end]
        return self._planned_as(holding.plan(start, end, drafts, wanted, load=False))

    def plan_load(self, end: int) -> Step | None:
        """A step up to `end` whose pages and state the engine fills from outside, or None."""
        holding, start, end = self._running(), self._planned, whole("end", end, 0)
        if not start < end <= self._content.length:
            raise ValueError(
                f"a load must end after the {start} tokens that are planned or cached, and within "
                f"the lease's {self._content.length} tokens, not at {end}"
            )
        wanted = [end] if self._committing and end % self._inventory.unit == 0 else []
        step = self._planned_as(holding.plan(start, end, [], wanted, load=True))
        if step is not None:
            self._marks.update(wanted)
        return step

    def commit(self, step: Step) -> None:
        """The step has run. Its pages and states become reusable."""
        holding = self._running()
        if not holding.flights or holding.flights[0].step is not step:
            if not isinstance(step, Step):
                raise TypeError(f"expected a Step, not {type(step).__name__}")
            if any(flight.step is step for flight in holding.flights):
                raise LeaseError("steps must be committed in the order in which they were planned")
            raise LeaseError("this step is committed already, or abandoned, or another lease's")
        if holding.flights[0].offload_round > self._inventory.offload_round:
            raise LeaseError("run the cache's take_offloads() between planning and running a step")
        holding.commit()
        self._computed = step.end
        self._settle()

    def append(self, tokens: "int | Iterable[int] | Buffer") -> None:
        """Add verified tokens. They confirm equal drafts; the first other rolls back the rest."""
        self._require_open()
        packed = pack_tokens([tokens] if _is_scalar(tokens) else tokens)  # type: ignore[list-item, arg-type]
        if self._unverified:
            pairs = zip(array("I", packed), self._unverified, strict=False)
            wrong = (n for n, (token, draft) in enumerate(pairs) if draft not in (None, token))
            self._keep_unverified(next(wrong, len(self._unverified)))
            del self._unverified[: len(packed) // 4]
        self._content.extend(packed)
        self._settle()

    def expect(self, count: int = 1) -> None:
        """Let steps cover tokens that the device is still sampling, until `append` has them."""
        self._running()
        self._unverified += [None] * whole("count", count, 0, 1 << 20)

    def draft(self, tokens: "Iterable[int] | Buffer") -> None:
        """Let steps cover tokens that may yet be rejected."""
        self._running()
        self._unverified += array("I", pack_tokens(tokens))

    def rollback(self) -> None:
        """Drop the drafts that `append` has not confirmed, with all that follows them."""
        self._running()
        drafts = (n for n, token in enumerate(self._unverified) if token is not None)
        self._keep_unverified(next(drafts, len(self._unverified)))
        self._settle()

    def stop_committing(self) -> None:
        """Publish nothing more. Steps are still planned and committed."""
        self._require_open()
        self._committing = False

    def suspend(self) -> None:
        """Let others have the pages, and abandon unverified tokens and steps in flight."""
        self._require_open()
        if self._holding is not None:
            self._detach(self._holding, closing=False)

    def resume(self) -> bool:
        """Go on from as much as has survived, which `computed` tells. False if saturated."""
        self._require_open()
        if self._holding is None and not self._inventory.saturated():
            self._attach()
        return self._holding is not None

    def close(self) -> None:
        """End the lease, and abandon steps in flight. The device must not run those any more."""
        if self._closed:
            return
        if self._holding is not None:
            self._detach(self._holding, closing=True)
        self._surrender()
        self._closed = True
        self._on_close(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        state = "closed" if self._closed else "suspended" if self.suspended else "running"
        return f"<Lease, {state}: {self._computed} of {self._content.length} tokens computed>"

    def _require_open(self) -> None:
        if self._closed:
            raise LeaseError("the lease is closed")

    def _running(self) -> Holding:
        if self._holding is None:
            self._require_open()
            raise LeaseError("the lease is suspended; resume it first")
        return self._holding

    def _planned_as(self, step: Step | None) -> Step | None:
        if step is not None:
            self._planned = step.end
        return step

    def _worth_saving(self, holding: Holding, start: int, end: int) -> list[int]:
        """Marks, and the last boundary that generation crosses."""
        inventory, limit = self._inventory, self._inventory.last_boundary(self._prompt_length)
        if start < limit:
            shared = inventory.tree.follow(holding.place, self._content, limit)
            if shared.position > start and shared.goes_on():
                self._marks.add(shared.position)
        latest = [inventory.last_boundary(self._content.length)]
        crossed = end - end % inventory.unit
        after = self._unverified[: max(crossed + 1 - self._content.length, 0)]
        # A step saves the state before each draft anyway, and need not stop there.
        if crossed >= self._prompt_length and (crossed == end or after[-1:] == [None]):
            latest.append(crossed)
        if not holding.states:
            return []
        return sorted({at for at in (*self._marks, *latest) if start < at <= end})

    def _keep_unverified(self, count: int) -> None:
        position = self._content.length + count
        if position < self._planned:
            holding = self._running()
            if holding.flights:
                raise LeaseError("commit the steps in flight before rolling their drafts back")
            holding.rewind(position)
            self._computed = self._planned = position
        del self._unverified[count:]

    def _settle(self, *, closing: bool = False) -> None:
        if self._holding is not None:
            content, unverified = self._content, self._unverified
            final = min(self._computed, content.length)
            undoable = final == content.length and bool(unverified) and unverified[0] is not None
            published = content if self._committing else None
            self._holding.settle(published, final, undoable, self._marks, closing=closing)

    def _attach(self) -> None:
        inventory, deposit = self._inventory, self._deposit
        limit = inventory.last_boundary(self._content.length)
        if not self._reuse:
            limit = min(limit, self._computed - self._computed % inventory.unit)
        root = inventory.tree.plant(scope_digest(self._scope), self._scope)
        found = inventory.find(root, self._content, limit)
        prefix = None
        if deposit is not None and deposit.position > found.hit:
            reach = deposit.position - deposit.position % inventory.unit
            further = found if reach <= limit else inventory.find(root, self._content, reach)
            if (prefix := deposit.prefix(inventory, further)) is not None:
                place = further.place.back_to(min(further.place.position, reach))
        if prefix is None:
            prefix, place = prefix_of_hit(inventory, found), found.place.back_to(found.hit)
            if found.hit <= self._prompt_length:
                self._marks.add(found.hit)
        self._holding = Holding(inventory, self._rank, place, prefix)
        self._computed = self._planned = prefix.position
        self._surrender()

    def _detach(self, holding: Holding, *, closing: bool) -> None:
        if not holding.flights:
            if self._unverified:
                self.rollback()
            if closing:
                self._settle(closing=True)
            elif 0 < self._computed <= self._content.length:
                self._deposit = holding.deposit(self._computed)
        holding.release()
        self._holding, self._unverified = None, []
        self._computed = self._planned = min(self._computed, self._content.length)

    def _surrender(self) -> None:
        if self._deposit is not None:
            self._deposit.surrender(self._inventory)
            self._deposit = None


def _is_scalar(value: object) -> bool:
    return isinstance(value, int) or getattr(value, "ndim", None) == 0
