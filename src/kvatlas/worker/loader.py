"""Loads a model with its adapters and its tokenizer, and builds the engine for it."""

import logging
from dataclasses import dataclass
from typing import Any, NamedTuple

from kvatlas.cache import PrefixCache
from kvatlas.engines import REFERENCE_ENGINE
from kvatlas.scope import Adapter
from kvatlas.tokenization.tokenizer import LocalTokenizer, load_tokenizer
from kvatlas.worker.engine import EngineCore
from kvatlas.worker.memory import plan_groups
from kvatlas.worker.model.checkpoint import fetch_checkpoint
from kvatlas.worker.model.language_model import LanguageModel
from kvatlas.worker.model.layers import LoraWeights
from kvatlas.worker.model.lora import load_lora
from kvatlas.worker.schema import GenerationConfig, read_generation_config
from kvatlas.worker.settings import WorkerSettings

_log = logging.getLogger(__name__)


class ModelVariant(NamedTuple):
    """What a request's `model` selects: the base model, or the base model with a LoRA adapter."""

    source: str
    """The Hugging Face name or the folder from which the model or the adapter was loaded."""
    adapter: Adapter | None = None
    lora: LoraWeights | None = None


@dataclass(frozen=True, kw_only=True)
class LoadedModel:
    """A model that is ready to serve, with everything that the request handlers need."""

    settings: WorkerSettings
    name: str
    """The first served name. Every scope has it as its model, so all names share one cache."""
    variants: dict[str, ModelVariant]
    """The base model under each of its names, and each adapter under its name."""
    engine: EngineCore
    tokenizer: LocalTokenizer
    is_embedder: bool
    max_model_len: int
    generation_config: GenerationConfig
    eos_tokens: frozenset[int]

    def model_entries(self, created: int) -> list[dict[str, Any]]:
        """Return the entries of `/v1/models`."""
        entries = []
        for name, variant in self.variants.items():
            entry = {
                "id": name,
                "object": "model",
                "created": created,
                "owned_by": REFERENCE_ENGINE.name,
                "root": variant.source,
                "parent": None if variant.adapter is None else self.name,
                "max_model_len": self.max_model_len,
            }
            if variant.adapter is not None and self.settings.trtllm_events is not None:
                # TensorRT-LLM's block hashes include this number, so an index needs it.
                entry["lora_int_id"] = variant.adapter.engine_id
            entries.append(entry)
        return entries


def load_model(settings: WorkerSettings) -> LoadedModel:
    """Load the model, or raise ValueError with the cause. The call blocks during a download."""
    try:
        checkpoint = fetch_checkpoint(settings.model)
        generation_config = read_generation_config(checkpoint.generation_config)
        model = checkpoint.load()
    except ValueError as error:
        raise ValueError(f"cannot load the model {settings.model}: {error}") from error
    if settings.runner == "auto":
        is_embedder = checkpoint.is_embedder
    else:
        is_embedder = settings.runner == "pooling"
    if not is_embedder and not model.has_lm_head:
        raise ValueError(
            f"{settings.model} has no lm_head, so it can only run with --runner pooling"
        )
    engine = _build_engine(settings, model)
    names = list(settings.names) or [settings.model]
    return LoadedModel(
        settings=settings,
        name=names[0],
        variants=_load_variants(settings, names, model),
        engine=engine,
        tokenizer=load_tokenizer(settings.model, settings.chat_template),
        is_embedder=is_embedder,
        max_model_len=_max_model_len(settings, model, engine.cache),
        generation_config=generation_config,
        eos_tokens=_as_set(generation_config.eos_token_id) | _as_set(model.config.eos_token_id),
    )


def _build_engine(settings: WorkerSettings, model: LanguageModel) -> EngineCore:
    match_unit = settings.match_unit or settings.sizes.block_size
    cache = PrefixCache(plan_groups(model, settings.sizes), match_unit, events=settings.has_events)
    try:
        return EngineCore(model, cache, settings.max_num_batched_tokens, settings.max_num_seqs)
    except MemoryError:
        raise ValueError("this machine does not have the memory for a cache of that size") from None


def _load_variants(
    settings: WorkerSettings, names: list[str], model: LanguageModel
) -> dict[str, ModelVariant]:
    variants = dict.fromkeys(names, ModelVariant(settings.model))
    for engine_id, (name, source) in enumerate(settings.loras.items(), 1):
        if name in variants:
            raise ValueError(f"the adapter {name} has the name of the model")
        try:
            lora, version = load_lora(source, model.projections())
        except ValueError as error:
            raise ValueError(f"cannot load the adapter {source}: {error}") from error
        variants[name] = ModelVariant(source, Adapter(name, version, engine_id), lora)
    return variants


def _max_model_len(settings: WorkerSettings, model: LanguageModel, cache: PrefixCache) -> int:
    """Return the longest sequence to serve, which both the model and the cache must allow."""
    trained = model.config.max_position_embeddings
    requested = settings.max_model_len
    if requested is None:
        if cache.max_tokens < trained:
            _log.warning("the cache limits the model's length to %d tokens", cache.max_tokens)
        return min(trained, cache.max_tokens)
    if requested > trained:
        raise ValueError(f"--max-model-len {requested} is beyond the model's {trained} positions")
    if requested > cache.max_tokens:
        raise ValueError(
            f"--max-model-len {requested} is beyond the {cache.max_tokens} tokens that the cache "
            "holds; lower it, or raise --kv-cache-memory-bytes"
        )
    return requested


def _as_set(token_ids: int | list[int]) -> frozenset[int]:
    return frozenset([token_ids] if isinstance(token_ids, int) else token_ids)
