"""The gated delta rule (Yang, Kautz and Hatamizadeh, 2024), by the token and by the chunk.

Each value head has a float32 state S [key size, value size]. A token decays it, corrects what it
holds for the token's key, and reads it with the query:

    S = exp(g) * S;   S = S + k (beta * (v - k S));   out = q S
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from lcattn.attn.backends.xla.backward import with_gradient_of
from lcattn.pallas_kernels.delta_rule import decode, scan
from lcattn.pallas_kernels.delta_rule.inputs import CHUNK, Pieces, Steps, Tokens
from lcattn.pallas_kernels.primitives.mma import Mma
from lcattn.shapes import pad_axis, round_up

_BLOCK = 2048
"""The chunks of this many tokens are solved side by side, and kept for the backward pass."""

type Result = tuple[jax.Array, jax.Array]
"""The output in v's shape and type, and the states [sequences or slots, V, key size, value
size]."""


@dataclasses.dataclass(frozen=True)
class DeltaRule:
    mma: Mma | None  # None for XLA
    normalizes: bool = True  # q and k, to unit length

    def whole(
        self, tokens: Tokens, states: jax.Array, lens: jax.Array | None, restarts: jax.Array | None
    ) -> Result:
        """For tokens [B, T, ...]. A state is zeroed before `restarts` [B, T]."""
        tokens = without_padding(tokens, lens)
        plain = jax.vmap(functools.partial(_chunked, normalizes=self.normalizes))
        if self.mma is None:
            return plain(tokens, states, restarts)
        return with_gradient_of(plain, self._whole_in_kernels, tokens, states, restarts)

    def extend(self, tokens: Tokens, states: jax.Array, pieces: Pieces) -> Result:
        """For tokens [pieces, CHUNK, ...]."""
        # Fused with the sums for their norms, the convolution before this takes twice as long.
        tokens = lax.optimization_barrier(without_padding(tokens, pieces.lens))
        if self.mma is not None:
            tokens, pieces = jax.tree.map(lambda x: x[None], (tokens, pieces))
            out, states = scan.prefill(self.mma, tokens, states, pieces, normalizes=self.normalizes)
            return out[0], states

        def run(n: jax.Array, so_far: Result) -> Result:
            (outs, states), (own, piece) = so_far, jax.tree.map(lambda x: x[n], (tokens, pieces))
            state = lax.optimization_barrier(states[piece.sources])
            out, state = lax.optimization_barrier(_chunked(own, state, normalizes=self.normalizes))
            for slot in (piece.targets, piece.snapshots):
                states = lax.dynamic_update_index_in_dim(states, state, slot, 0)
            return lax.dynamic_update_index_in_dim(outs, out, n, 0), states

        return lax.fori_loop(0, (pieces.lens > 0).sum(), run, (jnp.zeros_like(tokens.v), states))

    def step(self, tokens: Tokens, states: jax.Array, steps: Steps) -> Result:
        """For tokens [rows, ...]."""
        exact = tokens.in_float32(self.normalizes)

        def at_depth(depth: jax.Array, so_far: Result) -> Result:
            (outs, states), is_due = so_far, steps.depths == depth
            out, new = _step(
                exact, states[jnp.where(depth, jnp.roll(steps.targets, 1), steps.sources)]
            )
            new = lax.optimization_barrier(new)  # Fused, XLA would copy all the states.
            states = states.at[jnp.where(is_due, steps.targets, len(states))].set(new, mode="drop")
            return jnp.where(is_due[:, None, None], out, outs), states

        if self.mma is None:
            out, states = lax.fori_loop(0, steps.depths.max() + 1, at_depth, (exact.v, states))
        else:
            out, states = decode.decode(
                self.mma.card, tokens, states, steps, normalizes=self.normalizes
            )
        return out.astype(tokens.v.dtype), states

    def _whole_in_kernels(
        self, tokens: Tokens, states: jax.Array, restarts: jax.Array | None
    ) -> Result:
        assert self.mma is not None
        (batch, length), rows = tokens.g.shape[:2], jnp.arange(len(states), dtype=jnp.int32)
        if length == 1 and restarts is None:
            out, states = self.step(
                Tokens(*(x[:, 0] for x in tokens)), states, Steps(rows, rows, 0 * rows)
            )
            return out[:, None], states

        def in_chunks(x: jax.Array) -> jax.Array:
            return pad_axis(x, 1, round_up(length, CHUNK)).reshape(batch, -1, CHUNK, *x.shape[2:])

        tokens, restarts = jax.tree.map(in_chunks, (tokens, restarts))
        slots = jnp.broadcast_to(rows[:, None], tokens.g.shape[:2])
        pieces = Pieces(jnp.full_like(slots, CHUNK), slots, slots, slots)
        out, states = scan.prefill(
            self.mma, tokens, states, pieces, restarts, normalizes=self.normalizes
        )
        return out.reshape(batch, -1, *out.shape[3:])[:, :length], states


def without_padding[T](arrays: T, lens: Any) -> T:
    """Zeroes arrays [B, T, ...] past `lens` [B], whatever they hold there. None means no
    padding."""

    def zeroed(x: jax.Array) -> jax.Array:
        is_real = jnp.arange(x.shape[1]) < lens[:, None]
        return jnp.where(jnp.expand_dims(is_real, range(2, x.ndim)), x, 0)

    return arrays if lens is None else jax.tree.map(zeroed, arrays)


def _step(tokens: Tokens, states: jax.Array) -> Result:
    q, k, v, g, beta = tokens
    q, k = (jnp.repeat(x, v.shape[1] // x.shape[1], axis=1)[..., None] for x in (q, k))
    states = jnp.exp(g)[..., None, None] * states
    correction = beta[..., None] * (v - (k * states).sum(2))
    states = states + k * correction[:, :, None]
    return (q * states).sum(2), states


def _chunked(
    tokens: Tokens, state: jax.Array, restarts: jax.Array | None = None, *, normalizes: bool
) -> tuple[jax.Array, jax.Array]:
    """One sequence, from `state` [V, key size, value size]. It is zeroed before `restarts` [T]."""
    length = len(tokens.q)
    size = length if length < CHUNK else min(round_up(length, CHUNK), _BLOCK)
    restarts = jnp.zeros(length, bool) if restarts is None else restarts

    def in_blocks(x: jax.Array) -> jax.Array:
        return pad_axis(x, 0, round_up(length, size)).reshape(-1, size, *x.shape[1:])

    @jax.checkpoint
    def run(state: jax.Array, block: tuple[Tokens, jax.Array]) -> tuple[jax.Array, jax.Array]:
        precision = "highest" if tokens.v.dtype == jnp.float32 else "high"
        with jax.default_matmul_precision(precision):
            state, out = _block(state, block[0].in_float32(normalizes), block[1])
        return state, out.astype(tokens.v.dtype)

    state, out = lax.scan(run, state, jax.tree.map(in_blocks, (tokens, restarts)))
    return out.reshape(-1, *out.shape[2:])[:length], state


def _block(state: jax.Array, tokens: Tokens, restarts: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Within a chunk, each token's correction depends on those before: a triangular system.

    Its solution is linear in the state at the chunk's start, so only that part is sequential.
    """
    size, group = min(CHUNK, len(restarts)), tokens.v.shape[1] // tokens.k.shape[1]

    def by_chunk(x: jax.Array) -> jax.Array:
        return x.reshape(-1, size, *x.shape[1:]).swapaxes(1, 2)  # [chunks, heads, size, ...]

    def by_value_head(x: jax.Array) -> jax.Array:
        return jnp.repeat(x, group, axis=1)

    q, k, v, g, beta = map(by_chunk, tokens)
    kk, qk = by_value_head(jnp.matmul(k, k.mT, precision="highest")), by_value_head(q @ k.mT)
    q, k, beta = by_value_head(q), by_value_head(k), beta[..., None]

    # Differences come before exponentials, which would overflow by themselves.
    total, run = g.cumsum(-1), restarts.reshape(-1, 1, size).cumsum(-1)
    sees = jnp.tri(size, dtype=bool) & (run[..., None] == run[..., None, :])
    decay = jnp.exp(jnp.where(sees, total[..., None] - total[..., None, :], -jnp.inf))
    since_start = jnp.where(run == 0, jnp.exp(total), 0)[..., None]
    until_end = decay[..., -1, :, None]

    # By substitution: a product of powers of this matrix loses every digit on repeated keys.
    solved = lax.linalg.triangular_solve(
        beta * kk * decay,
        beta * jnp.concatenate([v, since_start * k], axis=-1),
        left_side=True,
        lower=True,
        unit_diagonal=True,
    )

    def advance(state: jax.Array, chunk: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
        own, of_state, q, scores, k, kept = chunk
        corrections = own - of_state @ state
        return kept * state + k.mT @ corrections, q @ state + scores @ corrections

    parts = (since_start * q, qk * decay, until_end * k, since_start[..., -1:, :])
    state, out = lax.scan(advance, state, (*jnp.split(solved, [v.shape[-1]], axis=-1), *parts))
    return state, out.swapaxes(1, 2).reshape(tokens.v.shape)
