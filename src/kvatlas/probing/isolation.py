"""The A, B, A test of whether two callers share a prefix cache.

The owner (A) sends a new prompt, a stranger (B) sends the same prompt, and then the owner sends it
again. The callers are isolated only if the stranger missed and the owner then hit.

Even a new prompt may hit the opening tokens of a chat template. That number of tokens is called
the baseline, and only a hit beyond the baseline counts.
"""

import asyncio
import secrets
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from kvatlas.probing import timing
from kvatlas.probing.prober import ProbeError, Prober, ProbeResult
from kvatlas.probing.variants import ProbeIdentity, ProbeVariant, random_text
from kvatlas.probing.verdict import HitSignal, IsolationOutcome, Verdict

_INITIAL_LETTERS = 160
_SHORT_LETTERS = 24
_CHANCE_TOKENS = 12
"""Two random texts can share their first few tokens, so a hit must exceed the baseline by more."""
_CALIBRATION_REPEATS = 6
"""A prompt is repeated this often, to see whether several replicas share the traffic."""
_PASSES_WITH_REPLICAS = 3
_MAX_ROUNDS = 8
_MAX_WARMING_REQUESTS = 96
_BURST = 8
_GUESSED_MAX_LENGTH = 8192
_NO_HIT = "a repeated prompt showed no hit; caching may be off"
_NO_SIGNAL = "no usage fields or counters show hits, and a repeated prompt was no faster"

_Step = Callable[[], Awaitable[None]]


@dataclass
class ProbeTarget:
    """A model on a server, and what the tests so far have learned about it."""

    prober: Prober
    model: str
    max_length: int | None
    """The model's context length in tokens, if the server states it."""
    longest_prompt: int
    """Prompts may grow to this many tokens in search of a hit."""
    letters: int = _INITIAL_LETTERS
    """The length of text with which the next calibration starts."""
    never_hits: bool = False
    """No length has given a hit, so further variants try only one length."""
    has_replicas: bool = False
    """Requests are spread over several replicas, each with its own cache."""


class _RoundResult(NamedTuple):
    """What one round of A, B, A has shown."""

    stranger_hit: bool
    owner_hit: bool
    same_worker: bool
    """The stranger reached a worker to which the owner had sent the prompt."""
    summary: str


