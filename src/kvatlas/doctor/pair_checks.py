"""The doctor's checks of two workers between which blocks are to move."""

import asyncio
import secrets
import statistics
from collections.abc import AsyncIterator, Sequence
from typing import NamedTuple

from kvatlas.api import chat, completions
from kvatlas.doctor.findings import CheckResult, Finding, LinkState, broken, ok, skipped, weak
from kvatlas.engines.prometheus import read_samples
from kvatlas.fleet.worker import Worker
from kvatlas.probing.answers import TOP_LOGPROBS, Logprobs, largest_gap, read_answer
from kvatlas.probing.prober import ProbeBudget, ProbeError, Prober
from kvatlas.probing.variants import Body, ProbeIdentity, random_text, variants_of
from kvatlas.routing.types import TransferKind

LARGEST_HONEST_GAP = 0.25
"""In bfloat16, a sound handoff has moved logprobs by up to 0.18."""

_PROMPTS = 3
_ANSWER_TOKENS = 6
_FEWEST_LETTERS = 96
_COUNTER_READINGS = 20
_SECONDS_BETWEEN_READINGS = 0.1


class CheckedPair(NamedTuple):
    kind: TransferKind
    sender: Worker
    receiver: Worker

    @property
    def title(self) -> str:
        verb = "pulls from" if self.kind is TransferKind.PULL else "decodes for"
        return f"{self.receiver.url} {verb} {self.sender.url}"


def pairs_to_check(workers: Sequence[Worker]) -> list[CheckedPair]:
    """Return enough pairs to have every worker at each end that it can take."""
    pairs = []
    up = [worker for worker in workers if worker.is_up]
    for kind in TransferKind:
        is_pull = kind is TransferKind.PULL
        possible = [
            CheckedPair(kind, sender, receiver)
            for sender in up
            for receiver in up
            if sender is not receiver
            and (sender.base_model, sender.engine) == (receiver.base_model, receiver.engine)
            and (sender.abilities.is_source if is_pull else sender.abilities.hands_off)
            and (receiver.abilities.pulls if is_pull else receiver.abilities.takes_handoffs)
        ]
        senders = set[Worker]()
        receivers = set[Worker]()
        for pair in possible:
            if pair.sender not in senders or pair.receiver not in receivers:
                senders.add(pair.sender)
                receivers.add(pair.receiver)
                pairs.append(pair)
    return pairs


async def examine_pair(pair: CheckedPair) -> AsyncIterator[Finding]:
    checks = _PairChecks(pair)
    can_go_on = True
    for link, check in ("transfer", checks.transfer), ("answer", checks.answer):
        try:
            result = await check() if can_go_on else skipped("it needs the link `transfer`")
        except ProbeError as error:
            result = broken(str(error), checks.remedy)
        can_go_on = result.state is not LinkState.BROKEN
        yield Finding(link, *result)


