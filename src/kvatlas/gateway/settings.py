"""What an operator tells the gateway."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from kvatlas.feeds.endpoint import Endpoint, Side, base_url, check_url
from kvatlas.prompts.template import ChatTemplate

DEFAULT_ADMIN_PORT = 9180
ANY_MODEL = ""


@dataclass(frozen=True)
class WorkerSpec:
    url: str
    events: Endpoint | None = None
    replay: Endpoint | None = None
    recover: str | None = None

    @classmethod
    def parse(cls, text: str) -> "WorkerSpec":
        """Read `URL[,events=ENDPOINT][,replay=ENDPOINT][,recover=URL]`, or raise ValueError."""
        url, *rest = (part.strip() for part in text.split(","))
        options: dict[str, str] = {}
        for option in filter(None, rest):
            name, _, value = (piece.strip() for piece in option.partition("="))
            if name.lower() not in ("events", "replay", "recover") or not value:
                raise ValueError(
                    f"expected events=, replay= or recover= after the URL, not {option!r}; "
                    "for several workers, repeat --worker"
                )
            if name.lower() in options:
                raise ValueError(f"{name}= is given twice")
            options[name.lower()] = value
        return cls(
            check_url(url),
            Endpoint.parse(options["events"], Side.EITHER) if "events" in options else None,
            Endpoint.parse(options["replay"], Side.CONNECT) if "replay" in options else None,
            check_url(options["recover"]) if "recover" in options else None,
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
    poll_seconds: float = 2.0
