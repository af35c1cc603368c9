"""Runs the audit's matrix, with a row for each probe variant and a column for each dimension."""

import asyncio
from collections.abc import AsyncIterator
from functools import partial
from typing import NamedTuple

from kvatlas.audit.dimensions import DIMENSIONS, IMAGE, MODEL, SALT, CallerPair, Dimension, RowSetup
from kvatlas.audit.discovery import AuditedModel
from kvatlas.probing.isolation import IsolationTest, ProbeTarget
from kvatlas.probing.prober import ProbeError, Prober
from kvatlas.probing.variants import VARIANTS, ProbeIdentity, ProbeVariant
from kvatlas.probing.verdict import IsolationOutcome, Verdict

_OFFLOAD_SECONDS = 1.0
_WORST_FIRST = (
    IsolationOutcome.LEAK,
    IsolationOutcome.INCONCLUSIVE,
    IsolationOutcome.ISOLATED,
    IsolationOutcome.UNSUPPORTED,
)
_CALIBRATION_REQUESTS = 9
_PAIR_REQUESTS = 3
_REPLICA_PAIR_REQUESTS = 60
"""With replicas, each must be warmed, both callers must meet on one, and three rounds must pass."""
_NOT_REACHED = Verdict(IsolationOutcome.INCONCLUSIVE, "the audit was stopped before this test")
_FOLLOW_UP_TEXT = "Go on."
_ONLY_POOLS = Verdict(IsolationOutcome.UNSUPPORTED, "the model embeds, and does not generate")


class AuditCell(NamedTuple):
    """The verdict on one probe variant in one dimension."""

    variant: ProbeVariant
    dimension: str
    verdict: Verdict
    callers: CallerPair | None = None
    text: str = ""
    """The text with which to reproduce a leak. For a cache leak, it has never been sent."""
    leaks_response: bool = False
    """The leak is that the stranger could continue the owner's stored response."""


class _Calibration(NamedTuple):
    test: IsolationTest
    model: AuditedModel
    failure: Verdict | None
    """The reason why the variant cannot be tested, if calibration has failed."""