class _PairChecks:
    def __init__(self, pair: CheckedPair) -> None:
        assert pair.receiver.base_model is not None
        self._is_pull = pair.kind is TransferKind.PULL
        self._receiver = pair.receiver
        self._path = pair.sender.pair_with(pair.receiver, ProbeBudget(100, 10**8))
        self._model = pair.receiver.base_model
        self._letters = max(_FEWEST_LETTERS, 2 * pair.receiver.info.block_size + 8)
        if self._model.max_model_len:
            self._letters = min(self._letters, self._model.max_model_len // 3)
        self.remedy = "give both the same model, connector and block size, and see their logs"
        if self._is_pull:
            self.remedy = f"check that it can reach {self._path.setup.peer}; {self.remedy}"

    async def transfer(self) -> CheckResult:
        """Check that blocks move, since a worker that cannot fetch them may silently compute."""
        before = await self._fetched_tokens()
        _, cached_tokens = await self._through_pair(self._body(random_text(self._letters)))
        if not self._receiver.abilities.serves_alone:
            return ok("the decoder, which cannot compute a prompt, has answered")
        moved = cached_tokens if self._is_pull else None
        if before is not None:
            moved = await self._rise_since(before)
        if moved is None:
            return weak(
                "it answers, but has no counter that shows a transfer", "turn its metrics on"
            )
        if not moved:
            return broken("it computed the prompt itself, and fetched nothing", self.remedy)
        return ok(f"{moved} tokens moved")

    async def answer(self) -> CheckResult:
        if not self._is_pull and (mismatch := await self._chat_lengths_differ()):
            return mismatch
        compared = [await self._compare(random_text(self._letters)) for _ in range(_PROMPTS)]
        pairs = [one for one in compared if one is not None]
        if len(pairs) < 2:
            return skipped("no worker here could give the same answer alone")
        gap = statistics.median(largest_gap(moved, alone) for moved, alone in pairs)
        detail = f"its logprobs are within {gap:.2g} of a single worker's"
        if gap > LARGEST_HONEST_GAP:
            detail = f"its logprobs differ from a single worker's by {gap:.2g}"
            return broken(detail, "give both the same weights, adapters and cache type")
        if largest_gap(pairs[0][1], pairs[1][1]) <= LARGEST_HONEST_GAP:
            return weak(f"{detail}, but this model gives nearly those for any prompt", None)
        return ok(detail)

    def _body(self, text: str, max_tokens: int = _ANSWER_TOKENS) -> Body:
        """Return a completion under a new salt, so that nothing of it is cached anywhere."""
        identity = ProbeIdentity(self._model.id, f"audit-{secrets.token_hex(8)}")
        body = variants_of(completions.ROUTE)[0].body(identity, text)
        return body | {"max_tokens": max_tokens, "logprobs": TOP_LOGPROBS, "ignore_eos": True}

    async def _through_pair(self, body: Body) -> tuple[Logprobs, int | None]:
        if self._is_pull:
            for _ in range(2):  # The second request gives the source time to fill its host tier.
                await self._path.sender.post(completions.ROUTE, body, 0)
            result, response = await self._path.pull(completions.ROUTE, body)
        else:
            _, result, response = await self._path.hand_off(completions.ROUTE, body)
        return read_answer(response).logprobs, result.cached

    async def _compare(self, text: str) -> tuple[Logprobs, Logprobs] | None:
        """Return the logprobs for a text through the pair, and from one worker alone."""
        moved, _ = await self._through_pair(self._body(text))
        if self._receiver.abilities.serves_alone:
            return moved, (await self._alone(self._path.receiver, self._body(text)))[0]
        # Such a prefiller gives one token by itself, and the decoder's own first is the second.
        sender = self._path.sender
        _, length = await self._alone(sender, self._body(text, 1))
        alone, longer = await self._alone(sender, self._body(text + moved.tokens[0], 1))
        return (moved.from_position(1), alone) if length and longer == length + 1 else None

    async def _alone(self, prober: Prober, body: Body) -> tuple[Logprobs, int | None]:
        result, response = await prober.post(completions.ROUTE, body, 0)
        return read_answer(response).logprobs, result.tokens

    async def _chat_lengths_differ(self) -> CheckResult | None:
        """Compare the workers' prompts for a chat. A decoder would not notice a difference."""
        identity = ProbeIdentity(self._model.id, f"audit-{secrets.token_hex(8)}")
        body = variants_of(chat.ROUTE)[0].body(identity, random_text(8))
        try:
            first, _ = await self._path.sender.post(chat.ROUTE, body, 0)
            if self._receiver.abilities.serves_alone:
                second, _ = await self._path.receiver.post(chat.ROUTE, body, 0)
            else:
                second = (await self._path.hand_off(chat.ROUTE, body)).of_decoder
        except ProbeError as error:
            if error.declined:  # The model has no chat template.
                return None
            raise
        if first.tokens == second.tokens:
            return None
        detail = f"a chat has {first.tokens} tokens on the prefiller, and {second.tokens} here"
        return broken(detail, "give both the same tokenizer and chat template")

    async def _fetched_tokens(self) -> int | None:
        metrics = self._receiver.engine.metrics
        if metrics.fetched_tokens is None:
            return None
        name, label, value = metrics.fetched_tokens
        status, page, _ = await self._path.receiver.call(metrics.path, None, 0)
        samples = read_samples(page if status == 200 else b"", (name,))
        counts = [int(sample.value) for sample in samples if sample.labels.get(label) == value]
        return sum(counts) if counts else None

    async def _rise_since(self, before: int) -> int:
        """Wait briefly for the counter to rise, since an engine answers before it counts."""
        for _ in range(_COUNTER_READINGS):
            if rise := (await self._fetched_tokens() or before) - before:
                return rise
            await asyncio.sleep(_SECONDS_BETWEEN_READINGS)
        return 0
