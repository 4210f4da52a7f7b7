"""The forward pass: the kernels' walk, over the same plan, on any device."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from lcattn.pallas_kernels.mods import Mod
from lcattn.pallas_kernels.plan import (
    NO_SCORE,
    WORD_BITS,
    Fp8Operands,
    KeyRun,
    PagedKV,
    State,
    TilePlan,
    shared_index,
)
from lcattn.pallas_kernels.scores import Scoring, TileRules
from lcattn.shapes import pad_axis, round_up


class Tile(NamedTuple):
    """One stop of a walk."""

    q: jax.Array  # [KV heads, rows, D]
    k: jax.Array  # [keys, KV heads, D]
    v: jax.Array
    mask: jax.Array  # [rows or 1, keys]
    rotation: jax.Array
    gathered: bool  # whether k and v come from the plan's columns, or from the pages
    at: tuple[jax.Array, ...]  # their index there
    keys: jax.Array | None  # which keys they are

    def products(self) -> jax.Array:
        return einsum("ktd,skd->kts", self.q, self.k)


class QueryTile:
    """A query tile of one head, or of all heads where they share a plan.

    The query heads of one KV head are stacked into the rows of one matmul.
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
        self.all_heads = plan.key_runs.shape[1] == 1 and plan.columns is None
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

        def visit_key_run(n: jax.Array, carry: C) -> C:
            key_run = KeyRun.unpack(plan.key_runs[*here, n])
            q = self.read(self.q, key_run.rotation)
            lo, hi = key_run.row_bounds(self.rows[:, None])

            def tile(at: tuple, mask: jax.Array, keys: jax.Array | None, gathered: bool) -> Tile:
                source = plan.columns if gathered and plan.columns else kv
                k, v = (x[at] if self.all_heads else x[at][:, None] for x in (source.k, source.v))
                k, v = kv.as_keys(k, slice(None) if self.all_heads else kv_head), kv.as_values(v)
                return Tile(q, k, v, mask, key_run.rotation, gathered, at, keys)

            def visit_keys(n: jax.Array, carry: C) -> C:
                start = n * plan.block_kv
                if plan.starts is not None:
                    start = plan.starts[*shared_index(plan.starts, *here), n]
                keys = key_run.base + start + within
                # Masked keys are read from a valid slot: a stale NaN would survive a zero weight.
                slots = kv.slots(row, jnp.clip(keys, key_run.key_lo, key_run.key_hi - 1))
                at = (slots,) if self.all_heads else (slots, kv_head)
                mask = (keys >= lo) & (keys < hi)
                if (ids := plan.segment_ids) is not None:
                    q_ids = ids.q.ids[row, self.q_start + self.rows[:, None]]
                    mask &= q_ids == ids.keys.ids[row, keys]
                return visit(carry, tile(at, mask, keys, gathered=False))

            def visit_columns(n: jax.Array, carry: C) -> C:
                assert plan.columns is not None
                columns = n * plan.block_kv + within
                kept = plan.columns.keep[*here, columns // WORD_BITS] >> (columns % WORD_BITS) & 1
                mask = (kept == 1) & (columns >= key_run.column_lo) & (columns < key_run.column_hi)
                at = (row, head, columns)
                keys = None if plan.columns.keys is None else plan.columns.keys[at]
                return visit(carry, tile(at, mask[None], keys, gathered=True))

            carry = lax.fori_loop(key_run.first, key_run.last, visit_keys, carry)
            if plan.columns is not None:
                carry = lax.fori_loop(*key_run.column_tiles(plan.block_kv), visit_columns, carry)
            return carry

        return lax.fori_loop(0, plan.key_runs.shape[3], visit_key_run, carry)

    def index_into(self, table: jax.Array, tile: Tile) -> tuple[jax.Array, ...]:
        """A tile's entries of a mod's table, as [heads, block_q, keys] or 1 of any."""
        (row, head, _), queries = self.here, self.q_start + jnp.arange(self.plan.block_q)
        index = (row, head + jnp.arange(self.heads)[:, None, None], queries[:, None], tile.keys)
        return tuple(
            jnp.zeros((1, 1, 1), jnp.int32) if size == 1 else jnp.clip(x, 0, size - 1)
            for size, x in zip(table.shape, index, strict=False)
        )

    def rules(self, tile: Tile, entries: Sequence[jax.Array] | None = None) -> TileRules:
        """`entries` stand in for those of the `score_mod`'s tables."""
        score_mod, mask_mod, _ = self.plan.mods

        def apply(formula: Any, entries: Sequence[jax.Array], scores: jax.Array) -> list[jax.Array]:
            assert tile.keys is not None
            by_head = scores.reshape(self.heads, self.plan.block_q, -1)
            results = formula.over(3, by_head, tile.keys[None, None], *entries)
            return [x.reshape(scores.shape) for x in results]

        def modify(scores: jax.Array, with_slope: bool) -> list[jax.Array]:
            assert score_mod is not None
            own = self.entries(score_mod, tile) if entries is None else entries
            return apply(score_mod.with_slope if with_slope else score_mod.formula, own, scores)

        def mask(scores: jax.Array) -> jax.Array:
            is_seen = tile.mask
            if mask_mod is not None:
                is_seen &= apply(mask_mod.formula, self.entries(mask_mod, tile), scores)[0]
            return jnp.where(is_seen, scores, -jnp.inf)

        return TileRules(mask, None if score_mod is None else modify)

    def entries(self, mod: Mod, tile: Tile) -> list[jax.Array]:
        return [table[self.index_into(table, tile)] for table in mod.tables]

    def _corner(self, rotation: jax.Array | int) -> list[jax.Array]:
        row, head, _ = self.here
        return [jnp.int32(n) for n in (rotation, row, self.q_start, head, 0)]


type _Softmax = tuple[jax.Array, jax.Array, jax.Array]  # row_max, row_sum and acc

_SCORES_IN_FLIGHT = 2**25
"""On an accelerator, query tiles walk side by side until they hold this many scores."""


def einsum(spec: str, a: jax.Array, b: jax.Array) -> jax.Array:
    """A matmul accumulated in float32. Float32 inputs are not rounded to TF32 on a GPU."""
    precision = lax.Precision.HIGHEST if a.dtype == jnp.float32 else None
    return jnp.einsum(spec, a, b, precision=precision, preferred_element_type=jnp.float32)


def map_tiles[T](function: Callable[[jax.Array], T], count: int, scores_each: int) -> T:
    """Stacks `function(n)` for `n < count`. A CPU takes one at a time, which stays in its cache."""
    width = min(count, _SCORES_IN_FLIGHT // scores_each)
    if jax.default_backend() == "cpu" or width <= 1:
        return lax.map(function, jnp.arange(count, dtype=jnp.int32))
    items = jnp.minimum(jnp.arange(round_up(count, width), dtype=jnp.int32), count - 1)
    return jax.tree.map(lambda x: x[:count], lax.map(function, items, batch_size=width))


def prefill(q: jax.Array, kv: PagedKV, plan: TilePlan, scoring: Scoring) -> State:
    """Attends q [R, B, T, H, D]. Returns out [B, T, H, D] in q's type, and lse [B, T, H]."""
    _, batch, q_len, num_q_heads, _ = q.shape
    out, lse = _walk_all(q, kv, plan, scoring, q_stride=plan.block_q, dtype=q.dtype)
    out = out.reshape(batch, -1, num_q_heads, q.shape[-1])
    return out[:, :q_len], lse.reshape(out.shape[:-1])[:, :q_len]


def prefill_in_fp8(operands: Fp8Operands, scoring: Scoring, dtype: Any) -> State:
    """Float32 arithmetic on the rounded operands. The shift is one more feature."""

    def extended(x: jax.Array, last: Any) -> jax.Array:
        last = jnp.broadcast_to(jnp.float32(last), x.shape[:-1])[..., None]
        return jnp.concatenate([x.astype(jnp.float32), last], axis=-1)

    q = operands.q.astype(jnp.float32) * operands.factors[:, None, :, None]
    q, plan = extended(q, operands.shifts.swapaxes(2, 3)), operands.plan
    lens = jnp.full(len(operands.k), operands.k.shape[1])
    kv = PagedKV.from_dense(extended(operands.k, 1), extended(operands.v, 0), lens)
    if (columns := plan.columns) is not None:
        columns = dataclasses.replace(columns, k=extended(columns.k, 1), v=extended(columns.v, 0))
    out, lse = prefill(q, kv, dataclasses.replace(plan, columns=columns), scoring)
    return (out[..., :-1] * operands.value_scales[:, None, :, None]).astype(dtype), lse


def decode(q: jax.Array, kv: PagedKV, plan: TilePlan, scoring: Scoring) -> State:
    """Attends q [R, B, 1, H, D]. The plan's query tiles are splits of the keys."""
    out, lse = _walk_all(q, kv, plan, scoring, q_stride=0, dtype=jnp.dtype(jnp.float32))
    out, lse = merge(out.swapaxes(0, 1), lse.swapaxes(0, 1))
    return out.astype(q.dtype), lse


def merge(outs: jax.Array, lses: jax.Array) -> State:
    """Merges states stacked on the first axis into one, in float32."""
    empty = jnp.isinf(lses)
    lses = jnp.where(empty, -jnp.inf, lses)
    row_max = lax.stop_gradient(jnp.where(empty.all(0), 0, lses.max(0)))
    weights = jnp.exp(lses - row_max)
    outs = jnp.where(empty[..., None], 0, outs).astype(jnp.float32)
    return _finish((row_max, weights.sum(0), (outs * weights[..., None]).sum(0)))


def _finish(state: _Softmax) -> State:
    row_max, row_sum, acc = state
    empty = row_sum == 0
    row_sum = jnp.where(empty, 1, row_sum)
    out = jnp.where(empty[..., None], 0, acc / row_sum[..., None])
    return out, jnp.where(empty, -jnp.inf, row_max + jnp.log(row_sum))


def _fold_in(state: _Softmax, scores: jax.Array, v: jax.Array) -> _Softmax:
    """One step of the online softmax, with masked scores [K, rows, keys] and v [keys, K, D]."""
    old_row_max, row_sum, acc = state
    row_max = jnp.maximum(old_row_max, scores.max(-1))
    decay, weights = jnp.exp(old_row_max - row_max), jnp.exp(scores - row_max[..., None])
    values = einsum("kts,skd->ktd", weights.astype(v.dtype), v)
    return row_max, row_sum * decay + weights.sum(-1), acc * decay[..., None] + values


def _walk_all(
    q: jax.Array, kv: PagedKV, plan: TilePlan, scoring: Scoring, *, q_stride: int, dtype: jnp.dtype
) -> State:
    """Returns out [B, query tiles, block_q, H, D] and its lse. Heads with one plan go as one."""
    q = pad_axis(q, 2, round_up(q.shape[2], plan.block_q))
    grid, num_q_heads = plan.key_runs.shape[:3], q.shape[3]

    def walk(item: jax.Array) -> State:
        here = jnp.unravel_index(item, grid)
        out, lse = _attend(QueryTile(q, kv, plan, here, here[2] * q_stride), scoring)
        return out.astype(dtype), lse

    def arrange(x: jax.Array) -> jax.Array:
        x = jnp.moveaxis(x.reshape(*grid, *x.shape[1:]), 1, 3)
        return x.reshape(*x.shape[:3], num_q_heads, *x.shape[5:])

    footprint = num_q_heads // grid[1] * max(plan.block_q, 64) * plan.block_kv
    out, lse = map_tiles(walk, math.prod(grid), footprint)
    return arrange(out), arrange(lse)


def _attend(walk: QueryTile, scoring: Scoring) -> State:
    """Returns out [block_q, heads, D] and its lse."""

    def visit(state: _Softmax, tile: Tile) -> _Softmax:
        return _fold_in(
            state, scoring.scores(tile.products(), walk.rules(tile)) * scoring.unit, tile.v
        )

    full = functools.partial(jnp.full, dtype=jnp.float32)
    shape = (walk.kv_heads, len(walk.rows))
    state = (full(shape, NO_SCORE), full(shape, 0), full((*shape, walk.q.shape[-1]), 0))
    row_max, row_sum, acc = walk.run(state, visit)
    real = walk.q_start + walk.rows < walk.plan.q_lens[walk.here[0]]
    out, lse = _finish((row_max, jnp.where(real, row_sum, 0), acc))
    return walk.by_token(out), walk.by_token(lse)
