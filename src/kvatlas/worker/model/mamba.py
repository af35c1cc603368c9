"""Mamba-2: a short causal convolution, and then a linear recurrence for each head.

state <- exp(dt * A) * state + dt * x (outer) B;    y = state . C + D * x
"""

import numpy as np

from kvatlas.cache import Step
from kvatlas.worker.model.config import Config
from kvatlas.worker.model.layers import Adapted, Linear, Norm, silu
from kvatlas.worker.model.weights import Array, Weights

_CHUNK = 64
_PAST = np.tri(_CHUNK, dtype=bool)


def state_size(config: Config) -> int:
    """A layer's state is the convolution's last inputs, followed by the heads' matrices."""
    return (config.mamba_d_conv - 1) * config.conv_width + config.mamba_width * config.mamba_d_state


class Mamba:
    def __init__(self, config: Config, weights: Weights, prefix: str) -> None:
        self._config = config
        width, conv, heads = config.mamba_width, config.conv_width, config.mamba_n_heads
        self.into = Linear(weights, config.hidden_size, {f"{prefix}.in_proj": width + conv + heads})
        self.out = Linear(weights, width, {f"{prefix}.out_proj": config.hidden_size})
        self._taps = weights.take(f"{prefix}.conv1d.weight", conv, 1, config.mamba_d_conv)[:, 0].T
        bias = f"{prefix}.conv1d.bias"
        self._conv_bias = (
            weights.take(bias, conv) if bias in weights else np.zeros(conv, np.float32)
        )
        self._dt_bias = weights.take(f"{prefix}.dt_bias", heads)
        self._decay = -np.exp(weights.take(f"{prefix}.A_log", heads))
        self._skip = weights.take(f"{prefix}.D", heads)
        self._norm = Norm(weights, f"{prefix}.norm", width, config.rms_norm_eps)

    def __call__(
        self, x: Array, steps: list[tuple[slice, Step]], group: int, slots: Array, adapted: Adapted
    ) -> Array:
        config = self._config
        cuts = [config.mamba_width, config.mamba_width + config.conv_width]
        gate, inputs, dt = np.split(self.into(x, adapted), cuts, axis=1)
        dt = np.clip(np.logaddexp(dt + self._dt_bias, np.float32(0)), *config.time_step_limit)
        mixed = np.empty_like(gate)
        remembered = (config.mamba_d_conv - 1) * config.conv_width
        for rows, step in steps:
            state = slots[step.pages[group][0]]
            if step.start == 0:
                state[:] = 0
            convolved = self._convolve(
                inputs[rows], state[:remembered].reshape(-1, config.conv_width)
            )
            for low in range(0, len(convolved), _CHUNK):
                chunk = slice(low, low + _CHUNK)
                mixed[rows][chunk] = self._scan(
                    convolved[chunk], dt[rows][chunk], state[remembered:]
                )
        return self.out(self._norm(mixed * silu(gate)), adapted)

    def _convolve(self, inputs: Array, last: Array) -> Array:
        count, padded = len(inputs), np.concatenate((last, inputs))
        last[:] = padded[count:]
        total = np.tile(self._conv_bias, (count, 1))
        for shift, tap in enumerate(self._taps):
            total += tap * padded[shift : shift + count]
        return silu(total)

    def _scan(self, inputs: Array, dt: Array, state: Array) -> Array:
        """The recurrence over a chunk, unrolled into products. Arrays lead with group and head."""
        config, count = self._config, len(inputs)
        groups, size = config.mamba_n_groups, config.mamba_d_state
        heads = config.mamba_n_heads // groups
        x = inputs[:, : config.mamba_width].reshape(count, groups, heads, -1).transpose(1, 2, 0, 3)
        b, c = (
            inputs[:, config.mamba_width :]
            .reshape(count, 2, groups, 1, size)
            .transpose(1, 2, 3, 0, 4)
        )
        state = state.reshape(groups, heads, -1, size)
        dt = dt.T.reshape(groups, heads, count, 1)
        faded = np.cumsum(dt * self._decay.reshape(groups, heads, 1, 1), axis=2, dtype=np.float64)
        between = np.where(_PAST[:count, :count], faded - faded.swapaxes(2, 3), -np.inf)
        kept, fed = np.exp(between.astype(np.float32)), x * dt
        since_start = np.exp(faded).astype(np.float32)
        y: Array = (c @ b.swapaxes(2, 3) * kept) @ fed + since_start * (c @ state.swapaxes(2, 3))
        y += self._skip.reshape(groups, heads, 1, 1) * x
        state *= since_start[:, :, -1:]
        state += (fed.swapaxes(2, 3) * kept[:, :, -1:]) @ b
        return y.transpose(2, 0, 1, 3).reshape(count, -1)
