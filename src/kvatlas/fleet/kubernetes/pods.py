"""Which workers a set of Pods stands for."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from lightkube.resources.core_v1 import Pod

from kvatlas.engines.transfers import Role
from kvatlas.fleet.settings import WorkerSpec, pod_worker

ROLE_LABELS = ("kvatlas/role", "llm-d.ai/role")
ACTIVE_PORTS = "inference.networking.k8s.io/active-ports"

_pod_worker = lru_cache(maxsize=4096)(pod_worker)
"""Every change to one Pod makes the list anew."""


class PodWorkers(NamedTuple):
    specs: list[WorkerSpec]
    terminating: frozenset[str] = frozenset()
    """The URLs of the workers whose Pods are being deleted."""


class PodFacts(NamedTuple):
    """What matters about a Pod that is ready, or that is still running while it terminates."""

    name: str
    uid: str
    ip: str
    is_terminating: bool
    role: Role | None
    active_ports: frozenset[str] | None

    @classmethod
    def of(cls, pod: Pod) -> "PodFacts | None":
        metadata = pod.metadata
        status = pod.status
        if not (metadata and status and status.podIP) or status.phase in ("Succeeded", "Failed"):
            return None
        is_terminating = metadata.deletionTimestamp is not None
        conditions = {one.type: one.status for one in status.conditions or ()}
        if conditions.get("Ready") != "True" and not is_terminating:
            return None
        labels = metadata.labels or {}
        role = next((labels[name].lower() for name in ROLE_LABELS if name in labels), None)
        ports = (metadata.annotations or {}).get(ACTIVE_PORTS)
        return cls(
            metadata.name or "",
            metadata.uid or "",
            status.podIP,
            is_terminating,
            Role(role) if role in list(Role) else None,
            None if ports is None else frozenset(map(str.strip, ports.split(","))),
        )


def workers_of(pods: Iterable[PodFacts], ports: Sequence[int], options: str) -> PodWorkers:
    """Return a worker for each port of each Pod. A new Pod takes an old one's address from it."""
    specs: dict[str, WorkerSpec] = {}
    terminating = set()
    for pod in sorted(pods, key=lambda one: (one.is_terminating, one.name)):
        for port in ports:
            if pod.active_ports is not None and str(port) not in pod.active_ports:
                continue
            spec = _pod_worker(options, pod.name, pod.ip, port)
            if spec.url not in specs:
                specs[spec.url] = replace(spec, role=pod.role or spec.role, instance=pod.uid)
                if pod.is_terminating:
                    terminating.add(spec.url)
    return PodWorkers([specs[url] for url in sorted(specs)], frozenset(terminating))
