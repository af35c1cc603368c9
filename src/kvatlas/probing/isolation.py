"""A, B, A: an owner sends a new prompt, a stranger sends it too, and then the owner again.

They are isolated only if the stranger missed and the owner then hit. A hit counts only beyond the
*floor*, which is what a new prompt gets from a template's opening tokens.
"""

import secrets
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from kvatlas.probing import timing
from kvatlas.probing.prober import ProbeError, Prober, Sample
from kvatlas.probing.variants import ProbeIdentity, ProbeVariant, random_text
from kvatlas.probing.verdict import Outcome, Signal, Verdict

FIRST_LETTERS = 160
_SMALL_LETTERS = 24
_SLACK = 12
"""Random texts can share a few first tokens."""
_REPEATS = 6
"""To see whether replicas share the traffic."""
_ATTEMPTS, _MAX_PRIMES = 8, 96
_GUESSED_LENGTH = 8192
_NO_HIT = "a repeated prompt showed no hit; caching may be off"


@dataclass
class ProbeTarget:
    """A model on a server, and what has been learned about it."""

    prober: Prober
    model: str
    max_length: int | None
    """The model's, in tokens."""
    longest_prompt: int
    letters: int = FIRST_LETTERS
    hopeless: bool = False
    """No length has given a hit, so further entries try just one."""
    scattered: bool = False
    """Requests go to one of several caches."""


def _near_salts(length: int) -> tuple[str, str]:
    """They differ only in the case of their last letter, so cutting or folding makes them one."""
    stem = f"audit-{secrets.token_hex(length)}"[: length - 1]
    return f"{stem}a", f"{stem}A"


