"""Filling in a request's record, and passing it to the history, the metrics and the logs."""

from dataclasses import dataclass, field

from kvatlas.api.usage import TokenUsage
from kvatlas.gateway.observability.failures import failure_of
from kvatlas.gateway.observability.history import History
from kvatlas.gateway.observability.logs import JsonLines, TraceWriter
from kvatlas.gateway.observability.metrics import GatewayMetrics
from kvatlas.gateway.observability.record import FailedAttempt, RequestRecord
from kvatlas.routing.divergence.history import ConversationHistory
from kvatlas.routing.types import Decision, Explanation, MissCause, TokenizedRequest, TransferKind

_CAUSES_WITHOUT_AN_ACCOUNT = (
    MissCause.NOT_REPORTED,
    MissCause.UNPREDICTABLE,
    MissCause.TOKENIZER_MISMATCH,
)


@dataclass
class Recorder:
    history: History
    metrics: GatewayMetrics
    request_log: JsonLines | None
    trace: TraceWriter | None
    conversations: ConversationHistory = field(default_factory=ConversationHistory)

    def decided(
        self, record: RequestRecord, decision: Decision, model: str, request: TokenizedRequest
    ) -> None:
        record.model = model
        record.worker = decision.target.name
        record.scores = decision.scores
        record.best_tokens = decision.best_tokens
        record.predicted_tokens = decision.predicted_tokens
        record.prompt_tokens = request.tokens if request.prompts else None
        if decision.estimates or record.estimates:
            _record_transfer(record, decision)

    def transfer_dropped(self, record: RequestRecord, reason: str) -> None:
        source = record.prefill_worker or record.pulled_from
        outcome = f"the transfer from {source} was dropped, since {reason}"
        record.failed_attempts.append(FailedAttempt(record.worker or "", outcome))
        self.metrics.count_transfer(record, "dropped")

    def unreported(self, record: RequestRecord, output_events: int | None) -> None:
        """Estimate the tokens of an answer that the engine has worked on, but given no usage of."""
        record.is_usage_estimated = True
        record.output_tokens = output_events or None
        self.metrics.count_estimated(record)

    def served(
        self,
        record: RequestRecord,
        worker: str,
        explanation: Explanation,
        usage: TokenUsage | None,
        request: TokenizedRequest,
    ) -> None:
        record.status = 200
        record.error = None
        record.cause = explanation.cause
        record.missed_tokens = explanation.missed_tokens
        if usage is not None:
            record.prompt_tokens = usage.prompt_tokens or record.prompt_tokens
            record.cached_tokens = usage.cached_tokens
            record.output_tokens = usage.output_tokens
        self._note_divergence(record, request)
        self.metrics.count_answer(worker, record)
        self.metrics.count_served(worker, record)
        if record.prefill_worker or record.pulled_from:
            self.metrics.count_transfer(record, "served")
        if self.trace is not None:
            self.trace.add(record, request.prompts)

    def end(self, record: RequestRecord) -> None:
        record.seconds = record.elapsed()
        if record.status != 200 or record.error:
            record.failure = failure_of(record)
        self.history.add(record)
        if self.request_log is not None:
            self.request_log.add(record)

    def _note_divergence(self, record: RequestRecord, request: TokenizedRequest) -> None:
        if request.conversation is None or request.pooled:
            return
        tokens = max(record.prompt_tokens or request.tokens, 0)
        prompt = known_tokens = None
        if record.cause not in _CAUSES_WITHOUT_AN_ACCOUNT and len(request.prompts) == 1:
            prompt = request.prompts[0]
            missed = record.missed_tokens
            new = missed.get(MissCause.NEW_PROMPT, 0) + missed.get(MissCause.OTHER_SCOPE, 0)
            known_tokens = tokens - new
        divergence = self.conversations.add(request.conversation, prompt, tokens, known_tokens)
        if divergence is not None:
            record.divergence, record.diverged_at, record.diverged_tokens = divergence


def _record_transfer(record: RequestRecord, decision: Decision) -> None:
    """Write the latest attempt's transfer into a record, in place of any earlier one."""
    transfer = decision.transfer
    sources = {} if transfer is None else {transfer.kind: transfer.source.name}
    record.estimates = decision.estimates
    record.prefill_worker = sources.get(TransferKind.PREFILL)
    record.prefill_seconds = None
    record.pulled_from = sources.get(TransferKind.PULL)
    record.transferred_tokens = 0 if transfer is None else transfer.tokens
