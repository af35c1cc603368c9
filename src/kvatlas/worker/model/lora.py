"""Loads LoRA adapters in the format that PEFT saves."""

import hashlib
import re
from collections.abc import Mapping

import msgspec
from msgspec import Struct

from kvatlas.tokenization.files import ModelFiles
from kvatlas.worker.model.config import parse_json
from kvatlas.worker.model.layers import LoraWeights
from kvatlas.worker.model.weights import StoredWeights

# These options change the computation or the base model in ways that the tensors do not reveal.
_UNSUPPORTED_OPTIONS = (
    "use_dora",
    "alora_invocation_tokens",
    "layer_replication",
    "fan_in_fan_out",
)


class _PeftConfig(Struct):
    peft_type: str = "LORA"
    lora_alpha: float = 8
    alpha_pattern: dict[str, float] = {}
    use_rslora: bool = False


def load_lora(source: str, projections: Mapping[str, tuple[int, int]]) -> tuple[LoraWeights, str]:
    """Return an adapter's weights and their digest, or raise ValueError with the cause.

    `projections` gives the input and output size of each projection that may be adapted.
    """
    files = ModelFiles(source)
    fields = parse_json("adapter_config.json", files.required_text("adapter_config.json"))
    try:
        config = msgspec.convert(fields, _PeftConfig)
        alphas = {
            re.compile(rf"(.*\.)?({key})"): alpha for key, alpha in config.alpha_pattern.items()
        }
    except (msgspec.ValidationError, re.error) as error:
        raise ValueError(f"adapter_config.json: {error}") from None
    if config.peft_type.upper() != "LORA":
        raise ValueError(f"it is a {config.peft_type} adapter, and only LoRA is supported")
    for option in _UNSUPPORTED_OPTIONS:
        if fields.get(option):
            raise ValueError(f"{option} is not supported")

    weights = StoredWeights([files.required_path("adapter_model.safetensors")])
    lora = {}
    digest = hashlib.sha256()
    for name, (inputs, outputs) in projections.items():
        if f"{name}.lora_A.weight" in weights:
            lora_a = weights.take(f"{name}.lora_A.weight", -1, inputs)
            lora_b = weights.take(f"{name}.lora_B.weight", outputs, len(lora_a))
            matching = (alpha for key, alpha in alphas.items() if key.fullmatch(f"model.{name}"))
            rank = max(len(lora_a), 1)
            alpha = next(matching, config.lora_alpha)
            lora_b *= alpha / (rank**0.5 if config.use_rslora else rank)
            lora[name] = lora_a, lora_b
            digest.update(name.encode() + lora_a.tobytes() + lora_b.tobytes())
    unused = weights.unused_names()
    if unused or not lora:
        found = unused[0] if unused else "no weights"
        raise ValueError(
            f"it has {found}; only the projections in this model's layers can be adapted"
        )
    return lora, digest.hexdigest()
