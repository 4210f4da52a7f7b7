"""The gated delta rule (Yang, Kautz and Hatamizadeh, 2024), by the token and by the chunk.

Each value head has a float32 state S [key size, value size]. A token decays it, corrects what it
holds for the token's key, and reads it with the query:

    S = exp(g) * S;   S = S + k (beta * (v - k S));   out = q S
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from lcattn.shapes import pad_axis, round_up

CHUNK = 64
_BLOCK = 2048
"""The chunks of this many tokens are solved side by side, and kept for the backward pass."""
_NO_MEMORY = -88.0  # A lower g leaves as little of the state, and would swamp the sums of others.


class Tokens(NamedTuple):
    """Value head h has the query and key of head `h // (V / K)`. Padding has g = beta = 0."""

    q: jax.Array  # [T, K, key size]
    k: jax.Array
    v: jax.Array  # [T, V, value size]
    g: jax.Array  # [T, V]
    beta: jax.Array

    def in_float32(self, normalizes: bool) -> "Tokens":
        """With q scaled, after q and k have been brought to unit length if it `normalizes`."""
        q, k, v, g, beta = (x.astype(jnp.float32) for x in self)
        if normalizes:
            q, k = (x * lax.rsqrt(jnp.square(x).sum(-1, keepdims=True) + 1e-6) for x in (q, k))
        return Tokens(q * q.shape[-1] ** -0.5, k, v, jnp.maximum(g, _NO_MEMORY), beta)


def without_padding[T](arrays: T, length: jax.Array) -> T:
    """Zeroes arrays [T, ...] from token `length` on, whatever they hold there."""

    def zeroed(x: jax.Array) -> jax.Array:
        return jnp.where(lax.broadcasted_iota(jnp.int32, x.shape, 0) < length, x, 0)

    return jax.tree.map(zeroed, arrays)


def step(tokens: Tokens, states: jax.Array, *, normalizes: bool) -> tuple[jax.Array, jax.Array]:
    """One token for each of T sequences, with their states [T, V, key size, value size]."""
    q, k, v, g, beta = tokens.in_float32(normalizes)
    q, k = (jnp.repeat(x, v.shape[1] // x.shape[1], axis=1)[..., None] for x in (q, k))
    states = jnp.exp(g)[..., None, None] * states
    correction = beta[..., None] * (v - (k * states).sum(2))
    states = states + k * correction[:, :, None]
    return (q * states).sum(2).astype(tokens.v.dtype), states


def chunked(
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
