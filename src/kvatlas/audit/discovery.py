"""Finds the models that an audit compares, and the pages that have the engines' counters."""

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import aiohttp
import msgspec

from kvatlas.clients.engine import EngineClient, EngineError
from kvatlas.engines import DEFAULT_ENGINE, engine_of_models
from kvatlas.engines.adapter import EngineAdapter
from kvatlas.engines.models import ServedModel
from kvatlas.feeds.endpoint import base_url
from kvatlas.probing.prober import ProbeError, Prober

MAX_MODELS = 4


class AuditError(Exception):
    """The audit cannot run, as when the server is unreachable or refuses a key."""


class AuditedModel(NamedTuple):
    """A base model that the audit tests."""

    name: str
    max_length: int | None
    adapters: list[str]
    """The values of `model` that select its LoRA adapters."""
    has_root: bool
    """Whether the server names the model's weights, in the `root` field."""
    only_pools: bool = False
    """The model must not be asked to generate, since that would end its server."""


class AuditedServer(NamedTuple):
    """What a server's `/v1/models` tells the audit."""

    engine: EngineAdapter
    models: list[AuditedModel]
    """The base models to test, no two of which are known to have the same weights."""


class _ModelListing(msgspec.Struct):
    data: list[dict[str, Any]]


async def discover_server(prober: Prober, wanted: Sequence[str], key_count: int) -> AuditedServer:
    """Choose the `wanted` models, or else the first that the server lists. Raise AuditError."""
    status, response = await _fetch_listing(prober, key_count)
    try:
        entries = msgspec.json.decode(response, type=_ModelListing).data
        listed = [msgspec.convert(entry, ServedModel) for entry in entries]
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        entries = []
        listed = []
    base_models = {model.id: model for model in listed if model.parent in (None, model.id)}
    if not wanted and not base_models:
        raise AuditError(
            f"{prober.base_url}/v1/models answered {status} with no model; name one with --model"
        )

    engine = engine_of_models(entries) or DEFAULT_ENGINE
    by_weights: dict[str, AuditedModel] = {}
    for name in wanted or base_models:
        model = base_models.get(name) or ServedModel(name)
        loras = [lora.id for lora in listed if lora.parent == name and lora.id != name]
        audited = AuditedModel(
            name=name,
            max_length=model.max_model_len,
            adapters=[engine.lora_model_name(name, lora) for lora in loras],
            has_root=model.root is not None,
        )
        by_weights.setdefault(model.root or name, audited)
    models = list(by_weights.values())[:MAX_MODELS]
    if engine.embedder_dies_of_generation:
        models = [one._replace(only_pools=await _embeds(prober, one.name)) for one in models]
    return AuditedServer(engine, models)


async def metrics_page(session: aiohttp.ClientSession, url: str, fallback: EngineAdapter) -> str:
    """Return the page that a `--metrics` URL stands for.

    A URL without a path gets the metrics path of the engine that runs there, or of `fallback` if
    the server does not name its engine. `/metrics` is not safe to assume, because in TensorRT-LLM
    it is a queue that reading empties.
    """
    if urlsplit(base_url(url)).path:
        return url
    engine = None
    with contextlib.suppress(EngineError):
        engine = await EngineClient(session, base_url(url)).engine()
    return base_url(url) + (engine or fallback).metrics.path


async def _embeds(prober: Prober, model: str) -> bool:
    """Tell whether a model embeds. Raise AuditError if the server's answer leaves that open."""
    try:
        return await prober.embeds(model)
    except ProbeError as error:
        raise AuditError(f"cannot tell whether {model!a} only embeds: {error}") from None


async def _fetch_listing(prober: Prober, key_count: int) -> tuple[int, bytes]:
    """Check each key against `/v1/models`, and return the status and body for the first key."""
    for key in reversed(range(max(key_count, 1))):
        try:
            status, response, _ = await prober.call("/v1/models", None, key)
        except ProbeError as error:
            raise AuditError(f"{prober.base_url}: {error}") from None
        if status in (401, 403):
            if key_count:
                raise AuditError(f"{prober.base_url} refuses key {key + 1}")
            raise AuditError(f"{prober.base_url} needs an API key; give it with --key")
    return status, response
