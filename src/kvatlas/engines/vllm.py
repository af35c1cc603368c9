"""What a vLLM server says about itself."""

import re
from typing import Any, NamedTuple, TypeVar
from urllib.parse import urlsplit

import aiohttp
import msgspec
from msgspec import Raw, Struct

from kvatlas._native import tokens_from_json
from kvatlas.engines.session import as_payload, describe

EVENTS_FLAG = (
    """--kv-events-config '{"enable_kv_cache_events":true,"publisher":"zmq","""
    """"endpoint":"tcp://*:0","replay_endpoint":"tcp://*:0"}'"""
)

GUESSED_BLOCK_SIZE = 16
"""For an engine that has not said. Its first store corrects it."""

_TIMEOUT = aiohttp.ClientTimeout(total=5)
_CACHE_CONFIG = re.compile(rb"^vllm:cache_config_info\{(.*)", re.MULTILINE)
_BLOCK_SIZE = re.compile(rb'\bblock_size="([0-9]{1,6})"')
_EVENT_BLOCK_SIZE = re.compile(rb'\bkv_event_block_size="([0-9]{1,6})"')  # our own worker's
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


class Usage(NamedTuple):
    prompt_tokens: int | None
    cached_tokens: int | None
    alone: bool
    """Whether it came without choices, as in the last chunk of a stream."""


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


class _Details(Struct):
    cached_tokens: int | None = None


class _Usage(Struct):
    prompt_tokens: int | None = None
    prompt_tokens_details: _Details | None = None


class _Answer(Struct):
    usage: _Usage | None = None
    choices: list[Raw] | None = None


_ANSWER = msgspec.json.Decoder(_Answer)


def read_usage(answer: bytes) -> Usage | None:
    """From the JSON of an answer, or of one chunk of a stream."""
    try:
        parsed = _ANSWER.decode(answer)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None
    if parsed.usage is None:
        return None
    details = parsed.usage.prompt_tokens_details or _Details()
    return Usage(parsed.usage.prompt_tokens, details.cached_tokens, not parsed.choices)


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
        found = (
            (_EVENT_BLOCK_SIZE.search(series[0]) or _BLOCK_SIZE.search(series[0]))
            if series
            else None
        )
        return CacheConfig(int(found[1]) if found else None, max(1, len(series)))

    async def tokenize(self, body: dict[str, Any], authorization: str | None) -> bytes:
        """The tokens as u32."""
        headers = {"content-type": "application/json"}
        if authorization is not None:
            headers["authorization"] = authorization
        answer = await self._call("/tokenize", msgspec.json.encode(body), headers)
        try:
            return tokens_from_json(msgspec.json.decode(answer, type=_Tokenized).tokens)[0]
        except (ValueError, msgspec.DecodeError) as error:
            raise EngineError(f"/tokenize gave an unexpected answer: {error}", 200) from None

    async def _json(self, path: str, shape: type[_T]) -> _T:
        try:
            return msgspec.json.decode(await self._call(path), type=shape)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise EngineError(f"{path} gave an unexpected answer: {error}", 200) from None

    async def _call(
        self, path: str, body: bytes | None = None, headers: dict[str, str] | None = None
    ) -> bytes:
        try:
            async with self._session.request(
                "GET" if body is None else "POST",
                self._base_url + path,
                data=None if body is None else as_payload(body),
                headers=headers,
                timeout=_TIMEOUT,
                allow_redirects=False,
            ) as response:
                if response.status != 200:
                    raise EngineError(f"{path} answered {response.status}", response.status)
                return await response.read()
        except TimeoutError:
            raise EngineError(f"{path} gave no answer in {_TIMEOUT.total} s", slow=True) from None
        except aiohttp.ClientError as error:
            raise EngineError(describe(error)) from None
