"""The queries' gradient: the forward pass's walk again, for some queries and one rotation a block.

It also finds each row's largest score and its sum of weights. The lse cannot stand in for those:
at very large scores, its rounding error is larger than 1.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from lcattn.pallas_kernels.attention.backward.operands import (
    BackwardTiling,
    Operands,
    features,
    hold,
)
from lcattn.pallas_kernels.attention.common import mod_tiles
from lcattn.pallas_kernels.attention.common.streamed import walk_tiles
from lcattn.pallas_kernels.attention.common.walk import Run, Walk
from lcattn.pallas_kernels.plan import NO_SCORE
from lcattn.pallas_kernels.primitives import layouts, pipeline
from lcattn.pallas_kernels.primitives.layouts import (
    MAX_NARROW_HEAD,
    PER_ROW,
    ROWS,
    Ref,
    aligned,
    along_rows,
    div_rem,
    filled,
)
from lcattn.pallas_kernels.primitives.mma import Mma
from lcattn.pallas_kernels.primitives.pipeline import Pipeline, Tiles
from lcattn.pallas_kernels.scores import TileRules


class Normalizers(NamedTuple):
    """A key's weight is `2 ** ((score - row_max) * log2_unit - log2_sum)`. Each is [B, H, T]."""

    row_max: jax.Array
    log2_sum: jax.Array


class _Sums(NamedTuple):
    row_max: jax.Array
    row_sum: jax.Array  # in a part for each thread
    d_q: jax.Array


def query_gradients(mma: Mma, operands: Operands) -> tuple[jax.Array, Normalizers]:
    """Returns the gradient [R, B, T, H, D], and what turns scores into weights."""
    d_q, maxima, sums = _launch(mma, operands)
    row_max = maxima.max(0)
    sums *= jnp.exp2((maxima - row_max) * operands.scoring.log2_unit)
    row_sum = jnp.where(sums.any(0), sums.sum(0), 1)
    if len(d_q) > 1:  # Each rotation was normalized over its own keys.
        d_q = (d_q * (sums / row_sum).swapaxes(2, 3)[..., None]).astype(d_q.dtype)
    return d_q, Normalizers(row_max, jnp.log2(row_sum))


