"""An exact top-k with no sort and no atomics, in which a tie goes to the lower place.

A block holds one row in its registers, as a matrix. It finds the cut by bisection, counting each
time. Matmuls then turn the mask of what is kept into a list. The best k of a longer row all lie in
the k groups with the largest maxima, so such a row takes two rounds.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from lcattn.pallas_kernels.primitives.layouts import (
    MATRIX,
    ROWS,
    Ref,
    aligned,
    along_columns,
    along_rows,
    filled,
    iota,
    tile_buffer,
)
from lcattn.pallas_kernels.primitives.mma import Mma
from lcattn.shapes import pad_axis, round_up

GROUP = 16
NO_BLOCK = -1.0
"""The score of what must not be picked. All others are 0 or more, so they order as their bits
do."""

_SQUARE = (ROWS, ROWS)
_MAX_ROW = 4 * ROWS * ROWS
MAX_COUNT = _MAX_ROW // GROUP
_OCTAVE = 2**23
"""In the bits of a score. The cut is seldom below half of the best, so that is tried first."""

type Masked = Callable[[jax.Array, jax.Array], jax.Array]
"""Given some scores [rows, n] and their places, it sets those that do not count to NO_BLOCK."""


def top_k(
    mma: Mma, scores: jax.Array, count: int, masked: Masked, maxima: jax.Array | None = None
) -> tuple[jax.Array, jax.Array]:
    """The best scores of each row [N * T, count] and their places, which ascend.

    Scores come as [N, tiles, T, a multiple of GROUP], and what pads the best is NO_BLOCK. A group
    of `maxima` [N * T, groups] counts if its first place does.
    """
    num_rows, length = len(scores) * scores.shape[2], scores.shape[1] * scores.shape[3]
    places = jnp.arange(length, dtype=jnp.int32)[None]
    if length > _MAX_ROW:
        maxima = _by_row(scores).reshape(num_rows, -1, GROUP).max(2) if maxima is None else maxima
        maxima = masked(maxima, places[:, ::GROUP])
        maxima = pad_axis(maxima, 1, round_up(maxima.shape[1], GROUP), NO_BLOCK)
        best, chosen = top_k(mma, maxima[:, None, None], count, lambda x, _: x)
        places = (chosen[..., None] * GROUP + jnp.arange(GROUP)).reshape(num_rows, -1)
        scores = jnp.where(best[..., None] < 0, NO_BLOCK, _members(scores, chosen))
        scores = masked(scores.reshape(places.shape), places)
    else:
        scores = masked(_by_row(scores), places)
    kept = _kept_places(mma, scores, count)
    best = jnp.take_along_axis(scores, kept, axis=1, mode="fill", fill_value=NO_BLOCK)
    return best, jnp.take_along_axis(places, kept, axis=1, mode="clip")


def _by_row(scores: jax.Array) -> jax.Array:
    return scores.swapaxes(1, 2).reshape(len(scores) * scores.shape[2], -1)


def _members(scores: jax.Array, groups: jax.Array) -> jax.Array:
    """The scores [N * T, n, GROUP] of some groups of each row."""
    _, num_tiles, height, width = scores.shape
    n, row = jnp.divmod(jnp.arange(len(groups))[:, None], height)
    tile, group = jnp.divmod(groups, width // GROUP)
    at = ((n * num_tiles + tile) * height + row) * (width // GROUP) + group
    return jnp.take(scores.reshape(-1, GROUP), at, axis=0, mode="clip")


def _kept_places(mma: Mma, scores: jax.Array, count: int) -> jax.Array:
    """With too few to keep, the last places are past the end."""
    scores = pad_axis(scores, 1, round_up(scores.shape[1], ROWS * ROWS), NO_BLOCK)
    bits = lax.bitcast_convert_type(scores, jnp.int32).reshape(len(scores), ROWS, -1)
    width = bits.shape[2]
    parts = [pl.ds(first, ROWS) for first in range(0, width, ROWS)]

    def select(bits: Ref, out: Ref, triangle: Ref, so_far: Ref) -> None:
        row, size = lax.axis_index("row"), jnp.int32(ROWS * width)
        i, j = iota(_SQUARE, 0), iota(_SQUARE, 1)
        values = [plgpu.load(bits.at[row, :, x], layout=MATRIX, optimized=False) for x in parts]

        def kept(cut: jax.Array, ties_end: jax.Array | None = None) -> list[jax.Array]:
            """1 for what is at or above the cut, but for the ties from place `ties_end` on."""
            cuts = [cut] * len(parts)
            if ties_end is not None:
                cuts = [jnp.where(i * width + j < ties_end - x.start, cut, cut + 1) for x in parts]
            return [jnp.where(x >= at, 1.0, 0.0) for x, at in zip(values, cuts, strict=True)]

        def number(masks: list[jax.Array]) -> jax.Array:
            return functools.reduce(jnp.add, masks).sum(axis=1).sum()

        largest = functools.reduce(jnp.maximum, values).max(axis=1).max()
        cut, num_kept = _bisect(lambda cut: number(kept(cut)), count, largest + 1)
        ties_end = lax.cond(
            num_kept > count,
            lambda: size - _bisect(lambda n: number(kept(cut, size - n)), count, size)[0],
            lambda: size,
        )

        # `so_far` counts what is kept along each row of the matrix, and `ends` down its rows.
        triangle[...] = jnp.where(i <= j, 1.0, 0.0).astype(triangle.dtype)
        mma.publish()
        in_row = filled((ROWS,), 0)
        for part, mask in zip(parts, kept(cut, ties_end), strict=True):
            (sums,) = mma.matmuls_add((along_rows(in_row, mask), mask, triangle))
            so_far[:, part], in_row = sums.astype(so_far.dtype), sums.max(axis=1)
        mma.publish()
        ends = along_columns(jnp.where(i <= j, along_rows(in_row, i), 0.0).sum(axis=0), i)

        @pl.loop(0, round_up(count, ROWS), step=ROWS)
        def _(first: jax.Array) -> None:
            rank = (i + first).astype(jnp.float32)
            its_row = jnp.where(ends <= rank, 1.0, 0.0).sum(axis=1)
            rank -= along_rows(jnp.where(ends <= rank, ends, 0.0).max(axis=1), rank)
            one_hot = jnp.where(j.astype(jnp.float32) == along_rows(its_row, j), 1.0, 0.0)
            place = its_row * width
            for part in parts:
                (sums,) = mma.matmuls_add((filled(_SQUARE, 0), one_hot, so_far.at[:, part]))
                place += jnp.where(sums <= rank, 1.0, 0.0).sum(axis=1)
            out[row, aligned(first, ROWS, ROWS)] = place.astype(jnp.int32)

    return plgpu.kernel(
        select,
        out_type=jax.ShapeDtypeStruct((len(bits), round_up(count, ROWS)), jnp.int32),
        scratch_types=[tile_buffer((ROWS, n), jnp.dtype(jnp.float16)) for n in (ROWS, width)],
        grid=(len(bits),),
        grid_names=("row",),
    )(bits)[:, :count]


def _bisect(
    number: Callable[[jax.Array], jax.Array], wanted: int, end: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """A point below `end` where the falling `number` is `wanted`, and that number.

    Failing that, it is the last point where it is larger, or else 0.
    """

    def is_open(state: tuple[jax.Array, ...]) -> jax.Array:
        lo, hi, _, found = state
        return (hi - lo > 1) & (found > wanted)

    def narrowed(state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        lo, hi, reach, found = state
        down = jnp.minimum((hi - lo) >> 1, reach)
        there = number(hi - down)
        is_enough = there >= wanted
        lo, hi = jnp.where(is_enough, hi - down, lo), jnp.where(is_enough, hi, hi - down)
        return lo, hi, 2 * down, jnp.where(is_enough, there, found)

    start: tuple[jax.Array, ...] = jnp.int32(0), end, jnp.int32(_OCTAVE), number(jnp.int32(0))
    lo, *_, found = lax.while_loop(is_open, narrowed, start)
    return lo, found
