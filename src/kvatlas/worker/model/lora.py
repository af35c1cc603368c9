"""LoRA adapters, as PEFT saves them."""

import hashlib
import re
from collections.abc import Mapping

import msgspec
from msgspec import Struct

from kvatlas.tokenization.files import ModelFiles
from kvatlas.worker.model.config import parse_json
from kvatlas.worker.model.layers import Lora
from kvatlas.worker.model.weights import StoredWeights

# These change the computation, or the base model, without a tensor to show for it.
_UNSUPPORTED = ("use_dora", "alora_invocation_tokens", "layer_replication", "fan_in_fan_out")


class _Config(Struct):
    peft_type: str = "LORA"
    lora_alpha: float = 8
    alpha_pattern: dict[str, float] = {}
    use_rslora: bool = False


def load_lora(source: str, projections: Mapping[str, tuple[int, int]]) -> tuple[Lora, str]:
    """The adapter, and a digest of its weights. Raises ValueError with the cause."""
    files = ModelFiles(source)
    fields = parse_json("adapter_config.json", files.required_text("adapter_config.json"))
    try:
        config = msgspec.convert(fields, _Config)
        alphas = {
            re.compile(rf"(.*\.)?({key})"): alpha for key, alpha in config.alpha_pattern.items()
        }
    except (msgspec.ValidationError, re.error) as error:
        raise ValueError(f"adapter_config.json: {error}") from None
    if config.peft_type.upper() != "LORA":
        raise ValueError(f"it is a {config.peft_type} adapter, and only LoRA is supported")
    if option := next((option for option in _UNSUPPORTED if fields.get(option)), None):
        raise ValueError(f"{option} is not supported")

    weights = StoredWeights([files.required_path("adapter_model.safetensors")])
    lora, digest = {}, hashlib.sha256()
    for name, (inputs, outputs) in projections.items():
        if f"{name}.lora_A.weight" in weights:
            down = weights.take(f"{name}.lora_A.weight", -1, inputs)
            up = weights.take(f"{name}.lora_B.weight", outputs, len(down))
            own = (alpha for key, alpha in alphas.items() if key.fullmatch(f"model.{name}"))
            rank = max(len(down), 1)
            up *= next(own, config.lora_alpha) / (rank**0.5 if config.use_rslora else rank)
            lora[name] = down, up
            digest.update(name.encode() + down.tobytes() + up.tobytes())
    if weights.left() or not lora:
        found = weights.left()[0] if weights.left() else "no weights"
        raise ValueError(
            f"it has {found}; only the projections in this model's layers can be adapted"
        )
    return lora, digest.hexdigest()
