"""The indexer's answers, in Dynamo's shapes."""

from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import Struct

from kvatlas.events.dynamo import encode_run
from kvatlas.index import Match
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
        instance["listeners"][listener.rank] = {
            "endpoint": registered.endpoint,
            "status": "active",
            **listener.subscriber.describe(),
        }
    return list(instances.values())


def dump_pieces(registry: Registry) -> Iterator[bytes]:
    """The text of a dump. Events may arrive between pieces; each listener is copied at once."""
    yield b"{"
    for position, group in enumerate(registry):
        title = msgspec.json.encode(f"{group.model}:{group.name}")
        yield b'%s%s:{"block_size":%d,"events":[' % (b"," * bool(position), title, group.block_size)
        for number, event in enumerate(_events(group)):
            yield b"," + event if number else event
        yield b"]}"
    yield b"}"


def _events(group: Group) -> Iterator[bytes]:
    event_id = 0
    for listener in list(group.listeners.values()):
        if listener.name not in group.listeners:
            continue
        size = group.index.status(listener.name).block_size
        for snapshot in group.index.snapshots(listener.name):
            for run in snapshot.runs():
                yield encode_run(
                    run,
                    worker_id=listener.instance_id,
                    rank=snapshot.rank,
                    tier=snapshot.tier,
                    event_id=event_id,
                    block_size=None if size == group.block_size else size,
                )
                event_id += 1
