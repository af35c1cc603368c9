"""What all architectures are built from. Activations have a row for each token of a batch."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from kvatlas.worker.model.weights import Array, Weights

Lora = Mapping[str, tuple[Array, Array]]
"""By a projection's name, the two factors of its change. The second includes the scale."""

Adapted = Sequence[tuple[slice, Lora]]
"""The rows of a batch that have an adapter."""

# BLAS repacks the whole matrix for a product of matrices, which takes as long as so many vectors.
_VECTORS = 3


class Part(NamedTuple):
    name: str
    columns: slice


class Linear:
    """One or more projections of the same input, side by side."""

    def __init__(self, weights: Weights, inputs: int, outputs: Mapping[str, int]) -> None:
        matrices = [weights.take(f"{name}.weight", size, inputs) for name, size in outputs.items()]
        self.matrix = np.concatenate(matrices) if len(matrices) > 1 else matrices[0]
        self.parts: list[Part] = []
        self._bias: Array | None = None
        for name, size in outputs.items():
            start = self.parts[-1].columns.stop if self.parts else 0
            self.parts.append(Part(name, slice(start, start + size)))
            if f"{name}.bias" in weights:
                if self._bias is None:
                    self._bias = np.zeros(len(self.matrix), np.float32)
                self._bias[start : start + size] = weights.take(f"{name}.bias", size)

    def __call__(self, x: Array, adapted: Adapted) -> Array:
        y = project(x, self.matrix)
        if self._bias is not None:
            y += self._bias
        for rows, lora in adapted:
            for name, columns in self.parts:
                if (factors := lora.get(name)) is not None:
                    y[rows, columns] += x[rows] @ factors[0].T @ factors[1].T
        return y


def project(x: Array, matrix: Array) -> Array:
    if len(x) <= _VECTORS:
        columns: Array = np.matmul(matrix, x[:, :, None])
        return columns[:, :, 0]
    return x @ matrix.T


class Norm:
    """RMSNorm over the last axis."""

    def __init__(self, weights: Weights, name: str, size: int, eps: float) -> None:
        self._weight, self._eps = weights.take(f"{name}.weight", size), eps

    def __call__(self, x: Array) -> Array:
        squares = np.einsum("...i,...i->...", x, x)[..., None]
        y: Array = x / np.sqrt(squares / x.shape[-1] + self._eps)
        y *= self._weight
        return y


def silu(x: Array) -> Array:
    y = np.negative(x)
    with np.errstate(over="ignore"):  # x / inf is the right limit
        np.exp(y, out=y)
    y += 1
    return np.divide(x, y, out=y)
