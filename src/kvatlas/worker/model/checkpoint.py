"""Finds or downloads a model's files, and loads its weights."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvatlas.tokenization.files import ModelFiles
from kvatlas.worker.model import tiny
from kvatlas.worker.model.config import ModelConfig, parse_json, read_config
from kvatlas.worker.model.language_model import LanguageModel
from kvatlas.worker.model.weights import StoredWeights

_SHARD_INDEX = "model.safetensors.index.json"


@dataclass(frozen=True)
class Checkpoint:
    """A model whose files are on this machine."""

    config: ModelConfig
    generation_config: dict[str, Any]
    """The fields of the model's generation_config.json."""
    shards: list[Path]
    """The safetensors files. A built-in model has none."""
    is_embedder: bool

    @property
    def folder(self) -> Path | None:
        return self.shards[0].parent if self.shards else None

    def load(self) -> LanguageModel:
        """Read the weights, or raise ValueError if they do not match the configuration."""
        if not self.shards:
            return LanguageModel(self.config, tiny.RandomWeights())
        weights = StoredWeights(self.shards)
        model = LanguageModel(self.config, weights)
        for name in weights.unused_names():
            if name.startswith("layers.") and not name.endswith("inv_freq"):
                raise ValueError(f"its weights have {name}, for which config.json has no place")
        return model


def fetch_checkpoint(source: str) -> Checkpoint:
    """Find a model's files, or raise ValueError with the cause.

    `source` is a folder, a Hugging Face name or a built-in model. The weights are downloaded only
    if the architecture is supported.
    """
    files = ModelFiles(source)
    if files.built_in:
        config = read_config(tiny.CONFIGS[source.lower()])
        return Checkpoint(config, tiny.GENERATION_CONFIG, shards=[], is_embedder=False)
    config = read_config(parse_json("config.json", files.required_text("config.json")))
    generation = parse_json("generation_config.json", files.text("generation_config.json") or "{}")
    shard_names = _shard_names(files)
    has_no_head = any(name.endswith("Model") for name in config.architectures)
    # sentence-transformers saves a modules.json with each of its models.
    is_embedder = has_no_head or files.path("modules.json") is not None
    shards = [files.required_path(name) for name in shard_names]
    return Checkpoint(config, generation, shards, is_embedder)


def _shard_names(files: ModelFiles) -> list[str]:
    index = files.text(_SHARD_INDEX)
    if index is None:
        return ["model.safetensors"]
    weight_map = parse_json(_SHARD_INDEX, index).get("weight_map")
    if not weight_map or not isinstance(weight_map, dict):
        raise ValueError(f"{_SHARD_INDEX} has no weight_map")
    return sorted({str(name) for name in weight_map.values()})
