"""A short causal convolution of each channel, and then SiLU. Its state is its last inputs."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from lcattn.attn.recurrent.delta_rule import without_padding
from lcattn.pallas_kernels.delta_rule.inputs import Pieces, Steps


@dataclasses.dataclass(frozen=True)
class CausalConv:
    filters: jax.Array  # [taps, channels], with the newest token's tap last
    dilation: int = 1

    def whole(self, x: jax.Array, lens: Any, positions: jax.Array | None) -> jax.Array:
        after_zeros = jnp.pad(without_padding(x, lens), ((0, 0), (self._lags[0], 0), (0, 0)))
        return jax.vmap(self._convolved)(after_zeros, positions)

    def extend(
        self, x: jax.Array, states: jax.Array, pieces: Pieces
    ) -> tuple[jax.Array, jax.Array]:
        """All pieces side by side, since a state is just some inputs."""
        order, size = jnp.arange(len(x)), states.shape[1]

        def last_to_write(slots: jax.Array, before: jax.Array) -> jax.Array:
            writes = (slots[:, None] == pieces.targets) | (slots[:, None] == pieces.snapshots)
            return jnp.where(writes & (pieces.lens > 0) & (order < before), order, -1).max(1)

        def ends(recent: jax.Array) -> jax.Array:
            last = (pieces.lens[:, None] + jnp.arange(size))[..., None]
            return jnp.take_along_axis(jnp.concatenate([recent, x], axis=1), last, axis=1)

        # A piece that is shorter than a state, and is continued in this step, is its chunk's first.
        stored, previous = states[pieces.sources], last_to_write(pieces.sources, order[:, None])
        recent = jnp.where(previous[:, None, None] < 0, stored, ends(stored)[previous])
        recent = lax.optimization_barrier(recent)
        for slots in (pieces.targets, pieces.snapshots):
            slots = jnp.where(last_to_write(slots, jnp.int32(len(x))) == order, slots, len(states))
            states = states.at[slots].set(ends(recent), mode="drop")
        return jax.vmap(self._convolved)(jnp.concatenate([recent, x], axis=1)), states

    def step(self, x: jax.Array, states: jax.Array, steps: Steps) -> tuple[jax.Array, jax.Array]:
        lags, depths = jnp.arange(states.shape[1], -1, -1), steps.depths[:, None]
        in_step = x[jnp.arange(len(x))[:, None] - jnp.minimum(lags, depths)]
        stored = states[steps.sources[:, None], jnp.minimum(depths - lags, -1)]
        joined = jnp.where((lags <= depths)[..., None], in_step, stored)
        joined = lax.optimization_barrier(joined)  # Fused, XLA would copy all the states.
        states = states.at[steps.targets].set(joined[:, 1:], mode="drop")
        return jax.vmap(self._convolved)(joined)[:, 0], states

    @property
    def _lags(self) -> range:
        return range((len(self.filters) - 1) * self.dilation, -1, -self.dilation)

    def _convolved(self, x: jax.Array, positions: jax.Array | None = None) -> jax.Array:
        """For a state and then the tokens [n, channels]. None sees past its position 0."""
        taps = [x[self._lags[0] - lag : len(x) - lag] for lag in self._lags]
        if positions is not None:
            pairs = zip(self._lags, taps, strict=True)
            taps = [jnp.where(positions[:, None] >= lag, tap, 0) for lag, tap in pairs]
        weighted = (
            tap * weight for tap, weight in zip(taps, jnp.float32(self.filters), strict=True)
        )
        return jax.nn.silu(sum(weighted)).astype(x.dtype)
