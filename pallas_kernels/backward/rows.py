"""What every back end's backward pass first works out for each query."""

import jax
import jax.numpy as jnp

from lcattn.pallas_kernels.plan import State


def live_rows(q: jax.Array, state: State, cotangents: State) -> tuple[jax.Array, ...]:
    """Which rows saw a key, their q and d_out, and what is added to their weights' gradients.

    An empty row passes nothing back, whatever its query and its cotangents hold.
    """
    out, lse = state
    live = lse != -jnp.inf
    q, d_out = (jnp.where(live[..., None], x, 0) for x in (q, cotangents[0]))
    precision = "highest" if out.dtype == jnp.float32 else None
    through_out = jnp.einsum(
        "bthd,bthd->bth", d_out, out, precision=precision, preferred_element_type=jnp.float32
    )
    return live, q, d_out, jnp.where(live, cotangents[1], 0) - through_out
