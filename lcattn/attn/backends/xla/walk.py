"""The walk of one query tile over its plan, in XLA, for the forward and the backward pass."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from lcattn.pallas_kernels.plan import WORD_BITS, KeyRun, PagedKV, TilePlan, shared_index


class Tile(NamedTuple):
    """One stop of a walk."""

    q: jax.Array  # [KV heads, rows, D]
    k: jax.Array  # [keys, KV heads, D]
    v: jax.Array
    mask: jax.Array  # [rows or 1, keys]
    rotation: jax.Array
    gathered: bool  # whether k and v come from the plan's columns, or from the pages
    at: tuple[jax.Array, ...]  # their index there


class QueryTile:
    """A query tile of one head, or of all heads where they share a plan.

    The query heads of one KV head are stacked into the rows of one product.
    """

    def __init__(
        self,
        q: jax.Array,
        kv: PagedKV,
        plan: TilePlan,
        here: tuple[jax.Array, ...],
        q_start: jax.Array,
    ) -> None:
        self.q, self.kv, self.plan, self.here, self.q_start = q, kv, plan, here, q_start
        self.all_heads = plan.segments.shape[1] == 1 and plan.columns is None
        self.heads, self.kv_heads = (q.shape[3], kv.k.shape[1]) if self.all_heads else (1, 1)
        self.rows = jnp.tile(jnp.arange(plan.block_q, dtype=jnp.int32), self.heads // self.kv_heads)

    def read(self, x: jax.Array, rotation: jax.Array | int = 0) -> jax.Array:
        """This tile of x [R, B, T, H, n], as [KV heads, rows, n]."""
        shape = (1, 1, self.plan.block_q, self.heads, x.shape[-1])
        tile = lax.dynamic_slice(x, self._corner(rotation), shape)
        return tile[0, 0].swapaxes(0, 1).reshape(self.kv_heads, -1, x.shape[-1])

    def add(self, x: jax.Array, rows: jax.Array, rotation: jax.Array) -> jax.Array:
        """`x`, with `rows` added to what `read` returns."""
        tile = self.by_token(self.read(x, rotation) + rows)
        return lax.dynamic_update_slice(x, tile[None, None], self._corner(rotation))

    def by_token(self, x: jax.Array) -> jax.Array:
        """[KV heads, rows, ...] as [block_q, heads, ...]."""
        return x.reshape(self.heads, self.plan.block_q, *x.shape[2:]).swapaxes(0, 1)

    def run[C](self, carry: C, visit: Callable[[C, Tile], C]) -> C:
        kv, plan, here = self.kv, self.plan, self.here
        row, head, _ = here
        kv_head = head // (self.q.shape[3] // kv.k.shape[1])
        within = jnp.arange(plan.block_kv, dtype=jnp.int32)

        def visit_segment(n: jax.Array, carry: C) -> C:
            segment = KeyRun.unpack(plan.segments[*here, n])
            q = self.read(self.q, segment.rotation)
            lo, hi = segment.row_bounds(self.rows[:, None])

            def tile(at: tuple, mask: jax.Array, gathered: bool) -> Tile:
                source = plan.columns if gathered and plan.columns else kv
                k, v = (x[at] if self.all_heads else x[at][:, None] for x in (source.k, source.v))
                k, v = kv.as_keys(k, slice(None) if self.all_heads else kv_head), kv.as_values(v)
                return Tile(q, k, v, mask, segment.rotation, gathered, at)

            def visit_keys(n: jax.Array, carry: C) -> C:
                start = n * plan.block_kv
                if plan.starts is not None:
                    start = plan.starts[*shared_index(plan.starts, *here), n]
                keys = segment.base + start + within
                # Masked keys are read from a valid slot: a stale NaN would survive a zero weight.
                slots = kv.slots(row, jnp.clip(keys, segment.key_lo, segment.key_hi - 1))
                at = (slots,) if self.all_heads else (slots, kv_head)
                mask = (keys >= lo) & (keys < hi)
                if (ids := plan.segment_ids) is not None:
                    q_ids = ids.q.ids[row, self.q_start + self.rows[:, None]]
                    mask &= q_ids == ids.keys.ids[row, keys]
                return visit(carry, tile(at, mask, gathered=False))

            def visit_columns(n: jax.Array, carry: C) -> C:
                assert plan.columns is not None
                columns = n * plan.block_kv + within
                kept = plan.columns.keep[*here, columns // WORD_BITS] >> (columns % WORD_BITS) & 1
                mask = (kept == 1) & (columns >= segment.column_lo) & (columns < segment.column_hi)
                return visit(carry, tile((row, head, columns), mask[None], gathered=True))

            carry = lax.fori_loop(segment.first, segment.last, visit_keys, carry)
            if plan.columns is not None:
                carry = lax.fori_loop(*segment.column_tiles(plan.block_kv), visit_columns, carry)
            return carry

        return lax.fori_loop(0, plan.segments.shape[3], visit_segment, carry)

    def _corner(self, rotation: jax.Array | int) -> list[jax.Array]:
        row, head, _ = self.here
        return [jnp.int32(n) for n in (rotation, row, self.q_start, head, 0)]
