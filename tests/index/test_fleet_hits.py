"""These tests compare the hits of whole fleets with a plain prediction for each rank."""

import gc
import json
import random
import sys
from array import array
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvatlas import Adapter, Index, Media, Prompt, Scope
from kvatlas.index import View
from kvatlas.index.hit_arrays import HIT_ROWS, VIEWS, WorkerSelection
from kvatlas.keys import block_hashes, own, sglang, vllm
from kvatlas.keys.dynamo import hash_chain
from tests.support import trtllm
from tests.support.plain_predictor import MISS, plain_match
from tests.support.wire import BLOCK, CLEARED, PLAIN, FedWorker, message, removed, stored, tokens

FULL = "full_attention"
WINDOW = "sliding_window"
MAMBA = "mamba"


class Group(NamedTuple):
    kind: str
    window: int | None = None
    sinks: int = 0
    size: int = BLOCK


class Layout(NamedTuple):
    engine: str
    groups: list[Group]
    slower_tiers: tuple[str, ...] = ()
    unit: int = BLOCK


LAYOUTS = {
    "plain": Layout("vllm", [Group(FULL)]),
    "connector": Layout("vllm", [Group(FULL)], ("CPU", "STORAGE")),
    "tiers": Layout("sglang", [Group(FULL)], ("CPU_PINNED", "DISK", "EXTERNAL")),
    "window": Layout("vllm", [Group(FULL), Group(WINDOW, 9)], ("CPU",)),
    "odd windows": Layout("vllm", [Group(WINDOW, 1), Group(FULL), Group(WINDOW)]),
    "small window blocks": Layout("vllm", [Group(FULL), Group(WINDOW, 3, size=2)], unit=2),
    "mamba": Layout("vllm", [Group(FULL), Group(MAMBA), Group(WINDOW, 6)], ("CPU",)),
    "larger blocks": Layout("vllm", [Group(FULL), Group(MAMBA, size=8), Group(WINDOW, 9, size=8)]),
    "partial blocks": Layout("vllm", [Group(FULL), Group(MAMBA)], unit=2),
    "no full attention": Layout("vllm", [Group(MAMBA), Group(WINDOW, 5)]),
    "unknown kind": Layout("vllm", [Group(FULL), Group("new_kind")]),
    "own labels": Layout("kvatlas", [Group(FULL), Group(WINDOW, 9, sinks=4)], ("CPU",)),
    "trtllm": Layout("trtllm", [Group(FULL, trtllm.FULL)]),
    "trtllm windows": Layout("trtllm", [Group(FULL, trtllm.FULL), Group(WINDOW, 9)]),
}
SCOPES = [
    PLAIN,
    Scope("m", None, "s"),
    Scope("m", None, ""),
    Scope("m", Adapter("a", "v1", 3), None),
]


