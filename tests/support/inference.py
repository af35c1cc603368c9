"""The worker's engine, without a server."""

from functools import cache

import numpy as np

from kvatlas import Prompt
from kvatlas.cache import PrefixCache
from kvatlas.worker.engine import Engine, Sequence
from kvatlas.worker.memory import Sizes, plan_groups
from kvatlas.worker.model.checkpoint import fetch
from kvatlas.worker.sampling import Sampler, Sampling
from tests.support.models import FOLDER
from tests.support.wire import scope


@cache
def network(name):
    return fetch(str(FOLDER / name) if (FOLDER / name).is_dir() else name).load()


class Recorder(Sampler):
    """Greedy, and keeps the logits."""

    def __init__(self, count):
        super().__init__(Sampling(max_tokens=count, temperature=0), [])
        self.logits = []

    def sample(self, logits):
        self.logits.append(np.array(logits))
        return super().sample(logits)


def engine(name, *, unit=None, budget=512, running=8, **sizes):
    sizes = Sizes(**{"device_bytes": 8 << 20, **sizes})
    groups = plan_groups(network(name), sizes)
    return Engine(network(name), PrefixCache(groups, unit or sizes.block_size), budget, running)


def sequence(tokens, count=4, owner=None, **options):
    return Sequence(prompt=Prompt(tokens, owner or scope()), sampler=Recorder(count), **options)


def run(engine, *sequences):
    for each in sequences:
        engine.add(each)
    while engine.busy:
        engine.step()
    engine.cache.check()
    assert not any(usage.in_use for usage in engine.cache.usage())
    return sequences[-1]