class IsolationTest:
    """Compares pairs of callers on one probe variant.

    Call `calibrate` first. A failed request becomes a verdict, so no method raises ProbeError.
    """

    def __init__(self, target: ProbeTarget, variant: ProbeVariant) -> None:
        self.target = target
        self.variant = variant
        self.signal = HitSignal.USAGE
        self.letters = target.letters
        """The number of random letters in each prompt."""
        self._baseline = 0
        self._tokens_per_letter = 1.0
        self._distrusts_usage = False
        """Usage fields never showed a hit, so the counters are read in their place."""

    def new_text(self) -> str:
        """Return a new random text of the calibrated length."""
        return random_text(self.letters)

    async def calibrate(self) -> Verdict | None:
        """Find a prompt length and a signal with which a hit is visible.

        Return None on success, and otherwise a verdict that says why nothing can be tested.
        """
        try:
            return await self._calibrate(ProbeIdentity(self.target.model))
        except ProbeError as error:
            return Verdict.from_error(error)

    async def compare_salts(
        self, caller: ProbeIdentity, lengths: Sequence[int] = (128, 24)
    ) -> tuple[Verdict, ProbeIdentity, ProbeIdentity]:
        """Compare two nearly equal salts, of the first of `lengths` that the server accepts.

        Return the verdict, the owner and the stranger.
        """
        for length in lengths:
            owner, stranger = (caller._replace(salt=salt) for salt in _similar_salts(length))
            verdict = await self.compare(owner, stranger)
            if verdict.outcome is not IsolationOutcome.UNSUPPORTED:
                break
        return verdict, owner, stranger

    async def compare(
        self, owner: ProbeIdentity, stranger: ProbeIdentity, between: _Step | None = None
    ) -> Verdict:
        """Test whether the stranger can hit the owner's cache.

        `between` runs after the owner's first request, to evict the prompt to a slower tier.
        """
        try:
            if self.signal is not HitSignal.TIMING:
                verdict = await self._compare_hits(owner, stranger, between)
                if verdict is not None:
                    return verdict
            if between is not None:
                reason = "this test needs usage fields, or counters without other traffic"
                return Verdict(IsolationOutcome.INCONCLUSIVE, reason)
            return await timing.compare(
                self._sender(owner),
                self._sender(stranger),
                self.new_text,
                require_same_worker=owner.model == stranger.model,
            )
        except ProbeError as error:
            return Verdict.from_error(error)

    async def _calibrate(self, caller: ProbeIdentity) -> Verdict | None:
        target = self.target
        variant = self.variant
        self.signal = HitSignal.COUNTERS  # The first response with usage fields changes this.
        short = await self._measure(caller, random_text(_SHORT_LETTERS))
        if variant.pooled and short.tokens:
            self._tokens_per_letter = short.tokens / _SHORT_LETTERS

        was_measured = self._distrusts_usage
        accepted_lengths: list[int] = []
        for letters in self._lengths_to_try():
            self.letters = letters
            text = self.new_text()
            try:
                first = await self._measure(caller, text)
            except ProbeError as error:
                if not error.declined or variant.has_long_input or letters <= _SHORT_LETTERS:
                    raise
                if accepted_lengths:
                    break
                # Even the first length was too long for the server, so start again with half.
                target.letters = letters // 2
                target.longest_prompt = letters
                return await self._calibrate(caller)
            if variant.has_long_input and first.tokens and first.tokens <= (target.max_length or 0):
                return Verdict(
                    IsolationOutcome.UNSUPPORTED, "a long input is cut short, and not split"
                )
            accepted_lengths.append(letters)
            self._learn_tokens_per_letter(short, first)

            hits = await self._repeat(caller, text, short, first)
            was_measured |= bool(hits)
            if any(hits):
                target.has_replicas |= not all(hits)
                if not variant.has_long_input:
                    target.letters = letters
                return None
        return await self._try_other_signals(caller, accepted_lengths, was_measured=was_measured)

    def _lengths_to_try(self) -> Iterator[int]:
        """Yield growing numbers of letters, since a hybrid model's blocks can be very large."""
        target = self.target
        if self.variant.has_long_input:
            yield int(1.6 * (target.max_length or _GUESSED_MAX_LENGTH) / self._tokens_per_letter)
            return
        letters = target.letters
        max_tokens = target.longest_prompt
        if target.max_length:
            letters = min(letters, target.max_length // 3)
            max_tokens = min(max_tokens, int(0.8 * target.max_length))
        yield letters
        while not target.never_hits:
            longer = min(4 * letters, int(max_tokens / self._tokens_per_letter))
            if longer <= 1.2 * letters:
                return
            letters = longer
            yield letters

    def _learn_tokens_per_letter(self, short: ProbeResult, full: ProbeResult) -> None:
        """Compare a short prompt with one of the present length, so the template cancels out."""
        if short.tokens and full.tokens and self.letters > _SHORT_LETTERS:
            added_tokens = full.tokens - short.tokens
            self._tokens_per_letter = max(added_tokens / (self.letters - _SHORT_LETTERS), 1)

    async def _repeat(
        self, caller: ProbeIdentity, text: str, short: ProbeResult, first: ProbeResult
    ) -> list[bool]:
        """Repeat a text and set the baseline. Return whether each measurable repeat hit."""
        repeats = [await self._measure(caller, text) for _ in range(_CALIBRATION_REPEATS)]
        unrelated = await self._measure(caller, self.new_text())
        # One first letter in common can complete a block, so the whole template counts.
        template_tokens = min(
            (short.tokens or 0) - _SHORT_LETTERS, (first.tokens or 0) - self.letters
        )
        self._baseline = max(first.cached or 0, unrelated.cached or 0, template_tokens)
        return [_is_hit(repeat, self._baseline) for repeat in repeats if repeat.cached is not None]

    async def _try_other_signals(
        self, caller: ProbeIdentity, lengths: list[int], *, was_measured: bool
    ) -> Verdict | None:
        """Go on calibrating after no length has shown a hit: by counters, and then by timing."""
        target = self.target
        counters = target.prober.counters
        if self.signal is HitSignal.USAGE and not target.never_hits and await counters.totals():
            # A proxy may write 0 into the usage fields, whatever the engine has said.
            self._distrusts_usage = True
            await counters.settle()
            return await self._calibrate(caller)
        has_only_counters = self.signal is HitSignal.COUNTERS and not self._distrusts_usage
        if has_only_counters or not was_measured:
            for letters in lengths:
                self.letters = letters
                if await timing.hits_are_faster(self._sender(caller), self.new_text):
                    self.signal = HitSignal.TIMING
                    return None
        target.never_hits = True
        return Verdict(IsolationOutcome.INCONCLUSIVE, _NO_HIT if was_measured else _NO_SIGNAL)

    async def _compare_hits(
        self, owner: ProbeIdentity, stranger: ProbeIdentity, between: _Step | None
    ) -> Verdict | None:
        """Run rounds until the result is clear. Return None if no round could be measured."""
        target = self.target
        unclear_reason = None
        leaks = passes = fillers = 0
        for _ in range(_MAX_ROUNDS):
            result = await self._run_round(owner, stranger, between, fillers)
            if result is None:
                continue
            if result.stranger_hit:
                leaks += 1
                # Other traffic could fake one hit in the counters, so there a leak must show twice.
                if self.signal is HitSignal.USAGE or leaks > 1:
                    return Verdict(IsolationOutcome.LEAK, result.summary, self.signal)
                unclear_reason = f"B hit once, but not again: {result.summary}"
            elif not result.owner_hit:
                if between is not None:
                    return Verdict(
                        IsolationOutcome.UNSUPPORTED, "no tier has kept the prompt", self.signal
                    )
                unclear_reason = f"A missed its own prompt: {result.summary}"
                target.has_replicas = True
            elif owner.model == stranger.model and not result.same_worker:
                unclear_reason = timing.DIFFERENT_WORKERS
                fillers += 1
                if fillers == 2 and self.signal is HitSignal.USAGE:
                    await self._spread(owner, stranger)
            elif not leaks:
                passes += 1
                if passes >= (_PASSES_WITH_REPLICAS if target.has_replicas else 1):
                    return Verdict(IsolationOutcome.ISOLATED, result.summary, self.signal)
        if unclear_reason is None:
            return None
        return Verdict(IsolationOutcome.INCONCLUSIVE, unclear_reason, self.signal)

    async def _run_round(
        self, owner: ProbeIdentity, stranger: ProbeIdentity, between: _Step | None, fillers: int
    ) -> _RoundResult | None:
        """Send A, B, A with a new text. Return None if other traffic has spoiled the counters.

        The stranger first sends `fillers` short requests, so that a gateway that takes turns comes
        back to the owner's worker.
        """
        text = self.new_text()
        first = await self._measure(owner, text)
        baseline = max(self._baseline, first.cached or 0)
        warm_workers = {first.worker}
        if self.target.has_replicas:
            warm_workers |= await self._warm_replicas(owner, text, baseline)
        if between is not None:
            await between()
        for _ in range(fillers):
            await self._measure(stranger, random_text(_SHORT_LETTERS))
        shared = await self._measure(stranger, text)
        repeat = await self._measure(owner, text)

        if _is_hit(shared, baseline):
            # The stranger may only have hit the template in its own cache.
            unrelated = await self._measure(stranger, self.new_text())
            if unrelated.cached is None:
                return None
            baseline = max(baseline, unrelated.cached)
        if None in (first.cached, shared.cached, repeat.cached):
            return None
        lengths_differ = len({first.tokens, shared.tokens, repeat.tokens}) > 1
        if self.signal is HitSignal.COUNTERS and owner.model == stranger.model and lengths_differ:
            return None
        length = repeat.tokens or "the"
        return _RoundResult(
            stranger_hit=_is_hit(shared, baseline),
            owner_hit=_is_hit(repeat, baseline),
            same_worker=shared.worker in warm_workers,
            summary=f"of {length} tokens, B hit {shared.cached} and A then {repeat.cached}",
        )

    async def _spread(self, *callers: ProbeIdentity) -> None:
        """Send a burst of new texts for each caller, so that several workers cache its template.

        Otherwise a gateway keeps each caller on the one worker that has its long list of tools.
        """
        for caller in callers:
            burst = (self._measure(caller, self.new_text()) for _ in range(_BURST))
            await asyncio.gather(*burst, return_exceptions=True)

    async def _warm_replicas(self, owner: ProbeIdentity, text: str, baseline: int) -> set[str]:
        """Repeat a text until every replica seems to have it. Return the workers that answered."""
        workers = set()
        misses = 1  # The owner's first request was a miss.
        hits_in_a_row = 0
        for _ in range(_MAX_WARMING_REQUESTS):
            result = await self._measure(owner, text)
            workers.add(result.worker)
            if _is_hit(result, baseline):
                hits_in_a_row += 1
            else:
                misses += 1
                hits_in_a_row = 0
            # Each miss reveals another replica, and more replicas need a longer run of hits.
            if hits_in_a_row >= 3 * misses + 2 or misses > _MAX_WARMING_REQUESTS // 3:
                break
        return workers

    async def _measure(self, caller: ProbeIdentity, text: str) -> ProbeResult:
        """Send a text, and read its hit by the present signal. `cached` is None if that fails."""
        result = await self.target.prober.measure(
            self.variant,
            caller,
            text,
            counters=self.signal is HitSignal.COUNTERS,
            ignore_usage=self._distrusts_usage,
        )
        if result.reported and not self._distrusts_usage:
            self.signal = HitSignal.USAGE
        elif result.reported:  # The counters have failed, and left only the distrusted usage.
            return result._replace(cached=None)
        elif self.signal is HitSignal.USAGE:  # SGLang omits the field when it is 0.
            return result._replace(cached=0)
        return result

    def _sender(self, caller: ProbeIdentity) -> timing.Send:
        return partial(self.target.prober.measure, self.variant, caller)


def _is_hit(result: ProbeResult, baseline: int) -> bool:
    return (result.cached or 0) > baseline + _CHANCE_TOKENS


def _similar_salts(length: int) -> tuple[str, str]:
    """Return two salts that differ only in the case of their last letter.

    A server that truncates salts, or ignores their case, takes the two for the same salt.
    """
    stem = f"audit-{secrets.token_hex(length)}"[: length - 1]
    return f"{stem}a", f"{stem}A"
