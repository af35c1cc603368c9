"""Serves the completions and chat routes, streamed or not."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import replace

import msgspec

from kvatlas.api import chat, completions
from kvatlas.api.route import Route
from kvatlas.api.transfer_params import PARAMS, TransferParams
from kvatlas.web.http import HttpError, Request, Response, Write, json_response
from kvatlas.web.openai import error_body
from kvatlas.worker.choices import ChoiceOutput
from kvatlas.worker.engine import EngineSequence
from kvatlas.worker.engine_loop import EngineLoop, model_failure
from kvatlas.worker.loader import LoadedModel
from kvatlas.worker.prompts import (
    MAX_PROMPTS,
    PreparedPrompts,
    check_length,
    check_token_ids,
    prepare_prompts,
)
from kvatlas.worker.response_builder import Json, ResponseBuilder
from kvatlas.worker.sampling import Sampler, SamplingParams
from kvatlas.worker.schema import (
    MODEL_TUNED_FIELDS,
    ChatParams,
    CompletionParams,
    bad_request,
    decode_params,
    decode_transfer_params,
)
from kvatlas.worker.transfers.connector import Connector

_Params = CompletionParams | ChatParams

GENERATION_ROUTES: dict[Route, type[_Params]] = {
    completions.ROUTE: CompletionParams,
    chat.ROUTE: ChatParams,
}
"""The routes that generate text, each with the type of its request's parameters."""

_DEFAULT_COMPLETION_TOKENS = 16
_MAX_PROMPT_TOKENS = 1 << 24
_MAX_LOGIT_BIAS = 100
_DONE = b"data: [DONE]\n\n"


