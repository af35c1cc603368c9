"""The layers that all architectures share. Activations have one row for each token of a batch."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from kvatlas.worker.model.weights import Array, Weights

LoraWeights = Mapping[str, tuple[Array, Array]]
"""An adapter's matrices A and B, by the name of their projection. B includes the scale."""

LoraRows = Sequence[tuple[slice, LoraWeights]]
"""The ranges of a batch's rows that use an adapter, each with its adapter."""

# For a product of two matrices, BLAS first repacks all the weights. That takes about as long as
# this many products with a vector.
_MAX_VECTOR_ROWS = 3


class Projection(NamedTuple):
    """One of a merged layer's projections, and its columns in the layer's output."""

    name: str
    columns: slice


class MergedLinear:
    """Computes one or more projections of the same input in a single product."""

    def __init__(self, weights: Weights, inputs: int, outputs: Mapping[str, int]) -> None:
        matrices = [weights.take(f"{name}.weight", size, inputs) for name, size in outputs.items()]
        self.matrix = np.concatenate(matrices) if len(matrices) > 1 else matrices[0]
        self.projections: list[Projection] = []
        self._bias: Array | None = None
        for name, size in outputs.items():
            start = self.projections[-1].columns.stop if self.projections else 0
            self.projections.append(Projection(name, slice(start, start + size)))
            if f"{name}.bias" in weights:
                if self._bias is None:
                    self._bias = np.zeros(len(self.matrix), np.float32)
                self._bias[start : start + size] = weights.take(f"{name}.bias", size)

    def __call__(self, x: Array, lora_rows: LoraRows) -> Array:
        y = project(x, self.matrix)
        if self._bias is not None:
            y += self._bias
        for rows, lora in lora_rows:
            for name, columns in self.projections:
                if name in lora:
                    lora_a, lora_b = lora[name]
                    y[rows, columns] += x[rows] @ lora_a.T @ lora_b.T
        return y


def project(x: Array, matrix: Array) -> Array:
    """Return `x @ matrix.T`, computed row by row where that is faster."""
    if len(x) <= _MAX_VECTOR_ROWS:
        columns: Array = np.matmul(matrix, x[:, :, None])
        return columns[:, :, 0]
    return x @ matrix.T


class RmsNorm:
    """Applies RMSNorm over the last axis."""

    def __init__(self, weights: Weights, name: str, size: int, eps: float) -> None:
        self._weight = weights.take(f"{name}.weight", size)
        self._eps = eps

    def __call__(self, x: Array) -> Array:
        squares = np.einsum("...i,...i->...", x, x)[..., None]
        y: Array = x / np.sqrt(squares / x.shape[-1] + self._eps)
        y *= self._weight
        return y


def silu(x: Array) -> Array:
    y = np.negative(x)
    with np.errstate(over="ignore"):  # An overflow gives x / inf, which is the right limit.
        np.exp(y, out=y)
    y += 1
    return np.divide(x, y, out=y)
