"""The built-in models, whose seeded random weights need no download.

Their output is meaningless, but it depends on every earlier token. The hybrid has large weights and
a slow decay, so that a stale recurrent state still changes the logits hundreds of tokens later.
"""

import string
import zlib
from typing import Any

import numpy as np

from kvatlas.tokenization.bytewise import TURN_END
from kvatlas.worker.model.weights import Array

_SHARED = {
    "vocab_size": 49_152,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 32_768,
    "eos_token_id": TURN_END,
}
CONFIGS: dict[str, dict[str, Any]] = {
    "tiny": {**_SHARED, "model_type": "llama", "num_hidden_layers": 2},
    "tiny-hybrid": {
        **_SHARED,
        "model_type": "granitemoehybrid",
        "num_hidden_layers": 3,
        "layer_types": ["mamba", "attention", "mamba"],
        "position_embedding_type": "rope",
        "attention_multiplier": 32**-0.5,
        "num_local_experts": 0,
        "shared_intermediate_size": 128,
        "mamba_n_heads": 4,
        "mamba_d_state": 16,
    },
}
GENERATION_CONFIG = {"max_new_tokens": 64}
"""The built-in models never end a turn by themselves, so this limits their chats."""

_OUTPUT_TOKENS = list((string.ascii_lowercase + " ").encode())
_RESIDUAL_PROJECTIONS = ("o_proj", "down_proj", "out_proj", "output_linear")


class RandomWeights:
    """Generates each tensor that a model asks for, seeded by the tensor's name.

    The residual stream's first dimension is held at 1, and the LM head uses it to suppress all
    tokens but letters and spaces. The output is therefore text that tokenizes back to itself.
    """

    def __contains__(self, name: str) -> bool:
        return name.endswith((".weight", "conv1d.bias"))

    def take(self, name: str, *shape: int) -> Array:
        # NumPy promises never to change what RandomState draws.
        uniform = np.random.RandomState(zlib.crc32(name.encode())).random_sample(shape)
        if name.endswith("A_log"):
            return np.log(np.geomspace(0.002, 0.2, shape[0])).astype(np.float32)
        if name.endswith("dt_bias"):
            return (uniform - 2).astype(np.float32)
        if len(shape) == 1:
            offset = -0.5 if name.endswith("bias") else 0.5
            return (uniform + offset).astype(np.float32)
        deviation = 1.0 if name.startswith("embed") else 1.5 / shape[-1] ** 0.5
        values = (uniform.astype(np.float32) - 0.5) * (12**0.5 * deviation)
        if name.startswith("embed"):
            values[:, 0] = 1
        elif name.startswith("lm_head"):
            values[:, 0] = -80
            values[_OUTPUT_TOKENS, 0] = 0
        elif name.removesuffix(".weight").endswith(_RESIDUAL_PROJECTIONS):
            values[0] = 0
        return values