class GenerationHandler:
    """Runs one sequence for each choice of a request, and sends their output to the client."""

    def __init__(
        self,
        loaded: LoadedModel,
        engine_loop: EngineLoop,
        observe_ttft: Callable[[float], None],
        connector: Connector | None,
    ) -> None:
        """`observe_ttft` is called with each request's time to its first token, in seconds."""
        self._loaded = loaded
        self._engine_loop = engine_loop
        self._observe_ttft = observe_ttft
        self._connector = connector

    async def handle(self, route: Route, request: Request, request_id: str) -> Response | None:
        connector = self._connector
        transfer = None if connector is None else decode_transfer_params(request.body)
        try:
            return await self._generate(route, request, request_id, transfer)
        except HttpError:
            # As in vLLM, a second leg that is rejected frees its prefiller.
            if connector is not None and transfer is not None and connector.is_second_leg(transfer):
                await connector.receiver.release(transfer)
            raise

    async def _generate(
        self, route: Route, request: Request, request_id: str, transfer: TransferParams | None
    ) -> Response | None:
        arrived = time.monotonic()
        params: _Params = decode_params(request.body, GENERATION_ROUTES[route])
        if feature := params.unsupported_feature():
            raise bad_request(f"{feature} is not supported by this worker")
        max_tokens = _requested_max_tokens(params)
        prepared = await self._prepare_prompts(route, request.body, params.n or 1, max_tokens)
        updated: asyncio.Queue[ChoiceOutput] = asyncio.Queue()
        choices = self._make_choices(prepared, params, max_tokens, updated)
        sequences = [choice.sequence for choice in choices]

        headers = [("x-request-id", request_id)]
        stream_headers = [*headers, ("content-type", "text/event-stream")]
        if self._connector is not None and transfer is not None:
            try:
                await self._connector.prepare(transfer, prepared.model_name, sequences)
            except HttpError as error:
                if error.status < 500 or not params.stream:
                    raise
                # vLLM has sent a stream's status by the time that it finds a load to have failed.
                request.start_stream(200, stream_headers).end(_sse_event(error_body(error)) + _DONE)
                return None

        builder = ResponseBuilder(params, self._loaded.tokenizer)
        common = builder.common_fields(request_id, prepared.model_name, int(time.time()))
        with self._running(sequences, request) as handoff_fields:
            updates = self._updates(len(choices), updated, arrived, stream=bool(params.stream))
            if params.stream:
                chunks = _stream_chunks(updates, choices, builder, params, handoff_fields)
                await _send_stream(request.start_stream(200, stream_headers), common, chunks)
                return None
            async for _ in updates:
                pass
            common |= handoff_fields()
        body = {
            **common,
            "choices": [builder.choice(choice, choice.take_delta()) for choice in choices],
            "usage": _usage(choices, params),
        }
        if isinstance(params, ChatParams):
            body.update(builder.prompt_fields(choices[0]))
        return json_response(body, 200, headers)

    @contextlib.contextmanager
    def _running(
        self, sequences: list[EngineSequence], request: Request
    ) -> Iterator[Callable[[], Json]]:
        """Run the sequences, and yield the function that gives a finished first leg's fields.

        A first leg whose fields nobody has asked for is freed at the end.
        """
        sequence = sequences[0]
        is_offered = False

        def handoff_fields() -> Json:
            nonlocal is_offered
            if self._connector is None or not (sequence.hands_off and sequence.done):
                return {}
            is_offered = True
            return {PARAMS: self._connector.offer(sequence, request)}

        try:
            with self._engine_loop.running(sequences):
                yield handoff_fields
        finally:
            if sequence.hands_off and not is_offered:
                self._engine_loop.unpin(sequence)

    async def _prepare_prompts(
        self, route: Route, body: bytes, samples: int, max_tokens: int | None
    ) -> PreparedPrompts:
        """Tokenize the prompts, and check that the engine can run `samples` sequences of each."""
        model_length = self._loaded.max_model_len
        reason = f"this model's maximum context length is {model_length} tokens"
        max_length = model_length - (1 if max_tokens is None else max_tokens)
        if max_length < 1:
            message = f"max_tokens leaves no room for a prompt: {reason}"
            raise bad_request(message, "context_length_exceeded")
        prepared = await prepare_prompts(self._loaded, route, body, max_length)
        for prompt in prepared.prompts:
            check_length(prompt, max_length, f"{reason}, with {max_tokens or 1} for the answer")
        sequences = samples * len(prepared.prompts)
        tokens = samples * sum(map(len, prepared.prompts))
        if sequences > MAX_PROMPTS or tokens > _MAX_PROMPT_TOKENS:
            raise bad_request(
                f"a request may have at most {MAX_PROMPTS} prompts and {_MAX_PROMPT_TOKENS} prompt "
                "tokens, each counted n times"
            )
        self._engine_loop.check_capacity(sequences)
        return prepared

    def _make_choices(
        self,
        prepared: PreparedPrompts,
        params: _Params,
        max_tokens: int | None,
        updated: asyncio.Queue[ChoiceOutput],
    ) -> list[ChoiceOutput]:
        """Return `n` choices for each prompt, in the order of the response."""
        loaded = self._loaded
        sampling = _sampling_params(loaded, params, max_tokens)
        caching = loaded.settings.prefix_caching
        choices: list[ChoiceOutput] = []
        for prompt, text in zip(prepared.prompts, prepared.texts, strict=True):
            limit = min(sampling.max_tokens, loaded.max_model_len - len(prompt))
            for sample in range(params.n or 1):
                seed = None if params.seed is None else params.seed + sample
                sequence = EngineSequence(
                    prompt=prompt,
                    sampler=Sampler(replace(sampling, max_tokens=limit, seed=seed), prompt.tokens),
                    lora=prepared.lora,
                    # Cached tokens have no logits, so prompt logprobs need the whole prefill.
                    reuse=caching and sampling.prompt_logprobs is None,
                    publish=caching,
                )
                choices.append(
                    ChoiceOutput(len(choices), sequence, text, loaded.tokenizer, params, updated)
                )
        return choices

    async def _updates(
        self, count: int, updated: asyncio.Queue[ChoiceOutput], arrived: float, *, stream: bool
    ) -> AsyncIterator[ChoiceOutput]:
        """Yield each of `count` choices when it ends, and with `stream` whenever it has grown."""
        unfinished = count
        awaits_first_token = True
        while unfinished:
            choice = await updated.get()
            if choice.sequence.failed:
                raise model_failure()
            if awaits_first_token:
                awaits_first_token = False
                self._observe_ttft(time.monotonic() - arrived)
            if choice.sequence.done:
                unfinished -= 1
            if stream or choice.sequence.done:
                yield choice
            else:
                choice.keep_delta()


async def _send_stream(write: Write, common: Json, chunks: AsyncIterator[Json]) -> None:
    await write(b"")  # As in vLLM, the headers are sent before the first token.
    try:
        async for chunk in chunks:
            await write(_sse_event({**common, **chunk}))
    except HttpError as error:
        await write(_sse_event(error_body(error)))
    await write(_DONE)


