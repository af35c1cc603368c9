"""Testing each link from a worker's cache to a prediction, with the gateway's own parts."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from enum import StrEnum
from typing import NamedTuple

import msgspec

from kvatlas.api.inputs import ChatInput, TextInput
from kvatlas.clients.engine import EngineError
from kvatlas.engines.models import ServedModel
from kvatlas.gateway.settings import GatewaySettings, WorkerSpec
from kvatlas.gateway.worker import Worker
from kvatlas.index import Index, Match
from kvatlas.index.answers import Counts
from kvatlas.probing.prober import Budget, ProbeError, Sample
from kvatlas.probing.variants import VARIANTS, ProbeIdentity, ProbeVariant, random_text
from kvatlas.scope import Prompt, Scope
from kvatlas.tokenization.tokenizer import LocalTokenizer, load_tokenizer

LINKS = ("reachable", "events", "block size", "tokenizer", "replay", "prediction")
PATIENCE_SECONDS = 5.0

_LEAST_LETTERS = 96
_BY_TITLE = {entry.title: entry for entry in VARIANTS}
_CHAT = _BY_TITLE["chat"]
_USAGE_FLAGS = {"vllm": "--enable-prompt-tokens-details", "sglang": "--enable-cache-report"}
_CACHING_FLAGS = {
    "sglang": "start it without --disable-radix-cache",
    "trtllm": "set enable_block_reuse in its kv_cache_config",
}
_RELAY = "run `kvatlas relay --source {0}` beside it, and name that: --worker {0},recover=URL"


class State(StrEnum):
    OK = "ok"
    WEAK = "weak"
    """Routing works without it."""
    BROKEN = "broken"
    SKIPPED = "skipped"


class Finding(NamedTuple):
    link: str
    state: State
    detail: str
    remedy: str | None = None


_Result = tuple[State, str, str | None]


def _broken(detail: str, remedy: str) -> _Result:
    return State.BROKEN, detail, remedy


def _weak(detail: str, remedy: str | None) -> _Result:
    return State.WEAK, detail, remedy


async def examine(spec: WorkerSpec, settings: GatewaySettings) -> AsyncIterator[Finding]:
    """One for each of LINKS. It sends a few short requests, and changes nothing else."""
    async with _followed(spec, settings) as (worker, index):
        exam, broken = _Exam(worker, index, settings), set[str]()
        steps = (
            (exam.reachable, ()),
            (exam.events, ["reachable"]),
            (exam.block_size, ["reachable", "events"]),
            (exam.tokenizer, ["reachable"]),
            (exam.replay, ["reachable", "events"]),
            (exam.prediction, ["reachable", "events", "tokenizer"]),
        )
        for link, (step, needs) in zip(LINKS, steps, strict=True):
            result: _Result
            if lacking := [name for name in needs if name in broken]:
                result = State.SKIPPED, f"it needs the link `{lacking[0]}`", None
            else:
                try:
                    result = await step()
                except ProbeError as error:
                    result = _broken(str(error), "see the engine's log")
            if result[0] is State.BROKEN:
                broken.add(link)
            yield Finding(link, *result)


@contextlib.asynccontextmanager
async def _followed(
    spec: WorkerSpec, settings: GatewaySettings
) -> AsyncIterator[tuple[Worker, Index]]:
    worker = Worker(spec, settings, index := Index(), lambda _: None)
    async with worker.session:
        try:
            await worker.refresh()
            yield worker, index
        finally:
            worker.leave()


async def _until(condition: Callable[[], object], seconds: float | None = None) -> bool:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds or PATIENCE_SECONDS):
            while not condition():  # noqa: ASYNC110
                await asyncio.sleep(0.02)
    return bool(condition())


class _Exam:
    """Of the worker's first rank."""

    _base: ServedModel
    _entry: ProbeVariant
    _first: Sample

    def __init__(self, worker: Worker, index: Index, settings: GatewaySettings) -> None:
        self._worker, self._index, self._settings = worker, index, settings
        self._target, self._engine = worker.targets[0], worker.engine.name
        self._prober = worker.prober(Budget(50, 10**8))
        self._text, self._prompt = "", Prompt([], Scope("", None, None))
        self._stored = 0

    async def reachable(self) -> _Result:
        worker = self._worker
        if worker.base is None or not worker.up:
            why, _, remedy = str(worker.problem).partition("; ")
            return _broken(why, remedy or "check its URL, and its --host and --port")
        self._base = worker.base
        for self._entry in _BY_TITLE["completions"], _BY_TITLE["embeddings"]:
            try:
                await self._send_new()
                break
            except ProbeError as error:
                if not error.declined or self._entry.pooled:
                    raise
        ranks = f", on {len(worker.targets)} ranks" * (len(worker.targets) > 1)
        return State.OK, f"{self._engine} serves {self._base.id}{ranks}", None

    async def events(self) -> _Result:
        worker, stream = self._worker, self._target.stream
        name = f"--worker {worker.url},events=tcp://HOST:PORT"
        if stream is None:
            why = worker.obstacle or "it names no endpoint for KV events"
            return _broken(
                why,
                f"start it with {worker.engine.setup_flags.events}; if it has that, give {name}",
            )
        for one in (target.stream for target in worker.targets if target.stream):
            if not await _until(one.connected.is_set):
                remedy = f"open that port; if it is reached at another address, give {name}"
                if not any(s.listens and s.endpoint == one.address for s in worker.facts.sources):
                    remedy += ". If it connects to a gateway, stop that first"
                return _broken(f"nothing publishes at {one.address}", remedy)
        if not await self._blocks_arrive():
            counts = self._counts()
            if counts.malformed_messages or counts.unknown_events or counts.skipped_blocks:
                remedy = f"if it is not {self._engine}, say so: --worker {worker.url},engine=NAME"
                return _broken(
                    f"its events are of no use: {counts.malformed_messages} are malformed, "
                    f"{counts.unknown_events} unknown, and {counts.skipped_blocks} blocks skipped",
                    remedy,
                )
            why = f"a new prompt brought no block from {stream.address}"
            return _broken(why, f"{self._caching()}, and check that the endpoint is this worker's")
        return State.OK, f"blocks arrive from {stream.address}", None

    async def block_size(self) -> _Result:
        stated, seen = self._worker.facts.block_size, self._target.block_size
        if self._target.stream and (why := self._target.stream.worker.layout.obstacle):
            return _broken(
                why, "restart it with a replay endpoint, so that all of its layer groups are seen"
            )
        if stated != seen:
            remedy = f"kvatlas goes by the events; routers that you configure need the size {seen}"
            return _weak(f"it states {stated} tokens, but its events have {seen}", remedy)
        return State.OK, f"{seen} tokens, as it states and as its events have it", None

    async def tokenizer(self) -> _Result:
        local, problem = await asyncio.to_thread(self._load_tokenizer)
        result: _Result = State.OK, "ours agrees with the engine's", None
        if local is None:
            remedy = "give kvatlas --tokenizer NAME_OR_FOLDER, to save a call for each request"
            result = _weak(f"the worker has to tokenize for us: {problem}", remedy)
        for entry in [self._entry] if self._entry.pooled else [self._entry, _CHAT]:
            is_chat = entry is _CHAT
            text = "Tokens: 12,345 é ✓" if is_chat else self._text
            try:
                counted = (await self._ask(entry, text) if is_chat else self._first).tokens
            except ProbeError as error:
                if error.declined:
                    continue  # a model without a chat template
                raise
            ours, theirs = await self._tokens(entry, text, local)
            flag = "--chat-template" if is_chat else "--tokenizer"
            if (tokens := theirs or ours) is None:
                return _broken(
                    f"it has no /tokenize, and {problem or 'we have no template'}",
                    f"give kvatlas {flag}",
                )
            remedy = f"give kvatlas the {flag} that the engine has"
            if counted not in (None, len(tokens) // 4):
                return _broken(
                    f"it counts {counted} tokens for {entry.name}, and we {len(tokens) // 4}",
                    remedy,
                )
            if local is not None and ours != tokens:
                result = _weak(
                    f"ours differs for {entry.name}, so it has to tokenize for us", remedy
                )
            if not is_chat:
                self._prompt = Prompt(
                    memoryview(tokens).cast("I"), Scope(self._base.id, None, None)
                )
        return result

    async def replay(self) -> _Result:
        worker, stream = self._worker, self._target.stream
        assert stream is not None
        if not stream.worker.main.sources:
            remedy = _RELAY.format(worker.url)
            if self._engine in ("vllm", "sglang"):
                remedy = f'add "replay_endpoint" to its --kv-events-config, or {remedy}'
            return _weak("it has none, so lost events stay lost and gateways start cold", remedy)
        if stream.bound or stream.drains:
            return State.SKIPPED, "only one follower can have its events", None
        async with _followed(worker.spec, self._settings) as (late, _):
            other = late.targets[0].stream
            if other is not None and await _until(lambda: other.worker.status().counts.recoveries):
                if (why := other.worker.status().reason) is not None:
                    return _weak(
                        f"a late follower gets only part of its cache: {why}",
                        _RELAY.format(worker.url),
                    )
                return State.OK, "a follower that joins late learns of the earlier blocks", None
            why = other.worker.status().reason if other else late.problem
        remedy = f"open its port, or name it: --worker {worker.url},replay=EP or recover=URL"
        return _broken(f"a follower that joins late gets nothing: {why}", remedy)

    async def prediction(self) -> _Result:
        await _until(lambda: self._match().cached_tokens)
        predicted = self._match().cached_tokens
        again = await self._ask(self._entry, self._text, counters=True)
        flag = _USAGE_FLAGS.get(self._engine)
        remedy = flag and f"start it with {flag}, so that misses can be explained and corrected"
        if not predicted:
            remedy = "check that the endpoint is this worker's, and give kvatlas its --tokenizer"
            return _broken("its events do not match the prompt that it was sent", remedy)
        if again.cached is None:
            return _weak(f"we predict {predicted} cached tokens, but it reports none", remedy)
        seen = f"we predicted {predicted} cached tokens, and it reported {again.cached}"
        if again.cached < predicted:
            return _broken(
                seen, f"{self._caching()}, and give the URL of one engine, not of a balancer"
            )
        if not again.reported and not self._entry.pooled:
            return _weak(f"{seen}, but only in its metrics", remedy)
        return State.OK, seen, None

    async def _blocks_arrive(self) -> bool:
        def arrived() -> bool:
            return self._counts().stored_blocks > self._stored

        if not await _until(arrived, PATIENCE_SECONDS / 5):
            await self._send_new()  # the first may have overtaken our subscription
        return await _until(arrived)

    async def _send_new(self) -> None:
        letters = max(_LEAST_LETTERS, 2 * self._target.block_size + 8)
        small = await self._ask(self._entry, random_text(8))
        each = max((small.tokens or 8) / 8, 1)
        if longest := self._base.max_model_len:
            letters = min(letters, int((longest - 8) / each))
        self._text, self._stored = random_text(max(letters, 1)), self._counts().stored_blocks
        self._first = await self._ask(self._entry, self._text, counters=True)

    async def _ask(self, entry: ProbeVariant, text: str, *, counters: bool = False) -> Sample:
        return await self._prober.sample(
            entry, ProbeIdentity(self._base.id), text, counters=counters
        )

    async def _tokens(
        self, entry: ProbeVariant, text: str, local: LocalTokenizer | None
    ) -> tuple[bytes | None, bytes | None]:
        """Ours and the worker's."""
        body = msgspec.json.encode(entry.body(ProbeIdentity(self._base.id), text))
        [item] = entry.route.parse_body(body).inputs
        assert isinstance(item, TextInput | ChatInput)
        try:
            theirs = await self._worker.client.tokenize(
                {"model": self._base.id, **item.tokenize_body()}, None
            )
        except EngineError:
            theirs = None
        return local.tokenize(item) if local else None, theirs

    def _load_tokenizer(self) -> tuple[LocalTokenizer | None, str | None]:
        source, template = self._settings.tokenizer_of(self._base, self._worker.facts.tokenizer)
        if source is None:
            return None, "it does not say where its model is from"
        try:
            return load_tokenizer(source, template), None
        except ValueError as error:
            return None, str(error)

    def _counts(self) -> Counts:
        stream = self._target.stream
        return stream.worker.filer.counts if stream else Counts()

    def _match(self) -> Match:
        return self._target.match(self._index.match(self._prompt))

    def _caching(self) -> str:
        return _CACHING_FLAGS.get(self._engine, "start it with --enable-prefix-caching")
