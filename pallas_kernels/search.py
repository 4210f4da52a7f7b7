"""Searches ascending lists, for a plan and for its transpose."""

import jax
import jax.numpy as jnp

_SEARCH_BITS = 4


def count_below(ascending: jax.Array, bounds: jax.Array) -> jax.Array:
    """How many entries of lists [..., m] lie below each of `bounds` [..., n].

    `jnp.searchsorted` only halves its range in a step. On a GPU, so many steps are slow to launch
    as a loop, and slow to compile unrolled.
    """

    def search(ascending: jax.Array, bounds: jax.Array) -> jax.Array:
        count = jnp.zeros(bounds.shape, jnp.int32)
        for shift in reversed(range(0, len(ascending).bit_length(), _SEARCH_BITS)):
            at = count[:, None] + (jnp.arange(1, 2**_SEARCH_BITS, dtype=jnp.int32) << shift) - 1
            below = (at < len(ascending)) & (ascending.at[at].get(mode="clip") < bounds[:, None])
            count += below.sum(-1, dtype=jnp.int32) << shift
        return count

    return jnp.vectorize(search, signature="(m),(n)->(n)")(ascending, bounds)
