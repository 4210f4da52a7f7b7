"""The forward pass: the kernels' walk, over the same plan, on any device."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from lcattn.attn.backends.xla.walk import QueryTile, Tile
from lcattn.pallas_kernels.plan import NO_SCORE, PagedKV, State, TilePlan
from lcattn.pallas_kernels.scores import Scoring
from lcattn.shapes import pad_axis, round_up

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


def scores_of(tile: Tile, scoring: Scoring) -> jax.Array:
    products = einsum("ktd,skd->kts", tile.q, tile.k)
    return scoring.scores(products, lambda scores: jnp.where(tile.mask, scores, -jnp.inf))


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
    grid, num_q_heads = plan.segments.shape[:3], q.shape[3]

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
        return _fold_in(state, scores_of(tile, scoring) * scoring.unit, tile.v)

    full = functools.partial(jnp.full, dtype=jnp.float32)
    shape = (walk.kv_heads, len(walk.rows))
    state = (full(shape, NO_SCORE), full(shape, 0), full((*shape, walk.q.shape[-1]), 0))
    row_max, row_sum, acc = walk.run(state, visit)
    real = walk.q_start + walk.rows < walk.plan.q_lens[walk.here[0]]
    out, lse = _finish((row_max, jnp.where(real, row_sum, 0), acc))
    return walk.by_token(out), walk.by_token(lse)
