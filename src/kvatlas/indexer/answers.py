"""The indexer's answers, in Dynamo's shapes."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from msgspec import Struct

from kvatlas.index import Match
from kvatlas.index.journal.dump import Section
from kvatlas.indexer.registry import Group, Registry


class _Instance(Struct, omit_defaults=True, gc=False):
    longest_matched: int
    gpu: int
    dp: dict[int, int]
    cpu: int
    disk: int
    cached_tokens: int
    pod_name: str | None = None


def query_answer(group: Group, matches: dict[str, Match]) -> dict[str, Any]:
    """Instances without a match are left out. Each figure is that of the best rank."""
    instances: dict[int, _Instance] = {}
    for name, match in matches.items():
        listener = group.listeners[name]
        for rank, hit in match.ranks.items():
            best = instances.get(listener.instance_id)
            if best is None:
                dp = {rank: hit.device} if hit.device else {}
                pod = listener.registered.pod_name
                instances[listener.instance_id] = _Instance(
                    hit.disk, hit.device, dp, hit.host, hit.disk, hit.cached_tokens, pod
                )
                continue
            if hit.device > best.dp.get(rank, 0):
                best.dp[rank] = hit.device
            best.gpu, best.cpu = max(best.gpu, hit.device), max(best.cpu, hit.host)
            best.longest_matched = best.disk = max(best.disk, hit.disk)
            best.cached_tokens = max(best.cached_tokens, hit.cached_tokens)
    scores = {number: instance.dp for number, instance in instances.items() if instance.dp}
    return {"scores": scores, "frequencies": (), "instances": instances}


def workers_answer(group: Group) -> list[dict[str, Any]]:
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
        registered = listener.registered
        if registered.pod_name is not None:
            instance["pod_name"] = registered.pod_name
        instance["endpoints"][listener.rank] = registered.endpoint
        for_peers = {
            "replay_endpoint": registered.replay_endpoint,
            "recover_endpoint": registered.recover_endpoint,
            "engine": registered.engine,
            "match_unit": registered.match_unit,
            "bound": listener.subscriber.bound,
            "drained": listener.subscriber.drains,
        }
        instance["listeners"][listener.rank] = {
            **{name: value for name, value in for_peers.items() if value},
            "endpoint": registered.endpoint,
            "status": "active",
            **listener.subscriber.describe(),
        }
    return list(instances.values())


def dump_sections(registry: Registry) -> Iterator[Section]:
    for group in registry:
        workers = [
            (one.instance_id, partial(group.worker, name)) for name, one in group.listeners.items()
        ]
        yield Section(group.title, group.block_size, registry.salt_scheme, workers)
