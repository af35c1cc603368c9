"""An audit from start to end."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from kvatlas.audit.matrix import Matrix
from kvatlas.audit.models import AuditError, list_models
from kvatlas.audit.report import Report
from kvatlas.clients.session import new_session
from kvatlas.probing.prober import Budget, Prober
from kvatlas.probing.variants import VARIANTS
from kvatlas.probing.verdict import Outcome


@dataclass(frozen=True)
class AuditSettings:
    url: str
    keys: Sequence[str] = field(default=(), repr=False)
    models: Sequence[str] = ()
    metrics: Sequence[str] = ()
    """Without any, the server's own /metrics is tried."""
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    evict: int = 0
    max_requests: int = 8000
    max_tokens: int = 10_000_000
    longest_prompt: int = 4096


async def audit(settings: AuditSettings, say: Callable[[str], None] = lambda _: None) -> Report:
    """`say` hears of its progress. Raises AuditError."""
    budget, keys = Budget(settings.max_requests, settings.max_tokens), len(settings.keys)
    async with new_session() as session:
        metrics = settings.metrics or [f"{settings.url}/metrics"]
        prober = Prober(session, settings.url, budget, metrics, settings.keys, settings.headers)
        models = await list_models(prober, list(settings.models), keys)
        if settings.metrics and await prober.counters.totals() is None:
            say(
                "Warning: --metrics gives no prefix cache counters of vLLM, SGLang or TensorRT-LLM."
            )
        say(
            f"Auditing {settings.url}, for {ascii([model.name for model in models])[1:-1]}.\n"
            f"Budget: at most {budget.max_requests:,} requests, with {budget.max_tokens:,} prompt "
            "tokens in all and one output token each.\n"
            "With usage fields, a few hundred short requests are enough."
        )
        matrix, rows = Matrix(prober, models, keys, settings.longest_prompt, settings.evict), []
        async for row in matrix.rows():
            rows.append(row)
            counts = Counter(cell.verdict.outcome for cell in row)
            if len(counts) > 1:
                del counts[Outcome.UNSUPPORTED]
            tally = ", ".join(f"{count} {outcome}" for outcome, count in counts.items())
            total = len(VARIANTS) + bool(settings.evict)
            say(f"[{len(rows):2}/{total}] {row[0].entry.title}: {tally}")
    if all(row[0].verdict.status == 401 for row in rows):
        raise AuditError(f"{settings.url} needs another API key; give it with --key")
    return Report(settings.url, rows, budget, keys, list(settings.headers))
