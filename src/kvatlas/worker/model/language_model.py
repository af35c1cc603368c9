"""The decoder-only model, which runs one forward pass over all steps of a batch."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kvatlas.cache import Step
from kvatlas.worker.model.attention import Attention, RotaryEmbedding
from kvatlas.worker.model.config import LayerKind, ModelConfig
from kvatlas.worker.model.layers import LoraWeights, MergedLinear, RmsNorm, project, silu
from kvatlas.worker.model.mamba import Mamba
from kvatlas.worker.model.weights import Array, Weights


class ModelInput(NamedTuple):
    """One sequence's part of a forward pass."""

    step: Step
    tokens: Sequence[int]
    """The tokens that the step covers."""
    lora: LoraWeights | None


class _DecoderLayer:
    """The weights of one layer: an attention or Mamba mixer, and then a gated MLP."""

    def __init__(self, config: ModelConfig, weights: Weights, number: int, kind: LayerKind) -> None:
        prefix = f"layers.{number}"
        size = config.hidden_size
        eps = config.rms_norm_eps
        self.input_norm = RmsNorm(weights, f"{prefix}.input_layernorm", size, eps)
        self.mlp_norm = RmsNorm(weights, f"{prefix}.post_attention_layernorm", size, eps)
        window = config.sliding_window if kind is LayerKind.WINDOW else None
        self.mixer = (
            Mamba(config, weights, f"{prefix}.mamba")
            if kind is LayerKind.MAMBA
            else Attention(config, weights, f"{prefix}.self_attn", window)
        )
        if config.is_granite:
            self.mlp_width = config.shared_intermediate_size
            up = {f"{prefix}.shared_mlp.input_linear": 2 * self.mlp_width}
            down = f"{prefix}.shared_mlp.output_linear"
        else:
            self.mlp_width = config.intermediate_size
            up = dict.fromkeys([f"{prefix}.mlp.gate_proj", f"{prefix}.mlp.up_proj"], self.mlp_width)
            down = f"{prefix}.mlp.down_proj"
        self.gate_up_proj = MergedLinear(weights, size, up)
        self.down_proj = MergedLinear(weights, self.mlp_width, {down: size})


class LanguageModel:
    """A Llama, Qwen or Granite model that keeps its KV cache in tensors of the caller."""

    def __init__(self, config: ModelConfig, weights: Weights) -> None:
        self.config = config
        kinds = config.layer_kinds
        self.group_kinds = [kind for kind in LayerKind if kind in kinds]
        """The kind of layer in each cache group."""
        shape = config.vocab_size, config.hidden_size
        self._embeddings = weights.take("embed_tokens.weight", *shape)
        self._layers = [
            _DecoderLayer(config, weights, number, kind) for number, kind in enumerate(kinds)
        ]
        self._cache_positions = [
            (self.group_kinds.index(kind), kinds[:number].count(kind))
            for number, kind in enumerate(kinds)
        ]
        """Each layer's cache group, and its index among the layers of that group."""
        self._norm = RmsNorm(weights, "norm", config.hidden_size, config.rms_norm_eps)
        self._rotary = RotaryEmbedding(config.rope, config.head_dim) if config.rope else None
        self._lm_head: Array | None = self._embeddings if config.tie_word_embeddings else None
        if self._lm_head is None and "lm_head.weight" in weights:
            self._lm_head = weights.take("lm_head.weight", *shape)

    @property
    def has_lm_head(self) -> bool:
        return self._lm_head is not None

    def projections(self) -> dict[str, tuple[int, int]]:
        """Return the input and output size of each projection that a LoRA adapter may change."""
        return {
            name: (linear.matrix.shape[1], columns.stop - columns.start)
            for layer in self._layers
            for linear in (
                layer.mixer.in_proj,
                layer.mixer.out_proj,
                layer.gate_up_proj,
                layer.down_proj,
            )
            for name, columns in linear.projections
        }

    def forward(self, batch: Sequence[ModelInput], kv_tensors: Sequence[Array]) -> list[Array]:
        """Return the final hidden states of each input's tokens.

        `kv_tensors` has a tensor for each cache group, whose first axis is the group's layers.
        """
        steps = []
        lora_rows = []
        used = 0
        for item in batch:
            rows = slice(used, used + len(item.tokens))
            used = rows.stop
            steps.append((rows, item.step))
            if item.lora:
                lora_rows.append((rows, item.lora))
        positions = np.concatenate([np.arange(step.start, step.end) for _, step in steps])
        rotation = self._rotary.at(positions) if self._rotary else None
        tokens = np.concatenate([item.tokens for item in batch])
        x: Array = self._embeddings[tokens] * self.config.embedding_multiplier
        for layer, (group, index) in zip(self._layers, self._cache_positions, strict=True):
            normed = layer.input_norm(x)
            layer_cache = kv_tensors[group][index]
            if isinstance(layer.mixer, Mamba):
                self._add_residual(x, layer.mixer(normed, steps, group, layer_cache, lora_rows))
            else:
                self._add_residual(
                    x, layer.mixer(normed, steps, group, layer_cache, rotation, lora_rows)
                )
            gate_up = layer.gate_up_proj(layer.mlp_norm(x), lora_rows)
            gated = silu(gate_up[:, : layer.mlp_width])
            gated *= gate_up[:, layer.mlp_width :]
            self._add_residual(x, layer.down_proj(gated, lora_rows))
        x = self._norm(x)
        return [x[rows] for rows, _ in steps]

    def logits(self, hidden: Array) -> Array:
        assert self._lm_head is not None
        return project(hidden / self.config.logits_scaling, self._lm_head)

    def _add_residual(self, x: Array, output: Array) -> None:
        scale = self.config.residual_multiplier
        x += output if scale == 1 else output * scale
