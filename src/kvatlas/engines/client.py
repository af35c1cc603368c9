"""The calls that all engines answer alike, or not at all."""

from collections.abc import Iterable
from typing import Any, NamedTuple, TypeVar
from urllib.parse import urlsplit

import aiohttp
import msgspec
from msgspec import Raw, Struct

from kvatlas._native import tokens_from_json
from kvatlas.engines.session import as_payload, describe
from kvatlas.scope import Media, Prompt, Scope

_TIMEOUT = aiohttp.ClientTimeout(total=5)
_RENDER_TIMEOUT = aiohttp.ClientTimeout(total=20)
_OWNERS = {"vllm": "vllm", "sglang": "sglang", "tensorrt_llm": "trtllm"}
_T = TypeVar("_T")


class EngineError(Exception):
    """A call failed. `status` is the engine's answer, if it gave one."""

    def __init__(self, message: str, status: int | None = None, *, slow: bool = False) -> None:
        super().__init__(message)
        self.status, self.slow = status, slow


class ServedModel(Struct, frozen=True):
    id: str
    root: str | None = None
    """The Hugging Face name or the folder that it was loaded from."""
    parent: str | None = None
    """An adapter's base model."""
    max_model_len: int | None = None
    lora_int_id: int | None = None
    """The number that an adapter is hashed under. Only our own worker lists it."""


class Rendered(NamedTuple):
    tokens: bytes
    """u32 each."""
    media: tuple[Media, ...] = ()


class _Models(Struct):
    data: list[dict[str, Any]]


class _Tokenized(Struct):
    tokens: Raw


class _Placeholder(Struct):
    offset: int
    length: int


class _Features(Struct):
    mm_hashes: dict[str, list[str]]
    mm_placeholders: dict[str, list[_Placeholder]]


class _Rendered(Struct):
    token_ids: Raw
    features: _Features | None = None


def engine_of(entries: Iterable[dict[str, Any]]) -> str | None:
    return next((_OWNERS.get(str(entry.get("owned_by"))) for entry in entries), None)


class Client:
    """Every call raises EngineError if it fails."""

    def __init__(self, session: aiohttp.ClientSession, base_url: str) -> None:
        self._session, self.base_url = session, base_url
        host = urlsplit(base_url).hostname or ""
        self.host = f"[{host}]" if ":" in host else host

    async def models(self) -> dict[ServedModel, dict[str, Any]]:
        """Base models and adapters, each with its entry as the engine wrote it."""
        entries = (await self.get("/v1/models", _Models)).data
        try:
            return {msgspec.convert(entry, ServedModel): entry for entry in entries}
        except msgspec.ValidationError as error:
            raise EngineError(f"/v1/models gave an unexpected answer: {error}", 200) from None

    async def owner(self) -> str | None:
        """The engine that its list of models names, if we know it."""
        listed = await self.offered("/v1/models", _Models)
        return engine_of(listed.data if listed else ())

    async def offered(self, path: str, shape: type[_T]) -> _T | None:
        """None if the engine has no such route, or means something else by it."""
        try:
            return await self.get(path, shape)
        except EngineError as error:
            if error.status is None or error.status >= 500:
                raise
            return None

    async def metrics(self) -> bytes:
        """Empty if there are none. It raises nothing."""
        try:
            return await self._call("/metrics")
        except EngineError:
            return b""

    async def check_health(self) -> None:
        await self._call("/health")

    async def generate(self, model: str) -> None:
        """The least request that needs the model."""
        await self._call(
            "/v1/completions",
            msgspec.json.encode({"model": model, "prompt": "Hi", "max_tokens": 1}),
        )

    async def tokenize(self, body: dict[str, Any], authorization: str | None) -> bytes:
        """The tokens as u32."""
        answer = await self._call("/tokenize", msgspec.json.encode(body), authorization)
        try:
            return tokens_from_json(msgspec.json.decode(answer, type=_Tokenized).tokens)[0]
        except (ValueError, msgspec.DecodeError) as error:
            raise EngineError(f"/tokenize gave an unexpected answer: {error}", 200) from None

    async def render(self, route: str, body: bytes, authorization: str | None) -> Rendered:
        """The prompt of a request. The worker fetches any media that it names."""
        answer = await self._call(f"{route}/render", body, authorization, _RENDER_TIMEOUT)
        try:
            found = msgspec.json.decode(answer, type=_Rendered)
            features, tokens = (
                found.features or _Features({}, {}),
                tokens_from_json(found.token_ids)[0],
            )
            media = [
                Media(identity, at.offset, at.length)
                for kind, places in features.mm_placeholders.items()
                for identity, at in zip(features.mm_hashes[kind], places, strict=True)
            ]
            media.sort(key=lambda item: item.offset)
            Prompt(memoryview(tokens).cast("I"), Scope("", None, None), media)  # do they fit?
        except (ValueError, KeyError, msgspec.DecodeError) as error:
            raise EngineError(f"{route}/render gave an unexpected answer: {error}", 200) from None
        return Rendered(tokens, tuple(media))

    async def has_response(self, identity: str, authorization: str | None) -> bool:
        """It raises nothing."""
        try:
            await self._call(f"/v1/responses/{identity}", None, authorization)
        except EngineError:
            return False
        return True

    async def get(self, path: str, shape: type[_T]) -> _T:
        try:
            return msgspec.json.decode(await self._call(path), type=shape)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise EngineError(f"{path} gave an unexpected answer: {error}", 200) from None

    async def _call(
        self,
        path: str,
        body: bytes | None = None,
        authorization: str | None = None,
        timeout: aiohttp.ClientTimeout = _TIMEOUT,  # noqa: ASYNC109
    ) -> bytes:
        headers = {} if body is None else {"content-type": "application/json"}
        if authorization is not None and "authorization" not in self._session.headers:
            headers["authorization"] = authorization
        if self._session.closed:
            raise EngineError("the worker has left")
        try:
            async with self._session.request(
                "GET" if body is None else "POST",
                self.base_url + path,
                data=None if body is None else as_payload(body),
                headers=headers,
                timeout=timeout,
                allow_redirects=False,
            ) as response:
                if response.status != 200:
                    hint = "; give kvatlas its API key with --worker-key" * (response.status == 401)
                    raise EngineError(f"{path} answered {response.status}{hint}", response.status)
                return await response.read()
        except TimeoutError:
            raise EngineError(f"{path} gave no answer in {timeout.total} s", slow=True) from None
        except aiohttp.ClientError as error:
            raise EngineError(describe(error)) from None
