"""Reads a model's tensors from safetensors files."""

from collections.abc import Iterable
from pathlib import Path
from typing import Protocol

import numpy as np
import safetensors
from numpy.typing import NDArray

Array = NDArray[np.float32]

_NUMPY_TYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2"}


class Weights(Protocol):
    """A source of tensors, which have the checkpoint's names without the leading `model.`."""

    def __contains__(self, name: str) -> bool: ...
    def take(self, name: str, *shape: int) -> Array: ...


class StoredWeights:
    """Holds a checkpoint's tensors. Taking a tensor converts it to float32, and removes it."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._stored = {}
        for path in paths:
            try:
                tensors = safetensors.deserialize(path.read_bytes())  # type: ignore[no-untyped-call]
            except (OSError, safetensors.SafetensorError) as error:
                raise ValueError(f"{path.name} is damaged or incomplete: {error}") from None
            for name, tensor in tensors:
                name = name.removeprefix("base_model.model.").removeprefix("model.")
                self._stored[name] = tensor

    def __contains__(self, name: str) -> bool:
        return name in self._stored

    def unused_names(self) -> list[str]:
        return sorted(self._stored)

    def take(self, name: str, *shape: int) -> Array:
        """Remove and return a tensor, or raise ValueError. In `shape`, -1 matches any size."""
        tensor = self._stored.pop(name, None)
        if tensor is None:
            raise ValueError(f"its weights lack {name}")
        found = tuple(tensor["shape"])
        if len(found) != len(shape) or any(
            needed not in (size, -1) for size, needed in zip(found, shape, strict=True)
        ):
            raise ValueError(f"{name} has the shape {found}, where the model needs {shape}")
        if tensor["dtype"] not in _NUMPY_TYPES:
            raise ValueError(f"{name} has the type {tensor['dtype']}, which is not supported")
        values = np.frombuffer(tensor["data"], _NUMPY_TYPES[tensor["dtype"]]).reshape(found)
        if tensor["dtype"] == "BF16":  # A bfloat16 is the upper half of a float32.
            return np.left_shift(values, 16, dtype=np.uint32).view(np.float32)
        return values.astype(np.float32)
