"""A loaded model with its adapters, tokenizer and engine."""

import logging
from dataclasses import dataclass
from typing import Any, NamedTuple

from kvatlas.cache import PrefixCache
from kvatlas.scope import Adapter
from kvatlas.tokenization.tokenizer import LocalTokenizer, load_tokenizer
from kvatlas.worker.engine import Engine
from kvatlas.worker.memory import plan_groups
from kvatlas.worker.model.checkpoint import fetch
from kvatlas.worker.model.layers import Lora
from kvatlas.worker.model.lora import load_lora
from kvatlas.worker.model.network import Network
from kvatlas.worker.schema import Defaults, read_defaults
from kvatlas.worker.settings import WorkerSettings

_log = logging.getLogger(__name__)


class Variant(NamedTuple):
    """What a name in a request stands for."""

    source: str
    adapter: Adapter | None
    lora: Lora | None


@dataclass(frozen=True)
class Served:
    settings: WorkerSettings
    name: str
    """The first, which is the model in every scope."""
    variants: dict[str, Variant]
    engine: Engine
    tokenizer: LocalTokenizer
    embeds: bool
    max_model_len: int
    defaults: Defaults
    end_tokens: frozenset[int]

    def listing(self, created: int) -> list[dict[str, Any]]:
        numbered = self.settings.trtllm_events is not None
        return [
            {
                "id": name,
                "object": "model",
                "created": created,
                "owned_by": "kvatlas",
                "root": variant.source,
                "parent": variant.adapter and self.name,
                "max_model_len": self.max_model_len,
                **(
                    {"lora_int_id": variant.adapter.engine_id}
                    if variant.adapter and numbered
                    else {}
                ),
            }
            for name, variant in self.variants.items()
        ]


def load(settings: WorkerSettings) -> Served:
    """Blocks while it downloads. Raises ValueError with the cause."""
    try:
        checkpoint = fetch(settings.model)
        defaults = read_defaults(checkpoint.generation)
        network = checkpoint.load()
    except ValueError as error:
        raise ValueError(f"cannot load the model {settings.model}: {error}") from error
    embeds = settings.runner == "pooling" or (settings.runner == "auto" and checkpoint.is_embedder)
    if not embeds and not network.generates:
        raise ValueError(
            f"{settings.model} has no lm_head, so it can only run with --runner pooling"
        )
    groups = plan_groups(network, settings.sizes)
    unit = settings.match_unit or settings.sizes.block_size
    cache = PrefixCache(
        groups, unit, events=settings.events.enabled or bool(settings.trtllm_events)
    )
    try:
        engine = Engine(network, cache, settings.budget, settings.max_running)
    except MemoryError:
        raise ValueError("this machine does not have the memory for a cache of that size") from None
    names = list(settings.names) or [settings.model]
    ends = (defaults.eos_token_id, network.config.eos_token_id)
    return Served(
        settings,
        names[0],
        _variants(settings, names, network),
        engine,
        load_tokenizer(settings.model, settings.chat_template),
        embeds,
        _model_length(settings, network, cache),
        defaults,
        frozenset(token for end in ends for token in ([end] if isinstance(end, int) else end)),
    )


def _variants(settings: WorkerSettings, names: list[str], network: Network) -> dict[str, Variant]:
    variants = dict.fromkeys(names, Variant(settings.model, None, None))
    for number, (name, source) in enumerate(settings.loras.items(), 1):
        if name in variants:
            raise ValueError(f"the adapter {name} has the name of the model")
        try:
            lora, version = load_lora(source, network.projections())
        except ValueError as error:
            raise ValueError(f"cannot load the adapter {source}: {error}") from error
        variants[name] = Variant(source, Adapter(name, version, number), lora)
    return variants


def _model_length(settings: WorkerSettings, network: Network, cache: PrefixCache) -> int:
    trained, wanted = network.config.max_position_embeddings, settings.max_model_len
    if wanted is None:
        if cache.max_tokens < trained:
            _log.warning("the cache limits the model's length to %d tokens", cache.max_tokens)
        return min(trained, cache.max_tokens)
    if wanted > trained:
        raise ValueError(f"--max-model-len {wanted} is beyond the model's {trained} positions")
    if wanted > cache.max_tokens:
        raise ValueError(
            f"--max-model-len {wanted} is beyond the {cache.max_tokens} tokens that the cache "
            "holds; lower it, or raise --kv-cache-memory-bytes"
        )
    return wanted
