"""A compute warpgroup: the online softmax of 64 queries over the tiles that the loader brings.

The tensor cores and the exponentials are kept busy together in two ways. Within a warpgroup, the
softmax of tile `n` runs while the weights of tile `n - 1` are multiplied into its values. Between
two warpgroups, a turn passes back and forth, so that one issues products as the other does softmax.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from lcattn.pallas_kernels.hopper import primitives
from lcattn.pallas_kernels.hopper.primitives import ROWS, Ref, along_rows, filled, iota
from lcattn.pallas_kernels.hopper.walk import NO_ROTATION, Walk
from lcattn.pallas_kernels.plan import NO_SCORE, WORD_BITS, Segment

_HUGE = 2.0**24
"""A score is scaled and shifted in one fused step, which leaves the shift's rounding error in the
exponent. Past this size that could overflow, so such a row is scaled by a power of two, which is
exact. Its softmax is a plain maximum either way."""

type _Mask = Callable[[jax.Array], jax.Array]
type _Store = Callable[[jax.Array, jax.Array, jax.Array], None]
"""Called with the head, float32 out [ROWS, D] and lse [ROWS]."""


class _Softmax(NamedTuple):
    row_max: jax.Array  # [ROWS]: the largest score so far, in units of log 2
    row_sum: jax.Array  # [ROWS]: the sum of 2 ** (score - row_max)
    acc: jax.Array  # [ROWS, D]: the values summed with those weights, but for the last tile's
    last_weights: jax.Array  # [ROWS, block_kv]
    last_stage: jax.Array  # where the last tile's values are


def attend(walk: Walk, group: jax.Array, scale: float, num_rows: jax.Array, store: _Store) -> None:
    """Gives `store` the result of each head. Rows from `num_rows` on come out empty."""
    smem, block_kv = walk.smem, walk.plan.block_kv
    _, num_groups, _, head_dim = smem.q.tiles.shape
    first_row = group * ROWS
    log2_scale = scale * math.log2(math.e)
    exact_scale = 2.0 ** math.ceil(math.log2(log2_scale))

    def take_turn() -> None:
        if num_groups == 2:
            plgpu.barrier_wait(smem.turn.at[group])

    def pass_turn() -> None:
        if num_groups == 2:
            plgpu.barrier_arrive(smem.turn.at[1 - group])

    def fold_in(state: _Softmax, q: Ref, stage: jax.Array, mask: _Mask) -> _Softmax:
        def softmax(scores: jax.Array) -> tuple[jax.Array, ...]:
            plgpu.barrier_arrive(smem.k.free.at[stage])
            scores = mask(scores)
            tile_max = scores.max(axis=1)
            is_huge = jnp.abs(jnp.maximum(state.row_max, tile_max * log2_scale)) > _HUGE
            row_scale = jnp.where(is_huge, exact_scale, log2_scale)
            row_max = jnp.maximum(state.row_max, tile_max * row_scale)
            decay = jnp.exp2(state.row_max - row_max)
            weights = jnp.exp2(scores * along_rows(row_scale, scores) - along_rows(row_max, scores))
            row_sum = state.row_sum * decay + weights.sum(axis=1)
            # These values are first needed for the next tile. Awaiting them here stops the
            # compilers from moving the softmax past the wait for the product in flight.
            results = lax.optimization_barrier((row_max, row_sum, decay, weights))
            plgpu.barrier_wait(smem.v.full.at[stage])
            return results

        plgpu.barrier_wait(smem.k.full.at[stage])
        take_turn()
        (row_max, row_sum, decay, weights), acc = primitives.overlapped_matmuls(
            (q, smem.k.tiles.at[stage]),
            (state.acc, state.last_weights, smem.v.tiles.at[state.last_stage]),
            on_issue=pass_turn,
            on_first=softmax,
        )
        plgpu.barrier_arrive(smem.v.free.at[state.last_stage])
        acc *= along_rows(decay, acc)
        return _Softmax(row_max, row_sum, acc, weights.astype(smem.v.tiles.dtype), stage)

    def stage_before(stage: jax.Array) -> jax.Array:
        return jnp.where(stage == 0, walk.stages - 1, stage - 1)

    def attend_head(head: jax.Array, stage: jax.Array) -> jax.Array:
        q_stage = walk.q_stage(head)
        q = smem.q.tiles.at[q_stage, group]

        def release_queries(rotation: jax.Array) -> None:
            pl.when(rotation != NO_ROTATION)(lambda: plgpu.barrier_arrive(smem.q.free.at[q_stage]))

        def await_queries(rotation: jax.Array, _: jax.Array) -> None:
            release_queries(rotation)
            plgpu.barrier_wait(smem.q.full.at[q_stage])

        def keys(segment: Segment, start: jax.Array, at: jax.Array, state: _Softmax) -> _Softmax:
            return fold_in(state, q, at, _key_mask(segment, start, first_row, block_kv))

        def columns(segment: Segment, start: jax.Array, at: jax.Array, state: _Softmax) -> _Softmax:
            return fold_in(state, q, at, _column_mask(walk, segment, start))

        # A walk starts as if after a tile of zero weights. Its values are the last head's last
        # tile, which this head also reads, or at first the zeros that the loader has written.
        state = _Softmax(
            row_max=filled((ROWS,), NO_SCORE),
            row_sum=filled((ROWS,), 0),
            acc=filled((ROWS, head_dim), 0),
            last_weights=filled((ROWS, block_kv), 0, smem.v.tiles.dtype),
            last_stage=stage_before(stage),
        )
        rotation, stage, state = walk.run(
            stage, state, rotate=await_queries, keys=keys, columns=columns
        )
        release_queries(rotation)
        values = smem.v.tiles.at[state.last_stage]
        acc = primitives.matmul_add(state.acc, state.last_weights, values)

        row_sum = jnp.where(iota((ROWS,), 0) + first_row < num_rows, state.row_sum, 0.0)
        out = acc * along_rows(1 / row_sum, acc)
        out = jnp.where(along_rows(row_sum, out) == 0, 0.0, out)
        unit = jnp.where(jnp.abs(state.row_max) > _HUGE, scale / exact_scale, math.log(2))
        lse = jnp.where(row_sum == 0, -jnp.inf, state.row_max * unit + jnp.log(row_sum))
        store(head, out, lse)
        return stage

    for stage in range(walk.q_stages):
        plgpu.barrier_arrive(smem.q.free.at[stage])
    for stage in range(walk.stages):
        plgpu.barrier_arrive(smem.k.free.at[stage])
    for stage in range(walk.stages - 1):
        plgpu.barrier_arrive(smem.v.free.at[stage])
    plgpu.barrier_wait(smem.v.full.at[walk.stages - 1])
    pl.when(group == 1)(pass_turn)

    next_stage = walk.each_head(attend_head)
    plgpu.barrier_arrive(smem.v.free.at[stage_before(next_stage)])
    pl.when(group == 0)(take_turn)  # Every barrier phase must be awaited before the block ends.


def _key_mask(segment: Segment, start: jax.Array, first_row: jax.Array, block_kv: int) -> _Mask:
    """Masks a tile of keys, if it is at an edge of some row's range."""

    def mask_edge(scores: jax.Array) -> jax.Array:
        lo, hi = segment.row_bounds(iota(scores.shape, 0) + first_row)
        return jnp.where(primitives.columns_in(lo - start, hi - start), scores, -jnp.inf)

    # The last row has the highest lower bound, and the first row the lowest upper bound.
    lo, hi = segment.row_bounds(first_row + ROWS - 1)[0], segment.row_bounds(first_row)[1]
    is_edge = (start < lo) | (start + block_kv > hi)
    return lambda scores: lax.cond(is_edge, mask_edge, lambda scores: scores, scores)


