"""Reuse never changes an answer: each case is compared with a run on an empty cache."""

import numpy as np
import pytest

from kvatlas import Prompt
from kvatlas.worker.memory import ExportedPrefix
from tests.support.inference import engine, run, sequence
from tests.support.models import sample
from tests.support.wire import scope

MODELS = pytest.mark.parametrize("model", ["tiny", "tiny-hybrid", "qwen2", "granite"])


def tokens(length, seed=0):
    return sample(256, length, seed)


def difference(one, other):
    return np.abs(np.array(one.sampler.logits) - np.array(other.sampler.logits)).max()


def assert_as_cold(model, warm):
    cold = run(engine(model), sequence(warm.prompt.tokens, warm.generated))
    assert cold.cached_tokens == 0
    assert warm.tokens == cold.tokens
    assert difference(warm, cold) < 1e-3


@MODELS
def test_a_full_hit_changes_nothing(model):
    shared = engine(model)
    run(shared, sequence(tokens(100)))
    warm = run(shared, sequence(tokens(100)))
    assert warm.cached_tokens == 96
    assert_as_cold(model, warm)


@MODELS
def test_a_hit_within_a_block_at_a_branch_point_changes_nothing(model):
    shared = engine(model, block_size=32, unit=4)
    for seed in (1, 2, 3):
        warm = run(shared, sequence(tokens(45) + tokens(30, seed)))
    assert warm.cached_tokens == 44
    assert_as_cold(model, warm)


@MODELS
def test_a_hit_on_generated_tokens_changes_nothing(model):
    shared = engine(model, block_size=32, unit=4)
    first = run(shared, sequence(tokens(40), 30))
    warm = run(shared, sequence([*first.tokens, *tokens(9, 1)]))
    assert warm.cached_tokens == 68
    assert_as_cold(model, warm)


@MODELS
def test_partial_eviction_changes_nothing(model):
    shared = engine(model, pages=12, budget=16)
    for each in (tokens(40), tokens(100), tokens(140, 1)):
        run(shared, sequence(each))
    warm = run(shared, sequence(tokens(100)))
    assert 0 < warm.cached_tokens < 96
    assert_as_cold(model, warm)


@MODELS
@pytest.mark.parametrize("host_bytes", [0, 1 << 20])
def test_preemption_changes_nothing(model, host_bytes):
    shared = engine(model, pages=10, unit=4, budget=24, host_bytes=host_bytes)
    sequences = [sequence(tokens(30 + seed, seed), 50) for seed in range(4)]
    run(shared, *sequences)
    assert shared.scheduler.preemptions >= 2
    for each in sequences:
        assert_as_cold(model, each)


@MODELS
def test_a_reload_from_the_host_changes_nothing(model):
    shared = engine(model, pages=8, unit=4, device_bytes=1 << 17, host_bytes=4 << 20)
    for seed in range(14):
        run(shared, sequence(tokens(103, seed)))
    assert all(usage.on_host for usage in shared.cache.usage())
    warm = sequence(tokens(103))
    shared.add(warm)
    batch = shared.plan()
    reloaded = {copy.group for copy in batch.steps[0][1].copies if copy.source_tier.name == "HOST"}
    assert len(reloaded) == len(shared.cache.groups)
    shared.commit(batch, shared.compute(batch))
    while shared.busy:
        shared.step()
    assert warm.cached_tokens == 100
    assert_as_cold(model, warm)


@MODELS
def test_a_load_from_another_engine_after_a_local_hit_changes_nothing(model):
    source, target = (engine(model, block_size=32, unit=4) for _ in range(2))
    run(source, sequence(tokens(149)))
    run(target, sequence(tokens(41), 1))
    warm = run(target, sequence(tokens(170), export=source.export(Prompt(tokens(148), scope()))))
    assert warm.cached_tokens == 40
    assert_as_cold(model, warm)


def test_an_export_is_only_for_its_own_prefix_and_scope():
    source = engine("tiny")
    run(source, sequence(tokens(40)))
    export = source.export(Prompt(tokens(32), scope()))
    assert sequence(tokens(50), export=export).loadable == 32
    assert source.export(Prompt(tokens(32), scope(salt="other"))) is None
    for wrong in ({"tokens": tokens(50, 1)}, {"tokens": tokens(50), "owner": scope(salt="other")}):
        with pytest.raises(ValueError, match="not of a prefix"):
            sequence(**wrong, export=export)


def test_a_load_that_ends_within_a_block_leaves_the_right_recurrent_state():
    """A load ends within a block, and a state is then saved within the same block.

    This sequence of steps has corrupted a hybrid model's answers in a production engine.
    """
    prompt = sample(49_152, 25_297)
    source, target, empty, stale = (
        engine("tiny-hybrid", block_size=1536, unit=128, budget=8192, device_bytes=32 << 20)
        for _ in range(4)
    )
    cold = run(empty, sequence(prompt, 16))
    run(source, sequence(prompt[:24_961], 1))
    export = source.export(Prompt(prompt[:24_960], scope()))

    loaded = run(target, sequence(prompt, 16, export=export))
    resent = run(target, sequence(prompt, 16))
    assert (cold.cached_tokens, loaded.cached_tokens, resent.cached_tokens) == (0, 0, 25_216)
    for warm in (loaded, resent):
        assert warm.tokens == cold.tokens
        assert difference(warm, cold) < 1e-3

    # A state from the wrong position would change the logits, even 337 tokens later.
    later = target.export(Prompt(prompt[:25_216], scope()))
    wrong = ExportedPrefix(export.prefix, [export.blocks[0], later.blocks[1]])
    corrupt = run(stale, sequence(prompt, 1, export=wrong))
    assert np.abs(corrupt.sampler.logits[0] - cold.sampler.logits[0]).max() > 0.05
