"""Prefill with both matmuls on Hopper's fp8 tensor cores.

Those add up in too few bits for a long row. So each tile of keys is a softmax of its own, whose
weights fill fp8's range, and its result is added to a float32 accumulator.
"""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from lcattn.fp8 import FP8
from lcattn.pallas_kernels.attention.common import mod_tiles, softmax
from lcattn.pallas_kernels.attention.common.streamed import walk_tiles
from lcattn.pallas_kernels.attention.common.walk import Run, Walk
from lcattn.pallas_kernels.plan import (
    FP8_ALIGNMENT,
    MAX_OVERHANG,
    NO_SCORE,
    Fp8Operands,
    State,
    TilePlan,
)
from lcattn.pallas_kernels.primitives import layouts, pipeline, wgmma
from lcattn.pallas_kernels.primitives.layouts import (
    MAX_NARROW_HEAD,
    PER_ROW,
    ROWS,
    Ref,
    aligned,
    along_rows,
    filled,
)
from lcattn.pallas_kernels.primitives.mma_sync import Buffer
from lcattn.pallas_kernels.primitives.pipeline import Pipeline, Tiles
from lcattn.pallas_kernels.scores import Scoring, TileRules
from lcattn.shapes import pad_axis, round_up, row_major

_MAX_STAGES, _BUFFERED_KEYS = 4, 3 * FP8_ALIGNMENT
_MARGIN = round_up(MAX_OVERHANG, FP8_ALIGNMENT)
_LOG2_LARGEST_WEIGHT = 8


class _Sums(NamedTuple):
    totals: softmax.Totals
    accs: list[jax.Array]  # each has some of the values' features


