"""Grouped-query attention over paged keys and values, with rotary position embeddings."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvatlas.cache import Step
from kvatlas.worker.model.config import ModelConfig, RopeConfig
from kvatlas.worker.model.layers import LoraRows, MergedLinear, RmsNorm
from kvatlas.worker.model.weights import Array, Weights

_QUERY_TILE = 64
"""Queries are taken this many at a time, which bounds memory and skips most masked scores."""
_CAUSAL_MASK = np.triu(np.full((_QUERY_TILE, _QUERY_TILE), -np.inf, np.float32), 1)


class Rotation(NamedTuple):
    """The RoPE rotation for each token of a batch."""

    cos: Array
    sin: Array

    def apply(self, heads: Array) -> Array:
        """Rotate an array whose axes are token, head and dimension."""
        half = heads.shape[-1] // 2
        low, high = heads[..., :half], heads[..., half:]
        rotated = (low * self.cos - high * self.sin, high * self.cos + low * self.sin)
        return np.concatenate(rotated, axis=-1)


class RotaryEmbedding:
    """Computes RoPE rotations, with no scaling, linear scaling or the scaling of Llama 3."""

    def __init__(self, rope: RopeConfig, size: int) -> None:
        # Models are trained on angles in float32, whose rounding matters at large positions.
        exponents = np.arange(0, size, 2, dtype=np.float32) / np.float32(size)
        frequencies = 1 / (rope.rope_theta ** exponents.astype(np.float64)).astype(np.float32)
        if rope.rope_type == "linear":
            frequencies = frequencies / rope.factor
        elif rope.rope_type == "llama3":  # Only the low frequencies are scaled.
            turns = rope.original_max_position_embeddings * frequencies / (2 * np.pi)
            unscaled_share = np.interp(turns, [rope.low_freq_factor, rope.high_freq_factor], [0, 1])
            frequencies = frequencies * (unscaled_share + (1 - unscaled_share) / rope.factor)
        self._frequencies = frequencies.astype(np.float32)

    def at(self, positions: NDArray[np.intp]) -> Rotation:
        angles = positions.astype(np.float32)[:, None, None] * self._frequencies
        return Rotation(np.cos(angles), np.sin(angles))


class Attention:
    """One attention layer. With a `window`, a token sees that many tokens, itself included."""

    def __init__(
        self, config: ModelConfig, weights: Weights, prefix: str, window: int | None
    ) -> None:
        self._heads = config.num_attention_heads
        self._kv_heads = config.num_key_value_heads
        self._head_dim = config.head_dim
        self._scale = config.attention_multiplier
        self._window = window
        q_size = self._heads * self._head_dim
        kv_size = self._kv_heads * self._head_dim
        sizes = {
            f"{prefix}.q_proj": q_size,
            f"{prefix}.k_proj": kv_size,
            f"{prefix}.v_proj": kv_size,
        }
        self.in_proj = MergedLinear(weights, config.hidden_size, sizes)
        self.out_proj = MergedLinear(weights, q_size, {f"{prefix}.o_proj": config.hidden_size})
        self._qk_norms = [
            RmsNorm(weights, f"{prefix}.{name}", self._head_dim, config.rms_norm_eps)
            for name in (("q_norm", "k_norm") if config.model_type == "qwen3" else ())
        ]

    def __call__(
        self,
        x: Array,
        steps: list[tuple[slice, Step]],
        group: int,
        pages: Array,
        rotation: Rotation | None,
        lora_rows: LoraRows,
    ) -> Array:
        """Write the batch's keys and values to their pages, and return the layer's output.

        `steps` pairs each step with its rows of `x`, and `group` is the layer's cache group. The
        axes of `pages` are key or value, head, page, token and dimension.
        """
        heads = self.in_proj(x, lora_rows).reshape(len(x), -1, self._head_dim)
        queries = heads[:, : self._heads]
        kv = heads[:, self._heads :]
        keys = kv[:, : self._kv_heads]
        for norm, part in zip(self._qk_norms, (queries, keys), strict=False):
            part[:] = norm(part)
        if rotation is not None:
            rotated = heads[:, : self._heads + self._kv_heads]
            rotated[:] = rotation.apply(rotated)
        queries *= self._scale
        kv = kv.reshape(len(x), 2, self._kv_heads, self._head_dim).transpose(1, 2, 0, 3)
        output = np.empty(queries.shape, np.float32)
        block_size = pages.shape[3]
        for rows, step in steps:
            table = step.pages[group]
            blocks, offsets = np.divmod(np.arange(step.start, step.end), block_size)
            pages[:, :, table[blocks], offsets] = kv[:, :, rows]
            first_block = self._window_start(step.start) // block_size
            visible_kv = pages.take(table[first_block:], axis=2).reshape(
                2, self._kv_heads, -1, self._head_dim
            )
            for low in range(rows.start, rows.stop, _QUERY_TILE):
                tile = slice(low, min(low + _QUERY_TILE, rows.stop))
                position = step.start + low - rows.start
                output[tile] = self._attend(
                    queries[tile], position, visible_kv, first_block * block_size
                )
        return self.out_proj(output.reshape(len(x), -1), lora_rows)

    def _window_start(self, position: int) -> int:
        """Return the first position that the token at `position` attends to."""
        return 0 if self._window is None else max(0, position + 1 - self._window)

    def _attend(self, queries: Array, position: int, visible_kv: Array, offset: int) -> Array:
        """Attend for queries that begin at `position`. The keys and values begin at `offset`."""
        count = len(queries)
        first = self._window_start(position)
        keys, values = visible_kv[:, :, first - offset : position + count - offset]
        grouped = queries.transpose(1, 0, 2).reshape(self._kv_heads, -1, self._head_dim)
        scores = grouped @ keys.transpose(0, 2, 1)
        if count > 1:
            by_query = scores.reshape(self._heads, count, -1)
            by_query[:, :, -count:] += _CAUSAL_MASK[:count, :count]
            if self._window is not None:
                ages = position + np.arange(count)[:, None] - np.arange(first, position + count)
                by_query[:, ages >= self._window] = -np.inf
        scores -= scores.max(axis=-1, keepdims=True)
        np.exp(scores, out=scores)
        output: Array = scores @ values / scores.sum(axis=-1, keepdims=True)
        return output.reshape(self._heads, count, self._head_dim).transpose(1, 0, 2)
