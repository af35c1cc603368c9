"""This simulated device checks the cache. For each tensor it stores a digest of its inputs."""

import hashlib
from collections import defaultdict

from kvatlas.cache import NO_PAGE, RecurrentState, SlidingWindow, Tier


def digests(scope, media, tokens):
    """Return, for each length from 0, a digest of all that determines the values up to there."""
    found = [hashlib.md5(repr((scope.model, scope.adapter, scope.salt)).encode()).digest()]
    for position, token in enumerate(tokens):
        starting = sorted(repr(item) for item in media if item.offset == position)
        found.append(hashlib.md5(found[-1] + repr((token, starting)).encode()).digest())
    return found


def attended(group, position):
    """Return the positions of the earlier tokens that the token at `position` attends to."""
    if not isinstance(group, SlidingWindow):
        return range(position)
    recent = range(max(0, position + 1 - group.window), position)
    return [*range(min(group.sinks, position)), *recent]


class Device:
    """The device runs steps as an engine would, and asserts that each read finds its digest."""

    def __init__(self, cache):
        self.cache = cache
        self.memory = {}
        self.tables = defaultdict(lambda: [[] for _ in cache.groups])

    def receive(self, lease, step):
        """Update and return a lease's tables from the changed part alone, as a worker does."""
        for table, pages, unchanged in zip(
            self.tables[lease], step.pages, step.changed, strict=True
        ):
            table[unchanged:] = pages[unchanged:].tolist()
            assert table == pages.tolist(), "the device's table differs from the lease's"
        return [list(table) for table in self.tables[lease]]

    def run(self, step, tables, expected):
        """Run one step. `expected` is the result of `digests` for the step's sequence."""
        self.copy(self.cache.take_offloads())
        self.copy(step.copies)
        for group_id, (group, table) in enumerate(zip(self.cache.groups, tables, strict=True)):
            if isinstance(group, RecurrentState):
                self._update_state(group_id, step, table[0], expected)
            else:
                self._attend(group_id, group, step, table, expected)

    def copy(self, copies):
        """Run the copies, and assert that their order cannot matter."""
        moves = [
            ((copy.group, copy.source_tier, source), (copy.group, copy.target_tier, target))
            for copy in copies
            for source, target in zip(copy.sources.tolist(), copy.targets.tolist(), strict=True)
        ]
        targets = {target for _, target in moves}
        assert len(targets) == len(moves)
        assert targets.isdisjoint(source for source, _ in moves)
        for source, target in moves:
            self._page(*target).clear()
            self._page(*target).update(self._page(*source))

    def _page(self, group_id, tier, page):
        group = self.cache.groups[group_id]
        if isinstance(group, RecurrentState):
            assert 0 <= page < (group.host_slots if tier else group.slots)
        else:
            assert 0 <= page < (group.host_pages if tier else group.pages)
        return self.memory.setdefault((group_id, tier, page), {})

    def _attend(self, group_id, group, step, table, expected):
        size = group.block_size
        assert len(table) == -(-step.end // size)
        for position in range(step.start, step.end):
            if not (step.load and table[position // size] == NO_PAGE):
                page = self._page(group_id, Tier.DEVICE, table[position // size])
                page[position % size] = expected[position + 1]
        for position in attended(group, step.end if step.load else step.start):
            page = self._page(group_id, Tier.DEVICE, table[position // size])
            assert page.get(position % size) == expected[position + 1], "a page is wrong"

    def _update_state(self, group_id, step, slot, expected):
        live = self._page(group_id, Tier.DEVICE, slot)
        if step.start and not step.load:
            assert live.get("state") == expected[step.start], "a state is wrong"
        live["state"] = expected[step.end]
        for save in step.saves:
            if save.group == group_id:
                assert step.start < save.position <= step.end
                self._page(group_id, Tier.DEVICE, save.slot)["state"] = expected[save.position]


def serve(device, prompt, budget=8192, *, load=None, generate=(), **options):
    """Run one request from open to close. Return its hit, and where its prefill steps ended."""
    expected = digests(prompt.scope, prompt.media, [*prompt.tokens, *generate])
    ends = []

    def run(step):
        device.run(step, device.receive(lease, step), expected)
        lease.commit(step)
        device.cache.check()

    with device.cache.open(prompt, **options) as lease:
        if load:
            run(lease.plan_load(load))
        while lease.computed < len(prompt):
            run(lease.plan(budget))
            ends.append(lease.computed)
        # The last sampled token is never computed.
        for token in generate[:-1]:
            lease.append(token)
            run(lease.plan(budget))
    return lease.cached_tokens, ends
