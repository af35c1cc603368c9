"""Finding and loading a model."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvatlas.tokenization.files import ModelFiles
from kvatlas.worker.model import tiny
from kvatlas.worker.model.config import Config, parse_json, read_config
from kvatlas.worker.model.network import Network
from kvatlas.worker.model.weights import StoredWeights

_INDEX = "model.safetensors.index.json"


@dataclass(frozen=True)
class Checkpoint:
    """A model whose files are on this machine."""

    config: Config
    generation: dict[str, Any]
    """Its generation_config.json."""
    shards: list[Path]
    """Empty for a built-in model."""
    is_embedder: bool

    @property
    def folder(self) -> Path | None:
        return self.shards[0].parent if self.shards else None

    def load(self) -> Network:
        if not self.shards:
            return Network(self.config, tiny.RandomWeights())
        weights = StoredWeights(self.shards)
        network = Network(self.config, weights)
        for name in weights.left():
            if name.startswith("layers.") and not name.endswith("inv_freq"):
                raise ValueError(f"its weights have {name}, for which config.json has no place")
        return network


def fetch(source: str) -> Checkpoint:
    """Downloads weights only for a supported architecture. Raises ValueError with the cause."""
    files = ModelFiles(source)
    if files.built_in:
        return Checkpoint(read_config(tiny.CONFIGS[source.lower()]), tiny.GENERATION, [], False)
    config = read_config(parse_json("config.json", files.required_text("config.json")))
    generation = parse_json("generation_config.json", files.text("generation_config.json") or "{}")
    names = ["model.safetensors"]
    if (index := files.text(_INDEX)) is not None:
        places = parse_json(_INDEX, index).get("weight_map")
        if not places or not isinstance(places, dict):
            raise ValueError(f"{_INDEX} has no weight_map")
        names = sorted({str(name) for name in places.values()})
    bare = any(name.endswith("Model") for name in config.architectures)
    is_embedder = bare or files.path("modules.json") is not None  # sentence-transformers' mark
    shards = [files.required_path(name) for name in names]
    return Checkpoint(config, generation, shards, is_embedder)
