"""This module builds the answers of `/query`, `/workers` and `/dump` in Dynamo's formats."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from msgspec import Struct

from kvatlas.index import Match
from kvatlas.index.journal.dump import DumpSection
from kvatlas.indexer.registry import RegisteredRank, RoutingGroup, WorkerRegistry


class _InstanceMatch(Struct, omit_defaults=True, gc=False):
    """This is one instance's entry in the answer to a query. All figures count tokens."""

    longest_matched: int
    gpu: int
    dp: dict[int, int]
    cpu: int
    disk: int
    cached_tokens: int
    pod_name: str | None = None


def query_answer(group: RoutingGroup, matches: dict[str, Match]) -> dict[str, Any]:
    """Return the answer to a query, which leaves out the instances without a match.

    `dp` has a figure for each rank. Every other figure is the highest among an instance's ranks.
    """
    instances: dict[int, _InstanceMatch] = {}
    for name, match in matches.items():
        listener = group.listeners[name]
        for rank, hit in match.ranks.items():
            best = instances.get(listener.instance_id)
            if best is None:
                dp = {rank: hit.device} if hit.device else {}
                pod = listener.registration.pod_name
                instances[listener.instance_id] = _InstanceMatch(
                    hit.disk, hit.device, dp, hit.host, hit.disk, hit.cached_tokens, pod
                )
                continue
            if hit.device > best.dp.get(rank, 0):
                best.dp[rank] = hit.device
            best.gpu = max(best.gpu, hit.device)
            best.cpu = max(best.cpu, hit.host)
            best.disk = max(best.disk, hit.disk)
            best.longest_matched = best.disk
            best.cached_tokens = max(best.cached_tokens, hit.cached_tokens)
    scores = {number: instance.dp for number, instance in instances.items() if instance.dp}
    return {"scores": scores, "frequencies": (), "instances": instances}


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
