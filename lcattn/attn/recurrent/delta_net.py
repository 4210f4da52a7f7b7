"""What a Gated DeltaNet layer does across tokens: a short convolution, and then the delta rule."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from lcattn.attn.recurrent import delta_rule
from lcattn.attn.recurrent.convolution import CausalConv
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
    of_ngrams: Any = None  # likewise, in a layer with n-gram embeddings


@dataclasses.dataclass(frozen=True)
class DeltaNet:
    """A `Recurrence` that gives [T, V, value size]."""

    conv: CausalConv
    num_key_heads: int
    key_dim: int

    def empty(self, inputs: DeltaInputs) -> State:
        channels, num_heads = inputs.qkv.shape[-1], inputs.g.shape[-1]
        value_dim = (channels - 2 * self.num_key_heads * self.key_dim) // num_heads
        matrices = jnp.zeros((num_heads, self.key_dim, value_dim), jnp.float32)
        return State(matrices, self.conv.empty(inputs.qkv))

    def extend(
        self, state: State, inputs: DeltaInputs, length: Any, positions: jax.Array | None = None
    ) -> tuple[jax.Array, State]:
        mixed, recent = self.conv.extend(state.recent, inputs.qkv, length, positions)
        tokens = delta_rule.without_padding(self._tokens(mixed, inputs), length)
        restarts = None if positions is None else positions == 0
        out, matrices = delta_rule.chunked(tokens, state.matrices, restarts, normalizes=True)
        return out, State(matrices, recent)

    def step(self, states: State, inputs: DeltaInputs) -> tuple[jax.Array, State]:
        mixed, recent = self.conv.step(states.recent, inputs.qkv)
        out, matrices = delta_rule.step(
            self._tokens(mixed, inputs), states.matrices, normalizes=True
        )
        return out, State(matrices, recent)

    def _tokens(self, mixed: jax.Array, inputs: DeltaInputs) -> Tokens:
        size, (length, num_heads) = self.num_key_heads * self.key_dim, inputs.g.shape
        q, k, v = jnp.split(mixed, [size, 2 * size], axis=1)
        q, k = (x.reshape(length, -1, self.key_dim) for x in (q, k))
        return Tokens(q, k, v.reshape(length, num_heads, -1), inputs.g, inputs.beta)
