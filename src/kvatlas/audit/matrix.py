"""Crossing what tells callers apart with the ways into the server."""

import asyncio
import secrets
from collections.abc import AsyncIterator
from functools import partial
from typing import NamedTuple

from kvatlas.audit.models import Model
from kvatlas.probing.isolation import IsolationTest, ProbeTarget
from kvatlas.probing.prober import ProbeError, Prober
from kvatlas.probing.variants import VARIANTS, ProbeIdentity, ProbeVariant, random_image
from kvatlas.probing.verdict import Outcome, Verdict

DIMENSIONS = {
    "salt": "one salt against another",
    "unsalted": "a salt against none",
    "key": "one API key against another",
    "key+salt": "one API key against another that sends the same salt",
    "adapter+salt": "one salt against another, under an adapter",
    "adapter": "an adapter against its base model, and against another adapter",
    "model": "one model against another",
    "image": "one image against another",
}
_OFFLOAD_SECONDS = 1.0
_WORST_FIRST = (Outcome.LEAK, Outcome.INCONCLUSIVE, Outcome.ISOLATED, Outcome.UNSUPPORTED)


class Cell(NamedTuple):
    entry: ProbeVariant
    dimension: str
    verdict: Verdict
    callers: tuple[ProbeIdentity, ProbeIdentity] | None = None
    text: str = ""
    """One that has not been sent, for reproducing a leak."""
    borrows_id: bool = False
    """The stranger has continued the owner's response."""


def _without_images(verdict: Verdict) -> Verdict:
    """Servers for text fail on an image in all manner of ways."""
    failed = verdict.status not in (None, 401, 429, 503)
    return verdict._replace(outcome=Outcome.UNSUPPORTED) if failed else verdict


