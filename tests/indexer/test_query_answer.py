"""This test compares the answer that the native core writes with one that is built plainly."""

import json

from hypothesis import given
from hypothesis import strategies as st

from kvatlas import Index, Prompt
from kvatlas.engines import DEFAULT_ENGINE
from kvatlas.indexer.registry import RegisteredRank, RoutingGroup
from kvatlas.indexer.schema import Register
from tests.support.wire import BLOCK, PLAIN, message, removed, stored, tokens

PROMPT = Prompt(tokens(4), PLAIN)
BLOCKS = st.integers(0, 4)
LISTENER = st.fixed_dictionaries(
    {
        "instance": st.sampled_from([0, 7, 2**64 - 1]),
        "pod": st.none() | st.text(max_size=3),
        # For each rank, this has the number of blocks on the device, on the host and on disk.
        "ranks": st.dictionaries(st.integers(0, 2), st.tuples(BLOCKS, BLOCKS, BLOCKS), max_size=2),
        "leaves": st.sampled_from([False, False, False, True]),
    }
)


def add_listener(group, name, instance, pod, ranks):
    group.index.add_worker(name, model="m", block_size=BLOCK)
    registration = Register(instance, "tcp://engine:5557", "m", BLOCK, pod_name=pod)
    group.add(RegisteredRank(name, instance, 0, registration, None, DEFAULT_ENGINE))
    labels = [1, 2, 3, 4]
    for rank, (device, host, disk) in ranks.items():
        events = [
            stored(labels, tokens(4)),
            stored(labels[:host], [], medium="CPU_PINNED", block_size=0),
            stored(labels[:disk], [], medium="DISK", block_size=0),
            removed(*labels[device:]),
        ]
        group.index.feed(name, message(0, *events, rank=rank))


def plain_answer(group):
    instances = {}
    for name, match in group.index.match(PROMPT).items():
        listener = group.listeners[name]
        pod = listener.registration.pod_name
        for rank, hit in match.ranks.items():
            new = {"dp": {}} | ({} if pod is None else {"pod_name": pod})
            entry = instances.setdefault(str(listener.instance_id), new)
            figures = {"gpu": hit.device, "cpu": hit.host, "disk": hit.disk}
            figures |= {"longest_matched": hit.disk, "cached_tokens": hit.cached_tokens}
            entry |= {field: max(value, entry.get(field, 0)) for field, value in figures.items()}
            if hit.device > entry["dp"].get(str(rank), 0):
                entry["dp"][str(rank)] = hit.device
    scores = {instance: entry["dp"] for instance, entry in instances.items() if entry["dp"]}
    return {"scores": scores, "frequencies": [], "instances": instances}


def without_repeated_names(pairs):
    assert len(dict(pairs)) == len(pairs)
    return dict(pairs)


@given(st.lists(LISTENER, max_size=6))
def test_an_answer_has_the_highest_figures_of_each_instance(listeners):
    group = RoutingGroup("m", "default", BLOCK, Index())
    for number, listener in enumerate(listeners):
        add_listener(group, str(number), listener["instance"], listener["pod"], listener["ranks"])
        if listener["leaves"]:
            group.remove(next(iter(group.listeners.values())))
        answer = json.loads(group.answer(PROMPT), object_pairs_hook=without_repeated_names)
        assert answer == plain_answer(group)
