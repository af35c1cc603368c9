"""Runs the worker's engine without a server."""

from functools import cache

import numpy as np

from kvatlas import Prompt
from kvatlas.cache import PrefixCache
from kvatlas.worker.engine import EngineCore, EngineSequence
from kvatlas.worker.memory import CacheSizes, plan_groups
from kvatlas.worker.model.checkpoint import fetch_checkpoint
from kvatlas.worker.sampling import Sampler, SamplingParams
from tests.support.models import FOLDER
from tests.support.wire import scope


@cache
def language_model(name):
    """Load a test checkpoint by its name, or any model that `--model` takes."""
    folder = FOLDER / name
    return fetch_checkpoint(str(folder) if folder.is_dir() else name).load()


class RecordingSampler(Sampler):
    """Samples greedily, and keeps the logits of every token."""

    def __init__(self, max_tokens):
        super().__init__(SamplingParams(max_tokens=max_tokens, temperature=0), [])
        self.logits = []

    def sample(self, logits):
        self.logits.append(np.array(logits))
        return super().sample(logits)


def engine(name, *, unit=None, budget=512, **sizes):
    """Return an engine with an empty cache. `unit` is the match unit, `budget` a batch's tokens."""
    model = language_model(name)
    sizes = CacheSizes(**{"device_bytes": 8 << 20, **sizes})
    prefix_cache = PrefixCache(plan_groups(model, sizes), unit or sizes.block_size)
    return EngineCore(model, prefix_cache, budget, max_num_seqs=8)


def sequence(tokens, max_tokens=4, owner=None, **options):
    """Return a sequence that records its logits. `owner` is its scope."""
    prompt = Prompt(tokens, owner or scope())
    return EngineSequence(prompt=prompt, sampler=RecordingSampler(max_tokens), **options)


def run(engine, *sequences):
    """Run the sequences to their end, check that no page has leaked, and return the last."""
    for each in sequences:
        engine.add(each)
    while engine.busy:
        engine.step()
    engine.cache.check()
    assert not any(usage.in_use for usage in engine.cache.usage())
    return sequences[-1]
