"""Asks a server for greedy answers with logprobs, to prompts of an exact length."""

import random
import secrets
import string
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import NamedTuple

from kvatlas.api import chat, completions
from kvatlas.api.route import Route
from kvatlas.probing.answers import TOP_LOGPROBS, GreedyAnswer, read_answer
from kvatlas.probing.prober import ProbeError, Prober, ProbeResult
from kvatlas.probing.variants import Body

ANSWER_TOKENS = 6

ProbePrompt = str | list[int]
Endpoint = Callable[[Route, Body], Awaitable[tuple[ProbeResult, bytes]]]
"""Sends a request to one server or along a transfer path, and returns the measurement and body."""

_RANDOM = random.SystemRandom()
_ENGINE_FIELDS = {"ignore_eos": True, "return_token_ids": True}
"""These fields are not OpenAI's. They make answers long enough, and possible to continue."""
_SAMPLE_LETTERS = 8


class DirectEndpoint:
    """One server. Its counters show the hits until an answer has reported one."""

    def __init__(self, prober: Prober) -> None:
        self._prober = prober
        self._reports_hits = False

    async def __call__(self, route: Route, body: Body) -> tuple[ProbeResult, bytes]:
        response = b""

        async def send() -> ProbeResult:
            nonlocal response
            result, response = await self._prober.post(route, body, 0)
            return result

        result = await (send() if self._reports_hits else self._prober.counted(send))
        self._reports_hits |= result.reported
        return result, response


class AnsweredRequest(NamedTuple):
    """One request and its answer."""

    body: Body
    answer: GreedyAnswer
    prompt_tokens: int
    cached_tokens: int


def new_salt() -> str:
    return f"audit-{secrets.token_hex(8)}"


def random_letters(count: int) -> list[str]:
    return _RANDOM.choices(string.ascii_letters, k=count)


@dataclass
class Completer:
    """Writes prompts in which each letter is one token. `calibrate` must be called first."""

    endpoint: Endpoint
    model: str
    route: Route = completions.ROUTE
    has_engine_fields: bool = True
    separator: str = " "
    """What comes before each letter. A tokenizer of bytes would count a space as a token."""
    added_tokens: int = 0
    """The tokens that the server adds to every prompt."""

    async def calibrate(self) -> None:
        """Find a request that the server answers with logprobs, or raise ProbeError."""
        refusals = []
        for self.route in completions.ROUTE, chat.ROUTE:
            for self.has_engine_fields in True, False:
                try:
                    return await self._find_spelling()
                except ProbeError as error:
                    if not error.declined:
                        raise
                    refusals.append(error)
        raise refusals[0]

    def prompt(self, letters: list[str], tokens: int) -> str:
        """Return a prompt of so many tokens, from the first of these letters."""
        return self._spell(letters[: max(tokens - self.added_tokens, 1)])

    def continued(self, exchange: AnsweredRequest, tokens: int) -> ProbePrompt | None:
        """Return a prompt followed by the first tokens of its answer. A chat has no such form."""
        answer = exchange.answer
        if self.route is chat.ROUTE or len(answer.logprobs.tokens) < tokens:
            return None
        if answer.prompt_token_ids and answer.token_ids:
            return answer.prompt_token_ids + answer.token_ids[:tokens]
        return f"{exchange.body['prompt']}{''.join(answer.logprobs.tokens[:tokens])}"

    async def ask(
        self,
        prompt: ProbePrompt,
        salt: str,
        max_tokens: int = ANSWER_TOKENS,
        endpoint: Endpoint | None = None,
    ) -> AnsweredRequest:
        body: Body = {"model": self.model, "temperature": 0, "max_tokens": max_tokens}
        if self.route is chat.ROUTE:
            messages = [{"role": "user", "content": prompt}]
            body |= {"logprobs": True, "top_logprobs": TOP_LOGPROBS, "messages": messages}
        else:
            body |= {"logprobs": TOP_LOGPROBS, "prompt": prompt}
        body |= _ENGINE_FIELDS if self.has_engine_fields else {}
        body["cache_salt"] = salt
        result, response = await (endpoint or self.endpoint)(self.route, body)
        return AnsweredRequest(body, read_answer(response), result.tokens or 0, result.cached or 0)

    async def ask_cold(self, prompt: ProbePrompt) -> AnsweredRequest:
        """Ask under a new salt, and raise ProbeError if the request hits nonetheless."""
        exchange = await self.ask(prompt, new_salt())
        if exchange.cached_tokens:
            raise ProbeError(
                f"a request under a new cache_salt hit {exchange.cached_tokens} tokens, so there "
                "is no cold answer to compare with; run the isolation check"
            )
        return exchange

    async def _find_spelling(self) -> None:
        for self.separator in " ", "":
            short, long = [
                (await self.ask(self._spell(random_letters(count)), new_salt(), 1)).prompt_tokens
                for count in (_SAMPLE_LETTERS, 3 * _SAMPLE_LETTERS)
            ]
            if long - short == 2 * _SAMPLE_LETTERS:
                self.added_tokens = short - _SAMPLE_LETTERS
                return
        raise ProbeError("the answers' usage does not show one prompt token for each letter")

    def _spell(self, letters: list[str]) -> str:
        return self.separator.join(letters)
