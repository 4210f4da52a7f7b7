"""What the delta rule is given, on any back end."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

CHUNK = 64
_NO_MEMORY = -88.0  # A lower g leaves as little of the state, and would swamp the sums of others.


def unit_scale(squared_norm: jax.Array) -> jax.Array:
    return lax.rsqrt(squared_norm + 1e-6)


class Tokens(NamedTuple):
    """Value head h has the query and key of head `h // (V / K)`. Padding has g = beta = 0."""

    q: jax.Array  # [..., K, key size]
    k: jax.Array
    v: jax.Array  # [..., V, value size]
    g: jax.Array  # [..., V]
    beta: jax.Array

    def scales(self, normalizes: bool) -> tuple[jax.Array, jax.Array]:
        """What q and k are to be multiplied by, [..., K]."""
        squares = (jnp.square(x.astype(jnp.float32)).sum(-1) for x in (self.q, self.k))
        of_q, of_k = (unit_scale(x) if normalizes else jnp.ones_like(x) for x in squares)
        return of_q * self.q.shape[-1] ** -0.5, of_k

    def in_float32(self, normalizes: bool) -> "Tokens":
        """With q and k times their `scales`."""
        (q, k, v, g, beta), (of_q, of_k) = (
            (x.astype(jnp.float32) for x in self),
            self.scales(normalizes),
        )
        return Tokens(q * of_q[..., None], k * of_k[..., None], v, jnp.maximum(g, _NO_MEMORY), beta)


class Pieces(NamedTuple):
    """Runs of up to CHUNK tokens, whose states lie in slots. They take effect in order."""

    lens: Any  # [pieces]; 0 for those that pad the list's end
    sources: Any  # the slot that it continues
    targets: Any  # its sequence's own slot
    snapshots: Any  # another slot that also gets its last state, or else that one again


class Steps(NamedTuple):
    """Rows of one token. Those that verify drafts continue the row before, and keep every state."""

    sources: Any  # [rows]: the slot that the first row of its run continues
    targets: Any  # where its state goes; past the end for an idle row
    depths: Any  # the rows before it in its run

    def run_lens(self, num_slots: int) -> jax.Array:
        """The rows of the run that each row starts; 0 if it starts none, or is idle."""
        rows = jnp.arange(len(self.depths), dtype=jnp.int32)
        return jnp.zeros_like(rows).at[rows - self.depths].add(self.targets < num_slots)
