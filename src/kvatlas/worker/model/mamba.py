"""The Mamba-2 layer, which is a short causal convolution followed by a recurrence for each head.

For each token, the recurrence computes:

    state = exp(dt * A) * state + dt * outer(x, B)
    y = state @ C + D * x
"""

import numpy as np

from kvatlas.cache import Step
from kvatlas.worker.model.config import ModelConfig
from kvatlas.worker.model.layers import LoraRows, MergedLinear, RmsNorm, silu
from kvatlas.worker.model.weights import Array, Weights

_CHUNK_TOKENS = 64
_CAUSAL = np.tri(_CHUNK_TOKENS, dtype=bool)


def state_size(config: ModelConfig) -> int:
    """Return a layer's state size: the convolution's last inputs, then the heads' matrices."""
    return (config.mamba_d_conv - 1) * config.conv_width + config.mamba_width * config.mamba_d_state


class Mamba:
    """One Mamba-2 layer."""

    def __init__(self, config: ModelConfig, weights: Weights, prefix: str) -> None:
        self._config = config
        width = config.mamba_width
        conv = config.conv_width
        heads = config.mamba_n_heads
        self.in_proj = MergedLinear(
            weights, config.hidden_size, {f"{prefix}.in_proj": width + conv + heads}
        )
        self.out_proj = MergedLinear(weights, width, {f"{prefix}.out_proj": config.hidden_size})
        self._conv_taps = weights.take(f"{prefix}.conv1d.weight", conv, 1, config.mamba_d_conv)[
            :, 0
        ].T
        bias = f"{prefix}.conv1d.bias"
        self._conv_bias = (
            weights.take(bias, conv) if bias in weights else np.zeros(conv, np.float32)
        )
        self._dt_bias = weights.take(f"{prefix}.dt_bias", heads)
        self._a = -np.exp(weights.take(f"{prefix}.A_log", heads))
        self._d = weights.take(f"{prefix}.D", heads)
        self._norm = RmsNorm(weights, f"{prefix}.norm", width, config.rms_norm_eps)

    def __call__(
        self,
        x: Array,
        steps: list[tuple[slice, Step]],
        group: int,
        slots: Array,
        lora_rows: LoraRows,
    ) -> Array:
        """Advance each step's state in `slots`, and return the layer's output.

        `steps` pairs each step with its rows of `x`, and `group` is the layer's cache group.
        """
        config = self._config
        splits = [config.mamba_width, config.mamba_width + config.conv_width]
        gate, inputs, dt = np.split(self.in_proj(x, lora_rows), splits, axis=1)
        dt = np.clip(np.logaddexp(dt + self._dt_bias, np.float32(0)), *config.time_step_limit)
        output = np.empty_like(gate)
        conv_state_size = (config.mamba_d_conv - 1) * config.conv_width
        for rows, step in steps:
            state = slots[step.pages[group][0]]
            if step.start == 0:
                state[:] = 0
            convolved = self._convolve(
                inputs[rows], state[:conv_state_size].reshape(-1, config.conv_width)
            )
            for low in range(0, len(convolved), _CHUNK_TOKENS):
                chunk = slice(low, low + _CHUNK_TOKENS)
                output[rows][chunk] = self._scan(
                    convolved[chunk], dt[rows][chunk], state[conv_state_size:]
                )
        return self.out_proj(self._norm(output * silu(gate)), lora_rows)

    def _convolve(self, inputs: Array, conv_state: Array) -> Array:
        """Convolve the inputs, and keep the last few of them in `conv_state`."""
        count = len(inputs)
        padded = np.concatenate((conv_state, inputs))
        conv_state[:] = padded[count:]
        total = np.tile(self._conv_bias, (count, 1))
        for shift, tap in enumerate(self._conv_taps):
            total += tap * padded[shift : shift + count]
        return silu(total)

    def _scan(self, inputs: Array, dt: Array, state: Array) -> Array:
        """Run the recurrence over one chunk as matrix products, and update `state` in place.

        The first two axes of the intermediate arrays are Mamba's group and the head within it.
        """
        config = self._config
        count = len(inputs)
        groups = config.mamba_n_groups
        size = config.mamba_d_state
        heads = config.mamba_n_heads // groups
        x = inputs[:, : config.mamba_width].reshape(count, groups, heads, -1).transpose(1, 2, 0, 3)
        b, c = (
            inputs[:, config.mamba_width :]
            .reshape(count, 2, groups, 1, size)
            .transpose(1, 2, 3, 0, 4)
        )
        state = state.reshape(groups, heads, -1, size)
        dt = dt.T.reshape(groups, heads, count, 1)
        log_decay = np.cumsum(dt * self._a.reshape(groups, heads, 1, 1), axis=2, dtype=np.float64)
        pair_log_decay = np.where(
            _CAUSAL[:count, :count], log_decay - log_decay.swapaxes(2, 3), -np.inf
        )
        pair_decay = np.exp(pair_log_decay.astype(np.float32))
        scaled_x = x * dt
        state_decay = np.exp(log_decay).astype(np.float32)
        y: Array = (c @ b.swapaxes(2, 3) * pair_decay) @ scaled_x + state_decay * (
            c @ state.swapaxes(2, 3)
        )
        y += self._d.reshape(groups, heads, 1, 1) * x
        state *= state_decay[:, :, -1:]
        state += (scaled_x.swapaxes(2, 3) * pair_decay[:, :, -1:]) @ b
        return y.transpose(2, 0, 1, 3).reshape(count, -1)
