"""The doctor's checks, in order. They use the gateway's own parts, on the worker's first rank."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from functools import partial

import numpy as np

from kvatlas.api import completions, embeddings
from kvatlas.doctor.findings import CheckResult, Finding, LinkState, broken, ok, skipped, weak
from kvatlas.doctor.prompt_checks import CLAUDE_CODE, CODEX, AgentRequest, PromptChecks
from kvatlas.engines.models import ServedModel
from kvatlas.engines.transfers import Role
from kvatlas.feeds.poller import PollingSubscription
from kvatlas.feeds.subscription import Subscription
from kvatlas.fleet.settings import FleetSettings, WorkerSpec
from kvatlas.fleet.worker import Worker
from kvatlas.index import Index
from kvatlas.index.hit_arrays import HIT_ROWS, WorkerSelection
from kvatlas.probing.integrity.check import IntegrityCheck
from kvatlas.probing.integrity.completer import DirectEndpoint
from kvatlas.probing.integrity.tolerance import IntegrityOutcome
from kvatlas.probing.prober import ProbeBudget, ProbeError, ProbeResult
from kvatlas.probing.variants import ProbeIdentity, ProbeVariant, random_text, variants_of
from kvatlas.scope import Prompt, Scope
from kvatlas.tokenization.settings import TokenizerSettings

MAX_WAIT_SECONDS = 5.0

_FEWEST_LETTERS = 96
_ONLY_EMBEDS = "it serves only embeddings"
_COMPLETION = variants_of(completions.ROUTE)[0]
_EMBEDDING = variants_of(embeddings.ROUTE)[0]


async def examine(
    spec: WorkerSpec, settings: FleetSettings, tokenizers: TokenizerSettings
) -> AsyncIterator[Finding]:
    """Give a finding for each link. The worker gets some short requests, and nothing else."""
    async with _subscribed_worker(spec, settings) as (worker, index):
        checks = _Checks(worker, index, settings, tokenizers)
        broken_links = set[str]()
        for link, check, prerequisites in (
            ("reachable", checks.reachable, []),
            ("events", checks.events, ["reachable"]),
            ("block size", checks.block_size, ["reachable", "events"]),
            ("tokenizer", checks.tokenizer, ["reachable"]),
            ("render", checks.render, ["reachable"]),
            ("messages", partial(checks.agent_request, CLAUDE_CODE), ["reachable", "tokenizer"]),
            ("responses", partial(checks.agent_request, CODEX), ["reachable", "tokenizer"]),
            ("replay", checks.replay, ["reachable", "events"]),
            ("prediction", checks.prediction, ["reachable", "events", "tokenizer"]),
            ("integrity", checks.integrity, ["reachable"]),
        ):
            if link != "reachable" and checks.is_only_decoder and not broken_links:
                yield Finding(link, *skipped("it serves only together with a prefiller"))
                continue
            lacking = [name for name in prerequisites if name in broken_links]
            try:
                result = skipped(f"it needs the link `{lacking[0]}`") if lacking else await check()
            except ProbeError as error:
                result = broken(str(error), "see the engine's log")
            if result.state is LinkState.BROKEN:
                broken_links.add(link)
            yield Finding(link, *result)
        if worker.is_up and worker.transfer_problem is not None:
            remedy = "see its flags for transfers, and its role= and peer= options"
            yield Finding("transfers", *weak(worker.transfer_problem, remedy))


@contextlib.asynccontextmanager
async def polled_workers(settings: FleetSettings) -> AsyncIterator[list[Worker]]:
    """Yield all the workers at once, each after one poll, for the checks of pairs."""
    async with contextlib.AsyncExitStack() as stack:
        subscribed = (_subscribed_worker(spec, settings) for spec in settings.workers)
        yield [(await stack.enter_async_context(one))[0] for one in subscribed]


@contextlib.asynccontextmanager
async def _subscribed_worker(
    spec: WorkerSpec, settings: FleetSettings
) -> AsyncIterator[tuple[Worker, Index]]:
    index = Index()
    worker = Worker(spec, settings, index)
    async with worker.session:
        try:
            await worker.refresh()
            yield worker, index
        finally:
            worker.leave()


async def _wait_for(condition: Callable[[], object], seconds: float | None = None) -> bool:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds or MAX_WAIT_SECONDS):
            while not condition():  # noqa: ASYNC110
                await asyncio.sleep(0.02)
    return bool(condition())


class _Checks:
    """The checks of one worker. Later checks use the test prompt that `reachable` has sent."""

    _model: ServedModel
    _variant: ProbeVariant
    """The kind of request that the model takes: an embedding, or else a completion."""
    _text: str
    _first_answer: ProbeResult
    _prompts: PromptChecks

    def __init__(
        self, worker: Worker, index: Index, settings: FleetSettings, tokenizers: TokenizerSettings
    ) -> None:
        self._worker = worker
        self._index = index
        self._settings = settings
        self._tokenizers = tokenizers
        self._flags = worker.engine.setup_flags
        self._subscription = next(iter(worker.subscriptions), None)
        self._prober = worker.prober(ProbeBudget(50, 10**8))
        self._blocks_before_prompt = 0

    @property
    def is_only_decoder(self) -> bool:
        """Whether the worker refuses every request that has no prefiller."""
        abilities = self._worker.abilities
        return abilities.generates and not abilities.serves_alone

    async def reachable(self) -> CheckResult:
        worker = self._worker
        if worker.base_model is None or not worker.is_up:
            problem, _, remedy = str(worker.problem).partition("; ")
            return broken(problem, remedy or "check its URL, and its --host and --port")
        self._model = worker.base_model
        if self.is_only_decoder:
            return ok(f"{worker.engine.name} decodes for {self._model.id}")
        self._prompts = PromptChecks(worker, self._model, self._prober, self._tokenizers)
        try:
            # The embedding comes first, since a completion can crash an SGLang embedding server.
            await self._send_new_prompt(_EMBEDDING)
        except ProbeError as error:
            if not error.declined:
                raise
            await self._send_new_prompt(_COMPLETION)
        detail = f"{worker.engine.name} serves {self._model.id}"
        if self._variant.pooled:
            detail += " for embeddings"
        if worker.transfers.role is not Role.BOTH:
            detail += f", with the role {worker.transfers.role}"
        ranks = len(worker.subscriptions.ranks)
        return ok(f"{detail}, on {ranks} ranks" if ranks > 1 else detail)

    async def events(self) -> CheckResult:
        worker = self._worker
        option = f"--worker {worker.url},events=tcp://HOST:PORT"
        if self._subscription is None:
            problem = worker.subscriptions.problem or "it names no endpoint for KV events"
            return broken(
                problem, f"start it with {self._flags.events}; if it has that, give {option}"
            )
        bound = {source.endpoint for source in worker.info.sources if source.listens}
        for subscription in worker.subscriptions:
            if await _wait_for(subscription.connected.is_set):
                continue
            remedy = f"open that port; if it is reached at another address, give {option}"
            if subscription.drains:
                remedy = f"check that URL, and start the engine with {self._flags.events}"
            elif subscription.address not in bound:
                remedy += ". If it connects to a gateway, stop that first"
            return broken(f"nothing publishes at {subscription.address}", remedy)
        if await self._blocks_arrive():
            return ok(f"blocks arrive from {self._subscription.address}")
        counts = self._subscription.worker.counts
        if counts.malformed_messages or counts.unknown_events or counts.skipped_blocks:
            return broken(
                f"its events are of no use: {counts.malformed_messages} are malformed, "
                f"{counts.unknown_events} unknown, and {counts.skipped_blocks} blocks skipped",
                f"if it is not {worker.engine.name}, say so: --worker {worker.url},engine=NAME",
            )
        remedy = f"{self._flags.caching}, and check that the endpoint is this worker's"
        if self._subscription.drains:
            remedy = (
                f"{self._flags.caching}, and start it with {self._flags.events}. If a gateway or "
                f"a relay polls it, that takes the events: stop the gateway, or give the doctor "
                f"{self._relay_options()}"
            )
        return broken(f"a new prompt brought no block from {self._subscription.address}", remedy)

    async def block_size(self) -> CheckResult:
        worker_index = self._events.worker
        if worker_index.layout_problem:
            remedy = "restart it with a replay endpoint, so that all of its layer groups are seen"
            return broken(worker_index.layout_problem, remedy)
        stated = self._worker.info.block_size
        seen = worker_index.block_size
        if stated != seen:
            remedy = f"kvatlas goes by the events; routers that you configure need the size {seen}"
            return weak(f"it states {stated} tokens, but its events have {seen}", remedy)
        return ok(f"{seen} tokens, as it states and as its events have it")

    async def tokenizer(self) -> CheckResult:
        await self._prompts.load_tokenizer()
        result = await self._prompts.text(self._variant, self._text, self._first_answer)
        if self._variant.pooled or result.state is LinkState.BROKEN:
            return result
        of_chat = await self._prompts.chat()
        if of_chat is None or (of_chat.state is LinkState.OK and result.state is LinkState.WEAK):
            return result
        return of_chat

    async def render(self) -> CheckResult:
        return skipped(_ONLY_EMBEDS) if self._variant.pooled else await self._prompts.render()

    async def agent_request(self, request: AgentRequest) -> CheckResult:
        if self._variant.pooled:
            return skipped(_ONLY_EMBEDS)
        return await self._prompts.agent_request(request)

    async def replay(self) -> CheckResult:
        url = self._worker.url
        relay = self._relay_advice()
        if not self._events.worker.has_recovery_sources:
            remedy = f"{self._flags.replay}, or {relay}" if self._flags.replay else relay
            return weak("it has none, so lost events stay lost and gateways start cold", remedy)
        if self._events.drains and self._worker.spec.recover is not None:
            return broken(
                "kvatlas and the relay both poll it, so each loses the events that the other takes",
                f"let only the relay poll it: {self._relay_options()}",
            )
        if self._events.bound or self._events.drains:
            return skipped("only one subscriber can have its events")
        async with _subscribed_worker(self._worker.spec, self._settings) as (late_joiner, _):
            late = next(iter(late_joiner.subscriptions), None)
            recovered = late is not None and await _wait_for(lambda: late.worker.counts.recoveries)
            reason = late_joiner.problem if late is None else late.worker.status().reason
        if not recovered:
            remedy = f"open its port, or name it: --worker {url},replay=EP or recover=URL"
            return broken(f"a subscriber that joins late gets nothing: {reason}", remedy)
        if reason is not None:
            has_relay = self._worker.spec.recover is not None
            remedy = "start its relay together with the engine" if has_relay else relay
            detail = f"a subscriber that joins late gets only part of its cache: {reason}"
            return weak(detail, remedy)
        return ok("a subscriber that joins late learns of the earlier blocks")

    async def prediction(self) -> CheckResult:
        await _wait_for(self._predict)
        predicted = self._predict()
        answer = await self._send(self._variant, self._text, counters=True)
        if not predicted:
            remedy = "check that the endpoint is this worker's, and give kvatlas its --tokenizer"
            return broken("its events do not match the prompt that it was sent", remedy)
        report_usage = None
        if self._flags.usage is not None:
            report_usage = (
                f"start it with {self._flags.usage}, so that misses can be explained and corrected"
            )
        if answer.cached is None:
            return weak(
                f"kvatlas predicts {predicted} cached tokens, but it reports none", report_usage
            )
        detail = f"kvatlas predicted {predicted} cached tokens, and it reported {answer.cached}"
        if answer.cached < predicted:
            remedy = f"{self._flags.caching}, and give the URL of one engine, not of a balancer"
            return broken(detail, remedy)
        if not answer.reported and not self._variant.pooled:
            return weak(f"{detail}, but only in its metrics", report_usage)
        return ok(detail)

    async def integrity(self) -> CheckResult:
        """Run the integrity check with one prompt for each shape, and more only in doubt."""
        if self._variant.pooled:
            return skipped(_ONLY_EMBEDS)
        check = IntegrityCheck(
            DirectEndpoint(self._worker.prober(ProbeBudget(300, 10**8))),
            self._model.id,
            self._model.max_model_len,
            longest_prompt=max(4 * self._worker.info.block_size, 4 * _FEWEST_LETTERS),
            prompts=1,
        )
        outcome = (await check.run()).outcome
        if outcome is IntegrityOutcome.CORRUPT:
            command = f"kvatlas audit {self._worker.base_url} --check integrity"
            remedy = f"upgrade the engine or turn its prefix cache off; `{command}` shows the fault"
            return broken(check.summary, remedy)
        return ok(check.summary) if outcome is IntegrityOutcome.SOUND else skipped(check.summary)

    @property
    def _events(self) -> Subscription:
        """The first rank's subscription, for the checks that run only if there is one."""
        assert self._subscription is not None
        return self._subscription

    def _relay_advice(self) -> str:
        url = self._worker.url
        command = f"`kvatlas relay --source {url}`"
        if isinstance(self._events, PollingSubscription):
            # Each poll empties the engine's queue, so the gateway must poll the relay instead.
            return f"run {command} beside it as its only poller, and give {self._relay_options()}"
        return f"run {command} beside it, and name that: --worker {url},recover=URL"

    def _relay_options(self) -> str:
        return f"--worker {self._worker.url},events=RELAY_URL,recover=RELAY_URL"

    async def _blocks_arrive(self) -> bool:
        def have_arrived() -> bool:
            return self._stored_blocks() > self._blocks_before_prompt

        if not await _wait_for(have_arrived, MAX_WAIT_SECONDS / 5):
            # The first prompt may have been sent before the subscription took effect.
            await self._send_new_prompt(self._variant)
        return await _wait_for(have_arrived)

    async def _send_new_prompt(self, variant: ProbeVariant) -> None:
        """Send a random prompt of more than two blocks, or as long as the model allows."""
        self._variant = variant
        block_size = self._worker.info.block_size
        if self._subscription is not None:
            block_size = self._subscription.worker.block_size
        letters = max(_FEWEST_LETTERS, 2 * block_size + 8)
        short_answer = await self._send(variant, random_text(8))
        tokens_per_letter = max((short_answer.tokens or 8) / 8, 1)
        if self._model.max_model_len:
            letters = min(letters, int((self._model.max_model_len - 8) / tokens_per_letter))
        self._text = random_text(max(letters, 1))
        self._blocks_before_prompt = self._stored_blocks()
        self._first_answer = await self._send(variant, self._text, counters=True)

    async def _send(
        self, variant: ProbeVariant, text: str, *, counters: bool = False
    ) -> ProbeResult:
        identity = ProbeIdentity(self._model.id)
        return await self._prober.measure(variant, identity, text, counters=counters)

    def _stored_blocks(self) -> int:
        return 0 if self._subscription is None else self._subscription.worker.counts.stored_blocks

    def _predict(self) -> int:
        first_rank = WorkerSelection(self._index, [self._worker.subscriptions.ranks[0].name])
        token_ids = memoryview(self._prompts.text_tokens).cast("I")
        hits = np.zeros((HIT_ROWS, 1))
        first_rank.match(Prompt(token_ids, Scope(self._model.id, None, None)), hits)
        return int(hits[0, 0])
