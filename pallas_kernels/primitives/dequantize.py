"""Turns quantized values into 16-bit numbers, in registers, by moving their bits.

Quantized values are read as 16-bit words. A register holds two words, so one instruction serves two
numbers, and none is a conversion, which is slow. A matrix of words gives one matrix for each place
in a word, and the other operand of the matmul is reordered to match.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu

from lcattn.fp8 import FP8
from lcattn.pallas_kernels.card import Card
from lcattn.pallas_kernels.primitives import private_jax
from lcattn.pallas_kernels.primitives.layouts import (
    MATRIX,
    Ref,
    aligned,
    copy_layout,
    interpreting,
    load_rows,
)

WORD = jnp.dtype(jnp.int16)

type _Field = tuple[int, int]
"""A shift to the left, which may be negative, and the mask that follows it."""

_ROWS = 32  # at a time, since the registers are mostly taken


def per_word(weight_type: Any) -> int:
    return 16 // jax.dtypes.itemsize_bits(weight_type)


def as_words(quantized: jax.Array) -> jax.Array:
    """A view of the same bytes."""
    return lax.bitcast_convert_type(
        quantized.reshape(*quantized.shape[:-1], -1, per_word(quantized.dtype)), WORD
    )


def reordered(x: jax.Array, num_places: int, size: int) -> jax.Array:
    """Puts each run of `size` features in the order of `numbers`. The last may be shorter."""
    whole = x.shape[-1] // size * size
    parts = [(x[..., :whole], size), (x[..., whole:], x.shape[-1] - whole)]
    return jnp.concatenate(
        [
            part.reshape(*x.shape[:-1], -1, run // num_places, num_places)
            .swapaxes(-1, -2)
            .reshape(part.shape)
            for part, run in parts
            if part.size
        ],
        axis=-1,
    )


def reordered_in_pairs(x: jax.Array, size: int) -> jax.Array:
    """`reordered` for two places and whole runs. On many rows, 32-bit moves take half the time."""
    pairs = lax.bitcast_convert_type(x.reshape(*x.shape[:-1], -1, 1, size // 4, 2, 2), jnp.uint32)
    low, high = (pairs[..., n] >> jnp.uint32([[0], [16]]) for n in (0, 1))
    return lax.bitcast_convert_type(low & 0xFFFF | high << 16, x.dtype).reshape(x.shape)


def numbers(words: jax.Array, weight_type: Any, dtype: Any, zeros: Any = None) -> list[jax.Array]:
    """The exact values at each place of a word, from the lowest, less their `zeros`."""
    if weight_type == FP8:
        values = [_fp8(words, place, dtype) for place in (0, 8)]
        return values if zeros is None else [x - zeros for x in values]
    zeros = 0 if zeros is None else zeros
    # In the last bits of this power of two, an integer is added to it.
    unit = 2.0 ** jnp.finfo(dtype).nmant

    def nibble(place: int, weight: int, sign: int) -> jax.Array:
        """Flipping the sign bit adds 8."""
        bits = int(np.array(weight * unit, dtype).view(np.uint16))
        return _moved(words, [(-place, 0xF)], bits | sign, dtype)

    if weight_type == jnp.int4:
        return [nibble(place, 1, 8) - (unit + 8 + zeros) for place in (0, 4, 8, 12)]
    # bfloat16 has no room for eight bits beside its leading one, so a byte goes in halves.
    return [nibble(n + 4, 16, 8) - (17 * unit + 128) + nibble(n, 1, 0) - zeros for n in (0, 8)]


def _fp8(words: jax.Array, place: int, dtype: Any) -> jax.Array:
    """The bits that stand for NaN give 480."""
    if interpreting() and dtype != jnp.float16:  # A CPU would flush bfloat16's subnormals to zero.
        return _fp8(words, place, jnp.float16).astype(dtype)
    wide, narrow = jnp.finfo(dtype), jnp.finfo(FP8)
    shift = wide.nmant - narrow.nmant
    small = _moved(words, [(8 - place, 0x8000), (shift - place, 0x7F << shift)], 0, dtype)
    return small * 2.0 ** (narrow.minexp - wide.minexp)


def _moved(words: jax.Array, fields: Sequence[_Field], flipped: int, dtype: Any) -> jax.Array:
    """The numbers whose bits are some fields of each word, and then `flipped`."""

    def bits(x: Any, copies: int) -> Any:
        """`x` holds a word or two. A mask drops whatever a shift brings in from the other."""

        def constant(value: int) -> int:
            return int(np.uint32(value * copies).view(np.int32))

        parts = ((x << n if n >= 0 else x >> -n) & constant(mask) for n, mask in fields)
        return functools.reduce(lambda a, b: a | b, parts) ^ constant(flipped)

    if interpreting():
        return lax.bitcast_convert_type(bits(words.astype(jnp.int32), 1).astype(WORD), dtype)

    def in_registers(_: Any, x: Any) -> Any:
        element = mgpu.utils.dtype_to_ir_type(dtype)
        return private_jax.with_whole_registers(x, lambda x: bits(x, 0x10001), element)

    result = plgpu.ShapeDtypeStruct(words.shape, dtype, layout=MATRIX)
    return plgpu.inline_mgpu(arg_types=(MATRIX,), return_type=result)(in_registers)(words)


def to_float32(card: Card, quantized: jax.Array) -> jax.Array:
    """For int8 `quantized` with the bits of fp8."""
    if card.has_fp8:
        return lax.bitcast_convert_type(quantized, FP8).astype(jnp.float32)
    # The sign, and the other seven bits one place lower, make a float16 256 times too small.
    moved = lax.bitcast_convert_type((quantized.astype(jnp.int16) * 128) & ~0x4000, jnp.float16)
    values = moved.astype(jnp.float32) * 256
    return jnp.where(jnp.abs(values) == 480, jnp.nan, values)  # the bits for NaN


def widened(card: Card, quantized: Ref, centre: Ref | None, dtype: jnp.dtype) -> jax.Array:
    """Reads quantized values [a multiple of 16, D], and adds the centre [D] that keys have."""
    values = to_float32(card, load_rows(quantized)).astype(dtype)
    if centre is None:
        return values
    by_feature = plgpu.load(centre, layout=copy_layout(quantized.shape).reduce(0), optimized=False)
    return values + lax.broadcast_in_dim(by_feature, values.shape, (1,))


def widen_tile(card: Card, quantized: Ref, centre: Ref | None, tile: Ref) -> None:
    """From one buffer of shared memory into another."""

    @pl.loop(0, quantized.shape[0], step=_ROWS)
    def _(first: jax.Array) -> None:
        rows = aligned(first, _ROWS, _ROWS)
        tile[rows] = widened(card, quantized.at[rows], centre, tile.dtype)
