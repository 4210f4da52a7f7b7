"""The XLA back end: the walk of `pallas_kernels`, over the same plan, on any device."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from lcattn.pallas_kernels.plan import (
    NO_SCORE,
    WORD_BITS,
    PagedKV,
    Segment,
    TilePlan,
    pad_axis,
    round_up,
    shared_index,
)

type State = tuple[jax.Array, jax.Array]
type _Softmax = tuple[jax.Array, jax.Array, jax.Array]  # peak, total and weighted values

_SCORES_IN_FLIGHT = 2**25
"""On an accelerator, query tiles walk side by side until they hold this many scores."""


def einsum(spec: str, a: jax.Array, b: jax.Array) -> jax.Array:
    """A product accumulated in float32. Float32 inputs are not rounded to TF32 on a GPU."""
    precision = lax.Precision.HIGHEST if a.dtype == jnp.float32 else None
    return jnp.einsum(spec, a, b, precision=precision, preferred_element_type=jnp.float32)


def map_tiles[T](function: Callable[[jax.Array], T], count: int, scores_each: int) -> T:
    """Stacks `function(n)` for `n < count`. A CPU takes one at a time, which stays in its cache."""
    width = min(count, _SCORES_IN_FLIGHT // scores_each)
    if jax.default_backend() == "cpu" or width <= 1:
        return lax.map(function, jnp.arange(count, dtype=jnp.int32))
    items = jnp.minimum(jnp.arange(round_up(count, width), dtype=jnp.int32), count - 1)
    return jax.tree.map(lambda x: x[:count], lax.map(function, items, batch_size=width))


def prefill(q: jax.Array, kv: PagedKV, plan: TilePlan, scale: float) -> State:
    """Attends q [R, B, T, H, D]. Returns out [B, T, H, D] in q's type, and lse [B, T, H]."""
    _, batch, q_len, num_q_heads, _ = q.shape
    out, lse = _walk_all(q, kv, plan, scale, q_stride=plan.block_q, dtype=q.dtype)
    out = out.reshape(batch, -1, num_q_heads, q.shape[-1])
    return out[:, :q_len], lse.reshape(out.shape[:-1])[:, :q_len]


def decode(q: jax.Array, kv: PagedKV, plan: TilePlan, scale: float) -> State:
    """Attends q [R, B, 1, H, D]. The plan's query tiles are splits of the keys."""
    out, lse = _walk_all(q, kv, plan, scale, q_stride=0, dtype=jnp.dtype(jnp.float32))
    out, lse = merge(out.swapaxes(0, 1), lse.swapaxes(0, 1))
    return out.astype(q.dtype), lse


def merge(outs: jax.Array, lses: jax.Array) -> State:
    """Merges states stacked on the first axis into one, in float32."""
    empty = jnp.isinf(lses)
    lses = jnp.where(empty, -jnp.inf, lses)
    peak = jnp.where(empty.all(0), 0, lses.max(0))
    weights = jnp.exp(lses - peak)
    weighted = (jnp.where(empty[..., None], 0, outs).astype(jnp.float32) * weights[..., None]).sum(
        0
    )
    return _finish((peak, weights.sum(0), weighted))


def _finish(state: _Softmax) -> State:
    peak, total, weighted = state
    empty = total == 0
    total = jnp.where(empty, 1, total)
    out = jnp.where(empty[..., None], 0, weighted / total[..., None])
    return out, jnp.where(empty, -jnp.inf, peak + jnp.log(total))


def _fold_in(state: _Softmax, scores: jax.Array, v: jax.Array) -> _Softmax:
    """One step of the online softmax, with masked scores [K, rows, keys] and v [keys, K, D]."""
    old_peak, total, weighted = state
    peak = jnp.maximum(old_peak, scores.max(-1))
    decay, weights = jnp.exp(old_peak - peak), jnp.exp(scores - peak[..., None])
    values = einsum("kts,skd->ktd", weights.astype(v.dtype), v)
    return peak, total * decay + weights.sum(-1), weighted * decay[..., None] + values


