"""Lists of small blocks for each query, as a trained indexer picks them. No tile serves these."""

import dataclasses
import functools
import warnings
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from lcattn.attn.backends.xla import XLA
from lcattn.attn.patterns.base import ArrayPattern, index_array
from lcattn.attn.planning.inputs import AttentionInputs
from lcattn.attn.planning.planner import NUM_COUNTS
from lcattn.attn.positions.dual_chunk import Rotation
from lcattn.checks import set_fields, whole_number

_QUERIES_AT_ONCE = 32


@dataclasses.dataclass(frozen=True, eq=False)
class QueryBlocks(ArrayPattern):
    """Each query attends its own blocks of `block_size` keys, up to its own token.

    `indices` is [batch, queries, n], for all heads alike, and -1 pads. Block b starts at key
    `b * block_size`. A block that is listed twice counts once.
    """

    indices: ArrayLike
    block_size: int = 4

    arrays = ("indices",)

    def __post_init__(self) -> None:
        set_fields(
            self,
            indices=index_array("indices", self.indices, "[batch, queries, n]"),
            block_size=whole_number("block_size", self.block_size, 1, 128),
        )

    def select(self, inputs: AttentionInputs) -> Any:
        raise NotImplementedError("QueryBlocks gathers keys for each query, and has no tiles")

    def check_model(self, num_layers: int, num_q_heads: int) -> None:
        raise ValueError("QueryBlocks lists the keys of one call; pass it to lcattn.attention")

    def keys_of(self, inputs: AttentionInputs) -> tuple[jax.Array, jax.Array]:
        """The first key of each query's blocks [B, T, n], and its last visible key [B, T].

        A block that must not count starts past every key.
        """
        indices, (batch, length) = jnp.sort(jnp.asarray(self.indices)), inputs.q.shape[:2]
        if indices.shape[:2] != (batch, length):
            raise ValueError(
                f"QueryBlocks has indices {list(indices.shape)}, and there are {batch} sequences "
                f"of {length} queries; give a list for each"
            )
        if inputs.positions.dual_chunk is not None:
            raise ValueError("QueryBlocks rotates each query once; leave out dual_chunk")
        is_new = jnp.diff(indices, prepend=-1) > 0
        limit = inputs.kv.capacity
        starts = jnp.where(
            is_new, jnp.minimum(indices, limit // self.block_size + 1) * self.block_size, limit
        )
        return starts, jnp.where(jnp.arange(length) < inputs.q_lens[:, None], inputs.q_index, -1)

    def visible(
        self, starts: jax.Array, last: jax.Array, window: int | None
    ) -> tuple[jax.Array, jax.Array]:
        """Those blocks' keys [..., n * block_size], and which of them are attended."""
        keys = (starts[..., None] + jnp.arange(self.block_size)).reshape(*starts.shape[:-1], -1)
        seen = keys <= last[..., None]
        return keys, seen if window is None else seen & (keys > last[..., None] - window)

    def attend(self, inputs: AttentionInputs) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The fields of `Attended`. A few queries at a time gather their keys, backward too."""
        if inputs.backend is not XLA:
            warnings.warn("lcattn's attention over each query's blocks is XLA's", stacklevel=2)
        kv, (batch, length, num_heads, _) = inputs.kv, inputs.q.shape
        (starts, last), index = self.keys_of(inputs), inputs.q_index
        q = jnp.where(last[..., None, None] < 0, 0, inputs.q)
        q = inputs.positions.rotate_queries(q, index, [Rotation(index, 0)])[0]
        precision = "highest" if q.dtype == jnp.float32 else None
        matmul = functools.partial(
            jnp.einsum, precision=precision, preferred_element_type=jnp.float32
        )

        @jax.checkpoint
        def of_query(query: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            q, row, starts, last = query
            keys, seen = self.visible(starts, last, inputs.window)
            slots, here = kv.slots(row, keys), seen & inputs.cp.holds(keys)
            # A stale NaN would survive a weight of zero.
            k, v = (
                jnp.where(here[:, None, None], x, 0)
                for x in (kv.as_keys(kv.k[slots]), kv.as_values(kv.v[slots]))
            )
            products = matmul("kgd,skd->kgs", q.reshape(k.shape[1], -1, q.shape[-1]), k)
            scores = jnp.where(
                here, inputs.scoring.scores(products) * inputs.scoring.unit, -jnp.inf
            )
            peak = lax.stop_gradient(jnp.where(here.any(), scores.max(-1, keepdims=True), 0))
            weights = jnp.exp(scores - peak)
            total = jnp.where(here.any(), weights.sum(-1, keepdims=True), 1)
            out = matmul("kgs,skd->kgd", weights.astype(v.dtype), v) / total
            lse = jnp.where(here.any(), peak + jnp.log(total), -jnp.inf)
            return out.reshape(num_heads, -1).astype(q.dtype), lse.ravel(), seen.sum()

        rows = jnp.broadcast_to(jnp.arange(batch)[:, None], last.shape)
        queries = tuple(x.reshape(-1, *x.shape[2:]) for x in (q, rows, starts, last))
        results = lax.map(of_query, queries, batch_size=min(_QUERIES_AT_ONCE, batch * length))
        out, lse, seen = (x.reshape(batch, length, *x.shape[1:]) for x in results)
        pairs = jnp.stack([seen, last + 1], axis=-1).sum(1, dtype=jnp.float32)
        counts = jnp.zeros((batch, num_heads, NUM_COUNTS)).at[..., :2].set(pairs[:, None])
        return out[..., : kv.value_dim], lse, counts
