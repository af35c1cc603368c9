"""What an operator tells the gateway."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from kvatlas.feeds.endpoint import Endpoint, Side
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
            _check_url(url),
            Endpoint.parse(options["events"], Side.EITHER) if "events" in options else None,
            Endpoint.parse(options["replay"], Side.CONNECT) if "replay" in options else None,
            _check_url(options["recover"]) if "recover" in options else None,
        )

    @property
    def base_url(self) -> str:
        """People also give the URL that they would give an OpenAI client."""
        return self.url.rstrip("/").removesuffix("/v1")


def _check_url(url: str) -> str:
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid or not url.isprintable() or " " in url or parts.query or parts.fragment:
        raise ValueError(f"expected a URL such as http://10.0.0.5:8000, not {url!r}")
    if parts.username is not None:
        raise ValueError("a worker's URL is shown to clients, so it cannot hold a password")
    return url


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
    poll_seconds: float = 2.0
