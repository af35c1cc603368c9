"""/v1/completions and /v1/chat/completions."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import replace

import msgspec

from kvatlas.scope import Prompt
from kvatlas.web.http import HttpError, Request, Response, json_response
from kvatlas.web.openai import error_body
from kvatlas.worker.admission import admit, require_known, require_runnable
from kvatlas.worker.choices import Choice
from kvatlas.worker.engine import Sequence
from kvatlas.worker.runner import Runner, failure
from kvatlas.worker.sampling import Sampler, Sampling
from kvatlas.worker.schema import TUNABLE, Chat, Completion, decode, invalid
from kvatlas.worker.served import Served
from kvatlas.worker.wording import Json, Wording

SHAPES: dict[str, type[Completion] | type[Chat]] = {
    "/v1/completions": Completion,
    "/v1/chat/completions": Chat,
}

_COMPLETION_TOKENS = 16


class Generator:
    def __init__(
        self, served: Served, runner: Runner, first_token: Callable[[float], None]
    ) -> None:
        self._served, self._runner, self._first_token = served, runner, first_token

    async def answer(self, request: Request, request_id: str) -> Response | None:
        served, arrived = self._served, time.monotonic()
        body: Completion | Chat = decode(request.body, SHAPES[request.path])
        if feature := body.unsupported():
            raise invalid(f"{feature} is not supported by this worker")
        wanted = self._max_tokens(body)
        room = served.max_model_len - (1 if wanted is None else wanted)
        admitted = await admit(served, request.path, request.body, room)
        why = f"this model's maximum context length is {served.max_model_len} tokens"
        for prompt in admitted.prompts:
            require_runnable(prompt, max(room, 0), f"{why}, with {wanted or 1} for the answer")
        self._runner.require_room(len(admitted.prompts) * (body.n or 1))

        ready: asyncio.Queue[Choice] = asyncio.Queue()
        choices: list[Choice] = []
        caching = served.settings.prefix_caching
        for prompt in admitted.prompts:
            sampling = self._sampling(body, prompt, wanted)
            for number in range(body.n or 1):
                seed = None if body.seed is None else body.seed + number
                sequence = Sequence(
                    prompt=prompt,
                    sampler=Sampler(replace(sampling, seed=seed), prompt.tokens),
                    lora=admitted.lora,
                    reuse=caching and sampling.prompt_logprobs is None,
                    publish=caching,
                )
                choices.append(Choice(len(choices), sequence, served, body, ready))

        wording = Wording(body, served.tokenizer)
        head = {**wording.head(request_id), "created": int(time.time()), "model": admitted.name}
        headers = [("x-request-id", request_id)]
        with self._runner.running([choice.sequence for choice in choices]):
            news = self._news(choices, ready, arrived, streams=bool(body.stream))
            if not body.stream:
                done = {
                    choice.index: wording.choice(choice, choice.take()) async for choice in news
                }
                about = wording.about_prompt(choices[0]) if isinstance(body, Chat) else {}
                answer = {
                    "choices": [done[n] for n in sorted(done)],
                    "usage": _usage(choices, body),
                }
                return json_response({**head, **answer, **about}, 200, headers)
            write = request.start_stream(200, [*headers, ("content-type", "text/event-stream")])
            try:
                async for choice in news:
                    delta = choice.take()
                    first = isinstance(body, Chat) and delta.first
                    about = wording.about_prompt(choice) if first else {}
                    await write(
                        _event({**head, "choices": [wording.choice(choice, delta)], **about})
                    )
                if body.stream_options and body.stream_options.include_usage:
                    await write(_event({**head, "choices": [], "usage": _usage(choices, body)}))
            except HttpError as error:
                await write(_event(error_body(error)))
            await write(b"data: [DONE]\n\n")
        return None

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

    def _max_tokens(self, body: Completion | Chat) -> int | None:
        """As the request states it."""
        wanted = body.max_tokens if isinstance(body.max_tokens, int) else None
        if isinstance(body, Chat) and body.max_completion_tokens is not None:
            wanted = body.max_completion_tokens
        if wanted == 0 and not body.echo:
            raise invalid("max_tokens must be 1 or more")
        if wanted is not None and (body.min_tokens or 0) > wanted:
            raise invalid("min_tokens must not be above max_tokens")
        return wanted

    def _sampling(self, body: Completion | Chat, prompt: Prompt, wanted: int | None) -> Sampling:
        served, room = self._served, self._served.max_model_len - len(prompt)
        if wanted is None:
            unstated = isinstance(body, Completion) and body.max_tokens is not None
            usual = _COMPLETION_TOKENS if unstated else served.defaults.max_new_tokens or room
            wanted = min(room, max(usual, body.min_tokens or 0))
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
        return Sampling(
            **tuned,
            max_tokens=wanted,
            min_tokens=body.min_tokens or 0,
            presence_penalty=body.presence_penalty or 0,
            frequency_penalty=body.frequency_penalty or 0,
            logit_bias={
                t: min(max(bias, -100), 100) for t, bias in (body.logit_bias or {}).items()
            },
            stop_tokens=frozenset(body.stop_token_ids or ()).union(
                () if body.ignore_eos else served.end_tokens
            ),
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