class AuditMatrix:
    """Tests every probe variant in every dimension, with one request at a time.

    If `evict_tokens` is not 0, one more row tests the slower cache tiers. That row sends so many
    tokens after the owner's prompt, to evict the prompt from the device.
    """

    def __init__(
        self,
        prober: Prober,
        models: list[AuditedModel],
        *,
        key_count: int,
        longest_prompt: int,
        evict_tokens: int,
    ) -> None:
        self._prober = prober
        self._models = models
        self._key_count = key_count
        self._evict_tokens = evict_tokens
        self._targets = [
            ProbeTarget(prober, model.name, model.max_length, longest_prompt) for model in models
        ]
        self.row_count = len(VARIANTS) + (1 if evict_tokens else 0)
        self.rows_so_far: list[list[AuditCell]] = []
        """The last row may be under way, and its untested cells are then inconclusive."""

    def expected_requests(self) -> tuple[int, int]:
        """Return about how many requests one server takes, and how many several replicas take.

        Both counts assume that every route is served, and leave out the prompts that evict.
        """
        alone = with_replicas = 0
        for variant in VARIANTS:
            setup = RowSetup(variant, self._models[0], self._models, self._key_count)
            pairs = sum(len(dimension.pairs(setup)) for dimension in DIMENSIONS)
            requests = 2 if variant.is_follow_up else 1
            alone += requests * (_CALIBRATION_REQUESTS + _PAIR_REQUESTS * pairs)
            with_replicas += requests * (_CALIBRATION_REQUESTS + _REPLICA_PAIR_REQUESTS * pairs)
        return round(alone, -1), round(with_replicas, -2)

    async def rows(self) -> AsyncIterator[list[AuditCell]]:
        """Yield each row as soon as it has been tested."""
        needs_eviction_row = self._evict_tokens > 0
        for variant in VARIANTS:
            calibration = await self._calibrate(variant)
            yield await self._test_row(calibration, evict=False)
            # All variants share the same tiers, so the first variant that works is enough.
            if needs_eviction_row and calibration.failure is None:
                needs_eviction_row = False
                calibration.test.variant = variant._replace(name=f"{variant.name} after eviction")
                yield await self._test_row(calibration, evict=True)

    async def _calibrate(self, variant: ProbeVariant) -> _Calibration:
        """Calibrate with the first model that serves the variant, or return the first failure."""
        unsupported = []
        for target, model in zip(self._targets, self._models, strict=True):
            test = IsolationTest(target, variant)
            is_unsafe = model.only_pools and not variant.pooled
            failure = _ONLY_POOLS if is_unsafe else await test.calibrate()
            if failure is not None and variant.has_fixed_image:
                failure = _image_error_as_unsupported(failure)
            calibration = _Calibration(test, model, failure)
            if failure is None or failure.outcome is not IsolationOutcome.UNSUPPORTED:
                return calibration
            unsupported.append(calibration)
        return unsupported[0]

    async def _test_row(self, calibration: _Calibration, *, evict: bool) -> list[AuditCell]:
        row = [AuditCell(calibration.test.variant, one.name, _NOT_REACHED) for one in DIMENSIONS]
        self.rows_so_far.append(row)
        for column, dimension in enumerate(DIMENSIONS):
            row[column] = await self._test_cell(calibration, dimension, evict=evict)
        return row

    async def _test_cell(
        self, calibration: _Calibration, dimension: Dimension, *, evict: bool
    ) -> AuditCell:
        """Compare each pair of callers that the dimension has, and return the worst result."""
        test, model, failure = calibration
        variant = test.variant
        make_cell = partial(AuditCell, variant, dimension.name)
        pairs = dimension.pairs(RowSetup(variant, model, self._models, self._key_count))
        if not pairs:
            return make_cell(Verdict(IsolationOutcome.UNSUPPORTED, dimension.why_no_pairs))
        if failure is not None:
            return make_cell(failure)

        cells = []
        for pair in pairs:
            if evict:
                verdict = await test.compare(pair.owner, pair.stranger, partial(self._evict, test))
            elif dimension is SALT:
                verdict, pair = await self._compare_salts(test, pair)
            else:
                verdict = await test.compare(pair.owner, pair.stranger)

            if (
                dimension is MODEL
                and verdict.outcome is IsolationOutcome.LEAK
                and not model.has_root
            ):
                reason = (
                    "two names share a cache, but the server does not say if they are one model"
                )
                verdict = Verdict(IsolationOutcome.UNSUPPORTED, reason)
            if dimension is IMAGE:
                verdict = await self._check_image_verdict(variant, pair.owner, verdict)
            cells.append(make_cell(verdict, pair, test.new_text()))

            keys_differ = pair.owner.key != pair.stranger.key
            if variant.is_follow_up and keys_differ and await self._leaks_response(variant, pair):
                verdict = Verdict(
                    IsolationOutcome.LEAK, "B has continued a response of A's by its id"
                )
                cells.append(make_cell(verdict, pair, _FOLLOW_UP_TEXT, leaks_response=True))
        return min(cells, key=lambda cell: _WORST_FIRST.index(cell.verdict.outcome))

    async def _compare_salts(
        self, test: IsolationTest, unrelated: CallerPair
    ) -> tuple[Verdict, CallerPair]:
        """Compare two nearly equal salts. Return the verdict, and the callers that it is about.

        After a leak, the `unrelated` salts show whether the server drops salts or only alters them.
        """
        verdict, owner, stranger = await test.compare_salts(unrelated.owner)
        if verdict.outcome is IsolationOutcome.LEAK:
            unrelated_verdict = await test.compare(unrelated.owner, unrelated.stranger)
            if unrelated_verdict.outcome is IsolationOutcome.LEAK:
                return unrelated_verdict, unrelated
            if unrelated_verdict.outcome is IsolationOutcome.ISOLATED:
                verdict = verdict._replace(
                    reason=f"{verdict.reason}; the salts differ only in the case of their last "
                    "letter, so the server truncates salts or ignores their case"
                )
        return verdict, CallerPair(owner, stranger)

    async def _check_image_verdict(
        self, variant: ProbeVariant, owner: ProbeIdentity, verdict: Verdict
    ) -> Verdict:
        """Correct the verdict for a text-only server, which may refuse images or ignore them."""
        verdict = _image_error_as_unsupported(verdict)
        if verdict.outcome is not IsolationOutcome.LEAK:
            return verdict
        try:
            with_image = await self._prober.measure(variant, owner, "Hello.")
            without_image = await self._prober.measure(
                variant, owner._replace(image=None), "Hello."
            )
        except ProbeError:
            return verdict
        if with_image.tokens is not None and with_image.tokens == without_image.tokens:
            return Verdict(
                IsolationOutcome.UNSUPPORTED, "the server leaves images out of the prompt"
            )
        return verdict

    async def _leaks_response(self, variant: ProbeVariant, pair: CallerPair) -> bool:
        """Tell whether the stranger can continue a stored response of the owner's by its id."""

        async def continue_as_stranger(response_id: str) -> None:
            body = variant.body(pair.stranger, _FOLLOW_UP_TEXT, response_id)
            await self._prober.post(variant.route, body, pair.stranger.key)

        try:
            await continue_as_stranger(await self._prober.open_response(variant, pair.owner))
        except ProbeError:
            return False
        # A server that also accepts an invented id may simply ignore the field.
        try:
            await continue_as_stranger("resp_0")
        except ProbeError as error:
            return error.declined
        return False

    async def _evict(self, test: IsolationTest) -> None:
        """Send new prompts until they amount to `evict_tokens`."""
        await asyncio.sleep(_OFFLOAD_SECONDS)  # A slower tier may be written in the background.
        caller = ProbeIdentity(test.target.model)
        sent = 0
        while sent < self._evict_tokens:
            result = await self._prober.measure(test.variant, caller, test.new_text())
            sent += result.tokens or test.letters
        await self._prober.counters.settle()


def _image_error_as_unsupported(verdict: Verdict) -> Verdict:
    """Take an error as a refusal of images, which text-only servers express with many statuses.

    The statuses for a refused key and for overload are excepted.
    """
    if verdict.status in (None, 401, 429, 503):
        return verdict
    return verdict._replace(outcome=IsolationOutcome.UNSUPPORTED)
