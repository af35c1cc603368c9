"""This checks the index against a slow model, in which a block is its scope and its prefix."""

from collections import Counter

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from kvatlas import Index, Media, Prompt
from kvatlas.keys import SaltScheme
from tests.support.wire import BLOCK, CLEARED, extra_keys, message, removed, scope, stored

SCOPES = [scope(), scope(salt="x"), scope(adapter="x"), scope(adapter="x", salt="x")]
# A block is one repeated token, with or without an image.
CONTENT = st.tuples(st.integers(0, 1), st.sampled_from([None, None, "image"]))
PATH = st.tuples(st.sampled_from(SCOPES), st.lists(CONTENT, min_size=1, max_size=4).map(tuple))
RANK = st.tuples(st.sampled_from(["a", "b"]), st.integers(0, 1))


class RankModel:
    def __init__(self):
        self.engine = Counter()  # The engine really holds these copies.
        self.indexed = Counter()  # The delivered events prove these copies.
        self.seq = 0
        self.missed = False

    def leading(self, copies, owner, blocks):
        held = [copies[owner, blocks[: n + 1]] > 0 for n in range(len(blocks))]
        return [*held, False].index(False) * BLOCK


class FleetMachine(RuleBasedStateMachine):
    @initialize(scheme=st.sampled_from(SaltScheme))
    def start(self, scheme):
        self.index = Index(salt_scheme=scheme)
        self.ranks = {}
        self.labels = {}
        self.paths = {}
        for name in "ab":
            self.index.add_worker(name, model="m", block_size=BLOCK)

    def rank(self, where):
        return self.ranks.setdefault(where, RankModel())

    def label(self, block):
        return self.labels.setdefault(block, len(self.labels))

    def send(self, where, event, lose):
        """Publish an event, and return whether it reached the index."""
        rank = self.rank(where)
        rank.seq += 1
        if lose:
            rank.missed = True
            return False
        if rank.missed:
            rank.indexed.clear()
        rank.missed = False
        self.index.feed(where[0], message(rank.seq - 1, event, rank=where[1]))
        return True

    @rule(where=RANK, path=PATH, skip=st.integers(0, 3), lose=st.sampled_from([0] * 9 + [1]))
    def store(self, where, path, skip, lose):
        rank = self.rank(where)
        owner, blocks = path
        self.paths[path] = None
        chain = [(owner, blocks[: n + 1]) for n in range(len(blocks))]
        skip = skip if skip < len(chain) and rank.engine[chain[skip - 1]] > 0 else 0
        adapter = None if owner.adapter is None else owner.adapter.name
        keys = [
            extra_keys(adapter, image, owner.salt if n == 0 else None) or None
            for n, (_, image) in enumerate(blocks)
        ]
        event = stored(
            [self.label(block) for block in chain[skip:]],
            [token for token, _ in blocks[skip:] for _ in range(BLOCK)],
            self.label(chain[skip - 1]) if skip else None,
            lora_name=adapter,
            extra_keys=keys[skip:],
        )
        rank.engine.update(chain[skip:])
        if self.send(where, event, lose) and (not skip or rank.indexed[chain[skip - 1]] > 0):
            rank.indexed.update(chain[skip:])

    @rule(where=RANK, pick=st.integers(0, 99), lose=st.sampled_from([0] * 9 + [1]))
    def remove(self, where, pick, lose):
        rank = self.rank(where)
        if held := list(+rank.engine):
            block = held[pick % len(held)]
            rank.engine[block] -= 1
            if self.send(where, removed(self.label(block)), lose):
                rank.indexed -= Counter([block])

    @rule(where=RANK, restart=st.booleans())
    def empty(self, where, restart):
        rank = self.rank(where)
        rank.engine.clear()
        rank.indexed.clear()
        if restart:
            rank.seq = 0
        self.send(where, removed() if restart else CLEARED, lose=False)

    @invariant()
    def answers_agree(self):
        for owner, blocks in self.paths:
            tokens = [token for token, _ in blocks for _ in range(BLOCK)]
            media = [Media(image, n * BLOCK, BLOCK) for n, (_, image) in enumerate(blocks) if image]
            matches = self.index.match(Prompt(tokens, owner, media))
            for (name, number), rank in self.ranks.items():
                hit = matches[name].ranks.get(number)
                found = hit.device if hit else 0
                truth = rank.leading(rank.engine, owner, blocks)
                assert found == rank.leading(rank.indexed, owner, blocks)
                if not rank.missed:  # The index notices a loss only with the next batch.
                    assert found == truth if matches[name].view == "exact" else found <= truth


TestFleetMachine = FleetMachine.TestCase
TestFleetMachine.settings = settings(max_examples=150, stateful_step_count=40)
