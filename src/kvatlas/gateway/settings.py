"""What an operator tells the gateway."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from kvatlas.feeds.endpoint import Endpoint, Side, base_url, check_url
from kvatlas.index.engines import ENGINES
from kvatlas.prompts.template import ChatTemplate
from kvatlas.tenants.file import Watched

DEFAULT_ADMIN_PORT = 9180
ANY_MODEL = ""


@dataclass(frozen=True)
class WorkerSpec:
    url: str
    events: Endpoint | None = None
    replay: Endpoint | None = None
    recover: str | None = None
    engine: str | None = None

    @classmethod
    def parse(cls, text: str) -> "WorkerSpec":
        """Read `URL[,OPTION=VALUE]...`, or raise ValueError."""
        url, *rest = (part.strip() for part in text.split(","))
        options: dict[str, str] = {}
        for option in filter(None, rest):
            name, _, value = (piece.strip() for piece in option.partition("="))
            if name.lower() not in ("events", "replay", "recover", "engine", "pod") or not value:
                raise ValueError(
                    "expected events=, replay=, recover=, engine= or pod= after the URL, "
                    f"not {option!r}; for several workers, repeat --worker"
                )
            if name.lower() in options:
                raise ValueError(f"{name}= is given twice")
            options[name.lower()] = value
        engine, events, pod = options.get("engine", "").lower(), None, options.get("pod")
        if engine and engine not in ENGINES:
            raise ValueError(f"engine= must be one of {', '.join(ENGINES)}, not {engine!r}")
        if "events" in options:
            events = Endpoint.of_events(options["events"], Side.EITHER, pod)
        if pod and not (events and events.pod):
            raise ValueError("pod= needs events= with the address that its engine connects to")
        return cls(
            check_url(url),
            events,
            Endpoint.parse(options["replay"], Side.CONNECT) if "replay" in options else None,
            check_url(options["recover"]) if "recover" in options else None,
            engine or ("trtllm" if events and events.side is Side.POLL else None),
        )

    @property
    def base_url(self) -> str:
        return base_url(self.url)


@dataclass(frozen=True)
class Settings:
    workers: Sequence[WorkerSpec]
    host: str
    port: int
    admin_host: str
    admin_port: int | None
    """None takes DEFAULT_ADMIN_PORT, or a free port if that is taken."""
    max_body_bytes: int
    tokenizers: Mapping[str, str] = field(default_factory=dict)
    """By the name of a served model, or ANY_MODEL."""
    chat_templates: Mapping[str, ChatTemplate] = field(default_factory=dict)
    peers: Sequence[str] = ()
    """The admin URLs of other replicas."""
    tenants: Watched | None = None
    allow_inconclusive: bool = False
    poll_seconds: float = 2.0
