"""Runs an audit from start to end."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from kvatlas.audit.checks import AuditCheck
from kvatlas.audit.curl import AuditClient
from kvatlas.audit.discovery import AuditedModel, AuditError, discover_server, metrics_page
from kvatlas.audit.integrity_report import IntegrityReport
from kvatlas.audit.isolation_report import IsolationReport, count_outcomes, supported
from kvatlas.audit.matrix import AuditMatrix
from kvatlas.audit.report import AuditReport
from kvatlas.clients.session import new_session
from kvatlas.probing.integrity.check import IntegrityCheck, most_requests
from kvatlas.probing.integrity.completer import DirectEndpoint
from kvatlas.probing.prober import ProbeBudget, Prober
from kvatlas.terminal import printable

_Progress = Callable[[str], None]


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
    checks: Collection[AuditCheck] = (AuditCheck.ISOLATION,)

    @property
    def client(self) -> AuditClient:
        return AuditClient(self.url, len(self.keys), list(self.headers))

    def new_report(self) -> AuditReport:
        return AuditReport(self.url, ProbeBudget(self.max_requests, self.max_tokens))


async def audit(
    settings: AuditSettings,
    on_progress: _Progress = lambda _: None,
    report: AuditReport | None = None,
) -> AuditReport:
    """Audit a server, passing progress messages to `on_progress`. Raise AuditError if it cannot.

    A caller that may cancel the audit passes the `report`, which then has all that was done.
    """
    report = report or settings.new_report()
    async with new_session() as session:
        new_prober = partial(
            Prober,
            session,
            settings.url,
            report.budget,
            keys=settings.keys,
            headers=settings.headers,
        )
        # Where the metrics are depends on the engine, so none are read until that is known.
        key_count = len(settings.keys)
        server = await discover_server(new_prober(metrics_urls=[]), settings.models, key_count)
        pages = [await metrics_page(session, url, server.engine) for url in settings.metrics]
        prober = new_prober(metrics_urls=pages or [settings.url + server.engine.metrics.path])
        if settings.metrics and await prober.counters.totals() is None:
            on_progress("Warning: --metrics gives no prefix cache counters of a supported engine.")
        matrix = AuditMatrix(
            prober,
            server.models,
            key_count=key_count,
            longest_prompt=settings.longest_prompt,
            evict_tokens=settings.evict,
        )
        on_progress(_introduction(settings, server.models, matrix))
        if AuditCheck.ISOLATION in settings.checks:
            await _check_isolation(settings, matrix, report, on_progress)
        if AuditCheck.INTEGRITY in settings.checks:
            await _check_integrity(settings, prober, server.models, report, on_progress)
    report.is_complete = True
    return report


async def _check_isolation(
    settings: AuditSettings, matrix: AuditMatrix, report: AuditReport, on_progress: _Progress
) -> None:
    rows = matrix.rows_so_far
    report.isolation = IsolationReport(settings.client, rows)
    async for row in matrix.rows():
        title = f"[{len(rows):2}/{matrix.row_count}] {row[0].variant.title}"
        sent = f"{report.budget.requests:,} requests so far"
        on_progress(f"{title}: {count_outcomes(supported(row) or row)} ({sent})")
    # A server may list its models for anyone, and check the key only on inference.
    if all(row[0].verdict.status == 401 for row in rows):
        raise _wrong_key(settings)


async def _check_integrity(
    settings: AuditSettings,
    prober: Prober,
    models: list[AuditedModel],
    report: AuditReport,
    on_progress: _Progress,
) -> None:
    for model in models:
        check = IntegrityCheck(
            DirectEndpoint(prober),
            model.name,
            model.max_length,
            settings.longest_prompt,
            settings.evict,
        )
        report.integrity.append(IntegrityReport(settings.client, check))
        if model.only_pools:
            check.skip("the model embeds, and does not generate")
            continue
        async for result in check.shape_results():
            on_progress(printable(f"[{model.name}] {result.shape}: {result.outcome}"))
    if all(one.check.worst.status == 401 for one in report.integrity):
        raise _wrong_key(settings)


def _wrong_key(settings: AuditSettings) -> AuditError:
    return AuditError(f"{settings.url} needs another API key; give it with --key")


def _introduction(settings: AuditSettings, models: list[AuditedModel], matrix: AuditMatrix) -> str:
    names = ", ".join(f"'{model.name}'" for model in models)
    lines = [
        f"Auditing {settings.url}, for {names}.",
        f"Budget: at most {settings.max_requests:,} requests, with {settings.max_tokens:,} prompt "
        "tokens in all.",
    ]
    if AuditCheck.ISOLATION in settings.checks:
        alone, with_replicas = matrix.expected_requests()
        lines.append(
            f"Isolation takes up to about {alone:,} requests on one server that reports its hits, "
            f"and {with_replicas:,} behind a router or by timing. Each has one output token."
        )
    if AuditCheck.INTEGRITY in settings.checks:
        usual, most = (len(models) * count for count in most_requests(evicts=settings.evict > 0))
        lines.append(
            f"Integrity takes up to {usual:,} requests, and {most:,} if every result must be "
            "confirmed. Each has at most 10 output tokens."
        )
        if settings.evict:
            lines.append(
                f"It also sends {settings.evict:,} tokens to evict, once or twice for each model."
            )
    return "\n".join(map(printable, lines))
