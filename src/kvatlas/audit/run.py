"""Runs an audit from start to end."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from kvatlas.audit.discovery import AuditedModel, AuditError, discover_server, metrics_page
from kvatlas.audit.matrix import AuditMatrix
from kvatlas.audit.report import AuditReport, count_outcomes, supported
from kvatlas.clients.session import new_session
from kvatlas.probing.prober import ProbeBudget, Prober
from kvatlas.probing.variants import VARIANTS
from kvatlas.terminal import printable


@dataclass(frozen=True)
class AuditSettings:
    """The options of `kvatlas audit`."""

    url: str
    keys: Sequence[str] = field(default=(), repr=False)
    models: Sequence[str] = ()
    metrics: Sequence[str] = ()
    """The engines, or their Prometheus pages. Without any, the audited server's page is tried."""
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    evict: int = 0
    """The tokens to send to evict a prompt from the device. With 0, slower tiers are not tested."""
    max_requests: int = 8000
    max_tokens: int = 10_000_000
    longest_prompt: int = 4096


async def audit(
    settings: AuditSettings, on_progress: Callable[[str], None] = lambda _: None
) -> AuditReport:
    """Audit a server, passing progress messages to `on_progress`. Raise AuditError if it cannot."""
    budget = ProbeBudget(settings.max_requests, settings.max_tokens)
    key_count = len(settings.keys)
    async with new_session() as session:
        new_prober = partial(
            Prober, session, settings.url, budget, keys=settings.keys, headers=settings.headers
        )
        # Where the metrics are depends on the engine, so none are read until that is known.
        server = await discover_server(new_prober(metrics_urls=[]), settings.models, key_count)
        pages = [await metrics_page(session, url, server.engine) for url in settings.metrics]
        prober = new_prober(metrics_urls=pages or [settings.url + server.engine.metrics.path])
        if settings.metrics and await prober.counters.totals() is None:
            on_progress("Warning: --metrics gives no prefix cache counters of a supported engine.")
        on_progress(_introduction(settings, server.models))

        matrix = AuditMatrix(
            prober,
            server.models,
            key_count=key_count,
            longest_prompt=settings.longest_prompt,
            evict_tokens=settings.evict,
        )
        row_count = len(VARIANTS) + (1 if settings.evict else 0)
        rows = []
        async for row in matrix.rows():
            rows.append(row)
            counts = count_outcomes(supported(row) or row)
            on_progress(f"[{len(rows):2}/{row_count}] {row[0].variant.title}: {counts}")
    # A server may list its models for anyone, and check the key only on inference.
    if all(row[0].verdict.status == 401 for row in rows):
        raise AuditError(f"{settings.url} needs another API key; give it with --key")
    return AuditReport(settings.url, rows, budget, key_count, list(settings.headers))


def _introduction(settings: AuditSettings, models: list[AuditedModel]) -> str:
    names = ", ".join(f"'{model.name}'" for model in models)
    lines = [
        f"Auditing {settings.url}, for {names}.",
        f"Budget: at most {settings.max_requests:,} requests, with {settings.max_tokens:,} prompt "
        "tokens in all and one output token each.",
        "With usage fields, a few hundred short requests are enough.",
    ]
    return "\n".join(map(printable, lines))
