"""Picks the next tokens on the device. Every setting is traced, so none of them recompiles."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from lcattn.generation.params import Sampling

BROKEN = -1
"""Stands in for the token of a row whose logits are not finite."""


class Sampler(NamedTuple):
    """The sampling settings of a batch, one entry per row."""

    temperature: ArrayLike
    top_p: ArrayLike
    top_k: ArrayLike
    repetition_penalty: ArrayLike
    seed: ArrayLike  # [B, 2] uint32

    @classmethod
    def stack(cls, rows: Sequence[Sampling]) -> "Sampler":
        return cls(
            np.array([row.temperature for row in rows], np.float32),
            np.array([row.top_p for row in rows], np.float32),
            np.array([row.top_k for row in rows], np.int32),
            np.array([row.repetition_penalty for row in rows], np.float32),
            np.array([divmod(row.seed, 2**32) for row in rows], np.uint32),
        )


def sample(sampler: Sampler, logits: jax.Array, seen: jax.Array, positions: jax.Array) -> jax.Array:
    """Tokens [B] from float32 logits [B, vocab]; `seen` [B, vocab] marks the tokens to penalise.

    A draw depends on the row's seed and the token's position, and not on the rest of the batch.
    """
    temperature, top_p, top_k, penalty = (jnp.asarray(x)[:, None] for x in sampler[:4])
    finite = jnp.isfinite(logits).all(-1)
    logits = jnp.where(seen, jnp.where(logits > 0, logits / penalty, logits * penalty), logits)
    greedy = logits.argmax(-1).astype(jnp.int32)

    def draw() -> jax.Array:
        scaled = (logits - logits.max(-1, keepdims=True)) / jnp.maximum(temperature, 1e-30)
        ranked = -jnp.sort(-scaled, stable=False)
        in_top_k = (top_k == 0) | (jnp.arange(logits.shape[-1]) < top_k)
        probabilities = jax.nn.softmax(ranked, where=in_top_k)
        in_top_p = (top_p == 1) | (probabilities.cumsum(-1) - probabilities < top_p)
        floor = ranked.min(-1, keepdims=True, where=in_top_k & in_top_p, initial=0)
        keys = jax.random.wrap_key_data(jnp.asarray(sampler.seed), impl="threefry2x32")
        keys = jax.vmap(jax.random.fold_in)(keys, positions)
        drawn = jax.vmap(jax.random.categorical)(keys, jnp.where(scaled >= floor, scaled, -jnp.inf))
        return jnp.where(temperature[:, 0] > 0, drawn.astype(jnp.int32), greedy)

    return jnp.where(finite, lax.cond((temperature > 0).any(), draw, lambda: greedy), BROKEN)
