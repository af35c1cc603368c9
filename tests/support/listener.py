"""This is a slow, obvious index, which knows nothing of a cache except its events."""

from array import array
from collections import Counter

from kvatlas.events.model import FULL_ATTENTION, MAMBA, SLIDING_WINDOW, Cleared, Removed


def prefix(scope, media, tokens):
    """Return a value that identifies a prefix, with the media that begin within it."""
    return scope, tuple(tokens), frozenset(item for item in media if item.offset < len(tokens))


class ReferenceIndex:
    """This checks that a cache's events are consistent, and predicts its hits from them."""

    def __init__(self, groups):
        self.groups = groups
        self.copies = Counter()  # The keys are a label, a group and a tier.
        self.prefixes = {}  # A label's prefix is forgotten with its last copy.
        self.kinds = {}
        self.unit = None

    def apply(self, events):
        for event in events:
            if isinstance(event, Cleared):
                self.copies.clear()
                self.prefixes.clear()
            elif isinstance(event, Removed):
                self._remove(event)
            else:
                self._store(event)

    def _remove(self, event):
        for label in array("Q", event.labels):
            assert self.copies[label, event.group, event.tier] > 0
            self.copies -= Counter([(label, event.group, event.tier)])
            if not any(held == label for held, _, _ in self.copies):
                del self.prefixes[label]

    def _store(self, event):
        self.kinds[event.group] = event.kind, event.window, event.sinks
        unit = self.unit = event.block_size
        labels = array("Q", event.labels)
        tokens = array("I", event.tokens)
        assert len(tokens) == len(labels) * unit > 0
        if event.parent is None:
            scope = event.scope
            before = ()
            media = ()
        elif event.parent in self.prefixes:
            scope, before, media = self.prefixes[event.parent]
        else:
            scope, before, media = self.prefixes[labels[0]]
            before = before[:-unit]
        assert scope == event.scope
        start, items = event.placed or (len(before), ())
        assert start == len(before)
        for number, label in enumerate(labels):
            found = prefix(scope, [*media, *items], [*before, *tokens[: (number + 1) * unit]])
            assert self.prefixes.setdefault(label, found) == found
            self.copies[label, event.group, event.tier] += 1

    def probe(self, prompt):
        """Return the longest prefix of a prompt from which every group can resume."""
        if not set(range(self.groups)) <= self.kinds.keys():
            return 0
        held = {(self.prefixes[label], group) for label, group, _ in self.copies}
        ends = range(self.unit, len(prompt), self.unit)
        prefixes = {end: prefix(prompt.scope, prompt.media, prompt.tokens[:end]) for end in ends}

        def resumes(group, length):
            kind, window, sinks = self.kinds[group]
            needed = {
                FULL_ATTENTION: lambda end: True,
                SLIDING_WINDOW: lambda end: end <= sinks or end > length + 1 - window,
                MAMBA: lambda end: end == length,
            }[kind]
            return all(
                (prefixes[end], group) in held for end in ends if end <= length and needed(end)
            )

        hits = (end for end in ends if all(resumes(group, end) for group in range(self.groups)))
        return max(hits, default=0)
