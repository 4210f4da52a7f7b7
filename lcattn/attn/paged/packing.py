"""Maps the N prefill tokens of a step, which lie end to end, to rows of one length and back."""

from typing import NamedTuple

import jax
import jax.numpy as jnp


class Packing(NamedTuple):
    query_starts: jax.Array  # [B]: each row's first token
    places: jax.Array  # [N]: each token's place in the flattened rows

    def gather(self, x: jax.Array, row_len: int) -> jax.Array:
        return jnp.take(x, self.query_starts[:, None] + jnp.arange(row_len), axis=0, mode="clip")

    def scatter(self, rows: jax.Array) -> jax.Array:
        return jnp.take(rows.reshape(-1, *rows.shape[2:]), self.places, axis=0, mode="clip")
