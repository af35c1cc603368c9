"""Accounting for every prompt token that an engine had to compute.

The account starts at the hit that the engine reported, and moves towards the end of the prompt.
Each cause in turn takes the tokens that it explains and that no earlier cause has taken.
"""

from msgspec import Struct

from kvatlas._native import SampledPrefixes
from kvatlas.api.usage import TokenUsage
from kvatlas.routing.types import Decision, Explanation, MissCause, TokenizedRequest

MEANINGS = {
    MissCause.NEW_PROMPT: "This gateway has not sent these tokens before.",
    MissCause.EVICTED: "A worker had these tokens, and evicted them to make room for others.",
    MissCause.OTHER_SCOPE: "These tokens were sent before, but with another salt, adapter, model "
    "or image.",
    MissCause.LOST_STATE: "The worker that had these tokens has restarted, been cleared or left; "
    "or it has a hybrid model's attention blocks without the state to resume from.",
    MissCause.TRADED_FOR_LOAD: "Another worker had more of the prompt, but was too busy.",
    MissCause.STALE_VIEW: "The index and the worker disagreed, so events may be late or lost.",
    MissCause.TOKENIZER_MISMATCH: "The engine saw other tokens than the gateway did.",
    MissCause.NOT_REPORTED: "The answer did not report its cached tokens; vLLM needs "
    "--enable-prompt-tokens-details.",
    MissCause.UNPREDICTABLE: "The request has no single prompt that the index could look up.",
}


class PriorSend(Struct):
    """What had been sent of a prompt before its request was routed."""

    prefixes: SampledPrefixes
    tokens: int
    """The longest prefix that had been sent under the same scope."""
    miss_cause: MissCause
    """What became of that prefix, as far as no target has it now."""
    tokens_in_any_scope: int

    @property
    def is_whole_prompt(self) -> bool:
        return 0 < self.tokens == self.prefixes.longest


class MissEvidence(Struct):
    """What the router knew about a request, apart from its decision."""

    prior: PriorSend | None
    """It is None unless the request had exactly one known prompt."""
    block_size: int
    longest_matched: int
    """The most tokens in whole blocks that any target had, usable or not."""
    evicted_meanwhile: bool
    """The predicted hit was evicted while the request waited."""


def explain(
    request: TokenizedRequest, decision: Decision, evidence: MissEvidence, usage: TokenUsage | None
) -> Explanation:
    """Return the main cause of a served request's miss, and the missed tokens of each cause."""
    if usage is None or usage.cached_tokens is None:
        return Explanation(MissCause.NOT_REPORTED)
    prior = evidence.prior
    reported = max(usage.cached_tokens, 0)
    tokens = usage.prompt_tokens or request.tokens

    def usable(length: int) -> int:
        """Round a hit down, since an engine computes the last token and the rest of its block."""
        return max(min(length, tokens - 1), 0) // evidence.block_size * evidence.block_size

    # A prompt that is too short to be cached still counts as new the first time.
    was_sent_before = reported > 0 or (prior is not None and prior.is_whole_prompt)
    cacheable = usable(tokens)
    if reported >= cacheable and was_sent_before:
        return Explanation()
    if request.prompts and (tokens != request.tokens or request.tokens_in_doubt):
        return _single_cause(MissCause.TOKENIZER_MISMATCH, tokens - reported)
    if prior is None or not request.predictable or request.reported_hit == "unknown":
        return _single_cause(MissCause.UNPREDICTABLE, tokens - reported)

    chosen = decision.prefill_target.name
    elsewhere = max([0] + [one.likely_tokens for one in decision.scores if one.worker != chosen])
    wrong_prediction = MissCause.EVICTED if evidence.evicted_meanwhile else MissCause.STALE_VIEW
    missed: dict[MissCause, int] = {}
    explained = reported
    # A prediction is a hit that an engine could report. The other lengths must be rounded to one.
    for cause, length, is_prediction in (
        (wrong_prediction, decision.predicted_tokens, True),
        (MissCause.TRADED_FOR_LOAD, decision.best_tokens, True),
        (MissCause.TRADED_FOR_LOAD, elsewhere, False),
        (MissCause.LOST_STATE, evidence.longest_matched, False),
        (prior.miss_cause, prior.tokens, False),
        (MissCause.OTHER_SCOPE, prior.tokens_in_any_scope, False),
    ):
        if length <= explained:
            continue
        reach = length if is_prediction else usable(length)
        if reach > explained:
            missed[cause] = missed.get(cause, 0) + reach - explained
            explained = reach
    new_tokens = tokens - explained if explained < cacheable or not missed else 0
    if decision.predicted_tokens > reported:
        main_cause = wrong_prediction
    else:
        main_cause = _main_cause(missed, new_tokens)
    if new_tokens > 0:
        missed[MissCause.NEW_PROMPT] = new_tokens
    return Explanation(main_cause, missed)


def _single_cause(cause: MissCause, tokens: int) -> Explanation:
    return Explanation(cause, {cause: tokens})


def _main_cause(missed: dict[MissCause, int], new_tokens: int) -> MissCause:
    """Return the largest cause if it explains a quarter. A few tokens of a template do not."""
    if missed and 4 * max(missed.values()) >= sum(missed.values()) + new_tokens:
        return max(missed, key=missed.__getitem__)
    return MissCause.NEW_PROMPT
