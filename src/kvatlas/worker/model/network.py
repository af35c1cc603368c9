"""The decoder: one forward pass over the steps of a batch."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kvatlas.cache import Step
from kvatlas.worker.model.attention import Attention, Rotary
from kvatlas.worker.model.config import Config, Mixer
from kvatlas.worker.model.layers import Linear, Lora, Norm, project, silu
from kvatlas.worker.model.mamba import Mamba
from kvatlas.worker.model.weights import Array, Weights


class Work(NamedTuple):
    step: Step
    tokens: Sequence[int]
    """Those that the step covers."""
    lora: Lora | None


class _Layer:
    def __init__(self, config: Config, weights: Weights, number: int, kind: Mixer) -> None:
        prefix, size, eps = f"layers.{number}", config.hidden_size, config.rms_norm_eps
        self.before_mixer = Norm(weights, f"{prefix}.input_layernorm", size, eps)
        self.before_mlp = Norm(weights, f"{prefix}.post_attention_layernorm", size, eps)
        window = config.sliding_window if kind is Mixer.WINDOW else None
        self.mixer = (
            Mamba(config, weights, f"{prefix}.mamba")
            if kind is Mixer.MAMBA
            else Attention(config, weights, f"{prefix}.self_attn", window)
        )
        if config.is_granite:
            self.width = config.shared_intermediate_size
            up = {f"{prefix}.shared_mlp.input_linear": 2 * self.width}
            down = f"{prefix}.shared_mlp.output_linear"
        else:
            self.width = config.intermediate_size
            up = dict.fromkeys([f"{prefix}.mlp.gate_proj", f"{prefix}.mlp.up_proj"], self.width)
            down = f"{prefix}.mlp.down_proj"
        self.up, self.down = Linear(weights, size, up), Linear(weights, self.width, {down: size})


class Network:
    def __init__(self, config: Config, weights: Weights) -> None:
        self.config, kinds = config, config.mixers
        self.groups = [kind for kind in Mixer if kind in kinds]
        shape = config.vocab_size, config.hidden_size
        self._embeddings = weights.take("embed_tokens.weight", *shape)
        self._layers = [_Layer(config, weights, number, kind) for number, kind in enumerate(kinds)]
        self._places = [
            (self.groups.index(kind), kinds[:number].count(kind))
            for number, kind in enumerate(kinds)
        ]
        self._norm = Norm(weights, "norm", config.hidden_size, config.rms_norm_eps)
        self._rotary = Rotary(config.rope, config.head_dim) if config.rope else None
        self._head: Array | None = self._embeddings if config.tie_word_embeddings else None
        if self._head is None and "lm_head.weight" in weights:
            self._head = weights.take("lm_head.weight", *shape)

    @property
    def generates(self) -> bool:
        return self._head is not None

    def projections(self) -> dict[str, tuple[int, int]]:
        """The inputs and outputs of each that an adapter may change."""
        return {
            name: (linear.matrix.shape[1], columns.stop - columns.start)
            for layer in self._layers
            for linear in (layer.mixer.into, layer.mixer.out, layer.up, layer.down)
            for name, columns in linear.parts
        }

    def forward(self, batch: Sequence[Work], memory: Sequence[Array]) -> list[Array]:
        """Each step's last hidden states. `memory` has each group's layers on its first axis."""
        config, steps, used = self.config, [], 0
        for work in batch:
            steps.append((slice(used, used + len(work.tokens)), work.step))
            used += len(work.tokens)
        adapted = [(rows, w.lora) for (rows, _), w in zip(steps, batch, strict=True) if w.lora]
        positions = np.concatenate([np.arange(step.start, step.end) for _, step in steps])
        rotation = self._rotary.at(positions) if self._rotary else None
        tokens = np.concatenate([work.tokens for work in batch])
        x: Array = self._embeddings[tokens] * config.embedding_multiplier
        for layer, (group, index) in zip(self._layers, self._places, strict=True):
            normed, held = layer.before_mixer(x), memory[group][index]
            if isinstance(layer.mixer, Mamba):
                self._add(x, layer.mixer(normed, steps, group, held, adapted))
            else:
                self._add(x, layer.mixer(normed, steps, group, held, rotation, adapted))
            wide = layer.up(layer.before_mlp(x), adapted)
            gated = silu(wide[:, : layer.width])
            gated *= wide[:, layer.width :]
            self._add(x, layer.down(gated, adapted))
        x = self._norm(x)
        return [x[rows] for rows, _ in steps]

    def logits(self, hidden: Array) -> Array:
        assert self._head is not None
        return project(hidden / self.config.logits_scaling, self._head)

    def _add(self, x: Array, change: Array) -> None:
        scale = self.config.residual_multiplier
        x += change if scale == 1 else change * scale
