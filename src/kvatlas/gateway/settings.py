"""What an operator tells the gateway."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from kvatlas.clients.credentials import Credentials
from kvatlas.engines import ENGINES
from kvatlas.feeds.endpoint import Endpoint, Side, base_url, check_url, redact
from kvatlas.routing.router import DEFAULT_POLICY
from kvatlas.tenants.file import TenantFile
from kvatlas.web.admin_auth import AdminAuth
from kvatlas.web.server import STALL_SECONDS

if TYPE_CHECKING:
    from kvatlas.engines.models import ServedModel
    from kvatlas.tokenization.template import ChatTemplate

DEFAULT_ADMIN_PORT = 9180
ANY_MODEL = ""


@dataclass(frozen=True)
class WorkerSpec:
    url: str
    events: Endpoint | None = None
    replay: Endpoint | None = None
    recover: str | None = None
    engine: str | None = None
    key: str | None = field(default=None, repr=False)
    server_name: str | None = None
    """The name under which DNS gave its address."""

    @classmethod
    def parse(cls, text: str) -> "WorkerSpec":
        """Read `URL[,OPTION=VALUE]...`, or raise ValueError."""
        url, *rest = (part.strip() for part in text.split(","))
        options: dict[str, str] = {}
        for option in filter(None, rest):
            name, _, value = (piece.strip() for piece in option.partition("="))
            if (
                name.lower() not in ("events", "replay", "recover", "engine", "pod", "key")
                or not value
            ):
                shown = redact(option) if re.search("[=:]", option) else "..."
                raise ValueError(
                    "expected events=, replay=, recover=, engine=, pod= or key= after the URL, "
                    f"not {shown!r}; for several workers, repeat --worker"
                )
            if name.lower() in options:
                raise ValueError(f"{name}= is given twice")
            options[name.lower()] = value
        engine, events, pod = options.get("engine", "").lower(), None, options.get("pod")
        if engine and engine not in ENGINES:
            raise ValueError(f"engine= must be one of {', '.join(ENGINES)}, not {redact(engine)!r}")
        if "events" in options:
            events = Endpoint.of_events(options["events"], Side.EITHER, pod)
        if pod and not (events and events.pod):
            raise ValueError("pod= needs events= with the address that its engine connects to")
        if not re.fullmatch("[!-~]*", options.get("key", "")):
            raise ValueError("key= must be one word of visible ASCII characters")
        return cls(
            check_url(url),
            events,
            Endpoint.parse(options["replay"], Side.CONNECT) if "replay" in options else None,
            check_url(options["recover"]) if "recover" in options else None,
            engine or ("trtllm" if events and events.side is Side.POLL else None),
            options.get("key"),
        )

    @property
    def base_url(self) -> str:
        return base_url(self.url)


@dataclass(frozen=True)
class GatewaySettings:
    workers: Sequence[WorkerSpec] = ()
    host: str = "127.0.0.1"
    port: int = 8080
    admin_host: str = "127.0.0.1"
    admin_port: int | None = None
    """None takes DEFAULT_ADMIN_PORT, or a free port if that is taken."""
    max_body_bytes: int = 64 << 20
    workers_file: Path | None = None
    workers_dns: Sequence[str] = ()
    """Each as for `WorkerSpec.parse`, with a host that stands for all its addresses."""
    policy: str = DEFAULT_POLICY
    tokenizers: Mapping[str, str] = field(default_factory=dict)
    """By the name of a served model, or ANY_MODEL."""
    chat_templates: Mapping[str, "ChatTemplate"] = field(default_factory=dict)
    peers: Sequence[str] = ()
    """The admin URLs of other replicas."""
    shared_state: str | None = field(default=None, repr=False)
    tenants: TenantFile | None = None
    allow_inconclusive: bool = False
    admin_auth: AdminAuth = field(default_factory=AdminAuth)
    worker_key: str | None = field(default=None, repr=False)
    ca_file: str | None = None
    max_in_flight: int = 10_000
    max_worker_requests: int = 1024
    worker_timeout: float = 900.0
    client_timeout: float = STALL_SECONDS
    drain_seconds: float = 25.0
    history: int = 10_000
    request_log: Path | None = None
    record_trace: Path | None = None
    poll_seconds: float = 2.0

    @property
    def credentials(self) -> Credentials:
        """For kvatlas's other servers."""
        return Credentials(self.admin_auth.token, self.ca_file)

    def tokenizer_of(
        self, model: "ServedModel", stated: str | None
    ) -> tuple[str | None, "ChatTemplate | None"]:
        """Where to load it from, and its template. `stated` is what the engine says of that."""
        sources, templates = self.tokenizers, self.chat_templates
        source = sources.get(model.id) or sources.get(ANY_MODEL) or stated or model.root
        return source, templates.get(model.id) or templates.get(ANY_MODEL)
