"""Multiplies tiles of tokens into weights that may be quantized, each tile into its own matrix.

It serves a quantized layer at decode, with one tile or a few, fp8 in blocks at prefill, and the
experts, with a tile or more for each that was chosen. The weights are the left operand, so they go
from their quantized values through registers to the tensor cores, a group's scale is one number for
each row, and a few tokens waste little of a matmul.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from lcattn.pallas_kernels.card import multiprocessors
from lcattn.pallas_kernels.matmul.operands import (
    FP8_STEP,
    WORDS,
    Rounded,
    Slab,
    Weights,
    add_in_fp8,
    scales_by_step,
)
from lcattn.pallas_kernels.primitives import dequantize, pipeline
from lcattn.pallas_kernels.primitives.layouts import (
    ROWS,
    Ref,
    aligned,
    filled,
    interpreting,
    load_by_column,
    store_transposed,
    tile_buffer,
)
from lcattn.pallas_kernels.primitives.mma import Mma
from lcattn.pallas_kernels.primitives.pipeline import Pipeline, Tiles
from lcattn.shapes import pad_axis, round_up

MAX_TOKENS = 128
"""In a tile."""

_SHARED_BYTES = 48 * 1024  # so that two blocks fit on the smallest multiprocessor
_MAX_STAGES = 6
_ENOUGH_BLOCKS, _RESIDENT_BLOCKS = 640, 8
_BAND = 32  # the tiles that go through a single matrix together


class _GemmTiling(NamedTuple):
    width: int  # the tokens, padded
    groups: int  # the warpgroups that compute
    slabs: int  # of 64 outputs, that each takes from each matrix
    step: int  # the inputs
    stages: int
    splits: int  # of the inputs, among blocks

    @classmethod
    def choose(
        cls, mma: Mma, x: jax.Array, matrices: Sequence[Weights], in_fp8: bool
    ) -> "_GemmTiling":
        weights, card, (num_tiles, num_tokens, _) = matrices[0], mma.card, x.shape
        count, outputs, inputs = weights.quantized.shape
        width = round_up(num_tokens, 8 if card.has_tma else 32)  # cp.async takes no fewer.
        # Many wide tiles are bound by the tensor cores, and the others by memory.
        is_many = count > 1 or num_tiles > 1 or in_fp8
        is_large = mma.uses_wgmma and is_many and width > 32 and outputs % (2 * ROWS) == 0
        groups, room = 1, _SHARED_BYTES
        if is_large:  # The scales need room too, and each warpgroup a buffer for its results.
            groups, room = 2, card.shared_bytes() - 5 * 1024 - 2 * 2 * ROWS * ROWS
        fills_card = count > 1 and num_tiles * outputs // ROWS >= multiprocessors()
        is_narrow = mma.uses_wgmma and fills_card and not is_large and not in_fp8
        # Where experts have several rows each, two slabs halve the reads of those from L2.
        has_two = (is_large or (is_narrow and width > 8)) and len(matrices) == 1
        slabs = 2 if has_two and outputs % (4 * ROWS) == 0 else 1
        per_word = dequantize.per_word(weights.quantized.dtype)
        step = WORDS * per_word
        if not in_fp8 and (width > 32 or not weights.splits_into(step)):
            step = weights.shortest_step
        elif is_narrow and len(matrices) == 2 and per_word == 2 and weights.splits_into(2 * step):
            step *= 2  # Memory delivers longer runs of a row faster.
        rows = groups * slabs * ROWS
        stage_bytes = 2 * len(matrices) * rows * step // per_word + x.itemsize * width * step
        # There may be too few rows to fill the card, and the inputs are then split too.
        num_parts = num_tiles * outputs // rows
        wanted = multiprocessors() // num_parts if is_large else -(-_ENOUGH_BLOCKS // num_parts)
        if width == 8:  # These blocks are the smallest, and more of them run at once.
            wanted = max(wanted, _RESIDENT_BLOCKS * multiprocessors() // num_parts)
        may_split = count == 1 or (not is_large and num_parts < multiprocessors())
        splits = max(min(wanted, -(-inputs // step // 2)), 1) if may_split else 1
        # Short blocks gain more from sharing a multiprocessor than from loading far ahead.
        is_short = (splits > 1 or slabs > 1) and not is_large
        stages = 2 if is_short else min(max(room // stage_bytes, 2), _MAX_STAGES)
        return cls(width, groups, slabs, step, stages, splits)


@jax.jit(static_argnums=0, static_argnames="dtype")  # Matmuls alike are lowered once.
def multiply(
    mma: Mma,
    x: jax.Array | Rounded,
    weights: Weights,
    owners: jax.Array | None = None,
    *,
    up: Weights | None = None,
    dtype: Any = None,
) -> jax.Array:
    """`x[n] @ weights[owners[n]].T` for x [tiles, tokens, inputs], in `dtype` or else x's type.

    A tile whose owner is past the stack reads nothing, and gives zeros. A single matrix needs none.
    With `up`, which is laid out alike, the result is SwiGLU's: `silu(that) * (x[n] @ up.T)`.
    """
    x, token_scales = x if isinstance(x, Rounded) else (x, None)
    matrices, dtype = [weights] if up is None else [weights, up], dtype or x.dtype
    (num_tiles, num_tokens, _), (count, outputs, inputs) = x.shape, weights.quantized.shape
    in_fp8 = token_scales is not None
    width, groups, slabs, step, stages, splits = _GemmTiling.choose(mma, x, matrices, in_fp8)
    if weights.order is not None:
        assert up is None
        order = weights.order if owners is None else weights.order.at[owners].get(mode="clip")
        x = jnp.take_along_axis(x, order[:, None], axis=2, mode="promise_in_bounds")
    stored, step_scales = [matrix._replace(order=None) for matrix in matrices], None
    num_steps, columns, height = inputs // step, step, groups * slabs * ROWS
    if in_fp8:
        stored, step_scales = [Weights(m.quantized) for m in stored], scales_by_step(stored, height)
    elif weights.scales is not None:
        columns = step // dequantize.per_word(weights.quantized.dtype)
        if owners is not None and step == 2 * columns:
            x = dequantize.reordered_in_pairs(x, step)
        else:
            x = dequantize.reordered(x, step // columns, step)
        stored = [m._replace(quantized=dequantize.as_words(m.quantized)) for m in stored]
    # Two blocks with neighbouring tiles of one matrix read its weights from L2 once.
    pair = 2 if owners is None and groups > 1 and num_tiles % 2 == 0 and not interpreting() else 1
    num_parts = num_tiles // pair * outputs // height
    # A block that fills its multiprocessor stays there, and loads its next part beside this one.
    num_blocks = num_parts if groups == 1 else min(num_parts, multiprocessors() // pair)
    out_dtype = jnp.dtype(dtype if splits == 1 else jnp.float32)
    is_staged = groups > 1 and out_dtype.itemsize == 2 and width % ROWS == 0

    def matmul(pipe: Pipeline, operands: Any, out: Ref, *staging: Ref) -> None:
        x, token_scales, stacks, step_scales, owners = operands
        split = lax.axis_index("split")

        @pl.loop(lax.axis_index("block"), num_parts, step=num_blocks)
        def _(part: jax.Array) -> None:
            band = _BAND // pair if count == 1 else 1
            tile, block = _place(part, num_tiles // pair, outputs // height, band)
            tile = tile if pair == 1 else pair * tile + lax.axis_index(pipeline.PAIR)
            first, last = (lax.div(n * num_steps, jnp.int32(splits)) for n in (split, split + 1))
            owner = 0 if owners is None else owners[tile]
            last = jnp.where(owner < count, last, first)

            def sources(n: jax.Array) -> Tiles:
                at = (aligned(block * height, height, ROWS), aligned(n * columns, columns, columns))
                found = [stack.quantized.at[owner, *at] for stack in stacks]
                if in_fp8:
                    group = lax.div(n, jnp.int32(weights.group_size // step))
                    found.append(step_scales.at[owner, group, block])
                return [*found, x.at[tile, :, aligned(n * step, step, step)]]

            if pipe.only_loads:
                pipe.run(first, last, None, sources, lambda *_: None)
                return
            starts = [jnp.int32(pipe.group * slabs + n) * ROWS for n in range(slabs)]
            rows = [aligned(block * height + start, ROWS, ROWS) for start in starts]
            own = [
                Slab(weights, _rows_of(stack, jnp.minimum(owner, count - 1), at), step)
                for stack in stacks
                for at in rows
            ]

            always: Any = in_fp8 and token_scales[tile, 0] != -1  # No compiler can tell.

            def add_step(n: jax.Array, tiles: Tiles, carry: tuple) -> tuple:
                (accs, tables), lefts, tokens = carry, tiles[: len(stacks)], tiles[-1]
                if height > ROWS:
                    lefts = [x.at[aligned(start, ROWS, ROWS)] for x in lefts for start in starts]
                if in_fp8:
                    firsts = [k * height + start for k in range(len(stacks)) for start in starts]
                    scales = [tiles[-2].at[aligned(k, ROWS, ROWS)] for k in firsts]
                    add = functools.partial(add_in_fp8, tokens, always)
                    return list(map(add, accs, lefts, scales)), tables
                # The matmuls hide these loads.
                following = [slab.tables(jnp.minimum(n + 1, last - 1)) for slab in own]
                steps = zip(own, accs, lefts, tables, strict=True)
                return [x.add(mma, acc, w, tokens, table) for x, acc, w, table in steps], following

            start = [filled((ROWS, width), 0) for _ in own], [slab.tables(first) for slab in own]
            sums = list(map(Slab.finish, own, *pipe.run(first, last, start, sources, add_step)))
            if in_fp8:
                sums = [acc * load_by_column(token_scales.at[tile]) for acc in sums]
            if up is not None and splits == 1:
                sums = [_swiglu(*sums)]
            for n, acc in enumerate(sums):
                target = out.at[n // slabs, split, tile, :, rows[n % slabs]]
                if is_staged:
                    _store_through(staging[0].at[pipe.group], target, acc.astype(out_dtype))
                else:
                    store_transposed(target, acc.astype(out_dtype))

        if is_staged and not pipe.only_loads:
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    left = tile_buffer((stages, height, columns), stored[0].quantized.dtype, FP8_STEP)
    streamed = [left] * len(matrices)
    streamed += [plgpu.SMEM((stages, len(matrices) * height), jnp.float32)] * in_fp8
    streamed += [tile_buffer((stages, width, step), x.dtype, FP8_STEP)]
    shape = (1 if splits == 1 else len(matrices), splits, num_tiles, width, outputs)
    padded = jax.tree.map(lambda x: pad_axis(x, 1, width), (x, token_scales))
    parts = pipeline.kernel(
        matmul,
        mma.card,
        streamed=streamed,
        groups=groups,
        grid={"split": splits, "block": num_blocks},
        out_type=jax.ShapeDtypeStruct(shape, out_dtype),
        scratch=[tile_buffer((groups, ROWS, ROWS), out_dtype)] * is_staged,
        multicast=len(matrices) * (pair - 1),
    )((*padded, stored, step_scales, owners))
    sums = [part[:, :, :num_tokens].sum(0) for part in parts]
    return (sums[0] if len(sums) == 1 else _swiglu(*sums)).astype(dtype)


def _store_through(buffer: Ref, target: Ref, value: jax.Array) -> None:
    """Writes `value.T` by TMA, 64 tokens at a time. The last copy is still on its way."""
    for first in range(0, target.shape[0], ROWS):
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        store_transposed(buffer, value[:, first : first + ROWS], scattered=False)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(buffer, target.at[pl.ds(first, ROWS)])


def _place(part: jax.Array, num_tiles: int, num_blocks: int, band: int) -> tuple[Any, Any]:
    """Its tile, and its block of outputs. Parts that run together share both operands in L2."""
    first = lax.div(part, jnp.int32(band * num_blocks)) * band
    within, size = part - first * num_blocks, jnp.minimum(num_tiles - first, band)
    if band == 1 or num_tiles == 1:
        return first, within
    return first + lax.rem(within, size), lax.div(within, size)


def _rows_of(stack: Any, owner: jax.Array, rows: pl.Slice) -> Any:
    return jax.tree.map(lambda ref: ref.at[owner, rows], stack)


def _swiglu(gate: jax.Array, up: jax.Array) -> jax.Array:
    return gate * up / (1 + jnp.exp(-gate))