def _walk_all(
    q: jax.Array, kv: PagedKV, plan: TilePlan, scale: float, *, q_stride: int, dtype: jnp.dtype
) -> State:
    """Returns out [B, query tiles, block_q, H, D] and its lse. Heads that share a plan go as one."""
    q = pad_axis(q, 2, round_up(q.shape[2], plan.block_q))
    grid, num_q_heads = plan.segments.shape[:3], q.shape[3]

    def walk(item: jax.Array) -> State:
        row, head, q_tile = jnp.unravel_index(item, grid)
        out, lse = _walk(q, kv, plan, scale, (row, head, q_tile), q_tile * q_stride)
        return out.astype(dtype), lse

    def arrange(x: jax.Array) -> jax.Array:
        x = jnp.moveaxis(x.reshape(*grid, *x.shape[1:]), 1, 3)
        return x.reshape(*x.shape[:3], num_q_heads, *x.shape[5:])

    footprint = num_q_heads // grid[1] * max(plan.block_q, 64) * plan.block_kv
    out, lse = map_tiles(walk, math.prod(grid), footprint)
    return arrange(out), arrange(lse)


def _walk(
    q: jax.Array,
    kv: PagedKV,
    plan: TilePlan,
    scale: float,
    here: tuple[jax.Array, jax.Array, jax.Array],
    q_start: jax.Array,
) -> State:
    """Walks one query tile of one head, or of all. Returns out [block_q, heads, D] and its lse."""
    row, head, _ = here
    block_q, block_kv = plan.block_q, plan.block_kv
    num_q_heads, head_dim = q.shape[3:]
    shared = plan.segments.shape[1] == 1
    heads, kv_heads = (num_q_heads, kv.k.shape[1]) if shared else (1, 1)
    kv_head = head // (num_q_heads // kv.k.shape[1])
    # The query heads of one KV head are stacked into the rows of one product.
    rows = jnp.tile(jnp.arange(block_q, dtype=jnp.int32), heads // kv_heads)
    within = jnp.arange(block_kv, dtype=jnp.int32)

    def visit_segment(n: jax.Array, state: _Softmax) -> _Softmax:
        segment = Segment.unpack(plan.segments[*here, n])
        corner = (segment.rotation, row, q_start, head, jnp.int32(0))
        tile = lax.dynamic_slice(q, corner, (1, 1, block_q, heads, head_dim))
        tile = tile[0, 0].swapaxes(0, 1).reshape(kv_heads, -1, head_dim)
        lo, hi = segment.row_bounds(rows[:, None])

        def visit(state: _Softmax, k: jax.Array, v: jax.Array, mask: jax.Array) -> _Softmax:
            scores = einsum("ktd,skd->kts", tile, k) * scale
            return _fold_in(state, jnp.where(mask, scores, -jnp.inf), v)

        def visit_keys(n: jax.Array, state: _Softmax) -> _Softmax:
            start = n * block_kv
            if plan.starts is not None:
                start = plan.starts[*shared_index(plan.starts, *here), n]
            keys = segment.base + start + within
            # Masked keys are read from a valid slot, since a stale NaN would survive a zero weight.
            slots = kv.slots(row, jnp.clip(keys, segment.key_lo, segment.key_hi - 1))
            k, v = (x[slots] if shared else x[slots, kv_head][:, None] for x in (kv.k, kv.v))
            return visit(state, k, v, (keys >= lo) & (keys < hi))

        def visit_columns(n: jax.Array, state: _Softmax) -> _Softmax:
            assert plan.columns is not None
            columns = n * block_kv + within
            k, v = (x[row, head, columns][:, None] for x in (plan.columns.k, plan.columns.v))
            kept = plan.columns.keep[*here, columns // WORD_BITS] >> (columns % WORD_BITS) & 1
            in_range = (columns >= segment.column_lo) & (columns < segment.column_hi)
            return visit(state, k, v, (kept == 1) & in_range)

        state = lax.fori_loop(segment.first, segment.last, visit_keys, state)
        if plan.columns is not None:
            state = lax.fori_loop(*segment.column_tiles(block_kv), visit_columns, state)
        return state

    full = functools.partial(jnp.full, dtype=jnp.float32)
    shape = (kv_heads, len(rows))
    state = (full(shape, NO_SCORE), full(shape, 0), full((*shape, head_dim), 0))
    peak, total, weighted = lax.fori_loop(0, plan.segments.shape[3], visit_segment, state)
    out, lse = _finish((peak, jnp.where(q_start + rows < plan.q_lens[row], total, 0), weighted))
    return out.reshape(heads, block_q, head_dim).swapaxes(0, 1), lse.reshape(heads, block_q).T
