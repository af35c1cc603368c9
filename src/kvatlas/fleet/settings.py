"""What an operator says about the workers."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from kvatlas.clients.credentials import Credentials
from kvatlas.engines import ENGINES, POLLED_ENGINE
from kvatlas.feeds.endpoint import Endpoint, Side, base_url, check_url, redact

_OPTIONS = ("events", "replay", "recover", "engine", "pod", "key")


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
        return cls(
            check_url(url),
            events,
            replay=Endpoint.parse(options["replay"], Side.CONNECT) if "replay" in options else None,
            recover=check_url(options["recover"]) if "recover" in options else None,
            engine=engine,
            key=options.get("key"),
        )

    @cached_property
    def base_url(self) -> str:
        return base_url(self.url)


@dataclass(frozen=True, kw_only=True)
class FleetSettings:
    workers: Sequence[WorkerSpec] = ()
    workers_file: Path | None = None
    workers_dns: Sequence[str] = ()
    """Texts for `WorkerSpec.parse`, each with a host name that stands for all its addresses."""
    model_aliases: Mapping[str, str] = field(default_factory=dict)
    """Further names for served models. A `*` in a name stands for any characters."""
    worker_key: str | None = field(default=None, repr=False)
    own_credentials: Credentials = field(default_factory=Credentials)
    """The credentials for kvatlas's other servers, such as a relay beside a worker."""
    ca_file: str | None = None
    worker_timeout: float = 900.0
    poll_seconds: float = 2.0


def _parse_options(texts: list[str]) -> dict[str, str]:
    options: dict[str, str] = {}
    for text in filter(None, texts):
        name, _, value = (piece.strip() for piece in text.partition("="))
        if name.lower() not in _OPTIONS or not value:
            # A bare word may be a key that has lost its name, so it is not repeated.
            shown = redact(text) if re.search("[=:]", text) else "..."
            raise ValueError(
                "expected events=, replay=, recover=, engine=, pod= or key= after the URL, "
                f"not {shown!r}; for several workers, repeat --worker"
            )
        if name.lower() in options:
            raise ValueError(f"{name}= is given twice")
        options[name.lower()] = value
    return options
