"""Multiplies tiles of tokens into weights that may be quantized, each tile into its own matrix.

It serves a quantized layer at decode, with one tile, and the experts, with a tile or more for each
that was chosen. The weights are the left operand, so they go from their codes through registers to
the tensor cores, and a few tokens waste little of a product.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from lcattn.fp8 import FP8
from lcattn.pallas_kernels.common import fp8
from lcattn.pallas_kernels.common.primitives import (
    MATRIX,
    PER_ROW,
    ROWS,
    Ref,
    aligned,
    along_rows,
    filled,
    store_scattered,
)
from lcattn.pallas_kernels.streams import Machine, Pair, Stream
from lcattn.shapes import pad_axis, round_up

MAX_TOKENS = 128
"""In a tile."""

_SHARED_BYTES = 48 * 1024  # so that two blocks fit on the smallest multiprocessor
_MAX_STAGES = 6
_ENOUGH_BLOCKS = 256
_MIN_GROUP = 32


class Weights(NamedTuple):
    """A stack of matrices, `(codes - zeros) * scales`, whose rows are cut into equal groups."""

    codes: jax.Array  # [E, outputs, inputs]; with no scales, the weights themselves
    scales: jax.Array | None = None  # [E, outputs, groups] in float32
    zeros: jax.Array | None = None  # likewise in int8

    @property
    def is_packed(self) -> bool:
        return self.codes.dtype == jnp.int4

    @property
    def group_size(self) -> int:
        return self.codes.shape[2] // (1 if self.scales is None else self.scales.shape[2])

    @property
    def step(self) -> int:
        """The inputs that a block takes at a time: a row of shared memory holds 64 numbers."""
        return 128 if self.is_packed else 64


def obstacle(weights: Weights) -> str | None:
    """Why the kernel cannot take these weights, if it cannot."""
    (_, outputs, inputs), size = weights.codes.shape, weights.group_size
    if outputs % ROWS or inputs % weights.step:
        return f"{outputs} x {inputs} weights are no multiple of {ROWS} x {weights.step}"
    if size % weights.step and (size < _MIN_GROUP or weights.step % size):
        return f"groups of {size} are not {_MIN_GROUP}, 64 or a multiple of {weights.step}"
    return None


def multiply(machine: Machine, x: jax.Array, weights: Weights, owners: jax.Array) -> jax.Array:
    """`x[n] @ weights[owners[n]].T` for x [tiles, tokens, inputs], in float32 or x's type.

    A tile whose owner is past the stack reads nothing, and gives zeros.
    """
    (num_tiles, num_tokens, _), (count, outputs, inputs) = x.shape, weights.codes.shape
    step, num_steps = weights.step, inputs // weights.step
    width = round_up(num_tokens, 16 if machine.card.has_tma else 32)  # cp.async takes no fewer.
    is_large = weights.scales is None and width == MAX_TOKENS and outputs % (2 * ROWS) == 0
    height = 2 * ROWS if is_large and machine.uses_wgmma else ROWS
    # A single matrix may have too few rows to fill the card, and its inputs are then split too.
    wanted = -(-_ENOUGH_BLOCKS // (outputs // height)) if count == 1 else 1
    num_splits = max(n for n in range(1, wanted + 1) if num_steps % n == 0)
    out_dtype = x.dtype if count > 1 else jnp.dtype(jnp.float32)

    x, codes = pad_axis(x, 1, width), _as_stored(weights)
    if weights.is_packed:  # A byte holds an even and an odd input. A step takes the even first.
        x = x.reshape(*x.shape[:2], -1, step // 2, 2).swapaxes(3, 4).reshape(x.shape)
    leaves, structure = jax.tree.flatten((x, weights._replace(codes=codes), owners))

    def product(*refs: Ref) -> None:
        *input_refs, out_ref, stream = refs
        x_ref, stack, owners_ref = jax.tree.unflatten(structure, input_refs)
        part, split = lax.axis_index("part"), lax.axis_index("split")
        # Blocks that run together share their tokens, and then their matrix, in L2.
        tile, block = (f(part, jnp.int32(outputs // height)) for f in (lax.div, lax.rem))
        owner, rows = owners_ref[tile], aligned(block * height, height, ROWS)

        def sources(n: jax.Array) -> Pair:
            own_codes = stack.codes.at[owner, rows, aligned(n * 64, 64, 64)]
            return own_codes, x_ref.at[tile, :, aligned(n * step, step, 64)]

        def add_step(n: jax.Array, pair: Pair, acc: jax.Array) -> jax.Array:
            left, tokens = pair
            if stack.scales is not None:
                scales = stack.scales.at[owner, rows]
                zeros = None if stack.zeros is None else stack.zeros.at[owner, rows]
                left = _dequantized(machine, weights, left, scales, zeros, n * step)
            return machine.matmul_add_transposed(acc, left, tokens)

        first = split * (num_steps // num_splits)
        last = jnp.where(owner < count, first + num_steps // num_splits, first)
        acc = stream.run(first, last, filled((height, width), 0), sources, add_step)
        store_scattered(out_ref.at[split, tile, rows], acc.astype(out_dtype))

    tiles = [
        jax.ShapeDtypeStruct((height, 64), codes.dtype),
        jax.ShapeDtypeStruct((width, step), x.dtype),
    ]
    stage_bytes = sum(math.prod(tile.shape) * tile.dtype.itemsize for tile in tiles)
    stages = min(max(_SHARED_BYTES // stage_bytes, 2), _MAX_STAGES)
    parts = plgpu.kernel(
        product,
        out_type=jax.ShapeDtypeStruct((num_splits, num_tiles, outputs, width), out_dtype),
        scratch_types=(Stream.allocate(machine.card, stages, *tiles),),
        grid=(num_splits, num_tiles * (outputs // height)),
        grid_names=("split", "part"),
        compiler_params=plgpu.CompilerParams(reduction_scratch_bytes=0),
    )(*leaves)
    return parts.sum(0).swapaxes(1, 2)[:, :num_tokens]


def _dequantized(
    machine: Machine, like: Weights, tile: Ref, scales: Ref, zeros: Ref | None, first: jax.Array
) -> jax.Array:
    """The float32 weights of a tile of codes, whose inputs start at `first`."""
    codes = plgpu.load(tile, layout=MATRIX, optimized=False)
    is_fp8 = like.codes.dtype == FP8
    parts = [fp8.to_float32(machine.card, codes)] if is_fp8 else _integers(codes, like.is_packed)
    first_group = lax.div(first, jnp.int32(like.group_size))
    num_groups = -(-like.step // like.group_size)

    def by_column(table: Ref) -> jax.Array:
        group = filled((ROWS, 64 // num_groups), 0)
        columns = (table.at[:, first_group + n] for n in range(num_groups))
        values = (plgpu.load(x, layout=PER_ROW, optimized=False) for x in columns)
        return jnp.concatenate([along_rows(x.astype(jnp.float32), group) for x in values], axis=1)

    if zeros is not None:
        parts = [part - by_column(zeros) for part in parts]
    return jnp.concatenate([part * by_column(scales) for part in parts], axis=1)


def _as_stored(weights: Weights) -> jax.Array:
    """Codes as the bytes that hold them."""
    codes = weights.codes
    if weights.scales is None:
        return codes
    codes = codes.reshape(*codes.shape[:2], -1, 2) if weights.is_packed else codes
    return lax.bitcast_convert_type(codes, jnp.int8)


def _integers(codes: jax.Array, is_packed: bool) -> list[jax.Array]:
    """The signed integers in bytes, as float32. Packed bytes give their low and high halves."""
    words, bits = codes.astype(jnp.int32), 4 if is_packed else 8
    sign = 1 << bits - 1

    def field(shift: int) -> jax.Array:
        # A conversion is slow. But in the mantissa of 2 ** 23, an integer is added to that number.
        biased = (words >> shift) & (2 * sign - 1) ^ (sign | 0x4B000000)
        return lax.bitcast_convert_type(biased, jnp.float32) - (2.0**23 + sign)

    return [field(shift) for shift in range(0, 8, bits)]