class RandomWorker:
    """A worker that publishes random parts of prompts, as an engine with some layout would."""

    def __init__(self, index, name, layout, rng):
        self.index = index
        self.name = name
        self.layout = layout
        self.rng = rng
        self.ranks = rng.choice([[0], [0], [0], [2], [0, 1]])
        self.algorithm = rng.choice([*vllm.SERIALIZERS, "sha256"])
        # The index cannot recompute the labels of a worker with another seed.
        self.seed = rng.choice([vllm.DEFAULT_SEED] * 5 + ["other"])
        self.numbered = trtllm.Numbered()
        self.sent = dict.fromkeys(self.ranks, 0)
        index.add_worker(name, model="m", block_size=BLOCK, engine=layout.engine)

    def act(self, prompt):
        """Store some of a prompt, and then perhaps offload, remove or clear blocks."""
        rng = self.rng
        rank = rng.choice(self.ranks)
        length = rng.choice([len(prompt), len(prompt) // 2, rng.randrange(BLOCK, len(prompt))])
        prompt = Prompt(prompt.tokens[: max(length, BLOCK)], prompt.scope, prompt.media)
        if self.layout.engine == "trtllm":
            self.act_as_trtllm(prompt, rank)
            return
        self.send(rank, *self.stores(prompt))
        for number, group in enumerate(self.layout.groups):
            labels = self.labels(prompt)[
                group.size // self.layout.unit - 1 :: group.size // self.layout.unit
            ]
            for medium in self.layout.slower_tiers:
                if rng.random() < 0.6:
                    size = rng.choice([0, 0, 0, BLOCK])
                    chunks = [self.some(labels)[:2], *([one] for one in self.some(labels))]
                    fields = {"medium": medium, "block_size": size, "group_idx": number}
                    self.send(rank, *(stored(one, [], **fields) for one in chunks if one))
            if rng.random() < 0.5:
                medium = rng.choice(["GPU", "GPU", *self.layout.slower_tiers])
                self.send(rank, removed(*self.some(labels), group_idx=number, medium=medium))
        if rng.random() < 0.1:
            self.send(rank, CLEARED)

    def some(self, labels):
        """Return a run of labels, or all but a few, or a few."""
        start, end = sorted(self.rng.choices(range(len(labels) + 1), k=2))
        share = self.rng.choice([0.1, 0.9])
        scattered = [label for label in labels if self.rng.random() < share]
        return self.rng.choice([labels, labels[start:], labels[start:end], scattered])

    def labels(self, prompt):
        unit = self.layout.unit
        if self.layout.engine == "kvatlas":
            return array("Q", own.prompt_labels(prompt, unit)).tolist()
        if self.layout.engine == "sglang" and prompt.scope == PLAIN and not prompt.media:
            return sglang.event_hashes(prompt, unit)
        return vllm.block_hashes(prompt, unit, algorithm=self.algorithm, seed=self.seed)

    def stores(self, prompt):
        unit = self.layout.unit
        labels = self.labels(prompt)
        token_ids = prompt.tokens.tolist()
        scope = prompt.scope
        for number, group in enumerate(self.layout.groups):
            fields = {
                "group_idx": number,
                "kv_cache_spec_kind": group.kind,
                "kv_cache_spec_sliding_window": group.window,
                "kv_cache_spec_sinks": group.sinks,
                "lora_name": scope.adapter and scope.adapter.name,
                "extra_keys": [
                    [[item.id, 0] for item in prompt.media] + [scope.salt] * bool(scope.salt)
                ],
            }
            whole = labels[group.size // unit - 1 :: group.size // unit]
            held = whole if group.kind == FULL else self.some(whole)
            if held:
                yield stored(
                    held, token_ids[: len(whole) * group.size], block_size=group.size, **fields
                )
            end = len(labels) * unit
            if end % group.size and len(labels) > 1:
                tail = token_ids[end - unit : end]
                yield stored(labels[-1:], tail, labels[-2], block_size=unit, **fields)

    def send(self, rank, *events):
        self.index.feed(self.name, message(self.sent[rank], *events, rank=rank))
        self.sent[rank] += 1

    def act_as_trtllm(self, prompt, rank):
        rng = self.rng
        shows_salt = rng.random() < 0.5
        for group in self.layout.groups:
            store = trtllm.stored(
                prompt.tokens.tolist(), prompt.scope, media=prompt.media, shows_salt=shows_salt
            )
            labels = trtllm.hashes(prompt)
            events = [store]
            if rng.random() < 0.5:
                events += [trtllm.moved(one, 0, rng.choice([1, 2])) for one in self.some(labels)]
            if rng.random() < 0.4:
                events.append(trtllm.removed(*self.some(labels)))
            answer = self.numbered(*events, rank=rank, window=group.window)
            self.index.feed(self.name, [json.dumps(answer).encode()])


def random_prompts(rng):
    """Return prompts that share a prefix. Some have more blocks than a mask's word has bits."""
    shared = tokens(rng.choice([3, 6, 70, 135]))
    image = [Media("c" * 64, 0, 2)]
    return [
        Prompt(shared + [rng.randrange(3) for _ in range(rng.randrange(12))], scope, media)
        for scope, media in [
            (PLAIN, ()),
            (PLAIN, ()),
            (rng.choice(SCOPES), rng.choice([(), (), image])),
        ]
    ]


def expected_column(worker, match):
    """Return what an array of hits and its loaded tokens must say of a worker."""
    hits = [*match.ranks.values()]
    least = min(hits, key=lambda hit: hit.cached_tokens) if len(hits) == worker.rank_count else MISS
    view = match.view if worker.rank_count == 1 else View.PARTIAL
    return [least.cached_tokens, least.disk, VIEWS.index(view), *least.loaded]


def check_fleet(index, names, selection, prompt):
    index.match(prompt)  # A rank whose labels this confirms makes its worker's other ranks certain.
    workers = {name: index.worker(name) for name in names if name and index.has_worker(name)}
    expected = {name: plain_match(worker, prompt) for name, worker in workers.items()}
    assert index.match(prompt) == expected
    assert {name: index.match_worker(name, prompt) for name in workers} == expected

    hits = np.full((HIT_ROWS, len(names)), -1.0)
    all_exact, loaded = selection.match(prompt, hits)
    unknown = [0, 0, VIEWS.index(View.PARTIAL), 0, 0, 0]
    columns = [expected_column(workers[n], expected[n]) if n in workers else unknown for n in names]
    assert hits.T.tolist() == [column[:3] for column in columns]
    assert all_exact == (not hits[2].any())
    rows = [column[3:] for column in columns]
    assert loaded.tolist() == rows if any(map(any, rows)) else loaded is None

    hashes = block_hashes(prompt, BLOCK)
    chain = hash_chain(hashes, "m")
    by_hash = {name: plain_match(worker, chain) for name, worker in workers.items()}
    assert index.match_hashes(hashes, model="m") == by_hash


@pytest.mark.parametrize("layout", LAYOUTS)
@settings(max_examples=8)
@given(rng=st.randoms(use_true_random=True))
def test_a_fleet_has_the_hits_of_its_ranks_while_it_changes(layout, rng):
    index = Index()
    for number in range(rng.choice([0, 60])):  # These push the fleet's holders across two shards.
        index.add_worker(f"other {number}", model="other", block_size=BLOCK)
    layouts = [LAYOUTS[layout]] * 3 + [rng.choice([*LAYOUTS.values()])]
    workers = [RandomWorker(index, str(n), one, rng) for n, one in enumerate(layouts)]
    names = [worker.name for worker in workers] + [None] * rng.randrange(2)
    selection = WorkerSelection(index, names)
    prompts = random_prompts(rng)
    for step in range(12):
        position = step % len(workers)
        worker = workers[position]
        prompt = rng.choice(prompts)
        if not index.has_worker(worker.name):
            worker = workers[position] = RandomWorker(index, worker.name, worker.layout, rng)
        worker.act(prompt)
        accident = rng.random()
        if accident < 0.05:
            index.forget(worker.name, "the connection broke")
        elif accident < 0.1:
            index.remove_worker(worker.name)
        check_fleet(index, names, selection, prompt)


def test_a_match_is_a_snapshot():
    worker = FedWorker()
    worker.send(stored([1, 2], tokens(2)))
    matches = worker.index.match(Prompt(tokens(3), PLAIN))
    worker.send(removed(2))
    assert (worker.matched(tokens(3)), matches["w"].longest_matched) == (4, 8)


def test_without_a_prompt_a_selection_has_the_current_views():
    worker = FedWorker()
    selection = WorkerSelection(worker.index, ["w", "later"])
    hits = np.ones((HIT_ROWS, 2))
    selection.match(None, hits)
    assert hits.tolist() == [[0, 0], [0, 0], [1, 1]]
    worker.send(stored([1], tokens(1)))
    FedWorker(worker.index, "later").send()
    selection.match(None, hits)
    assert not hits.any()


def test_a_rank_that_the_native_core_cannot_number_is_refused():
    with pytest.raises(ValueError, match="rank must fit in 64 bits"):
        FedWorker(rank=1 << 63)


def count_calls(function):
    """Return how many Python and native functions a call enters."""
    events = []
    gc.disable()  # A collection would run callbacks.
    sys.setprofile(lambda _frame, event, _argument: events.append(event))
    try:
        function()
    finally:
        sys.setprofile(None)
        gc.enable()
    return events.count("call") + events.count("c_call")


def calls_for_a_query(layout, size):
    """Count the calls of a match for the router and for a user, while one worker keeps changing."""
    index = Index()
    prompt = Prompt(tokens(100), PLAIN)
    names = [str(number) for number in range(size)]
    for name in names:
        worker = RandomWorker(index, name, layout, random.Random(1))
        worker.act(prompt)
    selection = WorkerSelection(index, names)
    hits = np.zeros((HIT_ROWS, size))

    def query():
        index.forget("0", "the connection broke")
        selection.match(prompt, hits)
        index.match(prompt)

    query()
    query()
    return count_calls(query)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_workers_with_the_same_holdings_add_no_python_work(layout):
    few, many = (calls_for_a_query(LAYOUTS[layout], n) for n in (3, 24))
    assert few == many


@pytest.mark.parametrize("groups", [[Group(FULL)], [Group(FULL), Group(WINDOW, 9), Group(MAMBA)]])
def test_workers_with_different_lengths_add_no_python_work(groups):
    index = Index()
    prompt = Prompt(tokens(100), PLAIN)
    counts = []
    for blocks in range(1, 41):
        labels = list(range(blocks))
        fields = [
            {
                "group_idx": n,
                "kv_cache_spec_kind": one.kind,
                "kv_cache_spec_sliding_window": one.window,
            }
            for n, one in enumerate(groups)
        ]
        FedWorker(index, str(blocks)).send(
            *(stored(labels, tokens(blocks), **one) for one in fields),
            stored(labels, [], medium="CPU", block_size=0, group_idx=0),
        )
        assert index.match(prompt)[str(blocks)].cached_tokens == blocks * BLOCK
        counts.append(count_calls(lambda: index.match(prompt)))
    assert len(set(counts)) == 1
