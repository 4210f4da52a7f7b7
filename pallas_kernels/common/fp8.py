"""Widens fp8 codes to the 16 bits that the kernels multiply."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from lcattn.fp8 import FP8
from lcattn.pallas_kernels.card import Card
from lcattn.pallas_kernels.common.primitives import Ref, aligned, copy_layout, load_rows

_ROWS = 32  # at a time, since the registers are mostly taken


def to_float32(card: Card, codes: jax.Array) -> jax.Array:
    """For int8 `codes` with the bits of fp8."""
    if card.has_fp8:
        return lax.bitcast_convert_type(codes, FP8).astype(jnp.float32)
    # A code's sign, and its other seven bits one place lower, make a float16 256 times too small.
    moved = lax.bitcast_convert_type((codes.astype(jnp.int16) * 128) & ~0x4000, jnp.float16)
    values = moved.astype(jnp.float32) * 256
    return jnp.where(jnp.abs(values) == 480, jnp.nan, values)  # the code that stands for NaN


def widened(card: Card, codes: Ref, centre: Ref | None, dtype: jnp.dtype) -> jax.Array:
    """Reads codes [a multiple of 16, D], and adds the centre [D] that keys have."""
    values = to_float32(card, load_rows(codes)).astype(dtype)
    if centre is None:
        return values
    by_feature = plgpu.load(centre, layout=copy_layout(codes.shape).reduce(0), optimized=False)
    return values + lax.broadcast_in_dim(by_feature, values.shape, (1,))


def widen_tile(card: Card, codes: Ref, centre: Ref | None, tile: Ref) -> None:
    """From one buffer of shared memory into another."""

    @pl.loop(0, codes.shape[0], step=_ROWS)
    def _(first: jax.Array) -> None:
        rows = aligned(first, _ROWS, _ROWS)
        tile[rows] = widened(card, codes.at[rows], centre, tile.dtype)
