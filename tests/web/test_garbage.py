import asyncio
import gc
import weakref

import pytest

from kvatlas.web import garbage


class Cycle:
    def __init__(self):
        self.itself = self


@pytest.fixture
def collected_generations():
    generations = []

    def note(phase, info):
        if phase == "stop":
            generations.append(info["generation"])

    gc.callbacks.append(note)
    yield generations
    gc.callbacks.remove(note)
    gc.unfreeze()


async def test_many_live_objects_cause_no_full_collection(collected_generations, monkeypatch):
    monkeypatch.setattr(garbage, "_INTERVAL_SECONDS", 0)
    with garbage.short_collections():
        await asyncio.sleep(0)
        alive = [[] for _ in range(500_000)]
        for _ in range(3):
            await asyncio.sleep(0)
        assert set(collected_generations) == {0, 1}
        alive.clear()


async def test_old_cycles_are_freed_while_few_objects_are_alive(collected_generations, monkeypatch):
    monkeypatch.setattr(garbage, "_INTERVAL_SECONDS", 0)
    with garbage.short_collections():
        cycle = Cycle()
        freed = asyncio.Event()
        weakref.finalize(cycle, freed.set)
        gc.collect(1)  # This moves the cycle to the oldest generation.
        del cycle
        await asyncio.wait_for(freed.wait(), 30)
    assert 2 in collected_generations
