"""Faults that engines have really had, put into our own cache."""

import numpy as np
from msgspec.structs import force_setattr

from kvatlas.cache import Lease
from kvatlas.cache.allocation import Allocation
from kvatlas.cache.block_table import BlockTable


def skip_bookkeeping_on_an_external_resume(monkeypatch):
    """Make a load within a block not record its new page, as in vLLM's pull request 51766."""
    plan = BlockTable.plan

    def faulty(self, start, end, *, load):
        blocks = len(self.pages)
        unchanged = self._unchanged_blocks
        planned = plan(self, start, end, load=load)
        if load and start % self.group.block_size:
            self._unchanged_blocks = max(unchanged, blocks)
        return planned

    monkeypatch.setattr(BlockTable, "plan", faulty)


def publish_a_state_under_a_later_position(monkeypatch):
    """Save a state under the next boundary after its step, as in vLLM's pull request 51113."""
    plan = Allocation.plan

    def faulty(self, start, end, required_saves, optional_saves, *, load):
        to_boundary = -end % self._cache.unit
        if required_saves or optional_saves or not to_boundary:
            return plan(self, start, end, required_saves, optional_saves, load=load)
        step = plan(self, start, end, required_saves, [end], load=load)
        if step is not None:
            for state in self.states:
                slots = state._pending_saves[-1]
                if end in slots:
                    slots[end + to_boundary] = slots.pop(end)
        return step

    monkeypatch.setattr(Allocation, "plan", faulty)


def update_only_changed_table_entries(monkeypatch):
    """Make our worker keep a table for each sequence, and write only what a step says has changed.

    GPU engines do so, and the first of the two faults needs that. By itself it is no fault.
    """
    tables = {}

    def following_changes(plan):
        def planned(lease, *arguments, **options):
            step = plan(lease, *arguments, **options)
            if step is None:
                return None
            if lease not in tables:  # The table starts with the pages of the hit.
                tables[lease] = [pages.copy() for pages in step.pages]
                for copy in step.copies:
                    for source, target in zip(copy.sources, copy.targets, strict=True):
                        tables[lease][copy.group][step.pages[copy.group] == target] = source
            rows = zip(tables[lease], step.pages, step.changed, strict=True)
            tables[lease] = [np.concatenate([old[:kept], new[kept:]]) for old, new, kept in rows]
            force_setattr(step, "pages", tuple(tables[lease]))
            return step

        return planned

    for name in "plan", "plan_load":
        monkeypatch.setattr(Lease, name, following_changes(getattr(Lease, name)))
