"""The engines that kvatlas supports, with one adapter for each. Nothing here does I/O.

`ENGINES` is the only list of engines. docs/extending.md shows how to add one.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from kvatlas.engines import kvatlas, sglang, trtllm, vllm
from kvatlas.engines.adapter import EngineAdapter

ENGINES: dict[str, EngineAdapter] = {
    adapter.name: adapter
    for adapter in (vllm.ADAPTER, sglang.ADAPTER, trtllm.ADAPTER, kvatlas.ADAPTER)
}

DEFAULT_ENGINE = vllm.ADAPTER
"""The engine that is assumed when neither the user nor the server names one."""
POLLED_ENGINE = trtllm.ADAPTER
"""The engine that is assumed when a user gives a URL as the source of KV events."""
REFERENCE_ENGINE = kvatlas.ADAPTER
"""The engine of `kvatlas worker` and of the simulator's workers."""


def engine_named(name: str) -> EngineAdapter:
    """Return the engine that a user has named, or raise ValueError with the choices."""
    if name not in ENGINES:
        raise ValueError(f"engine must be one of {', '.join(ENGINES)}, not {name!r}")
    return ENGINES[name]


def engine_of_models(entries: Iterable[Mapping[str, Any]]) -> EngineAdapter | None:
    """Return the engine that the entries of `/v1/models` name as their owner, if it is known."""
    owners = {str(entry.get("owned_by")) for entry in entries}
    return next((engine for engine in ENGINES.values() if engine.owned_by in owners), None)
