"""Which of a server's models an audit compares."""

from typing import Any, NamedTuple

import msgspec

from kvatlas.engines import DEFAULT_ENGINE, engine_of_models
from kvatlas.engines.models import ServedModel
from kvatlas.probing.prober import ProbeError, Prober

MAX_MODELS = 4


class AuditError(Exception):
    """It cannot begin."""


class Model(NamedTuple):
    name: str
    max_length: int | None
    adapters: list[str]
    rooted: bool
    """Whether the server has named its weights."""


class _Listing(msgspec.Struct):
    data: list[dict[str, Any]]


async def list_models(prober: Prober, wanted: list[str], keys: int) -> list[Model]:
    """Base models with other weights each, the wanted ones first."""
    for key in reversed(range(max(keys, 1))):
        try:
            status, answer, _ = await prober.call("/v1/models", None, key)
        except ProbeError as error:
            raise AuditError(f"{prober.base_url}: {error}") from None
        if status in (401, 403):
            which = f"refuses key {key + 1}" if keys else "needs an API key; give it with --key"
            raise AuditError(f"{prober.base_url} {which}")
    try:
        entries = msgspec.json.decode(answer, type=_Listing).data
        listed = [msgspec.convert(entry, ServedModel) for entry in entries]
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        entries, listed = [], []
    bases = {model.id: model for model in listed if model.parent in (None, model.id)}
    if not wanted and not bases:
        raise AuditError(
            f"{prober.base_url}/v1/models answered {status} with no model; name one with --model"
        )
    by_weights: dict[str, Model] = {}
    for name in wanted or bases:
        model = bases.get(name) or ServedModel(name)
        engine = engine_of_models(entries) or DEFAULT_ENGINE
        loras = (one.id for one in listed if one.parent == name != one.id)
        adapters = [engine.lora_model_name(name, lora) for lora in loras]
        by_weights.setdefault(
            model.root or name, Model(name, model.max_model_len, adapters, model.root is not None)
        )
    return list(by_weights.values())[:MAX_MODELS]
