"""A short causal convolution of each channel, and then SiLU. Its state is its last inputs."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from lcattn.attn.recurrent.delta_rule import without_padding
from lcattn.pallas_kernels.delta_rule.convolution import CHANNEL_MULTIPLE, convolve
from lcattn.pallas_kernels.delta_rule.inputs import Pieces, Steps
from lcattn.shapes import pad_axis


@dataclasses.dataclass(frozen=True)
class CausalConv:
    filters: jax.Array  # [taps, channels], with the newest token's tap last
    dilation: int = 1
    has_kernels: bool = False

    def whole(self, x: jax.Array, lens: Any, positions: jax.Array | None) -> jax.Array:
        after_zeros = jnp.pad(without_padding(x, lens), ((0, 0), (self._lags[0], 0), (0, 0)))
        return jax.nn.silu(self._sums(after_zeros, positions)).astype(x.dtype)

    def extend(
        self, x: jax.Array, states: jax.Array, pieces: Pieces
    ) -> tuple[jax.Array, jax.Array]:
        """All pieces side by side, since a state is just some inputs."""
        order, size = jnp.arange(len(x)), states.shape[1]

        def last_to_write(slots: jax.Array, before: Any) -> jax.Array:
            writes = (slots[:, None] == pieces.targets) | (slots[:, None] == pieces.snapshots)
            return jnp.where(writes & (pieces.lens > 0) & (order < before), order, -1).max(1)

        def continued(slots: jax.Array, writers: jax.Array, starts: jax.Array) -> jax.Array:
            """What `slots` hold after those pieces, which have begun with `starts`."""
            piece, at = writers[:, None], pieces.lens[writers, None] + jnp.arange(-size, 0)
            ends = jnp.where(at[..., None] < 0, starts[piece, at], x[piece, at])
            return jnp.where(piece[..., None] < 0, slots, ends)

        # A piece that is shorter than a state, and is continued in this step, is its chunk's first.
        stored, previous = states[pieces.sources], last_to_write(pieces.sources, order[:, None])
        recent = lax.optimization_barrier(continued(stored, previous, stored))
        states = continued(states, last_to_write(jnp.arange(len(states)), len(x)), recent)

        # The states' share is added apart: joining them to the tokens would copy those.
        own = self._sums(jnp.pad(x, ((0, 0), (size, 0), (0, 0))))
        of_states = self._sums(jnp.pad(recent, ((0, 0), (0, size), (0, 0))))
        of_states = pad_axis(lax.optimization_barrier(of_states), 1, x.shape[1])
        return jax.nn.silu(own + of_states).astype(x.dtype), states

    def step(self, x: jax.Array, states: jax.Array, steps: Steps) -> tuple[jax.Array, jax.Array]:
        if self.has_kernels and self.dilation == 1 and x.shape[1] % CHANNEL_MULTIPLE == 0:
            return convolve(x, states, steps, self.filters)
        lags, depths = jnp.arange(states.shape[1], -1, -1), steps.depths[:, None]
        in_step = x[jnp.arange(len(x))[:, None] - jnp.minimum(lags, depths)]
        stored = states[steps.sources[:, None], jnp.minimum(depths - lags, -1)]
        joined = jnp.where((lags <= depths)[..., None], in_step, stored)
        joined = lax.optimization_barrier(joined)  # Fused, XLA would copy all the states.
        # With no two targets alike, even among the idle rows, a GPU needs no atomic writes.
        targets = jnp.minimum(steps.targets, len(states) + jnp.arange(len(x)))
        states = states.at[targets].set(joined[:, 1:], mode="drop", unique_indices=True)
        return jax.nn.silu(self._sums(joined)[:, 0]).astype(x.dtype), states

    @property
    def _lags(self) -> range:
        return range((len(self.filters) - 1) * self.dilation, -1, -self.dilation)

    def _sums(self, x: jax.Array, positions: jax.Array | None = None) -> jax.Array:
        """For states and then the tokens [B, n, channels]. None sees past its position 0."""
        taps = [x[:, self._lags[0] - lag : x.shape[1] - lag] for lag in self._lags]
        if positions is not None:
            pairs = zip(self._lags, taps, strict=True)
            taps = [jnp.where(positions[..., None] >= lag, tap, 0) for lag, tap in pairs]
        weights = jnp.float32(self.filters)
        return jnp.asarray(sum(tap * weight for tap, weight in zip(taps, weights, strict=True)))
