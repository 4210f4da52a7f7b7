"""What the recurrences share, to read and write states that lie in slots."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax


def without_padding[T](arrays: T, length: jax.Array) -> T:
    """Zeroes arrays [T, ...] from token `length` on, whatever they hold there."""

    def zeroed(x: jax.Array) -> jax.Array:
        return jnp.where(lax.broadcasted_iota(jnp.int32, x.shape, 0) < length, x, 0)

    return jax.tree.map(zeroed, arrays)


def step_in_slots(
    step: Callable[[jax.Array], tuple[jax.Array, jax.Array]], states: jax.Array, slots: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Calls `step` on the states in `slots`, and puts back the new ones. One past the end is
    idle."""
    out, new = step(states.at[slots].get(mode="fill", fill_value=0))
    new = lax.optimization_barrier(new)  # Fused, XLA would copy all the states.
    return out, states.at[slots].set(new, mode="drop")
