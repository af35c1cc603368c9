"""The test of whether a transfer between two workers keeps two salts apart.

Every round uses new salts and a new text, so any hit of a stranger is a leak. A path is isolated
only if the stranger missed where the owner hit.
"""

import secrets
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import NamedTuple

from kvatlas.probing.pair import WorkerPair
from kvatlas.probing.prober import ProbeError, Prober, ProbeResult
from kvatlas.probing.variants import Body, ProbeIdentity, ProbeVariant, random_text
from kvatlas.probing.verdict import IsolationOutcome, Verdict

_FIRST_LETTERS = 160
_ROUNDS = 4
_CHANCE_TOKENS = 12


class _Hits(NamedTuple):
    """The cached tokens in one round. A count that could not be measured is None."""

    stranger: int | None
    owner: int | None
    prompt_tokens: int | None


_Round = Callable[[str], Awaitable[_Hits]]


@dataclass
class TransferIsolationTest:
    """Tests one pair on one probe variant. A failed request becomes a verdict."""

    pair: WorkerPair
    variant: ProbeVariant
    model: str
    max_length: int | None
    match_unit: int
    omits_zero_hits: bool

    async def of_prefiller(self) -> Verdict:
        """Test whether a stranger's first leg can hit what the owner's has left."""
        return await self._run(self._prefiller_round)

    async def of_decoder(self) -> Verdict:
        """Test whether a decoder that can serve alone files the blocks under the owner's salt."""
        return await self._run(self._decoder_round)

    async def of_pull(self) -> Verdict:
        """Test whether a stranger can pull the owner's blocks, or hit them after the owner has."""
        return await self._run(self._pull_round)

    async def _run(self, run_round: _Round) -> Verdict:
        letters = _FIRST_LETTERS
        if self.max_length:
            letters = min(letters, self.max_length // 4)
        padding = ""
        try:
            for _ in range(_ROUNDS):
                stranger, owner, tokens = await run_round(random_text(letters) + padding)
                summary = f"of {tokens or 'the'} tokens, B hit {stranger} and A {owner}"
                if stranger:
                    return Verdict(IsolationOutcome.LEAK, summary)
                if owner and stranger is not None:
                    return Verdict(IsolationOutcome.ISOLATED, summary)
                letters, padding = self._next_length(letters, padding, tokens)
        except ProbeError as error:
            return Verdict(IsolationOutcome.INCONCLUSIVE, str(error), status=error.status)
        return Verdict(IsolationOutcome.INCONCLUSIVE, f"A missed its own prompt: {summary}")

    def _next_length(self, letters: int, padding: str, tokens: int | None) -> tuple[int, str]:
        """Return the letters and the padding with which the owner may hit in the next round.

        A hybrid model's decoder keeps a state only if the prompt is one token beyond a match unit.
        """
        if tokens is None:
            return letters, padding
        missing = (1 - tokens) % self.match_unit
        tokens_per_letter = max(tokens // letters, 1)
        if missing and (not padding or tokens > 2 * self.match_unit):
            words, rest = divmod(missing, tokens_per_letter)
            return letters, padding + " a" * words + "." * rest
        has_room = self.max_length is None or 4 * tokens < self.max_length
        return (3 * letters, "") if has_room else (letters, padding)

    async def _prefiller_round(self, text: str) -> _Hits:
        owner = self._body(text)
        hits = [await self._hand_off(body) for body in (owner, self._body(text), owner)]
        return _Hits(self._cached(hits[1]), self._cached(hits[2]), hits[2].tokens)

    async def _decoder_round(self, text: str) -> _Hits:
        owner = self._body(text)
        await self.pair.hand_off(self.variant.route, owner)
        receiver = self.pair.receiver
        stranger = self._cached(await self._post(receiver, self._body(text)))
        # Blocks that have lost their salt show only to a request without one. Such a request may
        # hit the chat template in any case.
        unsalted = self._cached(await self._post(receiver, self._body(text, salted=False)))
        other_text = self._body(random_text(len(text) // 2), salted=False)
        template = self._cached(await self._post(receiver, other_text))
        if (unsalted or 0) > (template or 0) + _CHANCE_TOKENS:
            stranger = unsalted
        repeat = await self._post(receiver, owner)
        return _Hits(stranger, self._cached(repeat), repeat.tokens)

    async def _pull_round(self, text: str) -> _Hits:
        owner = self._body(text)
        for _ in range(2):  # The second request gives the source time to fill its host tier.
            await self.pair.sender.post(self.variant.route, owner, 0)
        before = self._cached(await self._pull(self._body(text)))
        pulled = await self._pull(owner)
        after = self._cached(await self._pull(self._body(text)))
        stranger = None if before is None or after is None else max(before, after)
        return _Hits(before or after or stranger, self._cached(pulled), pulled.tokens)

    def _body(self, text: str, *, salted: bool = True) -> Body:
        """Return a request under a new salt, which is as long as a tenant's."""
        salt = f"audit-{secrets.token_hex(29)}" if salted else None
        return self.variant.body(ProbeIdentity(self.model, salt), text)

    def _cached(self, result: ProbeResult) -> int | None:
        return (result.cached or 0) if self.omits_zero_hits else result.cached

    async def _hand_off(self, body: Body) -> ProbeResult:
        async def send() -> ProbeResult:
            return (await self.pair.hand_off(self.variant.route, body)).of_prefiller

        return await self._counted(self.pair.sender, send)

    async def _pull(self, body: Body) -> ProbeResult:
        async def send() -> ProbeResult:
            return (await self.pair.pull(self.variant.route, body))[0]

        return await self._counted(self.pair.receiver, send)

    async def _post(self, prober: Prober, body: Body) -> ProbeResult:
        async def send() -> ProbeResult:
            return (await prober.post(self.variant.route, body, 0))[0]

        return await self._counted(prober, send)

    async def _counted(
        self, prober: Prober, send: Callable[[], Awaitable[ProbeResult]]
    ) -> ProbeResult:
        return await (send() if self.omits_zero_hits else prober.counted(send))
