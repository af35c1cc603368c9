"""What an operator says about the workers."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from kvatlas.clients.credentials import Credentials
from kvatlas.engines import ENGINES, POLLED_ENGINE
from kvatlas.engines.adapter import EngineAdapter
from kvatlas.engines.transfers import PeerAddress, Role
from kvatlas.feeds.endpoint import Endpoint, Side, base_url, check_url, redact
from kvatlas.routing.transfers.rules import TransferRules

_OPTIONS = ("events", "replay", "recover", "engine", "pod", "key", "role", "peer")
_PEER = re.compile(r"(?:\[([0-9a-fA-F:.]+)\]|([\w.-]+)):([0-9]{1,5})", re.ASCII)


@dataclass(frozen=True)
class WorkerSpec:
    """One worker as an operator names it. Each option overrides what the worker says itself."""

    url: str
    events: Endpoint | None = None
    replay: Endpoint | None = None
    recover: str | None = None
    engine: str | None = None
    key: str | None = field(default=None, repr=False)
    server_name: str | None = None
    """The DNS name that gave the worker's address, which its TLS certificate must have."""
    role: Role | None = None
    peer: PeerAddress | None = None
    instance: str | None = None
    """The id of the worker's Pod. Another Pod on the same address is another worker."""

    @classmethod
    def parse(cls, text: str) -> "WorkerSpec":
        """Read `URL[,OPTION=VALUE]...`, or raise ValueError."""
        url, *rest = (part.strip() for part in text.split(","))
        options = _parse_options(rest)
        engine = options.get("engine", "").lower() or None
        if engine is not None and engine not in ENGINES:
            raise ValueError(f"engine= must be one of {', '.join(ENGINES)}, not {redact(engine)!r}")
        events = None
        if "events" in options:
            events = Endpoint.of_events(options["events"], Side.EITHER, options.get("pod"))
        if "pod" in options and (events is None or events.pod is None):
            raise ValueError("pod= needs events= with the address that its engine connects to")
        if engine is None and events is not None and events.side is Side.POLL:
            engine = POLLED_ENGINE.name
        if not re.fullmatch("[!-~]*", options.get("key", "")):
            raise ValueError("key= must be one word of visible ASCII characters")
        spec = cls(
            check_url(url),
            events,
            replay=Endpoint.parse(options["replay"], Side.CONNECT) if "replay" in options else None,
            recover=check_url(options["recover"]) if "recover" in options else None,
            engine=engine,
            key=options.get("key"),
            role=_parse_role(options["role"]) if "role" in options else None,
            peer=_parse_peer(options["peer"]) if "peer" in options else None,
        )
        if engine is not None and (problem := spec.unsupported_by(ENGINES[engine])):
            raise ValueError(problem)
        return spec

    def unsupported_by(self, engine: EngineAdapter) -> str | None:
        """Return the reason if the worker's options ask for transfers that its engine lacks."""
        if self.role not in (None, Role.BOTH) and engine.handoff is None:
            return f"role={self.role} is not supported for {engine.name}; leave that option out"
        if self.peer is not None and engine.pull is None:
            return f"peer= is not supported for {engine.name}; leave that option out"
        return None

    @cached_property
    def base_url(self) -> str:
        return base_url(self.url)


def pod_worker(options: str, name: str, ip: str, port: int) -> WorkerSpec:
    """Return the worker on one port of a Pod, or raise ValueError if the options are not valid.

    In the options, `{ip}`, `{port}` and `{name}` stand for those of the Pod.
    """
    host = f"[{ip}]" if ":" in ip else ip
    for placeholder, value in ("{ip}", host), ("{port}", str(port)), ("{name}", name):
        options = options.replace(placeholder, value)
    return WorkerSpec.parse(f"http://{host}:{port},{options}")


@dataclass(frozen=True, kw_only=True)
class PodSource:
    """The Pods that are workers: those of an InferencePool, or else those with some labels."""

    namespace: str | None = None
    """None means the gateway's own namespace, or that of the kubeconfig's context."""
    pool: str | None = None
    labels: Mapping[str, str] = field(default_factory=dict)
    ports: Sequence[int] = ()
    options: str = field(default="", repr=False)
    kubeconfig: Path | None = None
    must_fail_closed: bool = False
    """The gateway is the pool's picker and has tenants, so a pool that fails open is refused."""


@dataclass(frozen=True, kw_only=True)
class FleetSettings:
    workers: Sequence[WorkerSpec] = ()
    workers_file: Path | None = None
    workers_dns: Sequence[str] = ()
    """Texts for `WorkerSpec.parse`, each with a host name that stands for all its addresses."""
    pods: PodSource | None = None
    model_aliases: Mapping[str, str] = field(default_factory=dict)
    """Further names for served models. A `*` in a name stands for any characters."""
    worker_key: str | None = field(default=None, repr=False)
    own_credentials: Credentials = field(default_factory=Credentials)
    """The credentials for kvatlas's other servers, such as a relay beside a worker."""
    ca_file: str | None = None
    worker_timeout: float = 900.0
    poll_seconds: float = 2.0
    transfer_rules: TransferRules = field(default_factory=TransferRules)


def _parse_role(text: str) -> Role:
    if text.lower() not in list(Role):
        raise ValueError(f"role= must be one of {', '.join(Role)}, not {redact(text)!r}")
    return Role(text.lower())


def _parse_peer(text: str) -> PeerAddress:
    found = _PEER.fullmatch(text)
    if found is None or not 0 < int(found[3]) < 65536:
        raise ValueError(f"peer= must be HOST:PORT, not {redact(text)!r}")
    return PeerAddress(found[1] or found[2], int(found[3]))


def _parse_options(texts: list[str]) -> dict[str, str]:
    options: dict[str, str] = {}
    for text in filter(None, texts):
        name, _, value = (piece.strip() for piece in text.partition("="))
        if name.lower() not in _OPTIONS or not value:
            # A bare word may be a key that has lost its name, so it is not repeated.
            shown = redact(text) if re.search("[=:]", text) else "..."
            raise ValueError(
                "expected events=, replay=, recover=, engine=, pod=, key=, role= or peer= after "
                f"the URL, not {shown!r}; for several workers, repeat --worker"
            )
        if name.lower() in options:
            raise ValueError(f"{name}= is given twice")
        options[name.lower()] = value
    return options
