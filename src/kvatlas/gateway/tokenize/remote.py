"""Asking a worker for a prompt's tokens, on its render route or its `/tokenize` route."""

import math
import time
from collections.abc import Callable
from typing import NamedTuple

from kvatlas.api.inputs import ChatInput, Rendered, RenderInput, TextInput
from kvatlas.api.json_edit import with_members
from kvatlas.clients.engine import EngineError
from kvatlas.engines.adapter import EngineAdapter
from kvatlas.fleet.models import ModelServer
from kvatlas.gateway.tokenize.agreement import TokenizerAgreement, TokenSource

_WORKERS_TO_TRY = 2
_WORKERS_TO_CONSIDER = 16
"""A request looks among this many workers for a render route, however large the fleet is."""
_RENDER_RETRY_SECONDS = 30
_NOT_OFFERED = (403, 404, 405)
_NO_SUCH_ROUTE = (404, 405)
_BAD_REQUEST = (400, 422)


class WorkerTokens(NamedTuple):
    rendered: Rendered
    source: TokenSource


class _RenderRefusedError(Exception):
    """A worker has a render route, but has refused to render this request."""


class TokenizeRefusedError(Exception):
    """A worker's `/tokenize` has refused a prompt, which the request's own route may still take."""


class RemoteTokenizer:
    """Has the workers of one model tokenize, each in turn."""

    def __init__(self, model_name: str, engine: EngineAdapter, warn: Callable[[str], None]) -> None:
        self._model_name = model_name
        self._rules = engine.prompt_rules
        self._render_flag = engine.setup_flags.render
        self._warn = warn
        self._turn = 0
        self._render_refused_at: dict[tuple[str, str], float] = {}
        """When each worker, by its URL, last said that it has no render route for a path."""

    def forget_refusals(self) -> None:
        self._render_refused_at.clear()

    async def tokenize(
        self,
        item: TextInput | ChatInput | RenderInput,
        prompt: TextInput | ChatInput | None,
        workers: list[ModelServer],
        authorization: str | None,
        agreement: TokenizerAgreement,
    ) -> WorkerTokens | None:
        """Return the prompt as a worker sees it, or None if no worker tells.

        `prompt` is the engine's reading of `item`, if that is known and has only text. The render
        route takes the request itself, so it comes first wherever a conversion could be wrong.
        TokenizeRefusedError is raised if `/tokenize` refuses the prompt and no route renders it.
        """
        self._turn += 1
        renders_first = (
            isinstance(item, RenderInput)
            or agreement.prefers_render
            or "tokenize" in agreement.distrusted
        )
        try:
            found = await self._call_render(item, workers, authorization) if renders_first else None
            if found is not None:
                return found
            if prompt is None:
                self._warn_of_closed_render_route(item, workers)
                return None
            return await self._tokenize_or_render(item, prompt, workers, authorization, agreement)
        except _RenderRefusedError:
            return None  # The worker will tell the client what is wrong with the request.

    async def _tokenize_or_render(
        self,
        item: TextInput | ChatInput | RenderInput,
        prompt: TextInput | ChatInput,
        workers: list[ModelServer],
        authorization: str | None,
        agreement: TokenizerAgreement,
    ) -> WorkerTokens | None:
        try:
            found = await self._call_tokenize(prompt, workers, authorization, agreement)
        except TokenizeRefusedError:
            found = await self._call_render(item, workers, authorization)
            if found is None:
                raise
            agreement.prefers_render = True
            return found
        if found is None and "local" in agreement.distrusted:
            return await self._call_render(item, workers, authorization)
        return found

    def warn_of_refused_chat(self) -> None:
        remedy = f"; {self._render_flag} opens that route" if self._render_flag else ""
        self._warn(
            f"its workers refuse some chats on {self._rules.tokenize_path} and offer no render "
            f"route, so no hits are predicted for those unless kvatlas can tokenize them{remedy}"
        )

    def _warn_of_closed_render_route(
        self, item: TextInput | ChatInput | RenderInput, workers: list[ModelServer]
    ) -> None:
        path = None if isinstance(item, TextInput) else item.path
        if path is None or self._able_to_render(workers, path):
            return
        remedy = f"; {self._render_flag} opens it" if self._render_flag else ""
        self._warn(
            f"its workers do not offer {path}/render, so no hits are predicted for requests "
            f"there with images or unknown parts{remedy}"
        )

    async def _call_render(
        self,
        item: TextInput | ChatInput | RenderInput,
        workers: list[ModelServer],
        authorization: str | None,
    ) -> WorkerTokens | None:
        if isinstance(item, TextInput) or item.path is None:
            return None
        for worker in self._able_to_render(workers, item.path)[:_WORKERS_TO_TRY]:
            try:
                body = with_members(item.body, {"model": self._model_name, "mm_payload": "none"})
                rendered = await worker.client.render(item.path, body, authorization)
                return WorkerTokens(rendered, "render")
            except EngineError as error:
                if error.status in _NOT_OFFERED:
                    self._render_refused_at[worker.url, item.path] = time.monotonic()
                elif error.status is not None or error.timed_out:
                    raise _RenderRefusedError from None
        return None

    async def _call_tokenize(
        self,
        prompt: TextInput | ChatInput,
        workers: list[ModelServer],
        authorization: str | None,
        agreement: TokenizerAgreement,
    ) -> WorkerTokens | None:
        path = self._rules.tokenize_path
        body = self._rules.tokenize_body(prompt, self._model_name)
        if body is None:
            return None
        for worker in self._next_in_turn(workers, _WORKERS_TO_TRY):
            try:
                tokens = await worker.client.tokenize(body, authorization, path)
                return WorkerTokens(Rendered(tokens), "tokenize")
            except EngineError as error:
                if error.status in _BAD_REQUEST:
                    raise TokenizeRefusedError from None
                if error.status in _NO_SUCH_ROUTE:
                    self._warn(f"worker {worker.url} has no {path}")
                    agreement.confirmations += 1  # The token counts in answers have to do.
                elif error.status is not None:
                    break
        return None

    def _able_to_render(self, workers: list[ModelServer], path: str) -> list[ModelServer]:
        if not self._rules.has_render_routes:
            return []
        cutoff = time.monotonic() - _RENDER_RETRY_SECONDS
        refused_at = self._render_refused_at
        considered = self._next_in_turn(workers, _WORKERS_TO_CONSIDER)
        return [one for one in considered if refused_at.get((one.url, path), -math.inf) < cutoff]

    def _next_in_turn(self, workers: list[ModelServer], at_most: int) -> list[ModelServer]:
        count = min(at_most, len(workers))
        return [workers[(self._turn + step) % len(workers)] for step in range(count)]
