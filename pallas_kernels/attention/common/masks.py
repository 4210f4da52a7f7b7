"""Hides the scores of the keys that a row does not see."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from lcattn.pallas_kernels.attention.common.mod_tiles import Place
from lcattn.pallas_kernels.attention.common.walk import Walk
from lcattn.pallas_kernels.plan import WORD_BITS, KeyRun, Labels
from lcattn.pallas_kernels.primitives.layouts import (
    PER_ROW,
    Ref,
    aligned,
    along_rows,
    columns_in,
    iota,
    load_by_column,
    split_columns,
)
from lcattn.pallas_kernels.scores import TileRules

type Span = tuple[Labels, jax.Array]
"""The labels of a matrix's rows or columns, and the token that they start at."""


def of_keys(
    walk: Walk,
    key_run: KeyRun,
    start: jax.Array,
    first_row: jax.Array,
    num_rows: int,
    read_again: Callable[[], KeyRun] | None = None,
) -> TileRules:
    """Masks a tile of keys, if it is at an edge of some row's range.

    With `read_again`, the rows' bounds take no registers between one edge and the next.
    """

    def mask_edge(scores: jax.Array) -> jax.Array:
        at_edge = key_run if read_again is None else read_again()
        bounds = at_edge.row_bounds(iota((num_rows,), 0) + first_row)
        lo, hi = (along_rows(bound - start, scores) for bound in bounds)
        return jnp.where(columns_in(lo, hi), scores, -jnp.inf)

    is_edge = key_run.is_edge(first_row, num_rows, start, walk.step)

    def mask(scores: jax.Array) -> jax.Array:
        scores = lax.cond(is_edge, mask_edge, lambda scores: scores, scores)
        if (ids := walk.plan.segment_ids) is None:
            return scores
        first_query = walk.q_tile * walk.plan.block_q + first_row
        return of_ids(walk.row, (ids.q, first_query), (ids.keys, start), scores)

    return _place(walk, first_row, start, gathered=False).rules(mask)


def of_ids(row: jax.Array, rows: Span, columns: Span, scores: jax.Array) -> jax.Array:
    """Hides the scores between tokens with different `segment_ids`, if there are any."""
    (of_rows, first_row), (of_columns, first_column) = rows, columns
    num_rows, num_columns = scores.shape

    def mask(scores: jax.Array) -> jax.Array:
        source: Ref = of_rows.ids.at[row, aligned(first_row, num_rows)]
        own = along_rows(plgpu.load(source, layout=PER_ROW, optimized=False), scores)
        theirs = of_columns.ids.at[row, aligned(first_column, num_columns)]
        return jnp.where(own == load_by_column(theirs, num_rows), scores, -jnp.inf)

    run = of_rows.runs[row, first_row]
    is_mixed = run != of_rows.runs[row, first_row + num_rows - 1]
    for column in (first_column, first_column + num_columns - 1):
        is_mixed |= run != of_columns.runs[row, column]
    return lax.cond(is_mixed, mask, lambda scores: scores, scores)


def of_columns(walk: Walk, key_run: KeyRun, start: jax.Array, first_row: jax.Array) -> TileRules:
    """Masks a tile of gathered columns by their bits, which are read before the scores exist."""
    assert walk.plan.columns is not None
    first_word = lax.div(start, jnp.int32(WORD_BITS))
    words = [
        walk.plan.columns.keep[walk.row, walk.head, walk.q_tile, first_word + n]
        & _bits_from(key_run.column_lo - start - n * WORD_BITS)
        & ~_bits_from(key_run.column_hi - start - n * WORD_BITS)
        for n in range(walk.step // WORD_BITS)
    ]

    def mask(scores: jax.Array) -> jax.Array:
        column, lane = split_columns(scores.shape)
        word = jnp.full_like(column, words[0])
        for n in range(1, len(words)):
            word = jnp.where(column >= n * WORD_BITS, words[n], word)
        return jnp.where((word >> lane) & (1 << (column & (WORD_BITS - 1))) != 0, scores, -jnp.inf)

    return _place(walk, first_row, start, gathered=True).rules(mask)


def _place(walk: Walk, first_row: jax.Array, start: jax.Array, *, gathered: bool) -> Place:
    block_q = walk.plan.block_q  # At decode it is 1, and the query tiles are splits of the keys.
    first_query = first_row + (0 if block_q == 1 else walk.q_tile * block_q)
    return Place(walk.plan, walk.row, walk.head, walk.q_tile, first_query, start, gathered)


def _bits_from(bit: jax.Array) -> jax.Array:
    """An int32 with the bits from `bit` upward set; `bit` may lie outside the word."""
    return jnp.where(bit >= WORD_BITS, 0, -1 << jnp.clip(bit, 0, WORD_BITS - 1))
