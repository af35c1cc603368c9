"""The calls that kvatlas makes to an engine on its own behalf: models, health and tokenizing."""

from collections.abc import Mapping
from typing import Any, TypeVar

import aiohttp
import msgspec
from msgspec import Raw, Struct

from kvatlas._native import tokens_from_json
from kvatlas.api import completions, embeddings, responses
from kvatlas.api.inputs import Rendered
from kvatlas.clients.session import CONNECT_SECONDS, as_payload, describe_error, is_out_of_resources
from kvatlas.clients.timeouts import LagFreeTimeout
from kvatlas.clients.upstream import ConnectionPool, UpstreamError, UpstreamFault
from kvatlas.engines import engine_of_models
from kvatlas.engines.adapter import EngineAdapter
from kvatlas.engines.models import ServedModel
from kvatlas.scope import Media, Prompt, Scope

_CALL_SECONDS = 5.0
_RENDER_SECONDS = 20.0
_NO_TIMEOUT = aiohttp.ClientTimeout(total=None)
_TRY_AGAIN_STATUSES = (408, 429)
_T = TypeVar("_T")


class EngineError(Exception):
    """A call to an engine failed. `status` is the engine's answer, if it gave one."""

    def __init__(
        self,
        message: str,
        status: int | None = None,
        *,
        timed_out: bool = False,
        is_local: bool = False,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.timed_out = timed_out
        self.is_local = is_local
        """This process was too busy or out of sockets, so the error says nothing of the engine."""

    @property
    def may_pass(self) -> bool:
        """Whether the same call may work later, as opposed to the engine not offering it."""
        if self.status is None or self.status in _TRY_AGAIN_STATUSES:
            return True
        return self.status >= 500 and self.status != 501


class _ModelList(Struct):
    data: list[dict[str, Any]]


class _TokenizeAnswer(Struct):
    tokens: Raw


class _Placeholder(Struct):
    offset: int
    length: int


class _MediaFeatures(Struct):
    mm_hashes: dict[str, list[str]]
    mm_placeholders: dict[str, list[_Placeholder]]


class _RenderAnswer(Struct):
    token_ids: Raw
    features: _MediaFeatures | None = None


class EngineClient:
    """An HTTP client for one engine. A call that fails raises EngineError."""

    def __init__(
        self,
        session: aiohttp.ClientSession,
        base_url: str,
        poll_connections: ConnectionPool | None = None,
    ) -> None:
        """Plain GET requests use `poll_connections` if given, which costs far less CPU."""
        self.base_url = base_url
        self._poll_connections = poll_connections
        self._session = session

    async def models(self) -> dict[ServedModel, dict[str, Any]]:
        """Return the base models and LoRA adapters, each with its entry as the engine wrote it."""
        entries = (await self.get("/v1/models", _ModelList)).data
        try:
            return {msgspec.convert(entry, ServedModel): entry for entry in entries}
        except msgspec.ValidationError as error:
            raise _unexpected("/v1/models", error) from None

    async def engine(self) -> EngineAdapter | None:
        """Return the engine that the server names in its list of models, if it names one."""
        try:
            return engine_of_models((await self.get("/v1/models", _ModelList)).data)
        except EngineError as error:
            if error.may_pass:
                raise
            return None

    async def page(self, path: str, seconds: float | None = None) -> bytes | None:
        """Return the body of a GET request, or None if the engine does not offer the route.

        A 401 raises EngineError, because it does not show whether the route exists.
        """
        try:
            return await self._call(path, seconds=seconds)
        except EngineError as error:
            if error.may_pass or error.status == 401:
                raise
            return None

    async def check_health(self, path: str = "/health") -> None:
        await self._call(path)

    async def run_model(
        self, model: str, seconds: float | None = None, headers: Mapping[str, str] | None = None
    ) -> None:
        """Have the model embed one word, or generate one token if it does not embed.

        The embedding comes first, because an engine that generates refuses it at once, whereas an
        SGLang embedding server accepts a completion and then fails on it.
        """
        embedding = msgspec.json.encode({"model": model, "input": "Hi"})
        completion = msgspec.json.encode({"model": model, "prompt": "Hi", "max_tokens": 1})
        try:
            await self._call(embeddings.ROUTE.path, embedding, None, seconds, extra_headers=headers)
        except EngineError as error:
            if error.may_pass:
                raise
            path = completions.ROUTE.path
            await self._call(path, completion, None, seconds, extra_headers=headers)

    async def tokenize(
        self, body: dict[str, Any], authorization: str | None, path: str = "/tokenize"
    ) -> bytes:
        """Return the engine's token ids for a text or a chat, packed as u32."""
        answer = await self._call(path, msgspec.json.encode(body), authorization)
        try:
            return tokens_from_json(msgspec.json.decode(answer, type=_TokenizeAnswer).tokens)[0]
        except (ValueError, msgspec.DecodeError) as error:
            raise _unexpected(path, error) from None

    async def render(self, path: str, body: bytes, authorization: str | None) -> Rendered:
        """Return the prompt that a request becomes. The worker fetches any media that it names."""
        answer = await self._call(f"{path}/render", body, authorization, _RENDER_SECONDS)
        try:
            return _read_rendered(answer)
        except (ValueError, KeyError, msgspec.DecodeError) as error:
            raise _unexpected(f"{path}/render", error) from None

    async def has_response(self, response_id: str, authorization: str | None) -> bool:
        """Tell whether the engine has stored a response. A failed call counts as no."""
        path = responses.RETRIEVE_ROUTE.path.format(id=response_id)
        try:
            await self._call(path, None, authorization)
        except EngineError:
            return False
        return True

    async def get(self, path: str, shape: type[_T]) -> _T:
        try:
            return msgspec.json.decode(await self._call(path), type=shape)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise _unexpected(path, error) from None

    async def _call(
        self,
        path: str,
        body: bytes | None = None,
        authorization: str | None = None,
        seconds: float | None = None,
        *,
        extra_headers: Mapping[str, str] | None = None,
    ) -> bytes:
        headers = {} if body is None else {"content-type": "application/json"}
        headers.update(extra_headers or {})
        if authorization is not None and "authorization" not in self._session.headers:
            headers["authorization"] = authorization
        if self._session.closed:
            raise EngineError("the worker has left")
        seconds = seconds or _CALL_SECONDS
        timeout = LagFreeTimeout(seconds)
        try:
            async with timeout:
                status, answer = await self._send(path, headers, body)
        except TimeoutError:
            raise EngineError(f"{path} gave no answer in {seconds} s", timed_out=True) from None
        except aiohttp.ClientError as error:
            is_local = is_out_of_resources(error) or timeout.has_lagged
            raise EngineError(describe_error(error), is_local=is_local) from None
        except UpstreamError as error:
            is_local = error.fault is UpstreamFault.EXHAUSTED or timeout.has_lagged
            # The pool has a timeout of its own for connecting.
            timed_out = not is_local and timeout.seconds_passed >= 0.99 * CONNECT_SECONDS
            raise EngineError(str(error), timed_out=timed_out, is_local=is_local) from None
        if status == 200:
            return answer
        message = f"{path} answered {status}"
        if status == 401:
            message += "; give kvatlas its API key with --worker-key"
        raise EngineError(message, status)

    async def _send(
        self, path: str, headers: Mapping[str, str], body: bytes | None
    ) -> tuple[int, bytes]:
        """Return the status of the answer, and its body if the status is 200."""
        if self._poll_connections is not None and body is None and not headers:
            with await self._poll_connections.send("GET", path, headers, b"") as connection:
                answer = await connection.read() if connection.status == 200 else b""
                return connection.status, answer
        async with self._session.request(
            "GET" if body is None else "POST",
            self.base_url + path,
            data=None if body is None else as_payload(body),
            headers=headers,
            timeout=_NO_TIMEOUT,
            allow_redirects=False,
        ) as response:
            return response.status, await response.read() if response.status == 200 else b""


def _read_rendered(answer: bytes) -> Rendered:
    decoded = msgspec.json.decode(answer, type=_RenderAnswer)
    tokens = tokens_from_json(decoded.token_ids)[0]
    features = decoded.features or _MediaFeatures({}, {})
    media = [
        Media(media_id, placeholder.offset, placeholder.length)
        for kind, placeholders in features.mm_placeholders.items()
        for media_id, placeholder in zip(features.mm_hashes[kind], placeholders, strict=True)
    ]
    media.sort(key=lambda item: item.offset)
    # Building a prompt raises ValueError if the media do not fit the tokens.
    Prompt(memoryview(tokens).cast("I"), Scope("", None, None), media)
    return Rendered(tokens, tuple(media))


def _unexpected(path: str, error: Exception) -> EngineError:
    return EngineError(f"{path} gave an unexpected answer: {error}", 200)
