"""Grouped-query attention over paged keys and values."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvatlas.cache import Step
from kvatlas.worker.model.config import Config, Rope
from kvatlas.worker.model.layers import Adapted, Linear, Norm
from kvatlas.worker.model.weights import Array, Weights

_TILE = 64
"""Queries are taken so many at a time, which bounds memory and skips most of the masked half."""
_FUTURE = np.triu(np.full((_TILE, _TILE), -np.inf, np.float32), 1)


class Rotation(NamedTuple):
    cos: Array
    sin: Array

    def apply(self, heads: Array) -> Array:
        """To an array of tokens, heads and dimensions."""
        half = heads.shape[-1] // 2
        low, high = heads[..., :half], heads[..., half:]
        turned = (low * self.cos - high * self.sin, high * self.cos + low * self.sin)
        return np.concatenate(turned, axis=-1)


class Rotary:
    def __init__(self, rope: Rope, size: int) -> None:
        # Models are trained on angles in float32, whose rounding matters at large positions.
        exponents = np.arange(0, size, 2, dtype=np.float32) / np.float32(size)
        speeds = 1 / (rope.rope_theta ** exponents.astype(np.float64)).astype(np.float32)
        if rope.rope_type == "linear":
            speeds = speeds / rope.factor
        elif rope.rope_type == "llama3":  # slow rotations are stretched, and fast ones kept
            turns = rope.original_max_position_embeddings * speeds / (2 * np.pi)
            kept = np.interp(turns, [rope.low_freq_factor, rope.high_freq_factor], [0, 1])
            speeds = speeds * (kept + (1 - kept) / rope.factor)
        self._speeds = speeds.astype(np.float32)

    def at(self, positions: NDArray[np.intp]) -> Rotation:
        angles = positions.astype(np.float32)[:, None, None] * self._speeds
        return Rotation(np.cos(angles), np.sin(angles))


class Attention:
    def __init__(self, config: Config, weights: Weights, prefix: str, window: int | None) -> None:
        self._heads, self._kv_heads = config.num_attention_heads, config.num_key_value_heads
        self._size, self._scale, self._window = config.head_dim, config.attention_multiplier, window
        queries, keys = self._heads * self._size, self._kv_heads * self._size
        sizes = {f"{prefix}.q_proj": queries, f"{prefix}.k_proj": keys, f"{prefix}.v_proj": keys}
        self.into = Linear(weights, config.hidden_size, sizes)
        self.out = Linear(weights, queries, {f"{prefix}.o_proj": config.hidden_size})
        self._norms = [
            Norm(weights, f"{prefix}.{name}", self._size, config.rms_norm_eps)
            for name in (("q_norm", "k_norm") if config.model_type == "qwen3" else ())
        ]

    def __call__(
        self,
        x: Array,
        steps: list[tuple[slice, Step]],
        group: int,
        pages: Array,
        rotation: Rotation | None,
        adapted: Adapted,
    ) -> Array:
        """`pages` has the axes: key or value, head, page, token, dimension."""
        heads = self.into(x, adapted).reshape(len(x), -1, self._size)
        queries, both = heads[:, : self._heads], heads[:, self._heads :]
        keys = both[:, : self._kv_heads]
        for norm, part in zip(self._norms, (queries, keys), strict=False):
            part[:] = norm(part)
        if rotation is not None:
            turned = heads[:, : self._heads + self._kv_heads]
            turned[:] = rotation.apply(turned)
        queries *= self._scale
        both = both.reshape(len(x), 2, self._kv_heads, self._size).transpose(1, 2, 0, 3)
        mixed, block = np.empty(queries.shape, np.float32), pages.shape[3]
        for rows, step in steps:
            table = step.pages[group]
            blocks, offsets = np.divmod(np.arange(step.start, step.end), block)
            pages[:, :, table[blocks], offsets] = both[:, :, rows]
            first = self._first_seen(step.start) // block
            seen = pages.take(table[first:], axis=2).reshape(2, self._kv_heads, -1, self._size)
            for low in range(rows.start, rows.stop, _TILE):
                tile = slice(low, min(low + _TILE, rows.stop))
                position = step.start + low - rows.start
                mixed[tile] = self._attend(queries[tile], position, seen, first * block)
        return self.out(mixed.reshape(len(x), -1), adapted)

    def _first_seen(self, position: int) -> int:
        return 0 if self._window is None else max(0, position + 1 - self._window)

    def _attend(self, queries: Array, position: int, seen: Array, offset: int) -> Array:
        """The queries begin at `position`, and the keys and values in `seen` at `offset`."""
        count, first = len(queries), self._first_seen(position)
        keys, values = seen[:, :, first - offset : position + count - offset]
        grouped = queries.transpose(1, 0, 2).reshape(self._kv_heads, -1, self._size)
        scores = grouped @ keys.transpose(0, 2, 1)
        if count > 1:
            by_query = scores.reshape(self._heads, count, -1)
            by_query[:, :, -count:] += _FUTURE[:count, :count]
            if self._window is not None:
                ages = position + np.arange(count)[:, None] - np.arange(first, position + count)
                by_query[:, ages >= self._window] = -np.inf
        scores -= scores.max(axis=-1, keepdims=True)
        np.exp(scores, out=scores)
        mixed: Array = scores @ values / scores.sum(axis=-1, keepdims=True)
        return mixed.reshape(self._heads, count, self._size).transpose(1, 0, 2)
