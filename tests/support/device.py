"""A simulated device for the cache. In place of a tensor it holds a digest of what produced it."""

import hashlib
from collections import defaultdict

from kvatlas.cache import NO_PAGE, RecurrentState, SlidingWindow, Tier


def digests(scope, media, tokens):
    """For each length from 0, a digest of everything that shapes the values up to there."""
    found = [hashlib.md5(repr((scope.model, scope.adapter, scope.salt)).encode()).digest()]
    for position, token in enumerate(tokens):
        starting = sorted(repr(item) for item in media if item.offset == position)
        found.append(hashlib.md5(found[-1] + repr((token, starting)).encode()).digest())
    return found


def attended(group, position):
    """The earlier tokens that one at `position` reads."""
    if not isinstance(group, SlidingWindow):
        return range(position)
    recent = range(max(0, position + 1 - group.window), position)
    return [*range(min(group.sinks, position)), *recent]


class Device:
    """Runs steps as an engine would, and asserts that every read finds the right digest."""

    def __init__(self, cache):
        self.cache = cache
        self.memory = {}
        self.tables = defaultdict(lambda: [[] for _ in cache.groups])

    def receive(self, lease, step):
        """Update a lease's tables from the changed part alone, as a worker process does."""
        for table, pages, kept in zip(self.tables[lease], step.pages, step.changed, strict=True):
            table[kept:] = pages[kept:].tolist()
            assert table == pages.tolist(), "the device's table differs from the lease's"
        return [list(table) for table in self.tables[lease]]

    def run(self, step, tables, truth):
        """`truth` are the sequence's digests."""
        self.copy(self.cache.take_offloads())
        self.copy(step.copies)
        for number, (group, table) in enumerate(zip(self.cache.groups, tables, strict=True)):
            if isinstance(group, RecurrentState):
                self._recur(number, step, table[0], truth)
            else:
                self._attend(number, group, step, table, truth)

    def copy(self, copies):
        """All at once, so that none may depend on another."""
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

    def _page(self, number, tier, page):
        group = self.cache.groups[number]
        if isinstance(group, RecurrentState):
            assert 0 <= page < (group.host_slots if tier else group.slots)
        else:
            assert 0 <= page < (group.host_pages if tier else group.pages)
        return self.memory.setdefault((number, tier, page), {})

    def _attend(self, number, group, step, table, truth):
        size = group.block_size
        assert len(table) == -(-step.end // size)
        for position in range(step.start, step.end):
            if not (step.load and table[position // size] == NO_PAGE):
                page = self._page(number, Tier.DEVICE, table[position // size])
                page[position % size] = truth[position + 1]
        for position in attended(group, step.end if step.load else step.start):
            page = self._page(number, Tier.DEVICE, table[position // size])
            assert page.get(position % size) == truth[position + 1], "a page is wrong"

    def _recur(self, number, step, slot, truth):
        live = self._page(number, Tier.DEVICE, slot)
        if step.start and not step.load:
            assert live.get("state") == truth[step.start], "a state is wrong"
        live["state"] = truth[step.end]
        for save in step.saves:
            if save.group == number:
                assert step.start < save.position <= step.end
                self._page(number, Tier.DEVICE, save.slot)["state"] = truth[save.position]


def serve(device, prompt, budget=8192, *, load=None, generate=(), **options):
    """One request from open to close. Returns its hit, and where its prefill steps ended."""
    truth = digests(prompt.scope, prompt.media, [*prompt.tokens, *generate])
    ends = []

    def run(step):
        device.run(step, device.receive(lease, step), truth)
        lease.commit(step)
        device.cache.check()

    with device.cache.open(prompt, **options) as lease:
        if load:
            run(lease.plan_load(load))
        while lease.computed < len(prompt):
            run(lease.plan(budget))
            ends.append(lease.computed)
        for token in generate[:-1]:  # the last sampled token is never computed
            lease.append(token)
            run(lease.plan(budget))
    return lease.cached_tokens, ends