def _column_mask(walk: Walk, segment: Segment, start: jax.Array) -> _Mask:
    """Masks a tile of gathered columns by their bits, which are read before the scores exist."""
    assert walk.plan.columns is not None
    first_word = lax.div(start, jnp.int32(WORD_BITS))
    words = [
        walk.plan.columns.keep[walk.row, walk.head, walk.q_tile, first_word + n]
        & _bits_from(segment.column_lo - start - n * WORD_BITS)
        & ~_bits_from(segment.column_hi - start - n * WORD_BITS)
        for n in range(walk.plan.block_kv // WORD_BITS)
    ]

    def mask(scores: jax.Array) -> jax.Array:
        column, lane = primitives.split_columns(scores.shape)
        word = jnp.full_like(column, words[0])
        for n in range(1, len(words)):
            word = jnp.where(column >= n * WORD_BITS, words[n], word)
        return jnp.where((word >> lane) & (1 << (column & (WORD_BITS - 1))) != 0, scores, -jnp.inf)

    return mask


def _bits_from(bit: jax.Array) -> jax.Array:
    """An int32 with the bits from `bit` upward set; `bit` may lie outside the word."""
    return jnp.where(bit >= WORD_BITS, 0, -1 << jnp.clip(bit, 0, WORD_BITS - 1))
