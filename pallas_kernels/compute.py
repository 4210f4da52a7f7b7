"""A compute warpgroup: the online softmax of 64 queries over the tiles that the loader brings."""

import math
import os
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.experimental import pallas as pl

from lcattn.pallas_kernels import hopper
from lcattn.pallas_kernels.hopper import MATRIX, PER_ROW, ROWS, along_rows, iota
from lcattn.pallas_kernels.plan import WORD_BITS, Segment
from lcattn.pallas_kernels.walk import Walk

X = dict(sched="softmax", noauto=True, order="hq", pipe=False, reverse=True, optbar=True, regs=(232, 40))

_NO_SCORE = -1e30
"""The running maximum before any key. Finite, so that a fully masked tile gives 0 and not NaN."""


class _Softmax(NamedTuple):
    peak: jax.Array  # [ROWS]: the largest score so far, in units of log 2
    total: jax.Array  # [ROWS]: the sum of 2 ** (score - peak)
    weighted: jax.Array  # [ROWS, D]: the values, summed with those weights
    pending: tuple = ()


def attend(
    walk: Walk, group: jax.Array, scale: float, num_rows: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns float32 out [ROWS, D] and lse [ROWS]. Rows from `num_rows` on come out empty."""
    smem, block_kv = walk.smem, walk.plan.block_kv
    num_groups, _, head_dim = smem.q.tiles.shape
    first_row = group * ROWS
    log2_scale = scale * math.log2(math.e)
    sched = X["sched"] if num_groups > 1 else "none"

    def pass_turn() -> None:
        plgpu.barrier_arrive(smem.turn.at[0 if sched=='both' else 1 - group])

    def take_turn() -> None:
        plgpu.barrier_wait(smem.turn.at[0 if sched=='both' else group])

    def after_issue():
        if sched in ("mma", "both"):
            pass_turn()
        if sched in ("softmax", "both"):
            take_turn()

    def fold_in(state: _Softmax, stage: jax.Array, mask: Callable) -> _Softmax:
        plgpu.barrier_wait(smem.k.full.at[stage])
        scores = hopper.matmul_transposed(smem.q.tiles.at[group], smem.k.tiles.at[stage], after_issue)
        plgpu.barrier_arrive(smem.k.free.at[stage])
        scores = mask(scores)

        peak = jnp.maximum(state.peak, scores.max(axis=1) * log2_scale)
        decay = jnp.exp2(state.peak - peak)
        weights = jnp.exp2(scores * log2_scale - along_rows(peak, scores))
        total = state.total * decay + weights.sum(axis=1)
        weighted = state.weighted * along_rows(decay, state.weighted)
        weights = weights.astype(smem.v.tiles.dtype)
        if X["optbar"]:
            weighted, total, weights = lax.optimization_barrier((weighted, total, weights))
        plgpu.barrier_wait(smem.v.full.at[stage])
        if sched in ("softmax", "both"):
            pass_turn()
        if sched in ("mma", "both"):
            take_turn()
        weighted = hopper.matmul_add(weighted, weights, smem.v.tiles.at[stage])
        plgpu.barrier_arrive(smem.v.free.at[stage])
        return _Softmax(peak, total, weighted)

    def fold_pipe(state, stage, mask):
        p, prev = state.pending
        plgpu.barrier_wait(smem.k.full.at[stage])
        if sched != "none":
            take_turn()
        def use(scores):
            plgpu.barrier_arrive(smem.k.free.at[stage])
            scores = mask(scores)
            peak = jnp.maximum(state.peak, scores.max(axis=1) * log2_scale)
            decay = jnp.exp2(state.peak - peak)
            weights = jnp.exp2(scores * log2_scale - along_rows(peak, scores))
            r = lax.optimization_barrier((peak, decay, weights, state.total * decay + weights.sum(axis=1)))
            plgpu.barrier_wait(smem.v.full.at[stage])
            return r
        (peak, decay, weights, total), weighted = hopper.both_products(smem.q.tiles.at[group], smem.k.tiles.at[stage], state.weighted, p, smem.v.tiles.at[prev], pass_turn if sched != "none" else lambda: None, use)
        plgpu.barrier_arrive(smem.v.free.at[prev])
        return _Softmax(peak, total, weighted * along_rows(decay, weighted), (weights.astype(p.dtype), stage))

    pipe = X["pipe"]
    if pipe:
        fold_in = fold_pipe

    def await_queries(_: jax.Array) -> None:
        plgpu.barrier_arrive(smem.q.free)
        plgpu.barrier_wait(smem.q.full)

    def visit_keys(segment: Segment, start: jax.Array, stage: jax.Array, state: _Softmax) -> _Softmax:
        def mask_edge(scores: jax.Array) -> jax.Array:
            lo, hi = segment.row_bounds(iota(scores.shape, 0) + first_row)
            return jnp.where(hopper.columns_in(lo - start, hi - start), scores, -jnp.inf)

        # The last row has the highest lower bound, and the first row the lowest upper bound.
        lo, hi = segment.row_bounds(first_row + ROWS - 1)[0], segment.row_bounds(first_row)[1]
        is_edge = (start < lo) | (start + block_kv > hi)
        return fold_in(state, stage, lambda s: lax.cond(is_edge, mask_edge, lambda s: s, s))

    def visit_columns(segment: Segment, start: jax.Array, stage: jax.Array, state: _Softmax) -> _Softmax:
        columns = walk.plan.columns
        assert columns is not None
        first_word = lax.div(start, jnp.int32(WORD_BITS))
        words = [
            columns.keep[walk.row, walk.head, walk.q_tile, first_word + n]
            & _bits_from(segment.column_lo - start - n * WORD_BITS)
            & ~_bits_from(segment.column_hi - start - n * WORD_BITS)
            for n in range(block_kv // WORD_BITS)
        ]

        def mask(scores: jax.Array) -> jax.Array:
            column, lane = hopper.split_columns(scores.shape)
            word = jnp.full_like(column, words[0])
            for n in range(1, len(words)):
                word = jnp.where(column >= n * WORD_BITS, words[n], word)
            return jnp.where((word >> lane) & (1 << (column & (WORD_BITS - 1))) != 0, scores, -jnp.inf)

        return fold_in(state, stage, mask)

    for stage in range(walk.stages):
        plgpu.barrier_arrive(smem.k.free.at[stage])
        if not (pipe and stage == walk.stages - 1):
            plgpu.barrier_arrive(smem.v.free.at[stage])
    if sched == "softmax":
        pl.when(group == 1)(pass_turn)
    state = _Softmax(
        plgpu.layout_cast(jnp.full((ROWS,), _NO_SCORE, jnp.float32), PER_ROW),
        plgpu.layout_cast(jnp.zeros((ROWS,), jnp.float32), PER_ROW),
        plgpu.layout_cast(jnp.zeros((ROWS, head_dim), jnp.float32), MATRIX),
        (plgpu.layout_cast(jnp.zeros((ROWS, block_kv), smem.v.tiles.dtype), MATRIX), jnp.int32(walk.stages - 1)) if pipe else (),
    )
    if sched in ("mma", "both"):
        # experiment: valid only with one rotation and a non-empty plan
        await_queries(0)
        await_queries = lambda _: None
    if sched == "mma":
        pl.when(group == 1)(take_turn)
    if sched == "both":
        @pl.when(group == 1)
        def _():
            pass_turn()
            take_turn()
    if pipe:
        plgpu.barrier_wait(smem.v.full.at[walk.stages - 1])
    state = walk.run(state, rotate=await_queries, keys=visit_keys, columns=visit_columns)
    if sched == "softmax":
        pl.when(group == 0)(take_turn)
    if sched == "mma":
        pl.when(group == 0)(pass_turn)
    if sched == "both":
        @pl.when(group == 0)
        def _():
            pass_turn()
            take_turn()
    if pipe:
        p, prev = state.pending
        state = state._replace(weighted=hopper.matmul_add(state.weighted, p, smem.v.tiles.at[prev]))
        plgpu.barrier_arrive(smem.v.free.at[prev])

    total = jnp.where(iota((ROWS,), 0) + first_row < num_rows, state.total, 0.0)
    out = state.weighted * along_rows(1 / total, state.weighted)
    out = jnp.where(along_rows(total, out) == 0, 0.0, out)
    return out, jnp.where(total == 0, -jnp.inf, state.peak * math.log(2) + jnp.log(total))


def _bits_from(bit: jax.Array) -> jax.Array:
    """An int32 with the bits from `bit` upward set; `bit` may lie outside the word."""
    return jnp.where(bit >= WORD_BITS, 0, -1 << jnp.clip(bit, 0, WORD_BITS - 1))
