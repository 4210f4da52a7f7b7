"""What a Gated DeltaNet layer does across tokens: a short convolution, and then the delta rule."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from lcattn.attn.recurrent.convolution import CausalConv
from lcattn.attn.recurrent.delta_rule import DeltaRule
from lcattn.pallas_kernels.delta_rule.inputs import Pieces, Steps, Tokens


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
    """A `Recurrence` that gives [..., V, value size]."""

    conv: CausalConv
    rule: DeltaRule
    num_key_heads: int
    key_dim: int

    def whole(self, inputs: DeltaInputs, lens: Any, positions: jax.Array | None) -> jax.Array:
        tokens = self._tokens(self.conv.whole(inputs.qkv, lens, positions), inputs)
        batch, _, num_heads, value_dim = tokens.v.shape
        states = jnp.zeros((batch, num_heads, self.key_dim, value_dim), jnp.float32)
        return self.rule.whole(tokens, states, lens, None if positions is None else positions == 0)[
            0
        ]

    def extend(self, inputs: DeltaInputs, states: State, pieces: Pieces) -> tuple[jax.Array, State]:
        mixed, recent = self.conv.extend(inputs.qkv, states.recent, pieces)
        out, matrices = self.rule.extend(self._tokens(mixed, inputs), states.matrices, pieces)
        return out, State(matrices, recent)

    def step(self, inputs: DeltaInputs, states: State, steps: Steps) -> tuple[jax.Array, State]:
        mixed, recent = self.conv.step(inputs.qkv, states.recent, steps)
        out, matrices = self.rule.step(self._tokens(mixed, inputs), states.matrices, steps)
        return out, State(matrices, recent)

    def _tokens(self, mixed: jax.Array, inputs: DeltaInputs) -> Tokens:
        size, (*shape, num_heads) = self.num_key_heads * self.key_dim, inputs.g.shape
        q, k, v = jnp.split(mixed, [size, 2 * size], axis=-1)
        q, k = (x.reshape(*shape, -1, self.key_dim) for x in (q, k))
        return Tokens(q, k, v.reshape(*shape, num_heads, -1), inputs.g, inputs.beta)
