"""Reads the fields of a checkpoint's config.json that shape the computation."""

import json
import math
from enum import Enum
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

SUPPORTED_MODEL_TYPES = ("llama", "qwen2", "qwen3", "granitemoehybrid")

_Size = Annotated[int, Meta(ge=1, lt=1 << 31)]
_Positive = Annotated[float, Meta(gt=0)]


class LayerKind(Enum):
    """The way in which a layer reads earlier tokens. Each kind is one group in the cache."""

    FULL = "full_attention"
    WINDOW = "sliding_attention"
    MAMBA = "linear_attention"


_LAYER_KINDS = {kind.value: kind for kind in LayerKind} | {
    "attention": LayerKind.FULL,
    "mamba": LayerKind.MAMBA,
}


class RopeConfig(Struct):
    """The parameters of the rotary position embedding."""

    rope_type: str = "default"
    rope_theta: _Positive = 10_000.0
    factor: _Positive = 1.0
    low_freq_factor: _Positive = 1.0
    high_freq_factor: _Positive = 4.0
    original_max_position_embeddings: _Size = 8192


class ModelConfig(Struct, kw_only=True):
    """A model's configuration, under Hugging Face's names.

    `read_config` fills in the defaults that depend on other fields.
    """

    model_type: str
    architectures: list[str] = []
    vocab_size: _Size
    hidden_size: _Size
    intermediate_size: _Size
    num_hidden_layers: Annotated[int, Meta(ge=1, le=1024)]
    num_attention_heads: _Size
    num_key_value_heads: int = 0
    head_dim: int = 0
    max_position_embeddings: _Size = 2048
    rms_norm_eps: float = 1e-6
    hidden_act: str = "silu"
    tie_word_embeddings: bool = False
    eos_token_id: int | list[int] = []
    rope: RopeConfig | None = None
    layer_types: list[str] = []
    use_sliding_window: bool = False
    sliding_window: int = 4096
    max_window_layers: int = 28
    # The fields below come from Granite's checkpoints.
    num_local_experts: int = 8
    shared_intermediate_size: _Size = 1024
    embedding_multiplier: float = 1.0
    residual_multiplier: float = 1.0
    attention_multiplier: float = 1.0
    logits_scaling: _Positive = 1.0
    mamba_n_heads: _Size = 128
    mamba_n_groups: _Size = 1
    mamba_d_state: _Size = 256
    mamba_d_conv: _Size = 4
    mamba_expand: _Size = 2
    time_step_limit: tuple[float, float] = (0.0, math.inf)

    @property
    def is_granite(self) -> bool:
        return self.model_type == "granitemoehybrid"

    @property
    def layer_kinds(self) -> list[LayerKind]:
        return [_LAYER_KINDS[name] for name in self.layer_types]

    @property
    def mamba_width(self) -> int:
        return self.mamba_expand * self.hidden_size

    @property
    def conv_width(self) -> int:
        return self.mamba_width + 2 * self.mamba_n_groups * self.mamba_d_state


def parse_json(name: str, text: str) -> dict[str, Any]:
    """Parse the JSON object in the file `name`, and drop its null fields.

    transformers writes infinity either as `Infinity` or as `{"__float__": ...}`, and both are read.
    """

    def clean_object(members: dict[str, Any]) -> Any:
        if "__float__" in members:
            return float(str(members["__float__"]))
        return {key: value for key, value in members.items() if value is not None}

    try:
        parsed = json.loads(text, object_hook=clean_object)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{name} is not valid JSON: {error}") from None
    if not isinstance(parsed, dict):
        raise ValueError(f"{name} is not a JSON object")
    return parsed


def read_config(fields: dict[str, Any]) -> ModelConfig:
    """Return the configuration, or raise ValueError for a model that would be computed wrongly."""
    model_type = fields.get("model_type")
    if model_type not in SUPPORTED_MODEL_TYPES:
        raise ValueError(
            f"its architecture is {model_type!r}; the worker runs Llama, Qwen2, Qwen3 and dense "
            "GraniteMoeHybrid"
        )
    if "quantization_config" in fields:
        raise ValueError("quantized checkpoints are not supported")
    try:
        config = msgspec.convert({**fields, "rope": _rope_fields(fields)}, ModelConfig)
    except msgspec.ValidationError as error:
        raise ValueError(f"config.json: {error}") from None
    heads = config.num_attention_heads
    config.num_key_value_heads = config.num_key_value_heads or heads
    if not config.head_dim:
        config.head_dim = 128 if model_type == "qwen3" else config.hidden_size // heads
    if not config.is_granite:
        config.attention_multiplier = max(config.head_dim, 1) ** -0.5
    config.layer_types = config.layer_types or _default_layer_types(config)
    _check_supported(config)
    return config


def _rope_fields(fields: dict[str, Any]) -> dict[str, Any] | None:
    """Gather the RoPE parameters from the old or the new fields. Return None without RoPE."""
    if (
        fields["model_type"] == "granitemoehybrid"
        and fields.get("position_embedding_type") != "rope"
    ):
        return None
    given = fields.get("rope_parameters") or fields.get("rope_scaling") or {}
    if not isinstance(given, dict):
        raise ValueError("config.json: rope_parameters and rope_scaling must be objects")
    theta = fields.get("rope_theta", 10_000.0)
    return {"rope_theta": theta, "rope_type": given.get("type", "default"), **given}


def _default_layer_types(config: ModelConfig) -> list[str]:
    layers = range(config.num_hidden_layers)
    if config.is_granite:
        return [LayerKind.MAMBA.value for _ in layers]
    first = config.max_window_layers if config.use_sliding_window else len(layers)
    return [(LayerKind.WINDOW if layer >= first else LayerKind.FULL).value for layer in layers]


def _check_supported(config: ModelConfig) -> None:
    if config.is_granite and config.num_local_experts:
        raise ValueError("it is a mixture of experts; only dense GraniteMoeHybrid is supported")
    if config.hidden_act != "silu":
        raise ValueError(f"the activation {config.hidden_act!r} is not supported, only 'silu'")
    if config.rope is not None and config.rope.rope_type not in ("default", "linear", "llama3"):
        raise ValueError(f"RoPE scaling of the type {config.rope.rope_type!r} is not supported")
    if unknown := set(config.layer_types) - _LAYER_KINDS.keys():
        raise ValueError(f"layers of the type {min(unknown)!r} are not supported")
    if len(config.layer_types) != config.num_hidden_layers:
        raise ValueError("config.json: layer_types must have an entry for each layer")
    if config.num_key_value_heads < 1 or config.num_attention_heads % config.num_key_value_heads:
        raise ValueError("config.json: num_key_value_heads must divide num_attention_heads")
    if LayerKind.MAMBA in config.layer_kinds and (
        config.mamba_width % config.mamba_n_heads or config.mamba_n_heads % config.mamba_n_groups
    ):
        raise ValueError(
            "config.json: mamba_n_groups must divide mamba_n_heads, "
            "and mamba_n_heads must divide mamba_expand times hidden_size"
        )