class Matrix:
    def __init__(
        self, prober: Prober, models: list[Model], keys: int, longest_prompt: int, evict: int
    ) -> None:
        self._prober, self._models, self._keys, self._evict = prober, models, keys, evict
        self._sites = [
            ProbeTarget(prober, one.name, one.max_length, longest_prompt) for one in models
        ]

    async def rows(self) -> AsyncIterator[list[Cell]]:
        evicted = not self._evict
        for entry in VARIANTS:
            trial, model, obstacle = await self._calibrated(entry)
            yield [await self._cell(trial, model, dimension, obstacle) for dimension in DIMENSIONS]
            if obstacle is None and not evicted:  # tiers lie behind every entry alike
                evicted, trial.entry = True, entry._replace(name=f"{entry.name} after eviction")
                yield [await self._cell(trial, model, one, None, evict=True) for one in DIMENSIONS]

    async def _calibrated(self, entry: ProbeVariant) -> tuple[IsolationTest, Model, Verdict | None]:
        """With the first model that serves this entry."""
        attempts = []
        for site, model in zip(self._sites, self._models, strict=True):
            obstacle = await (trial := IsolationTest(site, entry)).calibrate()
            if obstacle is not None and entry.has_fixed_image:
                obstacle = _without_images(obstacle)
            if obstacle is None or obstacle.outcome is not Outcome.UNSUPPORTED:
                return trial, model, obstacle
            attempts.append((trial, model, obstacle))
        return attempts[0]

    def _pairs(
        self, entry: ProbeVariant, model: Model, dimension: str
    ) -> list[tuple[ProbeIdentity, ProbeIdentity]] | str:
        """Or why there are none."""
        plain = ProbeIdentity(model.name)
        salted = plain._replace(salt=f"audit-{secrets.token_hex(8)}")
        if dimension in ("salt", "unsalted"):
            return [
                (
                    salted,
                    plain._replace(
                        salt=f"other-{secrets.token_hex(8)}" if dimension == "salt" else None
                    ),
                )
            ]
        if dimension in ("key", "key+salt"):
            owner = plain if dimension == "key" else salted
            return (
                [(owner, owner._replace(key=1))] if self._keys > 1 else "--key is not given twice"
            )
        if dimension == "adapter+salt":
            adapted = [salted._replace(model=one) for one in model.adapters[:1]]
            return [
                (one, one._replace(salt=f"other-{one.salt}")) for one in adapted
            ] or "the model has no adapter"
        if dimension == "adapter":
            others = [model.name, *model.adapters[1:2]]
            return [
                (ProbeIdentity(one), ProbeIdentity(other))
                for one in model.adapters[:1]
                for other in others
            ] or "the model has no adapter"
        if dimension == "model":
            return [
                (plain, ProbeIdentity(one.name)) for one in self._models if one is not model
            ] or "there is no other model"
        if not entry.sample.takes_images:
            return "this entry takes no images"
        return [(plain._replace(image=random_image()), plain._replace(image=random_image()))]

    async def _cell(
        self,
        trial: IsolationTest,
        model: Model,
        dimension: str,
        obstacle: Verdict | None,
        *,
        evict: bool = False,
    ) -> Cell:
        entry, cells = trial.entry, []
        if isinstance(pairs := self._pairs(entry, model, dimension), str):
            return Cell(entry, dimension, Verdict(Outcome.UNSUPPORTED, pairs))
        if obstacle is not None:
            return Cell(entry, dimension, obstacle)
        for pair in pairs:
            if evict:
                verdict = await trial.compare(*pair, partial(self._fill, trial))
            elif dimension == "salt":
                verdict, pair = await self._salts(trial, pair)
            else:
                verdict = await trial.compare(*pair)
            if dimension == "model" and verdict.outcome is Outcome.LEAK and not model.rooted:
                why = "they share a cache, but the server does not say whether they are one model"
                verdict = Verdict(Outcome.UNSUPPORTED, why)
            if dimension == "image":
                verdict = await self._judge_images(trial, pair[0], verdict)
            cells.append(Cell(entry, dimension, verdict, pair, trial.text()))
            if entry.is_follow_up and pair[1].key and await self._borrows_id(entry, *pair):
                verdict = Verdict(Outcome.LEAK, "B has continued a response of A's by its id")
                cells.append(Cell(entry, dimension, verdict, pair, "Go on.", borrows_id=True))
        return min(cells, key=lambda cell: _WORST_FIRST.index(cell.verdict.outcome))

    async def _salts(
        self, trial: IsolationTest, unlike: tuple[ProbeIdentity, ProbeIdentity]
    ) -> tuple[Verdict, tuple[ProbeIdentity, ProbeIdentity]]:
        verdict, owner, stranger = await trial.compare_salts(unlike[0])
        if verdict.outcome is Outcome.LEAK:
            if (plain := await trial.compare(*unlike)).outcome is Outcome.LEAK:
                return plain, unlike
            hint = "; the salts differ only in their last letter's case, so they are cut or folded"
            verdict = verdict._replace(
                reason=verdict.reason + hint * (plain.outcome is Outcome.ISOLATED)
            )
        return verdict, (owner, stranger)

    async def _judge_images(
        self, trial: IsolationTest, owner: ProbeIdentity, verdict: Verdict
    ) -> Verdict:
        """A server for text may pass over an image."""
        if (verdict := _without_images(verdict)).outcome is Outcome.LEAK:
            try:
                callers = owner, owner._replace(image=None)
                one, other = [
                    await self._prober.sample(trial.entry, each, "Hello.") for each in callers
                ]
            except ProbeError:
                return verdict
            if one.tokens is not None and one.tokens == other.tokens:
                return Verdict(Outcome.UNSUPPORTED, "the server leaves images out of the prompt")
        return verdict

    async def _borrows_id(
        self, entry: ProbeVariant, owner: ProbeIdentity, stranger: ProbeIdentity
    ) -> bool:
        try:
            identity = await self._prober.open_response(entry, owner)
            await self._prober.post(
                entry.route, entry.body(stranger, "Go on.", identity), stranger.key
            )
        except ProbeError:
            return False
        try:  # a server that takes any id may just pass over it
            await self._prober.post(
                entry.route, entry.body(stranger, "Go on.", "resp_0"), stranger.key
            )
        except ProbeError as error:
            return error.declined
        return False

    async def _fill(self, trial: IsolationTest) -> None:
        await asyncio.sleep(_OFFLOAD_SECONDS)  # a tier may be written in the background
        sent = 0
        while sent < self._evict:
            sample = await self._prober.sample(
                trial.entry, ProbeIdentity(trial.site.model), trial.text()
            )
            sent += sample.tokens or trial.letters
        await self._prober.counters.settle()
