"""Starts `kvatlas worker` inside the test's process."""

import msgspec

from kvatlas.engines.vllm_transfers import ConnectorConfig
from kvatlas.worker.app import running
from kvatlas.worker.loader import load_model
from kvatlas.worker.memory import CacheSizes
from kvatlas.worker.settings import WorkerSettings

HYBRID = {"model": "tiny-hybrid", "sizes": CacheSizes(block_size=64), "match_unit": 8}
"""The settings of a hybrid worker whose hits can end inside a block."""


async def own_worker(stack, model="tiny", **settings):
    """Start a worker that serves the model as `m` until the stack closes, and return its URL."""
    if "transfers" in settings:
        settings["transfers"] = msgspec.convert(settings["transfers"], ConnectorConfig)
    loaded = load_model(WorkerSettings(model=str(model), **{"names": ["m"], **settings}))
    return await stack.enter_async_context(running(loaded))
