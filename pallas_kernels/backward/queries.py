"""The queries' gradient: the forward pass's walk again, for 64 queries and one rotation a block.

It also finds each row's largest product and its sum of weights. The lse cannot stand in for those:
at very large scores, its rounding error is larger than 1.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from lcattn.pallas_kernels.backward.operands import MARGIN, Operands
from lcattn.pallas_kernels.backward.tiles import Tiles, features, streamed_rows
from lcattn.pallas_kernels.common import masks, primitives
from lcattn.pallas_kernels.common.primitives import PER_ROW, ROWS, Ref, aligned, along_rows, filled
from lcattn.pallas_kernels.common.walk import Run, Walk
from lcattn.pallas_kernels.plan import NO_SCORE
from lcattn.pallas_kernels.streams import Machine, Pair


class Normalizers(NamedTuple):
    """A key's weight is `2 ** ((product - row_max) * log2_scale - log2_sum)`. Each is [B, H, T]."""

    row_max: jax.Array
    log2_sum: jax.Array


class _Sums(NamedTuple):
    row_max: jax.Array
    row_sum: jax.Array  # in a part for each thread
    d_q: jax.Array


def query_gradients(machine: Machine, operands: Operands) -> tuple[jax.Array, Normalizers]:
    """Returns the gradient [R, B, T, H, D], and what turns products into weights."""
    d_q, maxima, sums = _launch(machine, operands)
    row_max = maxima.max(0)
    sums *= jnp.exp2((maxima - row_max) * operands.log2_scale)
    row_sum = jnp.where(sums.any(0), sums.sum(0), 1)
    if len(d_q) > 1:  # Each rotation was normalized over its own keys.
        d_q = (d_q * (sums / row_sum).swapaxes(2, 3)[..., None]).astype(d_q.dtype)
    return d_q, Normalizers(row_max, jnp.log2(row_sum))


def _launch(machine: Machine, operands: Operands) -> tuple[jax.Array, ...]:
    num_rotations, batch, q_len, _ = operands.q.shape
    num_heads, head_dim, block_q = operands.num_q_heads, operands.head_dim, operands.plan.block_q
    num_parts, group_size = q_len // ROWS * num_rotations, num_heads // operands.num_kv_heads
    leaves, structure = jax.tree.flatten(operands)

    def query_walk(*refs: Ref) -> None:
        *input_refs, d_q_ref, max_ref, sum_ref, tiles = refs
        inputs = jax.tree.unflatten(structure, input_refs)
        row, head = lax.axis_index("row"), lax.axis_index("head")
        # Under a causal mask the last queries have the most work, so they start first.
        part = num_parts - 1 - lax.axis_index("part")
        block, rotation = (f(part, jnp.int32(num_rotations)) for f in (lax.div, lax.rem))
        walk = Walk(
            q=inputs.q,
            kv=inputs,
            plan=inputs.plan,
            row=row,
            head=head,
            kv_head=lax.div(head, jnp.int32(group_size)),
            q_tile=lax.div(block * ROWS, jnp.int32(block_q)),
            q_start=block * ROWS,
            step=streamed_rows(machine, head_dim),
        )
        sums = _sum_over_keys(machine, inputs, walk, tiles, rotation)
        row_sum, rows = primitives.sum_threads(sums.row_sum), aligned(walk.q_start, ROWS, ROWS)
        factor = jnp.where(row_sum == 0, 0.0, operands.scale / row_sum)
        d_q = (sums.d_q * along_rows(factor, sums.d_q)).astype(d_q_ref.dtype)
        primitives.store_scattered(d_q_ref.at[rotation, row, rows, head], d_q)
        max_ref[rotation, row, head, rows] = sums.row_max
        sum_ref[rotation, row, head, rows] = row_sum

    per_row = jax.ShapeDtypeStruct((num_rotations, batch, num_heads, q_len), jnp.float32)
    d_q = jax.ShapeDtypeStruct((*operands.q.shape[:3], num_heads, head_dim), operands.q.dtype)
    return plgpu.kernel(
        query_walk,
        out_type=(d_q, per_row, per_row),
        scratch_types=(Tiles.allocate(machine, head_dim, operands.q.dtype),),
        grid=(batch, num_heads, num_parts),
        grid_names=("row", "head", "part"),
        compiler_params=plgpu.CompilerParams(approx_math=True, reduction_scratch_bytes=0),
    )(*leaves)


def _sum_over_keys(
    machine: Machine, inputs: Any, walk: Walk, tiles: Tiles, rotation: jax.Array
) -> _Sums:
    """`inputs` are the `Operands`, as references."""
    rows, own = aligned(walk.q_start, ROWS, ROWS), features(walk.head, inputs.head_dim)
    q, d_out = tiles.hold(
        (inputs.q.at[rotation, walk.row, rows, own], inputs.d_out.at[walk.row, rows, own])
    )
    d_shift = inputs.d_shift.at[walk.row, walk.head, rows]
    d_shift = plgpu.load(d_shift, layout=PER_ROW, optimized=False)
    first_row = walk.q_start - walk.q_tile * walk.plan.block_q

    def fold_in(
        run: Run,
        sums: _Sums,
        sources: Callable[[jax.Array], Pair],
        mask_at: Callable[[jax.Array], masks.Mask],
    ) -> _Sums:
        def visit(n: jax.Array, pair: Pair, sums: _Sums) -> _Sums:
            k, v = pair
            products = mask_at(run.start(n))(machine.matmul_transposed(q, k))
            row_max = jnp.maximum(sums.row_max, products.max(axis=1))
            decay = jnp.exp2((sums.row_max - row_max) * inputs.log2_scale)
            weights = jnp.exp2((products - along_rows(row_max, products)) * inputs.log2_scale)
            row_sum = sums.row_sum * decay + primitives.sum_in_threads(weights)
            d_weights = machine.matmul_transposed(d_out, v) + along_rows(d_shift, weights)
            d_q = sums.d_q * along_rows(decay, sums.d_q)
            return _Sums(row_max, row_sum, machine.matmul_add(d_q, weights * d_weights, k))

        last = jnp.where(run.segment.rotation == rotation, run.last, run.first)
        return tiles.stream.run(run.first, last, sums, lambda n: sources(run.start(n)), visit)

    def keys(run: Run, sums: _Sums) -> _Sums:
        def sources(start: jax.Array) -> Pair:
            at = aligned(MARGIN + start, walk.step), features(walk.kv_head, inputs.head_dim)
            return inputs.k.at[walk.row, *at], inputs.v.at[walk.row, *at]

        def mask_at(start: jax.Array) -> masks.Mask:
            return masks.of_keys(walk, run.segment, start, first_row, ROWS)

        return fold_in(run, sums, sources, mask_at)

    def columns(run: Run, sums: _Sums) -> _Sums:
        def sources(start: jax.Array) -> Pair:
            at = walk.row, walk.head, aligned(start, walk.step)
            return inputs.plan.columns.k.at[at], inputs.plan.columns.v.at[at]

        return fold_in(run, sums, sources, lambda x: masks.of_columns(walk, run.segment, x))

    nothing = _Sums(filled((ROWS,), NO_SCORE), filled((ROWS,), 0), filled(q.shape, 0))
    return walk.run(nothing, rotate=lambda *_: None, keys=keys, columns=columns)[1]