def prefill(operands: Fp8Operands, scoring: Scoring, dtype: Any) -> State:
    """Returns out [B, T, H, D] of that type, and lse [B, T, H]."""
    (_, batch, q_len, num_heads, head_dim), plan = operands.q.shape, operands.plan
    layouts.check_outer_axes(batch, num_heads)
    groups, num_tiles = plan.block_q // ROWS, plan.key_runs.shape[2]
    step = _step(plan, head_dim)
    stages = min(_MAX_STAGES, _BUFFERED_KEYS // step)
    width, length = math.gcd(head_dim, MAX_NARROW_HEAD), num_tiles * plan.block_q

    def fp8_walk(pipe: Pipeline, inputs: Any, out_ref: Ref, lse_ref: Ref, held: Buffer) -> None:
        row, head = lax.axis_index("row"), lax.axis_index("head")
        # Under a causal mask the last queries have the most work, so they start first.
        q_tile = num_tiles - 1 - lax.axis_index("tile")
        walk = Walk(
            q=inputs.q,
            kv=inputs,
            plan=inputs.plan,
            row=row,
            head=head,
            kv_head=lax.div(head, jnp.int32(num_heads // operands.k.shape[2])),
            q_tile=q_tile,
            q_start=q_tile * plan.block_q + pipe.group * ROWS,
            step=step,
        )
        if pipe.only_loads:
            _walk_keys(inputs, walk, pipe, None, lambda *_: None, None)
            return
        rows, q = aligned(walk.q_start, ROWS, ROWS), jax.tree.map(lambda x: x.at[pipe.group], held)

        def load_queries(_: jax.Array, rotation: jax.Array) -> None:
            q.fetch(inputs.q.at[rotation, row, rows, head])
            q.wait()

        def fold_in(run: Run, rules: TileRules, tiles: Tiles, sums: _Sums) -> _Sums:
            shifts = inputs.shifts.at[run.key_run.rotation, row, head, rows]
            shift = plgpu.load(shifts, layout=PER_ROW, optimized=False)
            products = wgmma.matmul_transposed(q.tile, tiles[0])
            of_tile = _weigh(products, inputs.factors[row, head], shift, rules, scoring)
            return _add(sums, *of_tile, tiles[1])

        sums = _Sums(softmax.start(ROWS), [filled((ROWS, width), 0)] * (head_dim // width))
        sums = _walk_keys(inputs, walk, pipe, sums, load_queries, fold_in)
        is_real = layouts.iota((ROWS,), 0) + walk.q_start < inputs.plan.q_lens[row]
        total = jnp.where(is_real, layouts.sum_threads(sums.totals.row_sum), 0.0)
        factor = jnp.where(total == 0, 0.0, inputs.value_scales[row, head] / total)
        for n, acc in enumerate(sums.accs):
            target = out_ref.at[row, rows, head, pl.ds(n * width, width)]
            layouts.store_scattered(target, (acc * along_rows(factor, acc)).astype(dtype))
        lse = (sums.totals.row_max - _LOG2_LARGEST_WEIGHT) * math.log(2) + jnp.log(total)
        lse_ref[row, head, rows] = jnp.where(total == 0, -jnp.inf, lse)

    buffer = functools.partial(layouts.tile_buffer, dtype=FP8, widest=128)
    out, lse = pipeline.kernel(
        fp8_walk,
        wgmma.CARD,
        streamed=[buffer((stages, step, head_dim)), buffer((stages, head_dim, step))],
        groups=groups,
        grid={"row": batch, "head": num_heads, "tile": num_tiles},
        out_type=(
            jax.ShapeDtypeStruct((batch, length, num_heads, head_dim), dtype),
            jax.ShapeDtypeStruct((batch, num_heads, length), jnp.float32),
        ),
        scratch=(Buffer(buffer((groups, ROWS, head_dim)), plgpu.Barrier(num_barriers=groups)),),
    )(_laid_out(operands, length, step))
    return out[:, :q_len], lse[..., :q_len].swapaxes(1, 2)


def _step(plan: TilePlan, head_dim: int) -> int:
    """The keys in a tile. A long one spreads the cost of the second accumulator.

    On an H200, 256 keys are a quarter quicker than 128, and turns between warpgroups gain nothing.
    """
    if head_dim > MAX_NARROW_HEAD or plan.mods.given or not plan.allows_step(2 * ROWS):
        return ROWS
    has_lists = any(x is not None for x in (plan.starts, plan.columns, plan.segment_ids))
    return 2 * ROWS if has_lists else FP8_ALIGNMENT


def _laid_out(operands: Fp8Operands, q_len: int, step: int) -> Fp8Operands:
    """Every tile is then one copy from inside an array.

    fp8 has no transposed operand, so the values become [B, K, shifts, D, keys]. A copy from those
    starts at a multiple of `step`, so they come shifted for each other start that the plan has.
    """
    plan, length = mod_tiles.for_kernels(operands.plan), round_up(operands.k.shape[1], step)
    margins = ((0, 0), (_MARGIN, length - operands.k.shape[1] + _MARGIN + step), (0, 0), (0, 0))
    k, v = (jnp.pad(x, margins) for x in (operands.k, operands.v))
    firsts = range(0, step, math.gcd(plan.alignment, step))
    shifted = jnp.stack([v[:, first : first - step] for first in firsts], axis=1)
    # Reordered while they are still rows, the values need one plain transposition.
    v = row_major(wgmma.in_operand_order(row_major(shifted), axis=2)).transpose(0, 3, 1, 4, 2)
    if (columns := plan.columns) is not None:
        columns = dataclasses.replace(columns, v=wgmma.in_operand_order(columns.v.swapaxes(2, 3)))
    return operands._replace(
        q=pad_axis(operands.q, 2, q_len),
        k=k,
        v=v,
        shifts=pad_axis(operands.shifts, 3, q_len),
        plan=dataclasses.replace(plan, columns=columns),
    )


def _weigh(
    products: jax.Array, factor: jax.Array, shift: jax.Array, rules: TileRules, scoring: Scoring
) -> tuple[jax.Array, jax.Array]:
    """A tile's largest scores in units of log 2, and its weights relative to those."""
    if scoring.soft_cap is not None or scoring.is_modified:
        products = products * factor + along_rows(shift, products)
        factor, shift = jnp.float32(1), filled((ROWS,), 0)
    scores, scale = scoring.scores(products, rules), factor * scoring.log2_unit
    largest = jnp.maximum(scores.max(axis=1) * scale, NO_SCORE)
    weights = jnp.exp2(scores * scale - along_rows(largest - _LOG2_LARGEST_WEIGHT, scores))
    return largest + shift * scoring.log2_unit, weights


def _add(sums: _Sums, tile_max: jax.Array, weights: jax.Array, values: Ref) -> _Sums:
    row_max = jnp.maximum(sums.totals.row_max, tile_max)
    decay, share = (jnp.exp2(x - row_max) for x in (sums.totals.row_max, tile_max))
    row_sum = sums.totals.row_sum * decay + layouts.sum_in_threads(weights) * share
    rounded, accs = wgmma.as_fp8_operand(weights), list[jax.Array]()
    for n, acc in enumerate(sums.accs):
        new = wgmma.matmul_transposed(rounded, values.at[pl.ds(n * acc.shape[1], acc.shape[1])])
        accs.append(acc * along_rows(decay, acc) + new * along_rows(share, acc))
    return _Sums(softmax.Totals(row_max, row_sum), accs)


def _walk_keys(
    inputs: Any, walk: Walk, pipe: Pipeline, sums: Any, rotate: Any, fold_in: Any
) -> _Sums:
    """`inputs` are the operands, as references."""
    first_row = pipe.group * ROWS

    def keys(_: Run, start: jax.Array) -> Tiles:
        first, step = start + _MARGIN, walk.step
        shift = lax.div(first & (step - 1), jnp.int32(step // inputs.v.shape[2]))
        values = inputs.v.at[walk.row, walk.kv_head, shift, :, aligned(first & -step, step, step)]
        return inputs.k.at[walk.row, aligned(first, step), walk.kv_head], values

    def columns(_: Run, start: jax.Array) -> Tiles:
        at, own = aligned(start, walk.step, walk.step), inputs.plan.columns
        return own.k.at[walk.row, walk.head, at], own.v.at[walk.row, walk.head, :, at]

    return walk_tiles(
        walk, pipe, first_row, sums, fold_in, keys=keys, columns=columns, rotate=rotate
    )
