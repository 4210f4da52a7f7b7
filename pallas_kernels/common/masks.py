"""Hides the scores of the keys that a row does not see."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from lcattn.pallas_kernels.common.primitives import along_rows, columns_in, iota, split_columns
from lcattn.pallas_kernels.common.walk import Walk
from lcattn.pallas_kernels.plan import WORD_BITS, Segment

type Mask = Callable[[jax.Array], jax.Array]


def of_keys(
    segment: Segment,
    start: jax.Array,
    first_row: jax.Array,
    shape: tuple[int, int],
    read_again: Callable[[], Segment] | None = None,
) -> Mask:
    """Masks a tile of keys, if it is at an edge of some row's range.

    With `read_again`, the rows' bounds take no registers between one edge and the next.
    """
    num_rows, num_keys = shape

    def mask_edge(scores: jax.Array) -> jax.Array:
        at_edge = segment if read_again is None else read_again()
        bounds = at_edge.row_bounds(iota((num_rows,), 0) + first_row)
        lo, hi = (along_rows(bound - start, scores) for bound in bounds)
        return jnp.where(columns_in(lo, hi), scores, -jnp.inf)

    # The last row has the highest lower bound, and the first row the lowest upper bound.
    lo, hi = segment.row_bounds(first_row + num_rows - 1)[0], segment.row_bounds(first_row)[1]
    is_edge = (start < lo) | (start + num_keys > hi)
    return lambda scores: lax.cond(is_edge, mask_edge, lambda scores: scores, scores)


def of_columns(walk: Walk, segment: Segment, start: jax.Array) -> Mask:
    """Masks a tile of gathered columns by their bits, which are read before the scores exist."""
    assert walk.plan.columns is not None
    first_word = lax.div(start, jnp.int32(WORD_BITS))
    words = [
        walk.plan.columns.keep[walk.row, walk.head, walk.q_tile, first_word + n]
        & _bits_from(segment.column_lo - start - n * WORD_BITS)
        & ~_bits_from(segment.column_hi - start - n * WORD_BITS)
        for n in range(walk.step // WORD_BITS)
    ]

    def mask(scores: jax.Array) -> jax.Array:
        column, lane = split_columns(scores.shape)
        word = jnp.full_like(column, words[0])
        for n in range(1, len(words)):
            word = jnp.where(column >= n * WORD_BITS, words[n], word)
        return jnp.where((word >> lane) & (1 << (column & (WORD_BITS - 1))) != 0, scores, -jnp.inf)

    return mask


def _bits_from(bit: jax.Array) -> jax.Array:
    """An int32 with the bits from `bit` upward set; `bit` may lie outside the word."""
    return jnp.where(bit >= WORD_BITS, 0, -1 << jnp.clip(bit, 0, WORD_BITS - 1))
