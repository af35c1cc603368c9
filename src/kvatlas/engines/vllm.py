"""What a vLLM server says about itself."""

import re
from typing import Any, NamedTuple, TypeVar
from urllib.parse import urlsplit

import aiohttp
import msgspec
from msgspec import Raw, Struct

from kvatlas._native import tokens_from_json
from kvatlas.engines.session import as_payload, describe
from kvatlas.scope import Media, Prompt, Scope

EVENTS_FLAG = (
    """--kv-events-config '{"enable_kv_cache_events":true,"publisher":"zmq","""
    """"endpoint":"tcp://*:0","replay_endpoint":"tcp://*:0"}'"""
)

GUESSED_BLOCK_SIZE = 16
"""For an engine that has not said. Its first store corrects it."""

_TIMEOUT = aiohttp.ClientTimeout(total=5)
_RENDER_TIMEOUT = aiohttp.ClientTimeout(total=20)
_CACHE_CONFIG = re.compile(rb"^vllm:cache_config_info\{(.*)", re.MULTILINE)
_WILDCARD = re.compile(r"(?<=^tcp://)(\*|\[::\])(?=:)")
_ANY_ADDRESS = re.compile(r"(?<=^tcp://)(\*|\[::\]|0\.0\.0\.0)(?=:)")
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


class EventSource(NamedTuple):
    rank: int
    endpoint: str
    listens: bool
    """Whether the engine is sure to have bound it. It may otherwise connect to it."""
    replay: str | None
    recover: str | None


class CacheConfig(NamedTuple):
    block_size: int | None
    ranks: int
    match_unit: int | None
    engine: str


class Rendered(NamedTuple):
    tokens: bytes
    """u32 each."""
    media: tuple[Media, ...] = ()


class _Models(Struct):
    data: list[dict[str, Any]]


class _Source(Struct):
    endpoint: str | None = None
    enable_kv_cache_events: bool = True
    publisher: str | None = "zmq"
    replay_endpoint: str | None = None
    buffer_steps: int = 1
    serves_kv_recover: bool = False  # our own worker does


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


def _label(series: bytes, *names: str) -> int | None:
    """The first of these labels that has a number."""
    found = (re.search(rb'\b%b="([1-9][0-9]{0,5})"' % name.encode(), series) for name in names)
    return next((int(number[1]) for number in found if number), None)


class VllmClient:
    """Every call raises EngineError if it fails."""

    def __init__(self, session: aiohttp.ClientSession, base_url: str) -> None:
        self._session, self._base_url = session, base_url

    async def models(self) -> dict[ServedModel, dict[str, Any]]:
        """Base models and adapters, each with its entry as the engine wrote it."""
        entries = (await self._json("/v1/models", _Models)).data
        try:
            return {msgspec.convert(entry, ServedModel): entry for entry in entries}
        except msgspec.ValidationError as error:
            raise EngineError(f"/v1/models gave an unexpected answer: {error}", 200) from None

    async def event_sources(self) -> list[EventSource]:
        """One for each data-parallel rank that publishes; none if the engine is too old to say."""
        try:
            ranks = await self._json("/kv_event_sources", dict[int, _Source])
        except EngineError as error:
            if error.status is None or error.status >= 500:
                raise
            return []
        host = urlsplit(self._base_url).hostname or ""
        host = f"[{host}]" if ":" in host else host
        sources = []
        for rank, source in sorted(ranks.items()):
            if source.endpoint and source.enable_kv_cache_events and source.publisher == "zmq":
                endpoint, wild = _WILDCARD.subn(lambda _: host, source.endpoint)
                replay = source.replay_endpoint if source.buffer_steps else None
                replay = replay and _ANY_ADDRESS.sub(lambda _: host, replay)
                recover = f"{self._base_url}/kv_recover" if source.serves_kv_recover else None
                listens = bool(wild) or "::" in endpoint
                sources.append(EventSource(rank, endpoint, listens, replay, recover))
        return sources

    async def cache_config(self) -> CacheConfig:
        """From the metrics, which have one such series for each rank."""
        try:
            series = _CACHE_CONFIG.findall(await self._call("/metrics"))
        except EngineError:
            series = []
        first = series[0] if series else b""
        ours = _label(first, "kv_event_block_size")  # only our own worker has it
        size = ours or _label(first, "effective_attention_block_size", "block_size")
        unit = _label(first, "hash_block_size", "prefix_match_unit")
        unit = unit if size and unit and not size % unit else None
        return CacheConfig(size, max(1, len(series)), unit, "kvatlas" if ours else "vllm")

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

    async def _json(self, path: str, shape: type[_T]) -> _T:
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
        if authorization is not None:
            headers["authorization"] = authorization
        try:
            async with self._session.request(
                "GET" if body is None else "POST",
                self._base_url + path,
                data=None if body is None else as_payload(body),
                headers=headers,
                timeout=timeout,
                allow_redirects=False,
            ) as response:
                if response.status != 200:
                    raise EngineError(f"{path} answered {response.status}", response.status)
                return await response.read()
        except TimeoutError:
            raise EngineError(f"{path} gave no answer in {timeout.total} s", slow=True) from None
        except aiohttp.ClientError as error:
            raise EngineError(describe(error)) from None