def _launch(mma: Mma, operands: Operands) -> tuple[jax.Array, ...]:
    (num_rotations, batch, q_len, _), plan = operands.q.shape, operands.plan
    num_heads, head_dim, dtype = operands.num_q_heads, operands.head_dim, operands.q.dtype
    shares, step = plan.block_q % (2 * ROWS) == 0, 2 * ROWS if plan.allows_step(2 * ROWS) else ROWS
    tiling = BackwardTiling.choose(
        mma, head_dim, shares=shares, most=ROWS if plan.mods.given else step
    )
    num_parts = q_len // tiling.rows * num_rotations

    def query_walk(
        pipe: Pipeline, inputs: Any, d_q_ref: Ref, max_ref: Ref, sum_ref: Ref, held: Any
    ) -> None:
        row, head = lax.axis_index("row"), lax.axis_index("head")
        # Under a causal mask the last queries have the most work, so they start first.
        part = num_parts - 1 - lax.axis_index("part")
        block, rotation = div_rem(part, num_rotations)
        walk = Walk(
            q=inputs.q,
            kv=inputs,
            plan=inputs.plan,
            row=row,
            head=head,
            kv_head=lax.div(head, jnp.int32(num_heads // operands.num_kv_heads)),
            q_tile=lax.div(block * tiling.rows, jnp.int32(plan.block_q)),
            q_start=block * tiling.rows + pipe.group * ROWS,
            step=tiling.step,
        )
        if pipe.only_loads:
            _walk_keys(inputs, walk, pipe, rotation, None, None)
            return
        fold_in = _load_queries(mma, inputs, walk, pipe, held, rotation)
        nothing = _Sums(filled((ROWS,), NO_SCORE), filled((ROWS,), 0), filled((ROWS, head_dim), 0))
        sums = _walk_keys(inputs, walk, pipe, rotation, nothing, fold_in)
        row_sum, rows = layouts.sum_threads(sums.row_sum), aligned(walk.q_start, ROWS, ROWS)
        factor = jnp.where(row_sum == 0, 0.0, operands.scoring.scale / row_sum)
        d_q = (sums.d_q * along_rows(factor, sums.d_q)).astype(dtype)
        layouts.store_scattered(d_q_ref.at[rotation, row, rows, head], d_q)
        max_ref[rotation, row, head, rows] = sums.row_max
        sum_ref[rotation, row, head, rows] = row_sum

    per_row = jax.ShapeDtypeStruct((num_rotations, batch, num_heads, q_len), jnp.float32)
    d_q = jax.ShapeDtypeStruct((*operands.q.shape[:3], num_heads, head_dim), dtype)
    return pipeline.kernel(
        query_walk,
        mma.card,
        streamed=tiling.streamed(head_dim, dtype),
        groups=tiling.groups,
        grid={"row": batch, "head": num_heads, "part": num_parts},
        out_type=(d_q, per_row, per_row),
        scratch=(tiling.held(mma, head_dim, dtype),),
        has_loader=mma.uses_wgmma and head_dim > MAX_NARROW_HEAD,
    )(dataclasses.replace(operands, plan=mod_tiles.for_kernels(plan)))


def _load_queries(
    mma: Mma, inputs: Any, walk: Walk, pipe: Pipeline, held: Any, rotation: jax.Array
) -> Callable[[TileRules, Tiles, _Sums], _Sums]:
    """Loads a warpgroup's queries, and returns the function that adds a tile of keys to them."""
    rows, own = aligned(walk.q_start, ROWS, ROWS), features(walk.head, inputs.head_dim)
    sources = inputs.q.at[rotation, walk.row, rows, own], inputs.d_out.at[walk.row, rows, own]
    d_shift = inputs.d_shift.at[walk.row, walk.head, rows]
    d_shift = plgpu.load(d_shift, layout=PER_ROW, optimized=False)
    q, d_out = hold(pipe, held, sources)
    if inputs.head_dim <= MAX_NARROW_HEAD:
        q, d_out = mma.kept(q), mma.kept(d_out)

    def fold_in(rules: TileRules, tiles: Tiles, sums: _Sums) -> _Sums:
        def weigh(qk: jax.Array) -> tuple[_Sums, jax.Array]:
            scoring = inputs.scoring
            scores, times_slope = scoring.with_slope(qk, rules)
            row_max = jnp.maximum(sums.row_max, scores.max(axis=1))
            decay = jnp.exp2((sums.row_max - row_max) * scoring.log2_unit)
            weights = jnp.exp2((scores - along_rows(row_max, scores)) * scoring.log2_unit)
            row_sum = sums.row_sum * decay + layouts.sum_in_threads(weights)
            d_q = sums.d_q * along_rows(decay, sums.d_q)
            return _Sums(row_max, row_sum, d_q), times_slope(weights)

        k, v = tiles
        (sums, weights), d_weights = mma.matmuls_transposed((q, k), (d_out, v), weigh)
        d_qk = weights * (d_weights + along_rows(d_shift, weights))
        return sums._replace(d_q=mma.matmuls_add((sums.d_q, d_qk, k))[0])

    return fold_in


def _walk_keys(
    inputs: Any, walk: Walk, pipe: Pipeline, rotation: jax.Array, sums: Any, fold_in: Any
) -> _Sums:
    """`inputs` are the `Operands`, as references."""
    first_row = walk.q_start - walk.q_tile * walk.plan.block_q

    def keys(run: Run, start: jax.Array) -> Tiles:
        place = inputs.place_of(start, jnp.maximum(start, run.key_run.key_lo))
        at = aligned(place, walk.step), features(walk.kv_head, inputs.head_dim)
        return inputs.k.at[walk.row, *at], inputs.v.at[walk.row, *at]

    def columns(_: Run, start: jax.Array) -> Tiles:
        at = walk.row, walk.head, aligned(start, walk.step)
        return inputs.plan.columns.k.at[at], inputs.plan.columns.v.at[at]

    return walk_tiles(
        walk,
        pipe,
        first_row,
        sums,
        lambda _, *tile: fold_in(*tile),
        keys=keys,
        columns=columns,
        last_step=lambda run: jnp.where(run.key_run.rotation == rotation, run.last, run.first),
    )