async def _stream_chunks(
    updates: AsyncIterator[ChoiceOutput],
    choices: list[ChoiceOutput],
    builder: ResponseBuilder,
    params: _Params,
    handoff_fields: Callable[[], Json],
) -> AsyncIterator[Json]:
    needs_role_chunks = isinstance(params, ChatParams)
    async for choice in updates:
        chunk = {"choices": [builder.choice(choice, choice.take_delta())], **handoff_fields()}
        if needs_role_chunks:
            # These wait for the first token, because routers take any chunk as the end of prefill.
            needs_role_chunks = False
            yield {"choices": [builder.role_choice(choices[0])], **builder.prompt_fields(choice)}
            for later in choices[1:]:
                yield {"choices": [builder.role_choice(later)]}
        yield chunk
    if params.stream_options and params.stream_options.include_usage:
        yield {"choices": [], "usage": _usage(choices, params)}


def _requested_max_tokens(params: _Params) -> int | None:
    """Return the client's limit on generated tokens, or None if the request sets no number."""
    max_tokens = params.max_tokens if isinstance(params.max_tokens, int) else None
    if isinstance(params, ChatParams) and params.max_completion_tokens is not None:
        max_tokens = params.max_completion_tokens
    if max_tokens == 0 and not params.echo:
        raise bad_request("max_tokens must be 1 or more")
    if max_tokens is not None and (params.min_tokens or 0) > max_tokens:
        raise bad_request("min_tokens must not be above max_tokens")
    return max_tokens


def _default_max_tokens(loaded: LoadedModel, params: _Params) -> int:
    """Return the limit for a request that sets none.

    A completion that leaves `max_tokens` out gets OpenAI's default. A chat, or a completion that
    sets the field to null, gets the model's.
    """
    if isinstance(params, CompletionParams) and params.max_tokens is msgspec.UNSET:
        default = _DEFAULT_COMPLETION_TOKENS
    else:
        default = loaded.generation_config.max_new_tokens or loaded.max_model_len
    return max(default, params.min_tokens or 0)


def _sampling_params(
    loaded: LoadedModel, params: _Params, max_tokens: int | None
) -> SamplingParams:
    """Combine the request's parameters with the defaults in the model's generation_config.json."""
    logit_bias = params.logit_bias or {}
    stop_token_ids = params.stop_token_ids or []
    check_token_ids(loaded, "logit_bias", list(logit_bias))
    check_token_ids(loaded, "stop_token_ids", stop_token_ids)
    tuned = {}
    for source in (loaded.generation_config, params):  # The request overrides the model.
        for name in MODEL_TUNED_FIELDS:
            value = getattr(source, name)
            if value is not None:
                tuned[name] = value
    eos_tokens = frozenset[int]() if params.ignore_eos else loaded.eos_tokens
    return SamplingParams(
        **tuned,
        max_tokens=_default_max_tokens(loaded, params) if max_tokens is None else max_tokens,
        min_tokens=params.min_tokens or 0,
        presence_penalty=params.presence_penalty or 0,
        frequency_penalty=params.frequency_penalty or 0,
        logit_bias={
            token: min(max(bias, -_MAX_LOGIT_BIAS), _MAX_LOGIT_BIAS)
            for token, bias in logit_bias.items()
        },
        stop_tokens=eos_tokens.union(stop_token_ids),
        logprobs=params.top_logprob_count,
        prompt_logprobs=_prompt_logprob_count(params),
    )


def _prompt_logprob_count(params: _Params) -> int | None:
    """Return how many top logprobs each prompt token needs. An echo needs them for `logprobs`."""
    if params.echo and params.top_logprob_count is not None:
        return max(params.top_logprob_count, params.prompt_logprobs or 0)
    return params.prompt_logprobs


def _usage(choices: list[ChoiceOutput], params: _Params) -> Json:
    """Return the response's `usage`. As in vLLM, `cached_tokens` is that of the last prompt."""
    one_per_prompt = [choice.sequence for choice in choices[:: params.n or 1]]
    prompt_tokens = sum(len(sequence.prompt) for sequence in one_per_prompt)
    completion_tokens = sum(choice.sequence.generated for choice in choices)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": one_per_prompt[-1].reported_hit},
    }


def _sse_event(data: Json) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(data)
