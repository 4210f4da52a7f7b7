"""A short causal convolution of each channel, and then SiLU. Its state is its last inputs."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from lcattn.attn.recurrent.delta_rule import without_padding


@dataclasses.dataclass(frozen=True)
class CausalConv:
    filters: jax.Array  # [taps, channels], with the newest token's tap last
    dilation: int = 1

    def empty(self, x: jax.Array) -> jax.Array:
        return jnp.zeros((self._lags[0], x.shape[-1]), x.dtype)

    def extend(
        self, recent: jax.Array, x: jax.Array, length: Any, positions: jax.Array | None = None
    ) -> tuple[jax.Array, jax.Array]:
        joined = jnp.concatenate([recent, without_padding(x, length)])
        taps = [joined[len(recent) - lag :][: len(x)] for lag in self._lags]
        if positions is not None:
            taps = [
                jnp.where(positions[:, None] >= lag, tap, 0)
                for lag, tap in zip(self._lags, taps, strict=True)
            ]
        return self._mixed(taps), lax.dynamic_slice_in_dim(joined, length, len(recent))

    def step(self, recent: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        joined = jnp.concatenate([recent, x[:, None]], axis=1)
        return self._mixed([joined[:, -1 - lag] for lag in self._lags]), joined[:, 1:]

    @property
    def _lags(self) -> range:
        return range((len(self.filters) - 1) * self.dilation, -1, -self.dilation)

    def _mixed(self, taps: list[jax.Array]) -> jax.Array:
        pairs = zip(taps, self.filters.astype(jnp.float32), strict=True)
        return jax.nn.silu(sum(x * weight for x, weight in pairs)).astype(taps[0].dtype)
