"""This module builds the answers of `/workers` and `/dump` in Dynamo's formats.

The answer to a query is written in native/query_answer.hpp.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

from kvatlas.index.journal.dump import DumpSection
from kvatlas.indexer.registry import RegisteredRank, RoutingGroup, WorkerRegistry


def workers_answer(group: RoutingGroup) -> list[dict[str, Any]]:
    """Return the entries of `/workers` for the instances of one routing group."""
    instances: dict[int, dict[str, Any]] = {}
    for listener in group.listeners.values():
        instance = instances.setdefault(
            listener.instance_id,
            {
                "instance_id": listener.instance_id,
                "source": "zmq",
                "status": "active",
                "model_name": group.model,
                "routing_group": group.name,
                "block_size": group.block_size,
                "endpoints": {},
                "listeners": {},
            },
        )
        registration = listener.registration
        if registration.pod_name is not None:
            instance["pod_name"] = registration.pod_name
        instance["endpoints"][listener.rank] = registration.endpoint
        instance["listeners"][listener.rank] = _describe_listener(listener)
    return list(instances.values())


def _describe_listener(listener: RegisteredRank) -> dict[str, Any]:
    registration = listener.registration
    # A peer needs these fields to follow the same engine. Dynamo has none of them.
    for_peers = {
        "replay_endpoint": registration.replay_endpoint,
        "recover_endpoint": registration.recover_endpoint,
        "engine": registration.engine,
        "match_unit": registration.match_unit,
        "bound": listener.subscription.bound,
        "drained": listener.subscription.drains,
    }
    return {
        **{name: value for name, value in for_peers.items() if value},
        "endpoint": registration.endpoint,
        "status": "active",
        **listener.subscription.describe(),
    }


def dump_sections(registry: WorkerRegistry) -> Iterator[DumpSection]:
    """Yield one section of `/dump` for each routing group."""
    for group in registry:
        # Each worker is looked up when its turn comes, since it may leave during the dump.
        workers = [
            (listener.instance_id, partial(group.worker, name))
            for name, listener in group.listeners.items()
        ]
        yield DumpSection(group.section_name, group.block_size, registry.salt_scheme, workers)
