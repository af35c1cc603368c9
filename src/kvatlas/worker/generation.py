"""/v1/completions and /v1/chat/completions."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import replace

import msgspec

from kvatlas.web.http import HttpError, Request, Response, json_response
from kvatlas.web.openai import error_body
from kvatlas.worker.admission import MAX_INPUTS, admit, require_known, require_runnable
from kvatlas.worker.choices import Choice
from kvatlas.worker.engine import Sequence
from kvatlas.worker.response_builder import Json, ResponseBuilder
from kvatlas.worker.runner import Runner, failure
from kvatlas.worker.sampling import Sampler, Sampling
from kvatlas.worker.schema import TUNABLE, Chat, Completion, decode, invalid
from kvatlas.worker.served import Served

SHAPES: dict[str, type[Completion] | type[Chat]] = {
    "/v1/completions": Completion,
    "/v1/chat/completions": Chat,
}

_COMPLETION_TOKENS = 16
_MAX_TOKENS = 1 << 24


class Generator:
    def __init__(
        self, served: Served, runner: Runner, first_token: Callable[[float], None]
    ) -> None:
        self._served, self._runner, self._first_token = served, runner, first_token

    async def answer(self, request: Request, request_id: str) -> Response | None:
        arrived = time.monotonic()
        body: Completion | Chat = decode(request.body, SHAPES[request.path])
        if feature := body.unsupported():
            raise invalid(f"{feature} is not supported by this worker")
        ready: asyncio.Queue[Choice] = asyncio.Queue()
        name, choices = await self._choices(request, body, ready)
        wording = ResponseBuilder(body, self._served.tokenizer)
        head = {**wording.head(request_id), "created": int(time.time()), "model": name}
        headers = [("x-request-id", request_id)]
        with self._runner.running([choice.sequence for choice in choices]):
            news = self._news(choices, ready, arrived, streams=bool(body.stream))
            if body.stream:
                write = request.start_stream(200, [*headers, ("content-type", "text/event-stream")])
                await write(b"")  # as with vLLM, the head comes before the first token
                try:
                    async for chunk in _chunks(news, choices, wording, body):
                        await write(_event({**head, **chunk}))
                except HttpError as error:
                    await write(_event(error_body(error)))
                await write(b"data: [DONE]\n\n")
                return None
            done = {choice.index: wording.choice(choice, choice.take()) async for choice in news}
        about = wording.about_prompt(choices[0]) if isinstance(body, Chat) else {}
        answer = {"choices": [done[n] for n in sorted(done)], "usage": _usage(choices, body)}
        return json_response({**head, **answer, **about}, 200, headers)

    async def _choices(
        self, request: Request, body: Completion | Chat, ready: asyncio.Queue[Choice]
    ) -> tuple[str, list[Choice]]:
        """With the name of the model."""
        served, wanted, count = self._served, _stated_max_tokens(body), body.n or 1
        why = f"this model's maximum context length is {served.max_model_len} tokens"
        if (room := served.max_model_len - (1 if wanted is None else wanted)) < 1:
            raise invalid(
                f"max_tokens leaves no room for a prompt: {why}", "context_length_exceeded"
            )
        admitted = await admit(served, request.path, request.body, room)
        for prompt in admitted.prompts:
            require_runnable(prompt, room, f"{why}, with {wanted or 1} for the answer")
        tokens = count * sum(map(len, admitted.prompts))
        if count * len(admitted.prompts) > MAX_INPUTS or tokens > _MAX_TOKENS:
            limits = f"at most {MAX_INPUTS} prompts and {_MAX_TOKENS} of their tokens"
            raise invalid(f"a request may have {limits}, each counted n times")
        self._runner.require_room(count * len(admitted.prompts))

        sampling, caching = _sampling(served, body, wanted), served.settings.prefix_caching
        choices: list[Choice] = []
        for prompt, text in zip(admitted.prompts, admitted.texts, strict=True):
            most = min(sampling.max_tokens, served.max_model_len - len(prompt))
            for number in range(count):
                seed = None if body.seed is None else body.seed + number
                sequence = Sequence(
                    prompt=prompt,
                    sampler=Sampler(replace(sampling, max_tokens=most, seed=seed), prompt.tokens),
                    lora=admitted.lora,
                    reuse=caching and sampling.prompt_logprobs is None,
                    publish=caching,
                )
                choices.append(Choice(len(choices), sequence, text, served, body, ready))
        return admitted.name, choices

    async def _news(
        self, choices: list[Choice], ready: asyncio.Queue[Choice], arrived: float, *, streams: bool
    ) -> AsyncIterator[Choice]:
        """Each choice when it is done, and with `streams` whenever it has grown."""
        left, started = len(choices), False
        while left:
            choice = await ready.get()
            if choice.sequence.failed:
                raise failure()
            if not started:
                started = True
                self._first_token(time.monotonic() - arrived)
            left -= choice.sequence.done
            if streams or choice.sequence.done:
                yield choice
            else:
                choice.leave()


async def _chunks(
    news: AsyncIterator[Choice],
    choices: list[Choice],
    wording: ResponseBuilder,
    body: Completion | Chat,
) -> AsyncIterator[Json]:
    opened = isinstance(body, Completion)
    async for choice in news:
        chunk = {"choices": [wording.choice(choice, choice.take())]}
        if not opened:  # only now, since a first chunk is taken to mean that prefill is over
            opened = True
            yield {"choices": [wording.opening(choices[0])], **wording.about_prompt(choice)}
            for later in choices[1:]:
                yield {"choices": [wording.opening(later)]}
        yield chunk
    if body.stream_options and body.stream_options.include_usage:
        yield {"choices": [], "usage": _usage(choices, body)}


def _stated_max_tokens(body: Completion | Chat) -> int | None:
    wanted = body.max_tokens if isinstance(body.max_tokens, int) else None
    if isinstance(body, Chat) and body.max_completion_tokens is not None:
        wanted = body.max_completion_tokens
    if wanted == 0 and not body.echo:
        raise invalid("max_tokens must be 1 or more")
    if wanted is not None and (body.min_tokens or 0) > wanted:
        raise invalid("min_tokens must not be above max_tokens")
    return wanted


def _sampling(served: Served, body: Completion | Chat, wanted: int | None) -> Sampling:
    if wanted is None:
        unstated = isinstance(body, Completion) and body.max_tokens is not None
        usual = _COMPLETION_TOKENS if unstated else served.defaults.max_new_tokens
        wanted = max(usual or served.max_model_len, body.min_tokens or 0)
    require_known(served, "logit_bias", list(body.logit_bias or ()))
    require_known(served, "stop_token_ids", body.stop_token_ids or [])
    tuned = {
        name: value
        for fields in (served.defaults, body)
        for name in TUNABLE
        if (value := getattr(fields, name)) is not None
    }
    if isinstance(body, Chat):
        logprobs = (body.top_logprobs or 0) if body.logprobs else None
    else:
        logprobs = body.logprobs
    of_prompt = (body.prompt_logprobs, logprobs if body.echo else None)
    ends = frozenset[int]() if body.ignore_eos else served.end_tokens
    return Sampling(
        **tuned,
        max_tokens=wanted,
        min_tokens=body.min_tokens or 0,
        presence_penalty=body.presence_penalty or 0,
        frequency_penalty=body.frequency_penalty or 0,
        logit_bias={t: min(max(bias, -100), 100) for t, bias in (body.logit_bias or {}).items()},
        stop_tokens=ends.union(body.stop_token_ids or ()),
        logprobs=logprobs,
        prompt_logprobs=max((count for count in of_prompt if count is not None), default=None),
    )


def _usage(choices: list[Choice], body: Completion | Chat) -> Json:
    """Of several prompts, vLLM gives the last one's `cached_tokens`."""
    firsts = [choice.sequence for choice in choices[:: body.n or 1]]
    prompts = sum(len(sequence.prompt) for sequence in firsts)
    generated = sum(choice.sequence.generated for choice in choices)
    return {
        "prompt_tokens": prompts,
        "completion_tokens": generated,
        "total_tokens": prompts + generated,
        "prompt_tokens_details": {"cached_tokens": firsts[-1].cached_tokens},
    }


def _event(data: Json) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(data)
