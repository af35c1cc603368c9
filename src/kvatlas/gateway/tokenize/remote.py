"""Asking a worker for a prompt's tokens, on its render route or its `/tokenize` route."""

import math
import time
from collections.abc import Callable

from kvatlas.api.inputs import ChatInput, Rendered, RenderInput, TextInput
from kvatlas.api.json_edit import with_members
from kvatlas.clients.engine import EngineError
from kvatlas.fleet.worker import Worker
from kvatlas.gateway.tokenize.agreement import TokenizerAgreement

_WORKERS_TO_TRY = 2
_RENDER_RETRY_SECONDS = 30
_WITHOUT_TENSORS = {"mm_payload": "none"}
_NOT_OFFERED = (403, 404, 405)


class _RequestRefusedError(Exception):
    """A worker has refused to render a request, and will tell the client why."""


class RemoteTokenizer:
    """Has the workers of one model tokenize, each in turn."""

    def __init__(self, model_name: str, warn: Callable[[str], None]) -> None:
        self._model_name = model_name
        self._warn = warn
        self._turn = 0
        self._render_refused_at: dict[tuple[str, str], float] = {}
        """When each worker, by its URL, last said that it has no render route for a path."""

    def forget_refusals(self) -> None:
        self._render_refused_at.clear()

    async def tokenize(
        self,
        item: TextInput | ChatInput | RenderInput,
        workers: list[Worker],
        authorization: str | None,
        agreement: TokenizerAgreement,
    ) -> Rendered | None:
        """Return the prompt as a worker sees it, or None if no worker tells."""
        self._turn += 1
        if not isinstance(item, RenderInput):
            return await self._call_tokenize(item, workers, authorization, agreement)
        try:
            rendered = await self._call_render(item, workers, authorization)
        except _RequestRefusedError:
            return None
        if rendered is not None:
            return rendered
        if item.chat is not None and not item.chat.media():
            return await self._call_tokenize(item.chat, workers, authorization, agreement)
        if not self._able_to_render(workers, item.path):
            self._warn(
                f"its workers do not offer {item.path}/render, so requests there with "
                "images or unusual parts are routed by load; --enable-scale-out opens it"
            )
        return None

    async def _call_render(
        self, item: RenderInput, workers: list[Worker], authorization: str | None
    ) -> Rendered | None:
        for worker in self._next_in_turn(self._able_to_render(workers, item.path)):
            try:
                body = with_members(item.body, _WITHOUT_TENSORS)
                return await worker.client.render(item.path, body, authorization)
            except EngineError as error:
                if error.status in _NOT_OFFERED:
                    self._render_refused_at[worker.url, item.path] = time.monotonic()
                elif error.status is not None or error.timed_out:
                    raise _RequestRefusedError from None
        return None

    async def _call_tokenize(
        self,
        item: TextInput | ChatInput,
        workers: list[Worker],
        authorization: str | None,
        agreement: TokenizerAgreement,
    ) -> Rendered | None:
        body = {"model": self._model_name, **item.tokenize_body()}
        for worker in self._next_in_turn(workers):
            try:
                return Rendered(await worker.client.tokenize(body, authorization))
            except EngineError as error:
                may_lack_chats = worker.engine.prompt_rules.may_not_tokenize_chats and isinstance(
                    item, ChatInput
                )
                if error.status in (404, 405):
                    self._warn(f"worker {worker.url} has no /tokenize")
                elif may_lack_chats and error.status in (400, 422):
                    self._warn(f"worker {worker.url} has no /tokenize for chats")
                elif error.status is None:
                    continue
                else:
                    break
                # No confirmation will ever come, so the token counts in answers have to do.
                agreement.confirmations += 1
        return None

    def _able_to_render(self, workers: list[Worker], path: str) -> list[Worker]:
        cutoff = time.monotonic() - _RENDER_RETRY_SECONDS
        refused_at = self._render_refused_at
        return [one for one in workers if refused_at.get((one.url, path), -math.inf) < cutoff]

    def _next_in_turn(self, workers: list[Worker]) -> list[Worker]:
        count = min(_WORKERS_TO_TRY, len(workers))
        return [workers[(self._turn + step) % len(workers)] for step in range(count)]
