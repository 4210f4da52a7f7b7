"""What a Gated DeltaNet layer does across tokens: a short convolution, and then the delta rule."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from lcattn.attn.recurrent import delta_rule
from lcattn.attn.recurrent.delta_rule import Tokens


class DeltaInputs(NamedTuple):
    """For the heads of one device."""

    qkv: jax.Array  # [..., channels]: all of q, then k, then v, before the convolution
    g: jax.Array  # [..., V]
    beta: jax.Array


class State(NamedTuple):
    """All that a sequence carries. A layer's cache has a first axis of slots."""

    matrices: Any  # [V, key size, value size], in float32
    recent: Any  # [taps - 1, channels]: the convolution's last inputs


@dataclasses.dataclass(frozen=True)
class DeltaNet:
    filters: jax.Array  # [taps, channels], with the newest token's tap last
    num_key_heads: int
    key_dim: int

    def whole(self, inputs: DeltaInputs, length: Any, positions: jax.Array | None) -> jax.Array:
        """A sequence from its start. Where its `positions` [T] return to 0, another one starts."""
        (_, channels), (_, num_heads) = inputs.qkv.shape, inputs.g.shape
        value_dim = (channels - 2 * self.num_key_heads * self.key_dim) // num_heads
        empty = State(
            jnp.zeros((num_heads, self.key_dim, value_dim), jnp.float32),
            jnp.zeros((len(self.filters) - 1, channels), inputs.qkv.dtype),
        )
        return self.extend(empty, inputs, len(inputs.g) if length is None else length, positions)[0]

    def extend(
        self, state: State, inputs: DeltaInputs, length: Any, positions: jax.Array | None = None
    ) -> tuple[jax.Array, State]:
        """Continues one sequence by the first `length` of T tokens, and gives [T, V, size]."""
        inputs, size = delta_rule.without_padding(inputs, length), len(inputs.g)
        joined = jnp.concatenate([state.recent, inputs.qkv])
        taps = [joined[n : n + size] for n in range(len(self.filters))]
        if positions is not None:
            taps = [
                jnp.where(positions[:, None] >= len(taps) - 1 - n, x, 0) for n, x in enumerate(taps)
            ]
        restarts = None if positions is None else positions == 0
        tokens = self._tokens(taps, inputs)
        out, matrices = delta_rule.chunked(tokens, state.matrices, restarts, normalizes=True)
        return out, State(matrices, lax.dynamic_slice_in_dim(joined, length, len(state.recent)))

    def step(self, states: State, inputs: DeltaInputs) -> tuple[jax.Array, State]:
        """Continues each of several sequences by one token."""
        joined = jnp.concatenate([states.recent, inputs.qkv[:, None]], axis=1)
        tokens = self._tokens(list(joined.swapaxes(0, 1)), inputs)
        out, matrices = delta_rule.step(tokens, states.matrices, normalizes=True)
        return out, State(matrices, joined[:, 1:])

    def _tokens(self, taps: list[jax.Array], inputs: DeltaInputs) -> Tokens:
        mixed = sum(
            x * weight for x, weight in zip(taps, self.filters.astype(jnp.float32), strict=True)
        )
        size, (length, num_heads) = self.num_key_heads * self.key_dim, inputs.g.shape
        q, k, v = jnp.split(jax.nn.silu(mixed).astype(inputs.qkv.dtype), [size, 2 * size], axis=1)
        q, k = (x.reshape(length, -1, self.key_dim) for x in (q, k))
        return Tokens(q, k, v.reshape(length, num_heads, -1), inputs.g, inputs.beta)