class IsolationTest:
    """Comparisons on one entry. `calibrate` comes first. No method raises ProbeError."""

    def __init__(self, site: ProbeTarget, entry: ProbeVariant) -> None:
        self.site, self.entry = site, entry
        self.signal, self.letters = Signal.USAGE, site.letters
        self._floor, self._tokens_per_letter, self._despite_usage = 0, 1.0, False

    def text(self) -> str:
        return random_text(self.letters)

    async def calibrate(self) -> Verdict | None:
        """Find a length and a signal by which a hit shows, or else say why nothing can be told."""
        try:
            return await self._calibrate(ProbeIdentity(self.site.model))
        except ProbeError as error:
            return Verdict.of_error(error)

    async def compare_salts(
        self, caller: ProbeIdentity, lengths: Sequence[int] = (128, 24)
    ) -> tuple[Verdict, ProbeIdentity, ProbeIdentity]:
        """With the first length of salt that the server takes."""
        for length in lengths:
            owner, stranger = (caller._replace(salt=salt) for salt in _near_salts(length))
            if (verdict := await self.compare(owner, stranger)).outcome is not Outcome.UNSUPPORTED:
                break
        return verdict, owner, stranger

    async def compare(
        self,
        owner: ProbeIdentity,
        stranger: ProbeIdentity,
        between: Callable[[], Awaitable[None]] | None = None,
    ) -> Verdict:
        """`between` runs after the owner's first request."""
        try:
            if self.signal is not Signal.TIMING:
                verdict = await self._compare(owner, stranger, between)
                if verdict is not None:
                    return verdict
            if between is not None:
                return Verdict(Outcome.INCONCLUSIVE, "this needs usage fields or quiet counters")
            return await timing.compare(
                self._timer(owner),
                self._timer(stranger),
                self.text,
                one_worker=owner.model == stranger.model,
            )
        except ProbeError as error:
            return Verdict.of_error(error)

    async def _calibrate(self, caller: ProbeIdentity) -> Verdict | None:
        site, entry = self.site, self.entry
        self.signal = Signal.COUNTERS  # until an answer has usage
        first = await self._read(caller, random_text(_SMALL_LETTERS))
        if entry.pooled and first.tokens:
            self._tokens_per_letter = first.tokens / _SMALL_LETTERS
        told, fitting = self._despite_usage, list[int]()
        for self.letters in self._lengths():  # noqa: B020
            try:
                cold = await self._read(caller, text := self.text())
            except ProbeError as error:
                if not error.declined or entry.has_long_input or self.letters <= _SMALL_LETTERS:
                    raise
                if fitting:
                    break
                site.letters, site.longest_prompt = (
                    self.letters // 2,
                    self.letters,
                )  # it is too long
                return await self._calibrate(caller)
            if entry.has_long_input and cold.tokens and cold.tokens <= (site.max_length or 0):
                return Verdict(Outcome.UNSUPPORTED, "a long input is cut short, and not split")
            if cold.tokens and first.tokens and self.letters > _SMALL_LETTERS:
                more = cold.tokens - first.tokens
                self._tokens_per_letter = max(more / (self.letters - _SMALL_LETTERS), 1)
            fitting.append(self.letters)
            again = [await self._read(caller, text) for _ in range(_REPEATS)]
            new = await self._read(caller, self.text())
            # A first letter in common can complete a block, so all of the template counts.
            template = min((first.tokens or 0) - _SMALL_LETTERS, (cold.tokens or 0) - self.letters)
            self._floor = max(cold.cached or 0, new.cached or 0, template)
            hits = [one.cached > self._floor + _SLACK for one in again if one.cached is not None]
            told |= bool(hits)
            if any(hits):
                site.scattered |= not all(hits)
                site.letters = site.letters if entry.has_long_input else self.letters
                return None
        if (
            self.signal is Signal.USAGE
            and not site.hopeless
            and await site.prober.counters.totals()
        ):
            self._despite_usage = True  # a proxy may write 0 there, whatever the engine says
            await site.prober.counters.settle()
            return await self._calibrate(caller)
        if not told or (self.signal is Signal.COUNTERS and not self._despite_usage):
            for self.letters in fitting:
                if await timing.hits_are_faster(self._timer(caller), self.text):
                    self.signal = Signal.TIMING
                    return None
        site.hopeless = True
        unseen = "no usage fields or counters show hits, and a repeated prompt was no faster"
        return Verdict(Outcome.INCONCLUSIVE, _NO_HIT if told else unseen)

    def _lengths(self) -> Iterator[int]:
        """In letters. A hybrid model's blocks may have thousands of tokens."""
        site, whole = self.site, self.site.max_length
        if self.entry.has_long_input:
            yield int(1.6 * (whole or _GUESSED_LENGTH) / self._tokens_per_letter)
            return
        letters = min(site.letters, whole // 3) if whole else site.letters
        yield letters
        limit = min(site.longest_prompt, int(0.8 * whole) if whole else site.longest_prompt)
        while (
            not site.hopeless
            and (longer := min(4 * letters, int(limit / self._tokens_per_letter))) > 1.2 * letters
        ):
            yield (letters := longer)

    async def _compare(
        self,
        owner: ProbeIdentity,
        stranger: ProbeIdentity,
        between: Callable[[], Awaitable[None]] | None,
    ) -> Verdict | None:
        """None if other traffic always blurs the counters."""
        site, why, leaks, passes = self.site, None, 0, 0
        same_model, fillers = owner.model == stranger.model, 0
        for _ in range(_ATTEMPTS):
            first = await self._read(owner, text := self.text())
            floor = max(self._floor, first.cached or 0)
            primed = {
                first.worker,
                *(await self._prime(owner, text, floor) if site.scattered else ()),
            }
            if between is not None:
                await between()
            for _ in range(fillers):
                await self._read(stranger, random_text(_SMALL_LETTERS))
            other, again = await self._read(stranger, text), await self._read(owner, text)
            if (other.cached or 0) > floor + _SLACK:  # it may have the template in its own cache
                if (new := await self._read(stranger, self.text())).cached is None:
                    continue
                floor = max(floor, new.cached)
            if first.cached is None or other.cached is None or again.cached is None:
                continue
            if (
                self.signal is Signal.COUNTERS
                and same_model
                and len({first.tokens, other.tokens, again.tokens}) > 1
            ):
                continue
            seen = (
                f"of {again.tokens or 'the'} tokens, B hit {other.cached} and A then {again.cached}"
            )
            if other.cached > floor + _SLACK:
                leaks, why = leaks + 1, f"it leaked once, but not again: {seen}"
                if self.signal is Signal.USAGE or leaks > 1:
                    return Verdict(Outcome.LEAK, seen, self.signal)
            elif again.cached <= floor + _SLACK and between is not None:
                return Verdict(Outcome.UNSUPPORTED, "no tier has kept the prompt", self.signal)
            elif again.cached <= floor + _SLACK:
                why, site.scattered = f"A missed its own prompt: {seen}", True
            elif same_model and other.worker not in primed:
                why, fillers = timing.APART, fillers + 1
            elif not leaks and (passes := passes + 1) >= (3 if site.scattered else 1):
                return Verdict(Outcome.ISOLATED, seen, self.signal)
        return None if why is None else Verdict(Outcome.INCONCLUSIVE, why, self.signal)

    async def _prime(self, owner: ProbeIdentity, text: str, floor: int) -> set[str]:
        """Until every replica seems to have it. Returns the workers that have answered."""
        misses, streak, workers = 1, 0, set()
        for _ in range(_MAX_PRIMES):
            workers.add((sample := await self._read(owner, text)).worker)
            hit = (sample.cached or 0) > floor + _SLACK
            misses, streak = misses + (not hit), (streak + 1) * hit
            if streak >= 3 * misses + 2 or misses > _MAX_PRIMES // 3:
                break
        return workers

    async def _read(self, caller: ProbeIdentity, text: str) -> Sample:
        """`cached` is None if it cannot be told."""
        counters = self.signal is Signal.COUNTERS
        sample = await self.site.prober.sample(
            self.entry, caller, text, counters=counters, despite_usage=self._despite_usage
        )
        if sample.reported and not self._despite_usage:
            self.signal = Signal.USAGE
        elif sample.reported:  # the counters have failed
            return sample._replace(cached=None)
        elif self.signal is Signal.USAGE:  # SGLang leaves out a 0
            return sample._replace(cached=0)
        return sample

    def _timer(self, caller: ProbeIdentity) -> timing.Time:
        return partial(self.site.prober.sample, self.entry, caller)
