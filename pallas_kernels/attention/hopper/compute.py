"""A compute warpgroup: the online softmax of 64 queries over the tiles that the loader brings.

The tensor cores and the exponentials are kept busy together in two ways. Within a warpgroup, the
softmax of tile `n` runs while the weights of tile `n - 1` are multiplied into its values. Between
two warpgroups, a turn passes back and forth, so that one issues matmuls as the other does softmax.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from lcattn.pallas_kernels.attention.common import masks, softmax
from lcattn.pallas_kernels.attention.common.walk import NO_ROTATION
from lcattn.pallas_kernels.attention.hopper.walk import RingWalk
from lcattn.pallas_kernels.plan import KeyRun
from lcattn.pallas_kernels.primitives import wgmma
from lcattn.pallas_kernels.primitives.layouts import ROWS, Ref, along_rows, filled, iota
from lcattn.pallas_kernels.scores import Scoring, TileRules

type _Store = Callable[[jax.Array, jax.Array, jax.Array], None]
"""Called with the head, float32 out [ROWS, D] and lse [ROWS]."""


class _Softmax(NamedTuple):
    totals: softmax.Totals
    acc: jax.Array  # [ROWS, D]: the weighted sum of the values, but for the last tile's
    last_weights: jax.Array  # [ROWS, step]
    last_stage: jax.Array  # where the last tile's values are


def attend(
    walk: RingWalk, group: jax.Array, scoring: Scoring, num_rows: jax.Array, store: _Store
) -> None:
    """Gives `store` the result of each head. Rows from `num_rows` on come out empty."""
    smem = walk.smem
    num_groups, value_dim = smem.q.tiles.shape[1], smem.v.tiles.shape[2]
    first_row = group * ROWS

    def take_turn() -> None:
        if num_groups == 2:
            plgpu.barrier_wait(smem.turn.at[group])

    def pass_turn() -> None:
        if num_groups == 2:
            plgpu.barrier_arrive(smem.turn.at[1 - group])

    def fold_in(state: _Softmax, q: Ref, stage: jax.Array, rules: TileRules) -> _Softmax:
        def weigh(qk: jax.Array) -> tuple[softmax.Totals, jax.Array, jax.Array]:
            plgpu.barrier_arrive(smem.k.free.at[stage])
            results = softmax.step(state.totals, qk, rules, scoring)
            # These values are first needed for the next tile. Awaiting them here stops the
            # compilers from moving the softmax past the wait for the matmul in flight.
            results = lax.optimization_barrier(results)
            plgpu.barrier_wait(smem.v.full.at[stage])
            return results

        plgpu.barrier_wait(smem.k.full.at[stage])
        take_turn()
        (totals, decay, weights), acc = wgmma.overlapped_matmuls(
            (q, smem.k.tiles.at[stage]),
            (state.acc, state.last_weights, smem.v.tiles.at[state.last_stage]),
            on_issue=pass_turn,
            on_first=weigh,
        )
        plgpu.barrier_arrive(smem.v.free.at[state.last_stage])
        acc *= along_rows(decay, acc)
        return _Softmax(totals, acc, weights.astype(smem.v.tiles.dtype), stage)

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

        def keys(key_run: KeyRun, start: jax.Array, at: jax.Array, state: _Softmax) -> _Softmax:
            return fold_in(state, q, at, masks.of_keys(walk, key_run, start, first_row, ROWS))

        def columns(key_run: KeyRun, start: jax.Array, at: jax.Array, state: _Softmax) -> _Softmax:
            return fold_in(state, q, at, masks.of_columns(walk, key_run, start, first_row))

        # A walk starts as if after a tile of zero weights. Its values are the last head's last
        # tile, which this head also reads, or at first the zeros that the loader has written.
        state = _Softmax(
            totals=softmax.start(ROWS),
            acc=filled((ROWS, value_dim), 0),
            last_weights=filled((ROWS, walk.step), 0, smem.v.tiles.dtype),
            last_stage=stage_before(stage),
        )
        rotation, stage, state = walk.run_in_ring(
            stage, state, rotate=await_queries, keys=keys, columns=columns
        )
        release_queries(rotation)
        values = smem.v.tiles.at[state.last_stage]
        acc = wgmma.matmul_add(state.acc, state.last_weights, values)
        is_real = iota((ROWS,), 0) + first_row < num_rows
        store(head, *softmax.finish(state.totals, acc, is_real, scoring))
        return stage

    smem.q.free_all()
    smem.k.free_all()
    for stage in range(walk.stages - 1):
        plgpu.barrier_arrive(smem.v.free.at[stage])
    plgpu.barrier_wait(smem.v.full.at[walk.stages - 1])
    pl.when(group == 1)(pass_turn)

    next_stage = walk.each_head(attend_head)
    plgpu.barrier_arrive(smem.v.free.at[stage_before(next_stage)])
    pl.when(group == 0)(take_turn)  # Every barrier phase must be awaited before the block ends.
